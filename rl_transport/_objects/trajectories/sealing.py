"""Turning what writers have added into chunks."""

import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_transport._objects.trajectories.chunks import (
    NO_VERSION,
    Chunk,
    Ending,
    Segment,
    encode_chunk,
)
from rl_transport._objects.trajectories.layout import Layout
from rl_transport._payload.entry import Entry
from rl_transport._payload.record import NO_LABELS
from rl_transport._values.codec import Frame


@dataclass(slots=True, eq=False)
class ChunkEntry(Entry):
    """A chunk of steps on its way into the log."""

    steps: int
    source: int
    """The number that the server has given to the handle that wrote it."""
    top_priority: float
    has_default_priority: bool
    numbers: list[range]
    """Of its steps, as errors list them."""
    is_restored: bool

    def arguments(self) -> tuple[bytes, ...]:
        flags = (b"1" if flag else b"" for flag in (self.has_default_priority, self.is_restored))
        return b"%d" % self.steps, b"%d" % self.source, b"%r" % self.top_priority, *flags


class Track:
    """Where one writer is in its episodes. Only the sending thread moves it on."""

    def __init__(self, number: int, worker: int | None, is_restored: bool) -> None:
        self.number, self.worker = number, worker
        self.is_restored = is_restored
        """Whether its steps come from a snapshot. Those are not paced."""
        self.episode = self.index = 0
        self.is_retired = False
        self.last_addition = 0
        """Its writer's latest addition is confirmed once the sender has finished this many."""


@dataclass(slots=True, eq=False)
class Addition:
    """Steps, or an ending with its last row if it has one."""

    track: Track
    layout: Layout
    """The one that packed its columns."""
    steps: int
    columns: Sequence[Any]
    priorities: Any = math.nan
    """One number for a single step, and an array for several. So is `versions`."""
    versions: Any = NO_VERSION
    ending: int = 0
    author: "weakref.ref[Any] | None" = None
    """The thread or task to tell if it is lost. One that has ended need not be kept for that."""


class _Draft:
    """A chunk in the making."""

    def __init__(self, track: Track, layout: Layout) -> None:
        self.layout = layout
        self.steps = 0
        self.numbers: list[range] = []
        self._track = track
        self._rows: list[Sequence[Any]] = []
        self._priorities: list[float] = []
        self._versions: list[int] = []
        self._segments: list[Segment] = []
        self._first = track.index

    def add_steps(self, addition: Addition, start: int, count: int, number: int) -> None:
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
        self.numbers.append(range(number + start, number + start + count))
        self.steps += count
        self._track.index += count

    def end(self, addition: Addition) -> None:
        track = self._track
        if not track.index:  # an episode without steps is none
            return
        if addition.ending & Ending.HAS_LAST:
            self._rows.append(addition.columns)
            self._priorities.append(math.nan)
            self._versions.append(NO_VERSION)
        self._close_segment(addition.ending)
        track.episode, track.index, self._first = track.episode + 1, 0, 0

    def _close_segment(self, ending: int) -> None:
        steps = self._track.index - self._first
        if steps or ending:
            self._segments.append(Segment(self._track.episode, self._first, steps, int(ending)))

    def sealed(self, source: int) -> Iterator[ChunkEntry]:
        self._close_segment(Ending.OPEN)
        if not self._segments:
            return
        track, fields = self._track, self.layout.fields
        columns = [b"".join([row[field] for row in self._rows]) for field in range(len(fields))]
        numbers = np.array(self._priorities, np.float64), np.array(self._versions, np.int64)
        chunk = Chunk(track.number, track.worker, self._segments, *numbers, columns, fields)
        given = float(np.fmax.reduce(chunk.priorities, initial=-1.0))
        has_default = self.steps and math.isnan(self._priorities[0])
        frame = Frame.of(encode_chunk(self.layout, chunk))
        yield ChunkEntry(
            frame,
            NO_LABELS,
            self.steps,
            source,
            given,
            bool(has_default),
            self.numbers,
            track.is_restored,
        )


def entries_of(
    additions: list[Addition], source: int, number: int, most_steps: int
) -> Iterator[ChunkEntry]:
    """One for each chunk. Steps are numbered among the handle's, going on from `number`."""
    drafts: dict[Track, _Draft] = {}
    for addition in additions:
        track, layout, steps, start = addition.track, addition.layout, addition.steps, 0
        draft = drafts.get(track) or drafts.setdefault(track, _Draft(track, layout))
        if draft.layout is not layout:
            yield from draft.sealed(source)
            draft = drafts[track] = _Draft(track, layout)
        while start < steps:
            if draft.steps == most_steps:
                yield from draft.sealed(source)
                draft = drafts[track] = _Draft(track, layout)
            count = min(steps - start, most_steps - draft.steps)
            draft.add_steps(addition, start, count, number)
            start += count
        number += steps
        if addition.ending:
            draft.end(addition)
    for draft in drafts.values():
        yield from draft.sealed(source)
