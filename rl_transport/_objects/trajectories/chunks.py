"""A chunk is what one writer has added in a moment, by column. docs/format.md has the bytes."""

import enum
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash

from rl_transport._base.errors import Damaged
from rl_transport._objects.trajectories.fields import Field
from rl_transport._objects.trajectories.layout import Layout
from rl_transport._values.codec.compression import compress, decompress

NO_VERSION = -1
_CHECKSUM_BYTES = 8
_LEAST_TO_COMPRESS = 512
"""Each use of Zstandard gives up the GIL, and a busy process may take milliseconds to return it."""
_PRIORITY, _VERSION = np.dtype("f8"), np.dtype("i8")


class Ending(enum.IntFlag):
    """How a segment ends its episode, if it does."""

    OPEN = 0
    TRUNCATED = 1
    TERMINATED = 2
    HAS_LAST = 4
    """A row follows the final step, with what `end` was given."""
    HAS_LAST_OBS = 8


# Arithmetic on a flag is slow, so loops and arrays use these.
TERMINATED, HAS_LAST, HAS_LAST_OBS = map(
    int, (Ending.TERMINATED, Ending.HAS_LAST, Ending.HAS_LAST_OBS)
)


class Segment(NamedTuple):
    """Consecutive steps of one episode, and its ending if that is among them."""

    episode: int
    first: int
    """The index of its first step in the episode."""
    steps: int
    ending: int

    @property
    def rows(self) -> int:
        return self.steps + bool(self.ending & HAS_LAST)


class Chunk(NamedTuple):
    """The steps that one writer sends together, by column. They may be of several episodes."""

    writer: int
    worker: int | None
    segments: list[Segment]
    priorities: Any
    """For each row. NaN stands for the highest so far."""
    versions: Any
    columns: list[Any]
    """For a small field an array of its rows, and for a frame a list of compressed blocks."""
    fields: Sequence[Field]
    """As they were when it was written. The buffer's may have been widened since."""


class Event(NamedTuple):
    """A chunk in the log. Without one, the handle `source` has left, or for 0 all have."""

    source: int
    first_key: int
    chunk: Chunk | None


def encode_chunk(layout: Layout, chunk: Chunk) -> bytes:
    """Here each of the chunk's columns is the bytes of its rows."""
    columns = [
        _blocks(field, column) if is_frame else _compressed(column)
        for field, is_frame, column in zip(layout.fields, layout.blocks, chunk.columns, strict=True)
    ]
    numbers = _compressed(chunk.priorities.tobytes()), _compressed(chunk.versions.tobytes())
    parts = (*chunk[:3], *numbers, columns)
    body = msgpack.packb(parts if layout.dtypes is None else (*parts, layout.dtypes))
    return xxhash.xxh3_64_digest(body) + body


def _compressed(data: bytes) -> Any:
    return data if len(data) < _LEAST_TO_COMPRESS else compress(data)


def _blocks(field: Field, column: bytes) -> list[Any]:
    view, size = memoryview(column), field.rows_in_a_block * field.size
    return [compress(view[start : start + size]) for start in range(0, len(view), size)]


class ChunkDecoder:
    """With thousands of writers most chunks are tiny, so it works out what they share only once."""

    def __init__(self, layout: Layout) -> None:
        self._form = functools.cache(functools.partial(_form, layout))

    def decode(self, data: Any) -> Chunk:
        body = memoryview(data)[_CHECKSUM_BYTES:]
        if xxhash.xxh3_64_digest(body) != bytes(data[:_CHECKSUM_BYTES]):
            raise Damaged("a chunk of steps does not match its checksum")
        parts = msgpack.unpackb(body, use_list=False)
        writer, worker, listed, priorities, versions, packed = parts[:6]
        fields, forms = self._form(*parts[6:])
        segments = list(map(Segment._make, listed))
        rows = sum([segment.rows for segment in segments])
        columns = [
            column
            if is_frame
            else np.ndarray((rows, *shape), dtype, decompress(column, rows * size))
            for (is_frame, dtype, shape, size), column in zip(forms, packed, strict=True)
        ]
        priorities = np.ndarray(rows, _PRIORITY, decompress(priorities, 8 * rows))
        versions = np.ndarray(rows, _VERSION, decompress(versions, 8 * rows))
        return Chunk(writer, worker, segments, priorities, versions, columns, fields)


def _form(layout: Layout, dtypes: Any = None) -> tuple[list[Field], list[Any]]:
    """A chunk that names no dtypes has those that the buffer had at first."""
    dtypes = dtypes or layout.originals
    fields = [field.with_dtype(*dtype) for field, dtype in zip(layout.fields, dtypes, strict=False)]
    if len(dtypes) != len(fields) or not layout.holds(fields):
        raise Damaged("a chunk of steps does not fit the buffer's layout")
    return fields, [(f.rows_in_a_block, f.storage, f.shape, f.size) for f in fields]


def whole_column(field: Field, blocks: Sequence[bytes], rows: int) -> Any:
    """All the frames in the blocks of one chunk."""
    most = field.rows_in_a_block
    sizes = [min(most, rows - start) * field.size for start in range(0, rows, most)]
    data = b"".join(map(decompress, blocks, sizes))
    return np.ndarray((rows, *field.shape), field.storage, data)
