"""What writers hand to their sender, and the entries that it makes of that."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_transport._objects.trajectories.chunks import NO_VERSION, Chunk, encode_chunk
from rl_transport._objects.trajectories.layout import Layout
from rl_transport._payload.entry import Entry
from rl_transport._payload.record import NO_LABELS


class Track:
    """Where one writer is in its episodes. Only the sending thread moves it on."""

    size = 1
    """How many environments it writes. They have consecutive numbers, from `number` on."""

    def __init__(self, worker: int | None, *, is_restored: bool = False) -> None:
        self.number, self.worker = 0, worker
        self.is_restored = is_restored
        """Whether its steps come from a snapshot. Those are not paced."""
        self.episode = self.index = 0
        self.is_retired = False
        self.last_addition = 0
        """Its writer's latest addition is confirmed once the sender has finished this many."""


class VectorTrack(Track):
    """Where each environment of a vector writer is in its episodes."""

    def __init__(self, worker: int | None, size: int, resets_next_step: bool) -> None:
        super().__init__(worker)
        self.size, self.resets_next_step = size, resets_next_step
        self.episodes: Any = np.zeros(size, np.int64)
        self.indices: Any = np.zeros(size, np.int64)
        self.awaited_endings: Any = np.zeros(size, np.uint8)
        """Of the episodes that are over, and whose last observation is to come in the next row."""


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
    lacks: tuple[int, ...] | None = None
    """If it has last rows, the numbers of the fields that those were not given."""
    author: "weakref.ref[Any] | None" = None
    """The thread or task to tell if it is lost. One that has ended need not be kept for that."""


@dataclass(slots=True, eq=False)
class Block(Addition):
    """Rows of all the environments of a vector writer, one moment after the other.

    `steps` also counts the rows that turn out to be resets, since only the sender knows which those
    are. `priorities` is an array or None, and `versions` is one number.
    """

    endings: Any = None
    """For each moment and environment."""
    last: Sequence[bytes] = ()
    """Columns with a row for each of the endings that has HAS_LAST."""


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

    @classmethod
    def of(
        cls, chunk: Chunk, layout: Layout, track: Track, source: int, numbers: list[range]
    ) -> "ChunkEntry":
        frame, steps = encode_chunk(layout, chunk), chunk.steps
        top = float(np.fmax.reduce(chunk.priorities, initial=-1.0))
        has_default = bool(steps and math.isnan(chunk.priorities[0]))
        return cls(frame, NO_LABELS, steps, source, top, has_default, numbers, track.is_restored)

    def arguments(self) -> tuple[bytes, ...]:
        flags = (b"1" if flag else b"" for flag in (self.has_default_priority, self.is_restored))
        return b"%d" % self.steps, b"%d" % self.source, b"%r" % self.top_priority, *flags
