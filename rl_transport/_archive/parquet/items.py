"""Items as rows: a column for each field, to be queried, and the frame, to be loaded."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from rl_transport._archive.parquet.fields import fields_of, storable
from rl_transport._archive.parquet.format import batches_of
from rl_transport._archive.rows import FORMAT, Origin, Row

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
_MAX_LEAVES = 500
"""A dict whose keys are data would otherwise add columns for ever."""
_MISFITS = (pa.ArrowException, OverflowError, TypeError, ValueError)


def record_of(row: Row) -> dict[str, Any]:
    labels = {f"_{k}": storable(v) if isinstance(v, str) else v for k, v in row.labels.items()}
    return {MARK: FORMAT, **labels, "_frame": row.value.frame}


def table_of(records: Sequence[Mapping[str, Any]], schema: pa.Schema) -> pa.Table:
    """The table has the columns of `schema`, widened or added to where these records need it."""
    items = [fields_of(record["_frame"]) for record in records]
    types = {field.name: field.type for field in schema if field.name not in LABELS.names}
    room = _MAX_LEAVES - sum(map(_leaves, types.values()))
    columns = {}
    for name in dict.fromkeys([*types, *(name for item in items for name in item)]):
        if name in LABELS.names or (name not in types and room < 1):
            continue
        pieces = _pieces([item.get(name) for item in items])
        kind = types.get(name, pa.null())
        room -= name not in types
        for found in dict.fromkeys(piece.type for piece in pieces):
            wider = _common_type(kind, found)
            if wider is not None and (growth := _leaves(wider) - _leaves(kind)) <= room:
                kind, room = wider, room - growth
        columns[name] = pa.concat_arrays([_converted(piece, kind) for piece in pieces])
    for label in LABELS:
        columns[label.name] = pa.array([record[label.name] for record in records], label.type)
    return pa.table(columns)


def widened_tables(file: pq.ParquetFile, schema: pa.Schema) -> Iterator[pa.Table]:
    """The rows of a file that was written when fewer or narrower columns were known."""
    for batch in batches_of(file, LABELS.names):
        table = table_of(batch.to_pylist(), schema)
        yield pa.table(
            [_converted(table[f.name].combine_chunks(), f.type) for f in schema], schema=schema
        )


def _pieces(values: list[Any]) -> list[pa.Array]:
    """One array if the values have one type, and else an array for each value."""
    with contextlib.suppress(*_MISFITS):
        return [pa.array(values)]
    if len(values) == 1:
        return [pa.nulls(1)]
    return [piece for value in values for piece in _pieces([value])]


def _common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    schemas = [pa.schema([("field", kind)]) for kind in (one, other)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except _MISFITS:
        return None


def _converted(piece: pa.Array, kind: pa.DataType) -> pa.Array:
    """A value that does not fit its column is null there. Its frame still has it."""
    if piece.type == kind:
        return piece
    # Arrow would turn text into a list of letters, so the types are compared first.
    if _common_type(kind, piece.type) is not None:
        with contextlib.suppress(*_MISFITS):
            return pa.array(piece.to_pylist(), kind)
    return pa.nulls(len(piece), kind)


def _leaves(kind: pa.DataType) -> int:
    return sum(_leaves(kind.field(number).type) for number in range(kind.num_fields)) or 1
