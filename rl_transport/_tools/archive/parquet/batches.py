"""Reading anyone's Parquet in batches that stay small once they are unpacked.

The sizes that a file states do not tell how large its rows are. A value that many rows share is
stored once, a run of equal numbers takes a few bytes, and a few rows may hold most of a row group.
"""

from collections.abc import Iterator
from typing import IO, NamedTuple

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from rl_transport._tools.archive.rows import BATCH_BYTES, BATCH_ITEMS

_WORST_BATCH_BYTES = 8 * BATCH_BYTES
_MAX_LIST_BYTES = 2 * 2**30
"""Arrow holds no more text in one list, and a frame no more numbers."""
_NUMBER_BYTES = 8


class _Chunk(NamedTuple):
    """One leaf column of one row group."""

    group: int
    column: int
    metadata: pq.ColumnChunkMetaData
    schema: pq.ColumnSchema


class File(pq.ParquetFile):  # type: ignore[misc]
    """A Parquet file that is read in batches of bounded size, with its checksums verified."""

    def __init__(self, source: IO[bytes], **options: object) -> None:
        # Without a buffer, a whole column of a row group is read from the disk at once.
        super().__init__(
            source, page_checksum_verification=True, pre_buffer=False, buffer_size=2**16, **options
        )
        self._stream = source

    def batches(self, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        """`columns` may name only such as have no fields or elements."""
        leaves = [self.schema.column(number) for number in range(self.metadata.num_columns)]
        for number in range(self.num_row_groups):
            group = self.metadata.row_group(number)
            chunks = [
                _Chunk(number, column, group.column(column), leaf)
                for column, leaf in enumerate(leaves)
                if columns is None or leaf.path in columns
            ]
            if group.num_rows:
                size = self._batch_size(chunks, group.num_rows)
                yield from self.iter_batches(size, [number], columns, use_threads=size > 1)

    def _batch_size(self, chunks: list[_Chunk], rows: int) -> int:
        """One row at a time, unless even the largest rows of the group are safe together."""
        in_each_row = in_any_rows = 0
        for chunk in chunks:
            width = self._width(chunk)
            if chunk.schema.max_repetition_level:
                self._check_lists(chunk, width, rows)
                in_any_rows += chunk.metadata.num_values * width
            else:
                in_each_row += width
            if chunk.schema.physical_type == "BYTE_ARRAY":
                in_any_rows += chunk.metadata.total_uncompressed_size
        if in_any_rows > _WORST_BATCH_BYTES:
            return 1
        return max(1, min(BATCH_ITEMS, BATCH_BYTES // (in_each_row + in_any_rows // rows + 1)))

    def _width(self, chunk: _Chunk) -> int:
        """The most that one value can unpack to, apart from text that is stored for it alone."""
        if chunk.schema.physical_type != "BYTE_ARRAY":
            return int(max(_NUMBER_BYTES, chunk.schema.length))
        shared = chunk.metadata.total_uncompressed_size
        if "DELTA_BYTE_ARRAY" not in chunk.metadata.encodings:  # this shares the starts of values
            if not _has_dictionary(chunk):
                shared = 0
            elif shared * chunk.metadata.num_values > BATCH_BYTES:
                first = next(self._as_dictionaries(chunk), None)
                if first is not None and len(first.dictionary):
                    shared = pc.max(pc.binary_length(first.dictionary)).as_py()
        return int(_NUMBER_BYTES + shared)

    def _check_lists(self, chunk: _Chunk, width: int, rows: int) -> None:
        """A row is unpacked whole, so rows that are too large are refused beforehand."""
        count = chunk.metadata.num_values // rows
        if count * width <= _MAX_LIST_BYTES:
            return
        is_too_large = chunk.schema.physical_type != "BYTE_ARRAY" or (
            count * _NUMBER_BYTES > _MAX_LIST_BYTES
        )
        if is_too_large or any(
            (pc.sum(pc.binary_length(row.dictionary).take(row.indices)).as_py() or 0)
            > _MAX_LIST_BYTES
            for row in self._as_dictionaries(chunk)
        ):
            raise pa.ArrowCapacityError(
                f"a row of {chunk.schema.path!r} unpacks to more than the limit of "
                f"{_MAX_LIST_BYTES // 2**30} GiB"
            )

    def _as_dictionaries(self, chunk: _Chunk) -> Iterator[pa.DictionaryArray]:
        """Each row's values as indices into the chunk's dictionary, where Arrow can give that."""
        if not _has_dictionary(chunk) or "DELTA_BYTE_ARRAY" in chunk.metadata.encodings:
            return
        file = File(
            self._stream,
            metadata=self.metadata,
            read_dictionary=[chunk.column],
            arrow_extensions_enabled=False,
        )
        for batch in file.reader.iter_batches(1, [chunk.group], [chunk.column], use_threads=False):
            values = batch.column(0)
            while values.type.num_fields:
                values = values.field(0) if pa.types.is_struct(values.type) else values.values
            if not pa.types.is_dictionary(values.type):
                return
            yield values


def _has_dictionary(chunk: _Chunk) -> bool:
    return any("DICTIONARY" in encoding for encoding in chunk.metadata.encodings)
