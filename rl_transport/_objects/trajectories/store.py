"""A learner's copy of the steps, in rings. The oldest rows are overwritten first."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_transport._objects.trajectories.chunks import (
    HAS_LAST,
    HAS_LAST_OBS,
    TRUNCATED,
    Chunk,
    Event,
)
from rl_transport._objects.trajectories.episodes import NOWHERE, Episodes, Joints
from rl_transport._objects.trajectories.fields import Field
from rl_transport._objects.trajectories.layout import Layout
from rl_transport._values.containers import Path

_FIRST_CAPACITY = 1024


class Frames:
    """A field that stays compressed. Each row refers to its block, and so keeps that alive."""

    def __init__(self, capacity: int) -> None:
        self.blocks: Any = np.full(capacity, None, object)
        self.places: Any = np.zeros((capacity, 3), np.uint8)
        """Where in its block each row lies, how many rows that has, and which of the store's
        `frame_fields` it was written as."""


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
        self.lacks: dict[tuple[int, ...], int] = {(): 0}
        """Numbers the sets of fields that last rows have lacked."""
        self._share = rank, world_size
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
        first = start % self.capacity
        at = np.arange(first, first + end - start)
        at[self.capacity - first :] -= self.capacity  # far quicker than a remainder
        return at

    def _make_room(self, rows: int, max_steps: int | None) -> None:
        """If the rings grow, that moves the rows."""
        needed, before = self.end - self.start + rows, self.capacity
        if needed <= before:
            return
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

    def widen(self, layout: Layout) -> None:
        """Take on a layout that holds the present one."""
        for number, (old, new) in enumerate(zip(self.layout.fields, layout.fields, strict=True)):
            if not new.rows_in_a_block:
                self.columns[number] = new.converted(self.columns[number], old)
        self.layout = layout

    def add(self, events: Sequence[Event], max_steps: int | None) -> None:
        """Arrays are filled once for many chunks, since most may be tiny."""
        for are_notes, alike in itertools.groupby(events, lambda event: event.chunk is None):
            if are_notes:
                for event in alike:
                    self.table.truncate(event.source or None, self.start)
            else:
                sources, keys, chunks = zip(*alike, strict=True)
                self._add_chunks(sources, keys, chunks, max_steps)

    def _add_chunks(
        self, sources: Any, keys: Any, chunks: Sequence[Chunk], max_steps: int | None
    ) -> None:
        counts = np.array([len(chunk.segments) for chunk in chunks])
        segments = np.concatenate([chunk.segments for chunk in chunks])
        lacks = [self.lacks.setdefault(chunk.lacks, len(self.lacks)) for chunk in chunks]
        sources, (writers, episodes, firsts, steps, endings) = (
            np.repeat(sources, counts),
            segments.T,
        )
        rows = steps + (endings & HAS_LAST != 0)
        first_rows, earlier_steps = rows.cumsum() - rows, steps.cumsum() - steps
        keys = np.repeat(keys - earlier_steps[counts.cumsum() - counts], counts) + earlier_steps
        rank, world_size = self._share
        if world_size > 1:  # another rank's segment only ends what its environment has open here
            is_foreign = (sources + writers + episodes) % world_size != rank
            steps[is_foreign], endings[is_foreign] = 0, TRUNCATED
        stored = range(self.start, self.end)
        joints = self.table.join(sources, segments, np.repeat(lacks, counts), stored)
        if count := int(joints.rows.sum()):
            self._make_room(count, max_steps)
            at, self.end = self.positions(self.end, self.end + count), self.end + count
            taken = self._link_rows(at, joints, first_rows, keys, firsts, steps)
            self._fill(at, taken, chunks)

    def _link_rows(self, at: Any, joints: Joints, *of_segments: Any) -> Any:
        """Give new rows their keys and neighbours. Returns which rows of their chunks they are."""
        has_rows = np.flatnonzero(joints.rows)
        counts, places, tails, rows, keys, firsts, steps = (
            values[has_rows] for values in (*joints, *of_segments)
        )
        ends, row = counts.cumsum(), np.arange(len(at))
        starts = ends - counts
        heads, finals = at[starts], at[ends - 1]
        self._put(self.keys, at, np.repeat(keys - starts, counts) + row)
        self.keys[finals] = keys + steps - 1
        self._put(self.episodes, at, np.repeat(places, counts))
        self._put(self.indices, at, np.repeat(firsts - starts, counts) + row)
        self._put(self.successors, at[:-1], at[1:])
        self._put(self.predecessors, at[1:], at[:-1])
        self.successors[finals] = self.predecessors[heads] = NOWHERE
        goes_on = tails >= self.start
        tails, heads = tails[goes_on] % self.capacity, heads[goes_on]
        self.successors[tails], self.predecessors[heads] = heads, tails
        return np.repeat(rows - starts, counts) + row

    @staticmethod
    def _put(ring: Any, at: Any, values: Any) -> None:
        """For consecutive positions, which are quicker to fill as two slices."""
        if len(at):
            fitting = len(ring) - at[0]
            ring[at[0] : at[0] + len(at)] = values[:fitting]
            ring[: max(0, len(at) - fitting)] = values[fitting:]

    def _fill(self, at: Any, taken: Any, chunks: Sequence[Chunk]) -> None:
        """`taken` counts rows through all the chunks."""
        is_all = len(at) == sum([len(chunk.versions) for chunk in chunks])

        def fill(ring: Any, parts: list[Any]) -> None:
            if is_all and at[0] <= at[-1]:
                np.concatenate(parts, out=ring[at[0] : at[-1] + 1])
            else:
                rows = np.concatenate(parts)
                self._put(ring, at, rows if is_all else rows[taken])

        fill(self.versions, [chunk.versions for chunk in chunks])
        fill(self.priorities, [chunk.priorities for chunk in chunks])
        for number, field in enumerate(self.layout.fields):
            if field.rows_in_a_block:
                self._fill_frames(number, at, taken, chunks)
            else:
                parts = [field.converted(c.columns[number], c.fields[number]) for c in chunks]
                fill(self.columns[number], parts)

    def _fill_frames(self, number: int, at: Any, taken: Any, chunks: Sequence[Chunk]) -> None:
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

    def has_last(self, episodes: Any, path: Path) -> Any:
        """For each episode, whether it has a last row that was given all the fields at `path`."""
        # Earlier releases noted nothing of a last row but whether it has all of "obs".
        flag = HAS_LAST_OBS if path[0] == "obs" else HAS_LAST
        has_all = self.table.endings[episodes] & flag != 0
        wanted = set(self.layout.below(path))
        if not all(is_whole := [wanted.isdisjoint(lacks) for lacks in self.lacks]):
            has_all &= np.array(is_whole)[self.table.lacks[episodes]]
        return has_all

    def sequels(self, episodes: Any) -> Any:
        """The position at which each one's environment goes on after it, or NOWHERE."""
        serials = self.table.sequels[episodes]
        return np.where(serials == NOWHERE, NOWHERE, serials % self.capacity)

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
        successors = self.successors[at]
        distances = successors - self.start % self.capacity
        distances[distances < 0] += self.capacity
        finals = at[(successors == NOWHERE) | (distances >= len(at))]
        episodes, successors = self.episodes[finals], self.successors[finals]
        self.table.first[episodes] = self.indices[finals] + 1
        are_over = (successors == NOWHERE) & (self.table.endings[episodes] != 0)
        self.table.free += episodes[are_over].tolist()
        heads = successors[successors != NOWHERE]
        self.predecessors[heads] = NOWHERE
        for column in self.columns:
            if isinstance(column, Frames):
                column.blocks[at] = None
        self.start = end
        return at, heads
