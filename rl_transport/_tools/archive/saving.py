"""From a queue, a table or a buffer to an archive."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from rl_transport._base.errors import Finished, LeaseLost, WorkerFailed
from rl_transport._base.text import log
from rl_transport._objects.queue import Queue
from rl_transport._objects.replay import ReplayBuffer
from rl_transport._objects.table import Table
from rl_transport._objects.trajectories.buffer import TrajectoryBuffer
from rl_transport._run.handle import client_of
from rl_transport._server.names import checked_name
from rl_transport._tools.archive import tables, trajectories
from rl_transport._tools.archive.lineage import Lineage
from rl_transport._tools.archive.places import Place, open_queue_sink, open_snapshot_sink
from rl_transport._tools.archive.rows import BATCH_BYTES, BATCH_ITEMS, IDLE_SECONDS, QueueSink, Row
from rl_transport._tools.archive.verbatim import VerbatimBuffer, VerbatimQueue, check, origin_of

_PREFIX = "archive"


def archive(
    source: Queue | Table | ReplayBuffer | TrajectoryBuffer,
    target: Place,
    *,
    stage: str | None = None,
    group: str = "archive",
    drain: bool = False,
    consume: bool = False,
    stop: threading.Event | None = None,
) -> int:
    """Write items to `target`: a .jsonl, .parquet or .sqlite path, or an SQL URL. Returns how many.

    A queue is read as one more `group`, whose name starts with "archive", until it finishes, `stop`
    is set or, with `drain`, all that waited at the start is written. No item is written twice.
    While only archives read the queue, its items stay stored for a trainer that is yet to come,
    unless `consume` says that none will.

    A table's rows are saved as `stage` consumes them, from the first call on, and so are the groups
    that are dropped. `drain` and `stop` work as for a queue.

    A buffer is saved with its settings as a snapshot, which replaces its earlier one in `target`,
    or the one that it was loaded from. That of a `TrajectoryBuffer` must be Parquet, and counts
    steps.
    """
    if isinstance(source, Table):
        if stage is None:
            raise ValueError("a table's archive needs stage, the stage whose rows it is to save")
        if group != _PREFIX or consume:
            raise ValueError("group and consume are for queues. A table has one archive")
        return tables.follow(source, target, stage, drain, stop or threading.Event())
    if stage is not None:
        raise ValueError(f"stage is for tables, not for a {type(source).__name__}")
    if isinstance(source, TrajectoryBuffer):
        return trajectories.save(source, target, stop)
    if isinstance(source, ReplayBuffer):
        source.flush()
        with (
            contextlib.closing(VerbatimBuffer(client_of(source).run, source.name)) as buffer,
            contextlib.closing(open_snapshot_sink(target, origin_of(buffer))) as sink,
        ):
            settings = client_of(buffer).inspect().settings
            lineage = Lineage(buffer)
            rows = lineage.saving(_snapshot(buffer, stop))
            return sink.replace(origin_of(buffer), settings, rows, lineage.loaded_from())
    if not isinstance(source, Queue):
        raise TypeError(
            "source must be a Queue, a Table, a ReplayBuffer or a TrajectoryBuffer, "
            f"not {type(source).__name__}"
        )
    if not checked_name("group", group).startswith(_PREFIX):
        raise ValueError(
            f"group must start with {_PREFIX!r}, which tells it from a trainer's, not be {group!r}"
        )
    # A named reader gets a killed one's items at once, and without using up their attempts.
    with (
        VerbatimQueue(client_of(source).run, source.name, reader=group) as queue,
        contextlib.closing(open_queue_sink(target, origin_of(queue))) as sink,
    ):
        return _Follower(queue, group, sink, consume).run(drain, stop or threading.Event())


def _batch_size(stats: Mapping[str, Any]) -> int:
    size = (stats["bytes"] - stats.get("kept_bytes", 0)) / max(1, stats["items"])
    return max(1, min(BATCH_ITEMS, stats["items"], int(BATCH_BYTES / max(1, size))))


def _snapshot(buffer: VerbatimBuffer, stop: threading.Event | None) -> Iterator[Row]:
    origin = origin_of(buffer)
    for page in buffer.scan(_batch_size(buffer.stats())):
        check(stop)
        for item, priority in zip(page, page.priorities.tolist(), strict=True):
            yield Row.of(origin, item, priority)


class _Follower:
    """Acknowledges an item when it is written, and frees it when a trainer cannot miss it."""

    def __init__(self, queue: VerbatimQueue, group: str, sink: QueueSink, consume: bool) -> None:
        self._queue = queue
        self._title = client_of(queue).title
        self._group = group
        self._sink = sink
        self._consume = consume
        self._written = 0
        self._is_holding = False
        self._warned: set[str] = set()

    def run(self, drain: bool, stop: threading.Event) -> int:
        left, first = math.inf, True
        while left > 0 and not stop.is_set():
            try:
                count = self._copy_batch()
            except Finished:
                if not self._free():  # nothing is left to do, so the trainer alone may free them
                    self._queue.remove_group(self._group)
                break
            self._free()
            if drain:
                left = self._queue.groups()[self._group] if first else left - count
                first = False
                if not count:
                    break
            elif not count:
                time.sleep(IDLE_SECONDS)
        return self._written

    def _copy_batch(self) -> int:
        queue = self._queue
        try:
            batch = queue.get(_batch_size(queue.stats()), at_least=0, group=self._group)
        except WorkerFailed:
            self._warn_once(f"the writers of {self._title} have failed; the archive stays open")
            return 0
        if batch:
            origin = origin_of(queue)
            self._written += self._sink.append([Row.of(origin, item) for item in batch])
            self._is_holding = True
        # If it was cleared, go on. If another archive has taken over, the next read says so.
        with contextlib.suppress(LeaseLost):
            batch.ack()
        return len(batch)

    def _free(self) -> bool:
        """Returns whether nothing is held for a trainer any more."""
        if not self._is_holding:
            return True
        if self._consume or not all(group.startswith(_PREFIX) for group in self._queue.groups()):
            self._queue.commit(self._queue.state_dict())
            self._is_holding = False
        else:
            self._warn_once(
                f"no trainer reads {self._title} yet, so archived items stay stored for "
                "one. If none will come, archive with the consume option"
            )
        return not self._is_holding

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)
