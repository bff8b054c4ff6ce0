"""For archives: all that a buffer holds as stretches of episodes, and putting those back."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rl_transport._base.errors import Gone, TransportError, Unavailable
from rl_transport._base.operations import limit_time, operation
from rl_transport._objects.trajectories import scripts
from rl_transport._objects.trajectories.additions import Addition, Track
from rl_transport._objects.trajectories.buffer import TrajectoryBuffer
from rl_transport._objects.trajectories.chunks import HAS_LAST, Ending, Event, whole_column
from rl_transport._objects.trajectories.layout import Layout
from rl_transport._objects.trajectories.log import Log, place_of
from rl_transport._objects.trajectories.priorities import Priorities, merged
from rl_transport._objects.trajectories.replies import LogPage
from rl_transport._run.handle import client_of

_MOST_OVERTAKINGS = 8
"""How often eviction may get ahead of a scan before the scan gives up."""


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
    environment: int
    """Episodes with the same number followed each other, with nothing missing in between."""
    lacks: tuple[int, ...]
    """The numbers of the fields that its last row was not given."""


class Scan:
    """All that the buffer held at one moment, or else an error. It keeps no copy.

    That moment is when it is made. If steps are evicted before their turn, it reads on to a later
    moment, at which the buffer had dropped those steps too.
    """

    @operation
    def __init__(self, buffer: TrajectoryBuffer) -> None:
        buffer.flush()
        self._client = client = client_of(buffer)
        self._log, self._priorities = Log(client), Priorities(client)
        self._first_page = self._log.next_page()
        self._updates = merged([])
        self.layout: Layout | None = self._log.layout
        """None if nothing was ever appended. `Layout(layout.encoded)` makes it again."""
        self.settings = self._log.settings

    @operation
    def stretches(self) -> Iterator[Stretch]:
        expected: dict[tuple[int, int], tuple[int, int, int, int]] = {}
        """For each writer's environment, the episode and index that come next, and the numbers that
        the stretches give to its latest episode and to the environment."""
        episodes, environments = itertools.count(), itertools.count()
        for event in self._events():
            if event.chunk is None:
                continue
            for stretch in self._cut(event, self._first_page.floor):
                writer = event.source, stretch.environment
                episode, index, number, environment = expected.pop(writer, (-1, -1, 0, 0))
                follows = (episode, index) == stretch[:2]
                if not (follows and index):
                    if not stretch.steps:
                        continue
                    number = next(episodes)
                    environment = environment if follows else next(environments)
                episode, index = stretch.episode, stretch.first + stretch.steps
                place = (episode + 1, 0) if stretch.ending else (episode, index)
                expected[writer] = *place, number, environment
                yield stretch._replace(episode=number, environment=environment)

    def _events(self) -> Iterator[Event]:
        page = moment = self._first_page
        overtakings = 0
        while True:
            events = self._log.events(page)
            # The page's payloads are read first, since they are the next to be evicted.
            first = list(itertools.islice(events, 1))
            if page is moment:
                self._read_priorities(page)
            for event in itertools.chain(first, events):
                is_whole = self._log.missed <= moment.floor
                if is_whole and place_of(self._log.cursor) >= place_of(moment.last):
                    return
                yield event
            is_whole = self._log.missed <= moment.floor
            if is_whole and not page.has_more:
                return
            page = self._next_page()
            if not is_whole:
                moment, overtakings = page, overtakings + 1
            if overtakings > _MOST_OVERTAKINGS:
                raise Gone(
                    f"{self._client.title} evicts its steps faster than this process reads "
                    "them. Save it nearer to the server, or while its writers pause"
                )

    def _next_page(self) -> LogPage:
        page, title = self._log.next_page(), self._client.title
        if page.status != b"ok":
            raise Unavailable(f"the server has lost steps of {title} while they were being read")
        if page.cleared != self._first_page.cleared:
            raise Gone(f"{title} was cleared while it was being read")
        return page

    def _read_priorities(self, page: LogPage) -> None:
        self._priorities.note(page.updates, page.pages)
        updates = [self._updates]
        while pages := self._priorities.unread(range(page.floor, page.end)):
            updates.append(self._priorities.read(pages))
        self._updates = merged(updates)

    def _cut(self, event: Event, floor: int) -> Iterator[Stretch]:
        chunk, key, row = event.chunk, event.first_key, 0
        assert chunk is not None
        layout = self.layout
        if layout is None or (self._log.layout is not layout and not layout.holds(chunk.fields)):
            raise Gone(f"the fields of {self._client.title} changed while it was being read")
        rows_in_all = len(chunk.versions)
        columns = [
            field.converted(whole_column(its, column, rows_in_all) if is_frame else column, its)
            for field, is_frame, its, column in zip(
                layout.fields, layout.blocks, chunk.fields, chunk.columns, strict=True
            )
        ]
        priorities, segments = chunk.priorities.copy(), chunk.segments
        is_step = np.ones(rows_in_all, bool)
        has_last = segments[:, 4] & HAS_LAST != 0
        is_step[(segments[:, 3] + has_last).cumsum()[has_last] - 1] = False
        low, high = np.searchsorted(self._updates["key"], [key, key + chunk.steps])
        changed = self._updates[low:high]
        priorities[np.flatnonzero(is_step)[changed["key"] - key]] = changed["priority"]
        for writer, episode, first, steps, ending in segments.tolist():
            evicted, end = min(steps, max(0, floor - key)), row + steps + bool(ending & HAS_LAST)
            rows = slice(row + evicted, end)
            place = episode, first + evicted, steps - evicted, Ending(ending)
            content = [column[rows] for column in columns], priorities[rows], chunk.versions[rows]
            lacks = chunk.lacks if ending & HAS_LAST else ()
            yield Stretch(*place, chunk.worker, *content, writer, lacks)
            key, row = key + steps, end


@contextlib.contextmanager
def keeping_all(buffer: TrajectoryBuffer, saved_limit: int | None) -> Iterator[None]:
    """An empty buffer takes a whole snapshot, unless it was given a smaller `max_bytes`.

    The same steps may count for more bytes than when they were saved, and a server's share may
    be smaller than the one that they came from.
    """
    client = client_of(buffer)
    found = client.inspect()
    limit = found.settings["max_bytes"]
    is_smaller = limit is not None and (saved_limit is None or limit < saved_limit)
    try:
        client.call(scripts.LOADING, has_begun=int(not (found.stats["items"] or is_smaller)))
        yield
    except BaseException:
        with contextlib.suppress(TransportError), client.briefly():  # the first error says more
            client.call(scripts.LOADING, has_begun=0)
        raise
    client.call(scripts.LOADING, has_begun=0)


class Restorer:
    """Adds stretches to a buffer. `close` truncates what is open, and confirms all."""

    @operation
    def __init__(self, buffer: TrajectoryBuffer, layout: Layout, timeout: float | None) -> None:
        limit_time(timeout)
        self._buffer, self._timeout = buffer, timeout
        self._appender = appender = buffer._appender.here
        own = appender.layout or appender.declare(layout)
        self._layout = own = appender.widen_for(own, layout, "the snapshot")
        theirs = {field.path: (number, field) for number, field in enumerate(layout.fields)}
        self._sources = [(field, *theirs[field.path]) for field in own.fields]
        self._tracks: list[Track] = []
        self._open: dict[int, Track] = {}
        """By episode."""
        self._idle: dict[int, Track] = {}
        """By environment."""

    @operation
    def write(self, stretch: Stretch) -> None:
        limit_time(self._timeout)
        appender, steps = self._appender, stretch.steps
        track = self._open.pop(stretch.episode, None)
        if track is None and not stretch.first:
            track = self._idle.pop(stretch.environment, None)
        if track is None:
            track = appender.numbered(Track(stretch.worker, is_restored=True))
            track.index = stretch.first  # its first rows must not pass for a beginning
            self._tracks.append(track)
        self._open[stretch.episode] = track
        columns = [own.converted(stretch.columns[n], its) for own, n, its in self._sources]
        if steps:
            numbers = np.asarray(stretch.priorities[:steps]), np.asarray(stretch.versions[:steps])
            rows = [column[:steps].tobytes() for column in columns]
            appender.add(Addition(track, self._layout, steps, rows, *numbers))
        if stretch.ending:
            last = [column[steps:].tobytes() for column in columns]
            ending = Addition(track, self._layout, 0, last, ending=stretch.ending)
            if stretch.ending & HAS_LAST:
                theirs = (number for _, number, _ in self._sources)
                ending.lacks = tuple(n for n, its in enumerate(theirs) if its in stretch.lacks)
            appender.add(ending)
            self._idle[stretch.environment] = self._open.pop(stretch.episode)

    @operation
    def close(self) -> None:
        for track in self._tracks:
            self._appender.retire(track)
        self._tracks, self._open, self._idle = [], {}, {}
        self._buffer.flush(self._timeout)
