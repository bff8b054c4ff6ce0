"""A chunk is what one writer has added in a moment, by column. docs/format.md has the bytes."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash

from rl_transport._codec.compression import compress, decompress
from rl_transport._errors import Damaged
from rl_transport._trajectories.layout import Field, Layout

NO_VERSION = -1
_CHECKSUM_BYTES = 8


class Ending(enum.IntFlag):
    OPEN = 0
    TRUNCATED = 1
    TERMINATED = 2
    HAS_LAST = 4
    """A row follows the final step, with what `end` was given."""
    HAS_LAST_OBS = 8


class Segment(NamedTuple):
    """Consecutive steps of one episode, and its ending if that is among them."""

    episode: int
    first: int
    """The index of its first step in the episode."""
    steps: int
    ending: int

    @property
    def rows(self) -> int:
        return self.steps + bool(self.ending & _HAS_LAST)


_HAS_LAST = int(Ending.HAS_LAST)


class Chunk(NamedTuple):
    writer: int
    worker: int | None
    segments: list[Segment]
    priorities: Any
    """For each row. NaN stands for the highest so far."""
    versions: Any
    columns: list[Any]
    """For a small field an array of its rows, and for a frame a list of compressed blocks."""


def encode_chunk(layout: Layout, chunk: Chunk) -> bytes:
    """Here each of the chunk's columns is the bytes of its rows."""
    columns = [
        _blocks(field, column) if field.rows_in_a_block else compress(column)
        for field, column in zip(layout.fields, chunk.columns, strict=True)
    ]
    numbers = compress(chunk.priorities.tobytes()), compress(chunk.versions.tobytes())
    body = msgpack.packb((*chunk[:3], *numbers, columns))
    return xxhash.xxh3_64_digest(body) + body


def _blocks(field: Field, column: bytes) -> list[Any]:
    view, size = memoryview(column), field.rows_in_a_block * field.size
    return [compress(view[start : start + size]) for start in range(0, len(view), size)]


def decode_chunk(layout: Layout, data: Any) -> Chunk:
    body = memoryview(data)[_CHECKSUM_BYTES:]
    if xxhash.xxh3_64_digest(body) != bytes(data[:_CHECKSUM_BYTES]):
        raise Damaged("a chunk of steps does not match its checksum")
    writer, worker, listed, priorities, versions, packed = msgpack.unpackb(body)
    segments = list(map(Segment._make, listed))
    rows = sum(segment.rows for segment in segments)
    columns = [
        column if field.rows_in_a_block else _array(column, field.storage, (rows, *field.shape))
        for field, column in zip(layout.fields, packed, strict=True)
    ]
    numbers = _array(priorities, np.dtype("f8"), (rows,)), _array(versions, np.dtype("i8"), (rows,))
    return Chunk(writer, worker, segments, *numbers, columns)


def _array(packed: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    size = dtype.itemsize
    for length in shape:
        size *= length
    return np.ndarray(shape, dtype, decompress(packed, size))


def whole_column(field: Field, blocks: Sequence[bytes], rows: int) -> Any:
    """All the frames in the blocks of one chunk."""
    most = field.rows_in_a_block
    sizes = [min(most, rows - start) * field.size for start in range(0, rows, most)]
    data = b"".join(map(decompress, blocks, sizes))
    return np.ndarray((rows, *field.shape), field.storage, data)
