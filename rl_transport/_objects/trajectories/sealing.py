"""Turning what writers have added into chunks."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rl_transport._objects.trajectories.additions import (
    Addition,
    ChunkEntry,
    Track,
    VectorTrack,
)
from rl_transport._objects.trajectories.chunks import HAS_LAST, NO_VERSION, Chunk
from rl_transport._objects.trajectories.layout import Layout
from rl_transport._objects.trajectories.vector_sealing import VectorDraft


class _Draft:
    """The chunks in the making of a writer of one environment."""

    def __init__(self, track: Track, layout: Layout, source: int, most_steps: int) -> None:
        self.layout = layout
        self.lacks: tuple[int, ...] | None = None
        self._track, self._source, self._most_steps = track, source, most_steps
        self._full: list[ChunkEntry] = []
        self._begin_chunk()

    def _begin_chunk(self) -> None:
        self._steps = 0
        self._numbers: list[range] = []
        self._rows: list[Sequence[Any]] = []
        self._priorities: list[float] = []
        self._versions: list[int] = []
        self._segments: list[tuple[int, ...]] = []
        self._first = self._track.index

    def add(self, addition: Addition, number: int) -> None:
        start = 0
        while start < addition.steps:
            if self._steps == self._most_steps:
                self._seal_chunk()
            count = min(addition.steps - start, self._most_steps - self._steps)
            self._add_steps(addition, start, count, number)
            start += count
        if addition.ending:
            self._end(addition)

    def _add_steps(self, addition: Addition, start: int, count: int, number: int) -> None:
        columns, priorities, versions = addition.columns, addition.priorities, addition.versions
        if isinstance(priorities, np.ndarray):
            views = [(memoryview(column), len(column) // addition.steps) for column in columns]
            columns = [view[start * size : (start + count) * size] for view, size in views]
            self._priorities += priorities[start : start + count].tolist()
            self._versions += versions[start : start + count].tolist()
        else:
            self._priorities.append(priorities)
            self._versions.append(versions)
        self._rows.append(columns)
        self._numbers.append(range(number + start, number + start + count))
        self._steps += count
        self._track.index += count

    def _end(self, addition: Addition) -> None:
        track = self._track
        if not track.index:  # an episode without steps is none
            return
        if addition.ending & HAS_LAST:
            self._rows.append(addition.columns)
            self._priorities.append(math.nan)
            self._versions.append(NO_VERSION)
        self._close_segment(int(addition.ending))
        track.episode, track.index, self._first = track.episode + 1, 0, 0

    def _close_segment(self, ending: int) -> None:
        track, steps = self._track, self._track.index - self._first
        if steps or ending:
            self._segments.append((track.number, track.episode, self._first, steps, ending))

    def _seal_chunk(self) -> None:
        self._close_segment(0)
        if self._segments:
            track, layout, fields = self._track, self.layout, self.layout.fields
            columns = [b"".join([row[n] for row in self._rows]) for n in range(len(fields))]
            numbers = np.array(self._priorities, np.float64), np.array(self._versions, np.int64)
            segments = np.array(self._segments, np.int64)
            chunk = Chunk(track.worker, segments, *numbers, columns, fields, self.lacks or ())
            self._full.append(ChunkEntry.of(chunk, layout, track, self._source, self._numbers))
        self._begin_chunk()

    def sealed(self) -> Iterator[ChunkEntry]:
        self._seal_chunk()
        return iter(self._full)


def entries_of(
    additions: list[Addition],
    source: int,
    number: int,
    most_steps: Callable[[Track], int],
    most_together: float = math.inf,
) -> Iterator[ChunkEntry]:
    """One for each chunk. Steps are numbered among the handle's, going on from `number`."""
    drafts: dict[Track, _Draft | VectorDraft] = {}
    first = number
    for addition in additions:
        if addition.steps and number - first >= most_together:
            for each in drafts.values():
                yield from each.sealed()
            drafts, first = {}, number
        track, layout, lacks = addition.track, addition.layout, addition.lacks
        draft = drafts.get(track)
        is_unlike = draft and lacks is not None and draft.lacks not in (None, lacks)
        if draft is None or draft.layout is not layout or is_unlike:
            if draft is not None:
                yield from draft.sealed()
            draft = drafts[track] = (
                VectorDraft(track, layout, source, most_steps(track))
                if isinstance(track, VectorTrack)
                else _Draft(track, layout, source, most_steps(track))
            )
        if lacks is not None:
            draft.lacks = lacks
        draft.add(addition, number)
        number += addition.steps
    for draft in drafts.values():
        yield from draft.sealed()
