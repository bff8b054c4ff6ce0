"""What an environment's steps are written through."""

import functools
import math
from collections.abc import Callable
from types import TracebackType
from typing import Any

import numpy as np

from rl_transport._arguments import real, version_label
from rl_transport._delivery.replay import MAX_PRIORITY, priorities_of
from rl_transport._errors import Closed
from rl_transport._fork import PerProcess
from rl_transport._operations import operation
from rl_transport._run.connection import Connection
from rl_transport._trajectories.appending import Appender
from rl_transport._trajectories.chunks import NO_VERSION, Ending
from rl_transport._trajectories.layout import Layout
from rl_transport._trajectories.sealing import Addition, Track


class TrajectoryWriter:
    """Writes the episodes of one environment, one after the other.

    Its writes are unconfirmed: they reach learners within about a second, and the buffer's `flush`
    confirms them. An episode that is open when it is closed or dropped counts as truncated.
    """

    def __init__(
        self, connection: Connection, appenders: PerProcess[Appender], worker: int | None
    ) -> None:
        self._connection, self._appenders, self._worker = connection, appenders, worker
        self._appender: Appender | None = None
        self._is_closed = False

    def _own_track(self) -> tuple[Appender, Track]:
        """A forked child begins an episode of its own."""
        if self._is_closed or self._connection.is_closed:
            raise Closed("this writer, or its TrajectoryBuffer, is closed")
        if self._appender is not (appender := self._appenders.here):
            self._track = track = appender.new_track(self._worker)
            self._retire: Callable[[], None] = functools.partial(appender.retire, track)
            self._connection.link.when_collected(self, self._retire)
            self._appender = appender
        return appender, self._track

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
        appender, track = self._own_track()
        weight = math.nan if priority is None else real("priority", priority, high=MAX_PRIORITY)
        label = NO_VERSION if version is None else version_label(version)
        layout = appender.layout or appender.declare(Layout.of(step), timeout)
        appender.add(Addition(track, 1, layout.pack(step), weight, label), timeout)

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
        appender, track = self._own_track()
        label = NO_VERSION if version is None else version_label(version)
        layout = appender.layout
        if layout is None:  # steps that would be refused must not decide the layout
            (wanted := Layout.of(steps, has_time_axis=True)).pack_many(steps)
            layout = appender.declare(wanted, timeout)
        count, columns = layout.pack_many(steps)
        weights = (
            np.full(count, math.nan) if priorities is None else priorities_of(priorities, count)
        )
        if count:
            appender.add(Addition(track, count, columns, weights, np.full(count, label)), timeout)

    @operation
    def end(self, last: Any = None, *, terminated: bool) -> None:
        """End the episode. `last` has what follows the final action, such as `{"obs": final}`."""
        appender, track = self._own_track()
        if getattr(terminated, "shape", ()) not in ((), (1,)) or terminated not in (False, True):
            raise TypeError(f"terminated must be True or False, not {terminated!r}")
        if appender.layout is None:
            return
        ending = Ending.TERMINATED if terminated else Ending.TRUNCATED
        row: list[bytes] = []
        if last is not None:
            row, has_obs = appender.layout.pack_last(last)
            ending |= Ending.HAS_LAST | (Ending.HAS_LAST_OBS if has_obs else 0)
        appender.add(Addition(track, 0, row, ending=ending), None)

    @operation
    def close(self) -> None:
        """Stop writing. An open episode counts as truncated."""
        if self._appender is self._appenders.here:
            self._retire()
        self._is_closed = True

    def __enter__(self) -> "TrajectoryWriter":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a TrajectoryWriter cannot be pickled; open the buffer in that process")
