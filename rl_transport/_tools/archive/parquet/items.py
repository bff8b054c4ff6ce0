"""Items as rows: a column for each field, to be queried, and the frame, to be loaded."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped]

from rl_transport._tools.archive.parquet.batches import File
from rl_transport._tools.archive.parquet.columns import Column, Room, array_of
from rl_transport._tools.archive.parquet.fields import fields_of, storable
from rl_transport._tools.archive.rows import FORMAT, Origin, Row, in_batches

MARK = "_rl_transport"
LABELS = pa.schema(
    [
        (MARK, pa.int32()),
        *((f"_{name}", pa.string()) for name in ("id", *Origin._fields)),
        *((f"_{name}", pa.int64()) for name in ("key", "worker", "version")),
        ("_priority", pa.float64()),
        ("_frame", pa.binary()),
    ]
)
_MAX_FIELDS = 500
"""A dict whose keys are data would otherwise add columns for ever."""


def record_of(row: Row) -> dict[str, Any]:
    labels = {f"_{k}": storable(v) if isinstance(v, str) else v for k, v in row.labels.items()}
    return {MARK: FORMAT, **labels, "_frame": row.value.frame}


class Tables:
    """Makes the tables of one archive, whose columns change as its items show what they hold."""

    def __init__(self, schema: pa.Schema = LABELS, rows: int = 0) -> None:
        """`rows` have been written with `schema`."""
        self.schema = schema
        fields = pa.struct(field for field in schema if field.name not in LABELS.names)
        self._fields = Column.of(fields, rows, Room(_MAX_FIELDS))

    def of_new(self, records: Sequence[Mapping[str, Any]]) -> pa.Table:
        items = _fields_in(records)
        self._fields.count(items)
        kind = self._fields.type
        self.schema = pa.schema([*map(kind.field, range(kind.num_fields)), *LABELS])
        return self._table(records, items)

    def of_earlier(self, file: File) -> Iterator[pa.Table]:
        """The rows of a file that was written with other columns."""
        records = (record for batch in file.batches(LABELS.names) for record in batch.to_pylist())
        for batch in in_batches(records, lambda record: len(record["_frame"])):
            yield self._table(batch, _fields_in(batch))

    def _table(self, records: Sequence[Mapping[str, Any]], items: list[dict[str, Any]]) -> pa.Table:
        columns = [
            pa.array([record[name] for record in records], kind)
            if name in LABELS.names
            else array_of([item.get(name) for item in items], kind)
            for name, kind in zip(self.schema.names, self.schema.types, strict=True)
        ]
        return pa.table(columns, schema=self.schema)


def _fields_in(records: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    items, labels = [fields_of(record["_frame"]) for record in records], set(LABELS.names)
    return [{k: v for k, v in item.items() if k not in labels} for item in items]
