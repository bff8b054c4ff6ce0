"""From an archive, or anyone's JSON, CSV or Parquet, to a queue or a buffer."""

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rl_transport._base.arguments import integer, seconds
from rl_transport._base.errors import CodecError, TransportError, Unavailable
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._base.text import log, printable
from rl_transport._objects.queue import Queue
from rl_transport._objects.replay import ReplayBuffer
from rl_transport._objects.trajectories.buffer import TrajectoryBuffer
from rl_transport._run.handle import client_of
from rl_transport._tools.archive import trajectories
from rl_transport._tools.archive.lineage import Lineage
from rl_transport._tools.archive.places import Place, open_source
from rl_transport._tools.archive.rows import (
    BATCH_ITEMS,
    Fingerprint,
    Loadable,
    Owner,
    Source,
    in_batches,
)
from rl_transport._tools.archive.settings import SavedSettings
from rl_transport._tools.archive.verbatim import FrameWriter, check


def load(
    source: Place,
    into: Queue | ReplayBuffer | TrajectoryBuffer,
    *,
    start: int = 1,
    skip_bad: bool = False,
    from_run: str | None = None,
    from_name: str | None = None,
    encoding: str | None = None,
    timeout: float | None = None,
    stop: threading.Event | None = None,
) -> int:
    """Add an archive's items, or a JSON, CSV or Parquet file's, in order. Returns how many.

    All of `source` is checked first, so a bad line raises `CodecError` before anything is loaded,
    or with `skip_bad` is logged and left out. `from_run` and `from_name` choose among the objects
    of an archive. `timeout` limits each wait for room. Every `TransportError`, also the one raised
    when `stop` is set, says what was loaded and from which `start` to go on.

    An empty buffer also takes a snapshot's settings, except those that were named for it. A
    snapshot is not paced, and adds nothing to a buffer that it was saved from or loaded into. A
    `TrajectoryBuffer` loads only its own kind of snapshot, as a whole, and counts steps.
    """
    if not isinstance(into, Queue | ReplayBuffer | TrajectoryBuffer):
        raise TypeError(
            f"into must be a Queue, a ReplayBuffer or a TrajectoryBuffer, not {type(into).__name__}"
        )
    start = integer("start", start, 1)
    timeout = None if timeout is None else seconds("timeout", timeout)
    wanted = {"run": from_run, "name": from_name}
    into.flush(timeout)
    if isinstance(into, TrajectoryBuffer):
        if start != 1 or skip_bad:
            raise ValueError("a TrajectoryBuffer is loaded whole, without start or skip_bad")
        return trajectories.restore(source, into, wanted, timeout, stop)
    with contextlib.ExitStack() as stack:
        opened = stack.enter_context(contextlib.closing(open_source(source, encoding)))
        allow_pickle = client_of(into).membership.allow_pickle
        reading = _Reading(opened, start, wanted, skip_bad, allow_pickle, stop)
        return _transfer(reading, into, timeout, stack)


@dataclass
class _Reading:
    """A source with the options of one `load`, which say what to take from it."""

    source: Source
    start: int
    wanted: dict[str, str | None]
    skip_bad: bool
    allow_pickle: bool
    stop: threading.Event | None
    settings: list[dict[str, Any]] = field(default_factory=list)
    """Those of the snapshots that have been read so far, without repeats."""
    snapshots: dict[Owner, Fingerprint] = field(default_factory=dict)
    """The fingerprints of what has been read of them."""

    def items(
        self, *, last: float = math.inf, quiet: bool = False
    ) -> Iterator[tuple[int, Loadable]]:
        for number, read in self.source.entries(self.start):
            if number > last:
                return
            check(self.stop)
            try:
                item = read()
                if any(v not in (None, item.labels.get(k)) for k, v in self.wanted.items()):
                    continue
                if item.has_pickle and not self.allow_pickle:
                    raise ValueError(
                        "it holds a pickle, which can run code in readers; allow pickles if you "
                        "trust this archive"
                    )
            except unless_interrupt(
                CodecError, OverflowError, RecursionError, TypeError, ValueError
            ) as error:
                reason = "it is nested too deeply" if type(error) is RecursionError else str(error)
                problem = f"{self.source.unit} {number} of {self.source.title}: {printable(reason)}"
                if not self.skip_bad:
                    raise CodecError(problem) from None
                if not quiet:
                    log.warning("skipped %s", problem)
            else:
                if item.labels.get("settings") not in (None, *self.settings):
                    self.settings.append(item.labels["settings"])
                if owner := Owner.of(item.labels):
                    fingerprint = self.snapshots.setdefault(owner, Fingerprint())
                    if item.is_item and not quiet:  # a quiet reading is the second
                        fingerprint.add(item.labels["id"])
                if item.is_item:
                    yield number, item


def _settings_for(into: Queue | ReplayBuffer, reading: _Reading) -> SavedSettings | None:
    if isinstance(into, Queue) or not reading.settings:
        return None
    if len(reading.settings) > 1:
        log.warning(
            "%s has snapshots with different settings, so none were restored. To get them, choose "
            "one snapshot by its run or name",
            reading.source.title,
        )
        return None
    return SavedSettings(into, reading.settings[0], is_resumed=reading.start > 1)


def _transfer(
    reading: _Reading,
    into: Queue | ReplayBuffer,
    timeout: float | None,
    stack: contextlib.ExitStack,
) -> int:
    checked, reached, in_doubt = reading.source.is_repeatable, 0, False
    try:
        last = math.inf
        if checked:  # this also fixes the end, should an archive be adding what gets loaded
            last = max((number for number, _ in reading.items()), default=0)
        items = reading.items(last=last, quiet=checked)
        first = list(itertools.islice(items, 1))  # a pipe shows its settings only when it is read
        held: set[Owner] = set()
        if reading.snapshots and isinstance(into, ReplayBuffer):
            known = reading.snapshots if checked and reading.start == 1 else {}
            whole = {owner: str(fingerprint) for owner, fingerprint in known.items()}
            held = stack.enter_context(Lineage(into).restoring(whole, timeout, reading.stop))
        settings = None if held and held == set(reading.snapshots) else _settings_for(into, reading)
        if settings:
            settings.restore()
        keeps_all = settings is not None and settings.has_room_for_snapshot()
        target = FrameWriter(
            into, timeout, reading.stop, restores=bool(reading.snapshots), keeps_all=keeps_all
        )
        stack.callback(target.close, timeout)
        new = (
            pair for pair in itertools.chain(first, items) if Owner.of(pair[1].labels) not in held
        )
        batches = in_batches(new, lambda pair: pair[1].frame.size)
        for batch in map(dict, batches):
            before = target.confirmed
            try:
                target.write(list(batch.values()), timeout)
            except Unavailable:
                in_doubt = True
                raise
            finally:
                reached = max(list(batch)[: target.confirmed - before], default=reached)
    except TransportError as error:
        outcome = "Nothing was loaded"
        if reached:
            outcome = (
                f"Loaded {target.confirmed} items, through {reading.source.unit} {reached}; "
                f"to go on, start at {reached + 1}"
            )
        if in_doubt:
            outcome += f". Up to {BATCH_ITEMS} more may have been stored without a confirmation"
        error.args, error.unconfirmed = (f"{str(error).rstrip('.')}. {outcome}",), ()
        raise
    return target.confirmed
