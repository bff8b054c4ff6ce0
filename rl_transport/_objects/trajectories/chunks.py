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
from rl_transport._values.codec import Frame
from rl_transport._values.codec.compression import compress, decompress, may_shrink

NO_VERSION = -1
_CHECKSUM_BYTES = 8
_LEAST_TO_COMPRESS = 512
"""Each use of Zstandard gives up the GIL, and a busy process may take milliseconds to return it."""
_LEAST_TO_PROBE = 2**18
"""Trying to compress a large column of noisy floats would cost more than all else together."""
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
TRUNCATED, TERMINATED, HAS_LAST, HAS_LAST_OBS = map(
    int, (Ending.TRUNCATED, Ending.TERMINATED, Ending.HAS_LAST, Ending.HAS_LAST_OBS)
)


def last_flags(layout: Layout, lacks: tuple[int, ...]) -> int:
    """Those of an ending whose last row lacks these fields."""
    has_obs = set(lacks).isdisjoint(layout.below(("obs",)))
    return HAS_LAST | (HAS_LAST_OBS if has_obs else 0)


class Chunk(NamedTuple):
    """The steps that one writer sends together, by column. They may be of several episodes."""

    worker: int | None
    segments: Any
    """A segment is consecutive steps of one episode, and its ending if that is among them. Each has
    a row in this array: the number of its environment in the handle, that of its episode, the index
    of its first step in the episode, its number of steps, and its ending."""
    priorities: Any
    """For each row. NaN stands for the highest so far."""
    versions: Any
    columns: list[Any]
    """For a small field an array of its rows, and for a frame a list of compressed blocks."""
    fields: Sequence[Field]
    """As they were when it was written. The buffer's may have been widened since."""
    lacks: tuple[int, ...]
    """The numbers of the fields that its last rows were not given, and have zeros for."""

    @property
    def steps(self) -> int:
        return int(self.segments[:, 3].sum())


class Event(NamedTuple):
    """A chunk in the log. Without one, the handle `source` has left, or for 0 all have."""

    source: int
    first_key: int
    chunk: Chunk | None


def encode_chunk(layout: Layout, chunk: Chunk) -> Frame:
    """Here each of the chunk's columns is the bytes of its rows."""
    columns = [
        _blocks(field, column) if is_frame else _compressed(column)
        for field, is_frame, column in zip(layout.fields, layout.blocks, chunk.columns, strict=True)
    ]
    numbers = _compressed(chunk.priorities.tobytes()), _compressed(chunk.versions.tobytes())
    writer, segments = _encoded_segments(chunk.segments)
    parts = [writer, chunk.worker, segments, *numbers, columns]
    if layout.dtypes or chunk.lacks:
        parts += [layout.dtypes, chunk.lacks] if chunk.lacks else [layout.dtypes]
    body = msgpack.packb(parts)
    return Frame.of(xxhash.xxh3_64_digest(body) + body)


def _encoded_segments(segments: Any) -> tuple[int | None, list[Any]]:
    """Those of one environment are listed, and those of several go by column."""
    if (writer := int(segments[0, 0])) == segments[-1, 0]:
        return writer, segments[:, 1:].tolist()
    narrow = (column.astype(np.min_scalar_type(column.max())) for column in segments.T)
    return None, [(len(each), each.itemsize, _compressed(each.tobytes())) for each in narrow]


def _decoded_segments(writer: int | None, encoded: Any) -> tuple[Any, int]:
    """The segments, and how many rows they have."""
    if writer is not None:
        rows = sum([steps + bool(ending & HAS_LAST) for _, _, steps, ending in encoded])
        return np.array([(writer, *segment) for segment in encoded], np.int64), rows
    segments = np.empty((encoded[0][0], len(encoded)), np.int64)
    for number, (count, width, data) in enumerate(encoded):
        segments[:, number] = np.frombuffer(decompress(data, width * count), f"u{width}")
    return segments, int(segments[:, 3].sum() + np.count_nonzero(segments[:, 4] & HAS_LAST))


def _compressed(data: Any) -> Any:
    if len(data) < _LEAST_TO_COMPRESS or (len(data) >= _LEAST_TO_PROBE and not may_shrink(data)):
        return data
    return compress(data)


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
        fields, forms = self._form(*parts[6:7])
        segments, rows = _decoded_segments(writer, listed)
        columns = [
            column
            if is_frame
            else np.ndarray((rows, *shape), dtype, decompress(column, rows * size))
            for (is_frame, dtype, shape, size), column in zip(forms, packed, strict=True)
        ]
        priorities = np.ndarray(rows, _PRIORITY, decompress(priorities, 8 * rows))
        versions = np.ndarray(rows, _VERSION, decompress(versions, 8 * rows))
        lacks = parts[7] if len(parts) > 7 else ()
        return Chunk(worker, segments, priorities, versions, columns, fields, lacks)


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
