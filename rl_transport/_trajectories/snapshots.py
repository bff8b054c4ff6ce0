"""For archives: all that a buffer holds as stretches of episodes, and putting those back."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rl_transport._operations import operation
from rl_transport._run.handle import connection_of
from rl_transport._run.waiting import Wait
from rl_transport._trajectories.buffer import TrajectoryBuffer
from rl_transport._trajectories.chunks import Ending, whole_column
from rl_transport._trajectories.layout import Layout
from rl_transport._trajectories.log import Event, Log
from rl_transport._trajectories.priorities import Priorities, merged
from rl_transport._trajectories.sealing import Addition, Track


class Stretch(NamedTuple):
    """Consecutive rows of one episode. Those of several episodes come in the order of the log.

    The rows are `steps` steps and, if `ending` has HAS_LAST, one more. A stretch may have no rows,
    and only end its episode. An episode that gets no ending counts as truncated.
    """

    episode: int
    first: int
    """The index of its first row in the episode. It is over 0 at first if steps were evicted."""
    steps: int
    ending: Ending
    worker: int | None
    columns: list[Any]
    """An array for each of the layout's fields, in the field's `storage` dtype."""
    priorities: Any
    versions: Any


class Scan:
    """What is stored when it is made, less what is evicted before its turn. It keeps no copy."""

    @operation
    def __init__(self, buffer: TrajectoryBuffer) -> None:
        buffer.flush()
        self._connection = connection = connection_of(buffer)
        self._log = Log(connection)
        self._first_page = page = self._log.next_page(Wait(None))
        self._updates = merged(list(Priorities(connection).news(page.pages)))
        self.layout: Layout | None = self._log.layout
        """None if nothing was ever appended. `Layout(layout.encoded)` makes it again."""
        self.settings = self._log.settings

    @operation
    def stretches(self) -> Iterator[Stretch]:
        page, end = self._first_page, self._first_page.end
        open_episodes: dict[tuple[int, int], tuple[int, int, int]] = {}
        count = 0
        while page.status == b"ok":
            for event in self._log.events(page, Wait(None)):
                if event.chunk is None:
                    continue
                if event.first_key > end or (
                    event.first_key == end and event.chunk.segments[0].steps
                ):
                    return
                writer = event.source, event.chunk.writer
                for stretch in self._cut(event, page.floor):
                    episode, index, number = open_episodes.pop(writer, (-1, -1, 0))
                    if (episode, index) != stretch[:2]:
                        if not stretch.steps:
                            continue
                        number, count = count, count + 1
                    if not stretch.ending:
                        open_episodes[writer] = (
                            stretch.episode,
                            stretch.first + stretch.steps,
                            number,
                        )
                    yield stretch._replace(episode=number)
            if not page.has_more:
                return
            page = self._log.next_page(Wait(None))

    def _cut(self, event: Event, floor: int) -> Iterator[Stretch]:
        chunk, key, row = event.chunk, event.first_key, 0
        assert chunk is not None and self.layout is not None
        columns = [
            whole_column(field, column, len(chunk.versions)) if field.rows_in_a_block else column
            for field, column in zip(self.layout.fields, chunk.columns, strict=True)
        ]
        for segment in chunk.segments:
            evicted = min(segment.steps, max(0, floor - key))
            rows = slice(row + evicted, row + segment.rows)
            priorities = chunk.priorities[rows].copy()
            low, high = np.searchsorted(self._updates["key"], [key + evicted, key + segment.steps])
            changed = self._updates[low:high]
            priorities[changed["key"] - key - evicted] = changed["priority"]
            place = segment.episode, segment.first + evicted, segment.steps - evicted
            content = [column[rows] for column in columns], priorities, chunk.versions[rows]
            yield Stretch(*place, Ending(segment.ending), chunk.worker, *content)
            key, row = key + segment.steps, row + segment.rows


class Restorer:
    """Adds stretches to a buffer. `close` truncates what is open, and confirms all."""

    @operation
    def __init__(self, buffer: TrajectoryBuffer, layout: Layout, timeout: float | None) -> None:
        self._buffer, self._timeout = buffer, timeout
        self._appender = appender = buffer._appender.here
        own = appender.layout or appender.declare(layout, timeout)
        ours, theirs = ({f.path: f[1:4] for f in each.fields} for each in (own, layout))
        for field in (*own.fields, *layout.fields):
            if ours.get(field.path) != theirs.get(field.path):
                raise ValueError(f"{field.shown()} differs between the snapshot and the buffer")
        self._order = [list(theirs).index(path) for path in ours]
        self._open: dict[int, Track] = {}
        self._idle: dict[int | None, list[Track]] = {}

    @operation
    def write(self, stretch: Stretch) -> None:
        appender, steps = self._appender, stretch.steps
        idle = self._idle.setdefault(stretch.worker, [])
        track = self._open.pop(stretch.episode, None)
        if track is None and stretch.first:  # its first rows must not pass for a beginning
            track = appender.new_track(stretch.worker)
            track.index = stretch.first
        track = track or (idle.pop() if idle else appender.new_track(stretch.worker))
        columns = [stretch.columns[number] for number in self._order]
        self._open[stretch.episode] = track
        if steps:
            numbers = np.asarray(stretch.priorities[:steps]), np.asarray(stretch.versions[:steps])
            rows = [column[:steps].tobytes() for column in columns]
            appender.add(Addition(track, steps, rows, *numbers), self._timeout)
        if stretch.ending:
            last = [column[steps:].tobytes() for column in columns]
            appender.add(Addition(track, 0, last, ending=stretch.ending), self._timeout)
            idle.append(self._open.pop(stretch.episode))

    @operation
    def close(self) -> None:
        for track in [*self._open.values(), *(t for idle in self._idle.values() for t in idle)]:
            self._appender.retire(track)
        self._open, self._idle = {}, {}
        self._buffer.flush(self._timeout)
