"""Turning a vector writer's blocks into chunks, with no work in Python for each environment.

A chunk has one environment's rows after another's. So it holds what single writers would have sent
in turn, and a frame lies beside the one that it differs least from.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rl_transport._objects.trajectories.additions import Addition, Block, ChunkEntry, VectorTrack
from rl_transport._objects.trajectories.chunks import (
    HAS_LAST,
    HAS_LAST_OBS,
    NO_VERSION,
    TRUNCATED,
    Chunk,
)
from rl_transport._objects.trajectories.layout import Layout


class VectorDraft:
    """Consecutive blocks of one writer that have one layout, and whose last rows are alike."""

    def __init__(self, track: VectorTrack, layout: Layout, source: int, most_steps: int) -> None:
        self.layout = layout
        self.lacks: tuple[int, ...] | None = None
        self._track, self._source, self._most_steps = track, source, most_steps
        self._blocks: list[Block] = []
        self._numbers: list[int] = []
        """Of each moment's first row."""
        self._is_closed = False

    def add(self, addition: Addition, number: int) -> None:
        """Anything but a block says that the writer is closed."""
        if isinstance(addition, Block):
            self._blocks.append(addition)
            self._numbers += range(number, number + addition.steps, self._track.size)
        else:
            self._is_closed = True

    def sealed(self) -> Iterator[ChunkEntry]:
        if self._blocks:
            yield from self._entries()
        if self._is_closed:
            yield from self._final_endings()

    def _entries(self) -> Iterator[ChunkEntry]:
        track, most = self._track, self._most_steps
        endings = np.concatenate([block.endings for block in self._blocks])
        columns, priorities, versions = self._joined(endings)
        last_row = endings.size
        for start in range(0, len(endings), most):
            part, numbers = endings[start : start + most], self._numbers[start : start + most]
            rows = np.arange(part.size).reshape(part.shape) + start * track.size
            if track.resets_next_step:
                rows, row_endings, bounds = _with_resets_as_last_rows(track, rows, part)
            else:
                rows, row_endings, bounds = _with_last_rows(rows, part, last_row)
                last_row += len(rows) - part.size
            segments, segment_bounds = _segments(track, row_endings, bounds)
            is_last = row_endings & HAS_LAST != 0
            priorities[rows[is_last]], versions[rows[is_last]] = np.nan, NO_VERSION
            width = most // len(part)
            for low in range(0, track.size, width):
                high = min(low + width, track.size)
                taken = rows[bounds[low] : bounds[high]]
                yield self._entry(
                    segments[segment_bounds[low] : segment_bounds[high]],
                    priorities[taken],
                    versions[taken],
                    [column.take(taken, 0).reshape(-1).data for column in columns],
                    [range(number + low, number + high) for number in numbers],
                )

    def _joined(self, endings: Any) -> tuple[list[Any], Any, Any]:
        """Columns, priorities and versions: first for the blocks' rows, then for their `last`."""
        blocks, count = self._blocks, endings.size + np.count_nonzero(endings & HAS_LAST)
        columns = []
        for number, field in enumerate(self.layout.fields):
            parts = [block.columns[number] for block in blocks]
            parts += [block.last[number] for block in blocks if block.last]
            columns.append(np.ndarray((count, field.size), np.uint8, b"".join(parts)))
        priorities, versions, row = np.full(count, np.nan), np.empty(count, np.int64), 0
        for block in blocks:
            versions[row : row + block.steps] = block.versions
            if block.priorities is not None:
                priorities[row : row + block.steps] = block.priorities
            row += block.steps
        return columns, priorities, versions

    def _final_endings(self) -> Iterator[ChunkEntry]:
        """An episode that awaits its last observation ends without it. Others are truncated."""
        track = self._track
        at = np.flatnonzero(track.indices)
        if not len(at):
            return
        endings = np.where(track.awaited_endings[at], track.awaited_endings[at], TRUNCATED)
        place = track.number + at, track.episodes[at], track.indices[at]
        segments = np.stack([*place, np.zeros_like(at), endings], 1)
        track.indices[:] = 0
        columns = [b""] * len(self.layout.fields)
        yield self._entry(segments, np.zeros(0), np.zeros(0, np.int64), columns, [])

    def _entry(
        self, segments: Any, priorities: Any, versions: Any, columns: Any, numbers: list[range]
    ) -> ChunkEntry:
        track, layout = self._track, self.layout
        content = priorities, versions, columns, layout.fields, self.lacks or ()
        chunk = Chunk(track.worker, segments, *content)
        return ChunkEntry.of(chunk, layout, track, self._source, numbers)


def _with_resets_as_last_rows(track: VectorTrack, rows: Any, endings: Any) -> tuple[Any, Any, Any]:
    """Each row that follows an episode's final step becomes that episode's last row.

    `rows` and `endings` are by moment and environment. Returns the rows in the order of a chunk,
    the ending that each brings about, and where each environment's begin and end.
    """
    endings = np.concatenate([track.awaited_endings[None], endings])
    has_ended = endings != 0
    if (has_ended[1:] & has_ended[:-1]).any():
        # A reset is no step, so it ends nothing. Of several endings in a row, every other counts.
        moments = np.arange(len(endings))[:, None]
        calm = np.maximum.accumulate(np.where(has_ended, -1, moments))
        endings[(moments - calm) % 2 == 0] = 0
    track.awaited_endings = endings[-1].copy()
    row_endings = endings[:-1].T.flatten()
    row_endings[row_endings != 0] |= HAS_LAST | HAS_LAST_OBS
    return rows.T.flatten(), row_endings, np.arange(track.size + 1) * len(rows)


def _with_last_rows(rows: Any, endings: Any, last_row: int) -> tuple[Any, Any, Any]:
    """Like the above, but the last rows lie apart, from `last_row` on, and are put in between."""
    has_last = endings & HAS_LAST != 0
    lasts = np.zeros_like(rows)
    lasts[has_last] = np.arange(last_row, last_row + np.count_nonzero(has_last))
    bounds = np.concatenate([[0], (has_last.sum(0) + len(rows)).cumsum()])
    at = np.flatnonzero(has_last.T)
    lasts, row_endings = lasts.T.flat[at], endings.T.flatten()
    last_endings, row_endings[at] = row_endings[at], 0
    rows = np.insert(rows.T.flatten(), at + 1, lasts)
    return rows, np.insert(row_endings, at + 1, last_endings), bounds


def _segments(track: VectorTrack, row_endings: Any, bounds: Any) -> tuple[Any, Any]:
    """The segments, and where each environment's begin and end. It moves the track on."""
    is_final = row_endings != 0
    is_final[bounds[1:] - 1] = True
    finals = np.flatnonzero(is_final)
    endings = row_endings[finals]
    steps = np.diff(finals, prepend=-1) - (endings & HAS_LAST != 0)
    segment_bounds = finals.searchsorted(bounds)
    heads, tails = segment_bounds[:-1], segment_bounds[1:] - 1
    owners = np.repeat(np.arange(track.size), np.diff(segment_bounds))
    episodes = (track.episodes - heads)[owners] + np.arange(len(finals))
    firsts = np.zeros(len(finals), np.int64)
    firsts[heads] = track.indices
    has_ended = endings[tails] != 0
    track.episodes = episodes[tails] + has_ended
    track.indices = np.where(has_ended, 0, firsts[tails] + steps[tails])
    return np.stack([track.number + owners, episodes, firsts, steps, endings], 1), segment_bounds
