"""A learner's copy of the steps, in rings. The oldest rows are overwritten first."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_transport._objects.trajectories.chunks import Chunk, Ending, Event, Segment
from rl_transport._objects.trajectories.fields import Field
from rl_transport._objects.trajectories.layout import Layout

NOWHERE = -1
_FIRST_CAPACITY = 1024


class Frames:
    """A field that stays compressed. Each row refers to its block, and so keeps that alive."""

    def __init__(self, capacity: int) -> None:
        self.blocks: Any = np.full(capacity, None, object)
        self.places: Any = np.zeros((capacity, 3), np.uint8)
        """Where in its block each row lies, how many rows that has, and which of the store's
        `frame_fields` it was written as."""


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
    """The rows that a learner draws from, with the episodes that they belong to.

    Rows have serials, from `start` to `end`. A row's *position* is its serial in the ring.
    A row is a step, or what `end` was given. The latter has the key of the row before it.
    """

    def __init__(self, layout: Layout, rank: int, world_size: int) -> None:
        self.layout = layout
        self.start = self.end = 0
        self.table = Episodes()
        self.frame_fields: list[list[Field]] = [[] for _ in layout.fields]
        """For each frame, the forms that it has had. Blocks are widened when they are drawn."""
        self._share = rank, world_size
        self._open: dict[int, dict[int, _Open]] = {}
        """By the number of the writer's handle, and then of the writer."""
        self._allocate(_FIRST_CAPACITY)

    def _allocate(self, capacity: int) -> None:
        self.capacity = capacity
        self.keys: Any = np.zeros(capacity, np.int64)
        self.versions: Any = np.zeros(capacity, np.int64)
        self.priorities: Any = np.zeros(capacity, np.float64)
        self.episodes: Any = np.zeros(capacity, np.int32)
        self.indices: Any = np.zeros(capacity, np.int64)
        self.successors: Any = np.zeros(capacity, np.int32)
        self.predecessors: Any = np.zeros(capacity, np.int32)
        self.columns: list[Any] = [
            Frames(capacity)
            if field.rows_in_a_block
            else np.zeros((capacity, *field.shape), field.storage)
            for field in self.layout.fields
        ]

    def _rings(self) -> list[Any]:
        rings = [self.keys, self.versions, self.priorities, self.episodes, self.indices]
        rings += [self.successors, self.predecessors]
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
            for at in range(0, len(old), 2**16):  # in parts, to avoid a third copy
                ring[new[at : at + 2**16]] = source[old[at : at + 2**16]]
        moved[old] = new
        for links in (self.successors, self.predecessors):
            links[new] = moved[links[new]]
        return True

    def is_own(self, source: int, chunk: Chunk, segment: Segment) -> bool:
        rank, world_size = self._share
        return (source + chunk.writer + segment.episode) % world_size == rank

    def widen(self, layout: Layout) -> None:
        """Take on a layout that holds the present one."""
        for number, (old, new) in enumerate(zip(self.layout.fields, layout.fields, strict=True)):
            if not new.rows_in_a_block:
                self.columns[number] = new.converted(self.columns[number], old)
        self.layout = layout

    def add(self, events: Sequence[Event]) -> None:
        """There must be room. Arrays are filled once for all, since most chunks may be tiny."""
        chunks: list[Chunk] = []
        spans: list[tuple[int, ...]] = []
        start, chunk_row = self.end, 0
        for source, key, chunk in events:
            if chunk is None:
                self.truncate(source or None)
                continue
            row, count = chunk_row, len(spans)
            for segment in chunk.segments:
                if (joint := self._add_segment(source, chunk, segment)) and segment.rows:
                    spans.append((segment.rows, row, key, segment.steps, segment.first, *joint))
                row, key = row + segment.rows, key + segment.steps
            if len(spans) > count:
                chunks.append(chunk)
                chunk_row = row
        if spans:
            at = self.positions(start, self.end)
            self._fill(at, self._link_rows(at, spans), chunks)

    def _link_rows(self, at: Any, spans: list[tuple[int, ...]]) -> Any:
        """Give new rows their keys and neighbours. Returns which rows of their chunks they are."""
        counts, rows, keys, steps, firsts, places, tails = np.array(spans, np.int64).T
        ends, span = counts.cumsum(), np.repeat(np.arange(len(spans)), counts)
        heads, offset = at[ends - counts], np.arange(len(at)) - (ends - counts)[span]
        self.keys[at] = keys[span] + np.minimum(offset, steps[span] - 1)
        self.episodes[at], self.indices[at] = places[span], firsts[span] + offset
        self.successors[at[:-1]], self.predecessors[at[1:]] = at[1:], at[:-1]
        self.successors[at[ends - 1]] = self.predecessors[heads] = NOWHERE
        goes_on = tails >= self.start
        tails, heads = tails[goes_on] % self.capacity, heads[goes_on]
        self.successors[tails], self.predecessors[heads] = heads, tails
        return rows[span] + offset

    def _fill(self, at: Any, taken: Any, chunks: list[Chunk]) -> None:
        """`taken` counts rows through all the chunks."""
        self.versions[at] = np.concatenate([chunk.versions for chunk in chunks])[taken]
        self.priorities[at] = np.concatenate([chunk.priorities for chunk in chunks])[taken]
        for number, field in enumerate(self.layout.fields):
            if field.rows_in_a_block:
                self._fill_frames(number, at, taken, chunks)
                continue
            rows = np.concatenate(
                [field.converted(c.columns[number], c.fields[number]) for c in chunks]
            )
            self.columns[number][at] = rows if len(rows) == len(at) else rows[taken]

    def _fill_frames(self, number: int, at: Any, taken: Any, chunks: list[Chunk]) -> None:
        column, most = self.columns[number], self.layout.blocks[number]
        known = self.frame_fields[number]
        known += {chunk.fields[number] for chunk in chunks}.difference(known)
        forms = np.array([known.index(chunk.fields[number]) for chunk in chunks])
        sizes = np.array([len(chunk.versions) for chunk in chunks])
        counts = -(-sizes // most)
        owner = np.repeat(np.arange(len(chunks)), sizes)[taken]
        block, place = np.divmod(taken - (sizes.cumsum() - sizes)[owner], most)
        blocks = np.array([*itertools.chain(*(chunk.columns[number] for chunk in chunks))], object)
        column.blocks[at] = blocks[(counts.cumsum() - counts)[owner] + block]
        rows = np.minimum(most, sizes[owner] - block * most)
        column.places[at] = np.stack([place, rows, forms[owner]], 1)

    def _add_segment(self, source: int, chunk: Chunk, segment: Segment) -> tuple[int, int] | None:
        """If its rows are taken, returns its episode's place and the serial that they follow."""
        writers, table = self._open.setdefault(source, {}), self.table
        current = writers.pop(chunk.writer, None)
        goes_on = current and (current.episode, table.steps[current.place]) == segment[:2]
        if current is not None and not goes_on:  # a chunk was lost in between
            self._end(current, Ending.TRUNCATED)
            current = None
        if not self.is_own(source, chunk, segment) or not (current or segment.steps):
            return None
        current = current or _Open(segment.episode, table.new(segment.first))
        joint = current.place, current.tail
        if rows := segment.rows:
            self.end += rows
            current.tail = self.end - 1
            table.steps[current.place] = segment.first + segment.steps
        if segment.ending:
            self._end(current, segment.ending)
        else:
            writers[chunk.writer] = current
        return joint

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
