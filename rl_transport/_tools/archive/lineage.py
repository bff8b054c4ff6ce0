"""Which snapshots a buffer holds, and which it was loaded from.

A job that is started again runs the same lines: it loads its snapshot, and later saves over it. On
a server that was kept, the load must add nothing. Under a new run name, the save must replace the
old run's snapshot and no other.
"""

import contextlib
import hashlib
import json
import threading
from collections.abc import Iterable, Iterator, Mapping

from rl_transport._base.errors import TransportError
from rl_transport._base.operations import limit_time, operation
from rl_transport._base.text import log
from rl_transport._objects.replay import ReplayBuffer
from rl_transport._objects.replay import scripts as replay_scripts
from rl_transport._objects.trajectories import scripts as trajectory_scripts
from rl_transport._objects.trajectories.buffer import TrajectoryBuffer
from rl_transport._run.handle import client_of
from rl_transport._run.scripts import fields_of
from rl_transport._run.waiting import Signal, rounds
from rl_transport._tools.archive.rows import Fingerprint, Owner, Row
from rl_transport._tools.archive.verbatim import check


class Lineage:
    """What the server remembers of one buffer's snapshots."""

    def __init__(self, buffer: ReplayBuffer | TrajectoryBuffer) -> None:
        self._buffer, self._client = buffer, client_of(buffer)
        is_replay = isinstance(buffer, ReplayBuffer)
        self._scripts = replay_scripts.SNAPSHOTS if is_replay else trajectory_scripts.SNAPSHOTS

    @operation
    def loaded_from(self) -> dict[Owner, str]:
        found = fields_of(self._client.call(self._scripts.loaded_from).pairs)
        return {Owner(*json.loads(owner)): fingerprint for owner, fingerprint in found.items()}

    @operation
    def note_saved(self, fingerprint: str) -> None:
        """Comes before the snapshot is in its place, so that no crash can fall between the two."""
        self._client.call(self._scripts.note_saved, fingerprint=fingerprint)

    def saving(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Passes a snapshot's rows on, and notes it after the last."""
        fingerprint = Fingerprint()
        for row in rows:
            fingerprint.add(row.id)
            yield row
        self.note_saved(str(fingerprint))

    @contextlib.contextmanager
    def restoring(
        self, snapshots: Mapping[Owner, str], timeout: float | None, stop: threading.Event | None
    ) -> Iterator[set[Owner]]:
        """For the load of these whole snapshots. It gives those that must be left out."""
        try:
            held = self._begin(list(snapshots.values()), timeout, stop)
            yield {owner for owner, fingerprint in snapshots.items() if fingerprint in held}
        except BaseException:
            # The first error says more.
            with contextlib.suppress(TransportError), self._client.briefly():
                self._client.call(self._scripts.end_restore, is_complete=0)
            raise
        pairs = [word for owner, its in snapshots.items() for word in (json.dumps(owner), its)]
        self._client.call(self._scripts.end_restore, pairs, is_complete=1)

    @operation
    def _begin(
        self, fingerprints: list[str], timeout: float | None, stop: threading.Event | None
    ) -> set[str]:
        limit_time(timeout)
        title, name = self._client.title, hashlib.sha256(ascii(fingerprints).encode()).hexdigest()
        for _ in rounds(Signal(), lambda took: f"another process still loads {title} after {took}"):
            check(stop)
            reply = self._client.call(self._scripts.begin_restore, fingerprints, name=name)
            if fingerprints and reply.status == b"ok" and reply.leftover == b"alone":
                self._buffer.clear()
                reply = self._client.call(self._scripts.begin_restore, fingerprints, name=name)
            if reply.status == b"ok":
                break
        if fingerprints and reply.leftover:
            log.warning(
                "%s has a part of this snapshot among other data, from a load that was cut off. "
                "That part will be there twice; to avoid that, clear the buffer and load again",
                title,
            )
        if reply.held:
            log.info("%s holds this snapshot already, so it is not loaded again", title)
        return {fingerprint.decode() for fingerprint in reply.held}
