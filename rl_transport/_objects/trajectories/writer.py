"""What an environment's steps are written through."""

import contextlib
import functools
import math
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

import numpy as np

from rl_transport._base.arguments import real, version_label
from rl_transport._base.errors import Closed, Finished, TransportError
from rl_transport._base.fork import PerProcess
from rl_transport._base.operations import limit_time, operation
from rl_transport._base.text import log
from rl_transport._delivery.buffers import MAX_PRIORITY, priorities_of
from rl_transport._objects.trajectories.additions import Addition, Track
from rl_transport._objects.trajectories.appending import Appender
from rl_transport._objects.trajectories.chunks import NO_VERSION, TERMINATED, TRUNCATED, last_flags
from rl_transport._objects.trajectories.layout import Layout, TooNarrow
from rl_transport._objects.trajectories.replica import Replica
from rl_transport._run.client import ObjectClient
from rl_transport._run.membership import limit_closing

T = TypeVar("T")
_WriterT = TypeVar("_WriterT", bound="StepWriter")


class StepWriter:
    """What single writers and vector writers share: their track, and how they are closed."""

    def __init__(
        self,
        client: ObjectClient,
        appenders: PerProcess[Appender],
        replicas: PerProcess[Replica],
        new_track: Callable[[], Track],
    ) -> None:
        self._replicas = replicas
        self._client, self._appenders, self._new_track = client, appenders, new_track
        self._appender: Appender | None = None
        self._is_closed = False

    def _own_track(self) -> tuple[Appender, Track]:
        """A forked child begins an episode of its own."""
        if self._is_closed or self._client.is_closed:
            raise Closed("this writer, or its TrajectoryBuffer, is closed")
        if self._appender is not (appender := self._appenders.here):
            self._track = track = appender.numbered(self._new_track())
            self._retire: Callable[[], None] = functools.partial(appender.retire, track)
            self._client.upkeep.defer_until_collected(self, self._retire)
            self._appender = appender
        return appender, self._track

    @operation
    def close(self, timeout: float | None = None) -> None:
        """Stop writing, and wait until the server has every step. An open episode is truncated."""
        limit_time(timeout)
        self._close()

    def _close(self) -> None:
        """Safe to repeat, so that a second call completes one that has timed out."""
        self._is_closed = True
        if self._appender is (appender := self._appenders.here):
            self._retire()
            if not self._client.is_closed:  # closing the buffer has confirmed them, or raised
                appender.confirm(self._track)
                self._replicas.here.report_losses()  # its thread may have met the rollback first

    def __enter__(self: _WriterT) -> _WriterT:
        return self

    @operation
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            limit_closing(error)
            self._close()
        except TransportError as failure:
            if error is None:
                raise
            if not isinstance(failure, Finished):
                log.error("while closing a writer of %s: %s", self._client.title, failure)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            f"a {type(self).__name__} cannot be pickled; open the buffer in that process"
        )


class TrajectoryWriter(StepWriter):
    """Writes the episodes of one environment, one after the other.

    Its writes are unconfirmed: they reach learners within about a second, and `close` or the
    buffer's `flush` confirms them. An episode that is open when it is closed or dropped counts as
    truncated.
    """

    @operation
    def append(
        self,
        step: Any,
        *,
        priority: float | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Add one step: an observation, the action taken on it, and the reward for that."""
        limit_time(timeout)
        appender, track = self._own_track()
        weight = math.nan if priority is None else real("priority", priority, high=MAX_PRIORITY)
        label = NO_VERSION if version is None else version_label(version)
        layout = appender.layout or appender.declare(Layout.of(step))
        layout, row = packed(appender, layout, Layout.pack, step)
        appender.add(Addition(track, layout, 1, row, weight, label))

    @operation
    def extend(
        self,
        steps: Any,
        *,
        priorities: Any = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Add several steps, or none of them. Each leaf has a leading time axis."""
        limit_time(timeout)
        appender, track = self._own_track()
        label = NO_VERSION if version is None else version_label(version)
        layout = appender.layout or declared(
            appender, Layout.of(steps, 1), lambda wanted: wanted.pack_many(steps)
        )
        layout, (count, columns) = packed(appender, layout, Layout.pack_many, steps)
        weights = (
            np.full(count, math.nan) if priorities is None else priorities_of(priorities, count)
        )
        if count:
            appender.add(Addition(track, layout, count, columns, weights, np.full(count, label)))

    @operation
    def end(self, last: Any = None, *, terminated: bool) -> None:
        """End the episode. `last` has what follows the final action, such as `{"obs": final}`."""
        appender, track = self._own_track()
        if getattr(terminated, "shape", ()) not in ((), (1,)) or terminated not in (False, True):
            raise TypeError(f"terminated must be True or False, not {terminated!r}")
        if (layout := appender.layout) is None:
            return
        ending = TERMINATED if terminated else TRUNCATED
        if last is None:
            appender.add(Addition(track, layout, 0, (), ending=ending))
        else:
            layout, (row, lacks) = packed(appender, layout, Layout.pack_last, last)
            ending |= last_flags(layout, lacks)
            appender.add(Addition(track, layout, 0, row, ending=ending, lacks=lacks))


def declared(appender: Appender, wanted: Layout, pack: Callable[[Layout], object]) -> Layout:
    """The buffer's layout, at a handle's first steps. Steps that are refused do not decide it."""
    with contextlib.suppress(TooNarrow):
        pack(wanted)
    return appender.declare(wanted)


def packed(
    appender: Appender, layout: Layout, pack: Callable[..., T], *values: Any
) -> tuple[Layout, T]:
    """Values as bytes, and their layout. The buffer's is widened if the values need that."""
    while True:
        try:
            return layout, pack(layout, *values)
        except TooNarrow as narrow:
            wider = narrow.wider
        layout = appender.widen(layout, wider)
