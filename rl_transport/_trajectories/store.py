"""A learner's copy of the steps, in rings. The oldest rows are overwritten first."""

import dataclasses
from typing import Any

import numpy as np

from rl_transport._trajectories.chunks import Chunk, Ending, Segment
from rl_transport._trajectories.layout import Layout

NOWHERE = -1
_FIRST_CAPACITY = 1024
_ROW_TYPES = {
    "keys": np.int64,
    "versions": np.int64,
    "priorities": np.float64,
    "episodes": np.int32,
    "indices": np.int64,
    "successors": np.int32,
    "predecessors": np.int32,
}


class Frames:
    """A field that stays compressed. Each row refers to its block, and so keeps that alive."""

    def __init__(self, capacity: int) -> None:
        self.blocks: Any = np.full(capacity, None, object)
        self.places: Any = np.zeros((capacity, 2), np.uint8)
        """Where in its block each row lies, and how many rows that has."""


class Episodes:
    """A table of the episodes that have rows here, or are open. Places in it are reused."""

    def __init__(self) -> None:
        self.steps: Any = np.zeros(0, np.int64)
        """How many it has so far, counted from its true beginning."""
        self.first: Any = np.zeros(0, np.int64)
        """The index of its first row that is here."""
        self.endings: Any = np.zeros(0, np.uint8)
        self.free: list[int] = []

    def new(self, first: int) -> int:
        if not self.free:
            size = len(self.steps)
            for name in ("steps", "first", "endings"):
                setattr(self, name, np.pad(getattr(self, name), (0, max(64, size // 2))))
            self.free += range(len(self.steps) - 1, size - 1, -1)
        place = self.free.pop()
        self.steps[place] = self.first[place] = first
        self.endings[place] = Ending.OPEN
        return place


@dataclasses.dataclass(slots=True)
class _Open:
    """The episode that a writer is in."""

    episode: int
    place: int
    tail: int = NOWHERE
    """The serial of its latest row."""


class Store:
    """Rows have serials, from `start` to `end`. A row's *position* is its serial in the ring.

    A row is a step, or what `end` was given. The latter has the key of the row before it.
    """

    keys: Any
    versions: Any
    priorities: Any
    episodes: Any
    indices: Any
    successors: Any
    predecessors: Any

    def __init__(self, layout: Layout, rank: int, world_size: int) -> None:
        self.layout = layout
        self.start = self.end = self.capacity = 0
        self.table = Episodes()
        self.columns: list[Any] = []
        self._share = rank, world_size
        self._open: dict[int, dict[int, _Open]] = {}
        """By the number of the writer's handle, and then of the writer."""
        self._allocate(_FIRST_CAPACITY)

    def _allocate(self, capacity: int) -> None:
        self.capacity = capacity
        for name, dtype in _ROW_TYPES.items():
            setattr(self, name, np.zeros(capacity, dtype))
        self.columns = [
            Frames(capacity)
            if field.rows_in_a_block
            else np.zeros((capacity, *field.shape), field.storage)
            for field in self.layout.fields
        ]

    def _rings(self) -> list[Any]:
        rings = [getattr(self, name) for name in _ROW_TYPES]
        for column in self.columns:
            rings += [column.blocks, column.places] if isinstance(column, Frames) else [column]
        return rings

    def positions(self, start: int, end: int) -> Any:
        return np.arange(start, end) % self.capacity

    def make_room(self, rows: int, max_steps: int | None) -> bool:
        """Returns whether the rings have grown, which moves the rows."""
        needed, before = self.end - self.start + rows, self.capacity
        if needed <= before:
            return False
        share = (max_steps or 2**62) // self._share[1]
        capacity = max(needed, min(4 * before, share + share // 16), before + before // 8)
        old, rings = self.positions(self.start, self.end), self._rings()
        self._allocate(capacity)
        new, moved = self.positions(self.start, self.end), np.full(before + 1, NOWHERE, np.int32)
        for ring in self._rings():
            source = rings.pop(0)
            for at in range(0, len(old), 2**16):  # in parts, for want of a third copy
                ring[new[at : at + 2**16]] = source[old[at : at + 2**16]]
        moved[old] = new
        for links in (self.successors, self.predecessors):
            links[new] = moved[links[new]]
        return True

    def is_own(self, source: int, chunk: Chunk, segment: Segment) -> bool:
        rank, world_size = self._share
        return (source + chunk.writer + segment.episode) % world_size == rank

    def add(self, source: int, first_key: int, chunk: Chunk) -> None:
        """Its priorities must be numbers by now, and there must be room."""
        rows: list[Any] = []
        keys: list[Any] = []
        row, key, start = 0, first_key, self.end
        for segment in chunk.segments:
            if self._add_segment(source, chunk, segment):
                rows.append(own := np.arange(row, row + segment.rows))
                keys.append(np.minimum(own + (key - row), key + segment.steps - 1))
            row, key = row + segment.rows, key + segment.steps
        if self.end == start:
            return
        at, taken = self.positions(start, self.end), np.concatenate(rows)
        self.keys[at] = np.concatenate(keys)
        self.versions[at], self.priorities[at] = chunk.versions[taken], chunk.priorities[taken]
        for field, column, new in zip(self.layout.fields, self.columns, chunk.columns, strict=True):
            if most := field.rows_in_a_block:
                blocks, places = np.divmod(taken, most)
                column.blocks[at] = np.array(new, object)[blocks]
                column.places[at, 0] = places
                column.places[at, 1] = np.minimum(most, row - blocks * most)
            else:
                column[at] = new[taken]

    def _add_segment(self, source: int, chunk: Chunk, segment: Segment) -> bool:
        """Returns whether its rows are taken."""
        writers, table = self._open.setdefault(source, {}), self.table
        current = writers.pop(chunk.writer, None)
        goes_on = current and (current.episode, table.steps[current.place]) == segment[:2]
        if current is not None and not goes_on:  # a chunk was lost in between
            self._end(current, Ending.TRUNCATED)
            current = None
        if not self.is_own(source, chunk, segment) or not (current or segment.steps):
            return False
        current = current or _Open(segment.episode, table.new(segment.first))
        if segment.rows:
            at = self.positions(self.end, self.end + segment.rows)
            tail = current.tail % self.capacity if current.tail >= self.start else NOWHERE
            self.episodes[at] = current.place
            self.indices[at] = np.arange(segment.first, segment.first + segment.rows)
            self.successors[at[:-1]], self.successors[at[-1]] = at[1:], NOWHERE
            self.predecessors[at[1:]], self.predecessors[at[0]] = at[:-1], tail
            if tail != NOWHERE:
                self.successors[tail] = at[0]
            self.end += segment.rows
            current.tail = self.end - 1
            table.steps[current.place] += segment.steps
        if segment.ending:
            self._end(current, segment.ending)
        else:
            writers[chunk.writer] = current
        return True

    def _end(self, episode: _Open, ending: int) -> None:
        self.table.endings[episode.place] = ending
        if episode.tail < self.start:
            self.table.free.append(episode.place)

    def truncate(self, source: int | None) -> None:
        """End the open episodes of a handle that has left, or with None of all."""
        for each in list(self._open) if source is None else [source]:
            for episode in self._open.pop(each, {}).values():
                self._end(episode, Ending.TRUNCATED)

    def serials_of(self, keys: Any) -> Any:
        """For each key, the serial of the first row that has it or a later one."""
        first, count = self.start % self.capacity, self.end - self.start
        older = self.keys[first : first + count]
        newer = self.keys[: count - len(older)]
        return self.start + np.searchsorted(older, keys) + np.searchsorted(newer, keys)

    def find(self, keys: Any) -> tuple[Any, Any]:
        """Which of these steps are here, and the positions of those."""
        serials = self.serials_of(keys)
        at = serials % self.capacity
        is_here = (serials < self.end) & (self.keys[at] == keys)
        is_here[is_here] = self.indices[at[is_here]] < self.table.steps[self.episodes[at[is_here]]]
        return is_here, at[is_here]

    def evict(self, floor: int) -> tuple[Any, Any]:
        """Drop the rows with lower keys. Returns them, and their successors that stay."""
        end = int(self.serials_of(floor))
        at = self.positions(self.start, end)
        episodes, successors = self.episodes[at], self.successors[at]
        np.maximum.at(self.table.first, episodes, self.indices[at] + 1)
        are_over = (successors == NOWHERE) & (self.table.endings[episodes] != Ending.OPEN)
        self.table.free += episodes[are_over].tolist()
        heads = successors[successors != NOWHERE]
        heads = heads[(heads - self.start) % self.capacity >= len(at)]
        self.predecessors[heads] = NOWHERE
        for column in self.columns:
            if isinstance(column, Frames):
                column.blocks[at] = None
        self.start = end
        return at, heads
