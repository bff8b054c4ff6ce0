"""A replay buffer's snapshot as one Parquet file."""

import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from rl_transport._archive.parquet import format, items
from rl_transport._archive.rows import Origin, Row, in_batches


class SnapshotFile:
    def __init__(self, path: Path) -> None:
        self._path = path

    def replace(self, origin: Origin, settings: Mapping[str, Any], rows: Iterable[Row]) -> int:
        metadata, count = format.metadata_of(origin, settings), 0
        with format.replacing_snapshot(self._path, origin) as draft:
            writer = format.writer_of(draft, items.LABELS.with_metadata(metadata))
            try:
                for batch in in_batches(rows, lambda row: len(row.value.frame)):
                    table = items.table_of(list(map(items.record_of, batch)), writer.schema)
                    if table.schema != writer.schema:
                        writer.close()
                        writer = self._widened(draft, table.schema.with_metadata(metadata))
                    writer.write_table(table)
                    count += len(batch)
            finally:
                writer.close()
        return count

    def close(self) -> None:
        pass

    def _widened(self, draft: IO[bytes], schema: pa.Schema) -> pq.ParquetWriter:
        """A file has one schema, so a field that turns up late makes it start again."""
        with tempfile.TemporaryFile(dir=self._path.resolve().parent) as earlier:
            draft.seek(0)
            shutil.copyfileobj(draft, earlier)
            draft.seek(0)
            draft.truncate()
            writer = format.writer_of(draft, schema)
            try:
                for table in items.widened_tables(format.reader_of(earlier), schema):
                    writer.write_table(table)
            except BaseException:
                writer.close()
                raise
        return writer
