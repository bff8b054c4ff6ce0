"""A queue's archive as a folder of Parquet files, each of which is whole at every moment."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa  # type: ignore[import-untyped]

from rl_transport._base.errors import CodecError
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._base.text import shown
from rl_transport._tools.archive.files import WrittenIds, draft_of, lock, replacing, sync_directory
from rl_transport._tools.archive.parquet import format, items
from rl_transport._tools.archive.rows import Origin, Row

_PART = re.compile(r"part-(\d{8})\.parquet")
_PART_BYTES = 4 * 2**20
"""The newest part is written again with each batch until it holds this much, uncompressed.

A Parquet file cannot be appended to, and a file for each batch would soon make millions.
"""


class FolderSink:
    """The one writer of a folder. All parts have one schema, as pandas and datasets expect."""

    def __init__(self, path: Path, origin: Origin) -> None:
        self._path, self._title = path.resolve(), shown(str(path))
        if path.is_file():
            raise ValueError(
                f"{self._title} is a file, but a queue's Parquet archive is a folder. Name another"
            )
        path.mkdir(exist_ok=True)
        self._number = 0
        self._newest: pa.Table | None = None
        """The rows of part `_number`, while that has room."""
        with contextlib.ExitStack() as stack:
            descriptor = os.open(self._path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            lock(descriptor, self._path, self._title)
            self._ids = stack.enter_context(contextlib.closing(WrittenIds()))
            self._tables = self._survey(origin)
            self._draft = self._place_for_drafts()
            os.fsync(descriptor)  # a killed writer may not have got this far
            sync_directory(self._path.parent)
            self._align_parts()  # nor to the end of this
            self._opened = stack.pop_all()

    def append(self, rows: list[Row]) -> int:
        records = [items.record_of(row) for row in rows if self._ids.add(row.id)]
        if not records:
            return 0
        before = self._tables.schema
        table = self._tables.of_new(records)
        has_changed = table.schema != before
        if self._newest is None or has_changed:
            self._number += 1
        else:
            table = pa.concat_tables([self._newest, table]).combine_chunks()
        self._write(self._path / f"part-{self._number:08}.parquet", [table])
        self._newest = table if table.nbytes < _PART_BYTES else None
        if has_changed:
            self._align_parts()
        return len(records)

    def close(self) -> None:
        self._opened.close()

    def _survey(self, origin: Origin) -> items.Tables:
        """The last part has the newest schema, since it is written before the others follow it."""
        schema, rows = items.LABELS, 0
        for part in format.files_in(self._path):
            with format.opened(part) as file:
                schema, rows = file.schema_arrow, rows + file.metadata.num_rows
                named = _PART.fullmatch(part.name)
                if not named or not set(items.LABELS.names) <= set(schema.names):
                    raise CodecError(
                        f"{shown(part.name)} in {self._title} is no part of an archive, so nothing "
                        "was added. Name another folder, or remove that file"
                    )
                self._number = int(named[1])
                for record in file.read(["_id", "_epoch"]).to_pylist():
                    if record["_epoch"] == origin.epoch:
                        self._ids.add(record["_id"])
        return items.Tables(schema, rows)

    def _place_for_drafts(self) -> Path:
        """Beside the folder, as polars takes every file in it for data, even a hidden one."""
        for leftover in self._path.glob(draft_of(Path("part*")).name):
            leftover.unlink()
        beside, inside = draft_of(self._path), draft_of(self._path / "part")
        try:
            beside.write_bytes(b"")  # polars does pass over an empty file
            beside.replace(inside)
        except unless_interrupt(OSError):  # the folder is a mount point, or its parent is read-only
            with contextlib.suppress(OSError):
                beside.unlink()
            return inside
        inside.unlink()
        return beside

    def _align_parts(self) -> None:
        for part in format.files_in(self._path):
            with format.opened(part) as file:
                if file.schema_arrow != self._tables.schema:
                    self._write(part, self._tables.of_earlier(file))

    def _write(self, part: Path, tables: Iterable[pa.Table]) -> None:
        with (
            replacing(part, self._title, self._draft) as draft,
            format.writer_of(draft, self._tables.schema) as writer,
        ):
            for table in tables:
                writer.write_table(table)
