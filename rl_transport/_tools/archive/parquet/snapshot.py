"""A replay buffer's snapshot as one Parquet file."""

import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import pyarrow.parquet as pq  # type: ignore[import-untyped]

from rl_transport._tools.archive.parquet import format, items
from rl_transport._tools.archive.parquet.batches import File
from rl_transport._tools.archive.rows import Origin, Owner, Row, in_batches


class SnapshotFile:
    """Writes a replay buffer's snapshot as one Parquet file."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def replace(
        self,
        origin: Origin,
        settings: Mapping[str, Any],
        rows: Iterable[Row],
        loaded: Mapping[Owner, str],
    ) -> int:
        metadata, count = format.metadata_of(origin, settings), 0
        tables = items.Tables()
        with format.replacing_snapshot(self._path, origin, loaded) as draft:
            writer = format.writer_of(draft, items.LABELS.with_metadata(metadata))
            try:
                for batch in in_batches(rows, lambda row: len(row.value.frame)):
                    table = tables.of_new(list(map(items.record_of, batch)))
                    if table.schema != writer.schema:
                        writer.close()
                        writer = self._rewritten(draft, tables, metadata)
                    writer.write_table(table)
                    count += len(batch)
            finally:
                writer.close()
        return count

    def close(self) -> None:
        pass

    def _rewritten(
        self, draft: IO[bytes], tables: items.Tables, metadata: Mapping[bytes, str]
    ) -> pq.ParquetWriter:
        """A file has one schema, so a field that turns up late makes it start again."""
        with tempfile.TemporaryFile(dir=self._path.resolve().parent) as earlier:
            draft.seek(0)
            shutil.copyfileobj(draft, earlier)
            draft.seek(0)
            draft.truncate()
            writer = format.writer_of(draft, tables.schema.with_metadata(metadata))
            try:
                for table in tables.of_earlier(File(earlier)):
                    writer.write_table(table)
            except BaseException:
                writer.close()
                raise
        return writer
