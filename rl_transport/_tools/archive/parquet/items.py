"""Items as rows: a column for each field, to be queried, and the frame, to be loaded."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]

from rl_transport._base.interrupts import ignoring
from rl_transport._tools.archive.outline import content_of, storable
from rl_transport._tools.archive.parquet.batches import File
from rl_transport._tools.archive.parquet.columns import Column, Room, array_of
from rl_transport._tools.archive.rows import FORMAT, Origin, Row, in_batches
from rl_transport._values.codec.decoder import read
from rl_transport._values.codec.sketch import Sketch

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
_MAX_DEPTH = 16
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
    items, labels = [_fields_of(record["_frame"]) for record in records], set(LABELS.names)
    return [{k: v for k, v in item.items() if k not in labels} for item in items]


class _SketchWithTensors(Sketch):
    """Gives a tensor's stand-in its elements, where NumPy can hold them."""

    def tensor(self, name: Any, shape: Any, uuid: Any) -> Any:
        found = super().tensor(name, shape, uuid)
        # Some of torch's dtypes and shapes do not exist in NumPy. Such a tensor gets no column.
        with ignoring(TypeError, ValueError):
            dtype = np.dtype("<u2" if name == "bfloat16" else name)
            count = int(np.prod(shape))
            start = self._claimed if count else 0
            array = np.frombuffer(self.data, dtype, count, start).reshape(shape)
            if name == "bfloat16":  # the upper half of a float32
                array = np.asarray(array.astype("<u4") << 16, "<u4").view("<f4")
            found.content = array
        return found

    def claim(self, size: Any) -> int:
        self._claimed = super().claim(size)
        return self._claimed

    def claim_on_gpu(self, size: Any) -> int:
        start = super().claim_on_gpu(size)
        self._claimed = self.gpu_start + start
        return start


def _fields_of(frame: bytes) -> dict[str, Any]:
    """Found without the writer's classes or torch. A value without fields is the field "value"."""
    value = _plain(read(frame, _SketchWithTensors(frame)), 0)
    return value if isinstance(value, dict) else {"value": value}


def _plain(value: Any, depth: int) -> Any:
    """None stands for whatever a column cannot hold."""
    value = content_of(value)
    if isinstance(value, np.ndarray | np.generic):
        return _plain_array(np.asarray(value), depth)
    if isinstance(value, str):
        return storable(value)
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**63 else None
    if isinstance(value, float | bytes):
        return value
    if depth < _MAX_DEPTH and isinstance(value, list | tuple):
        return [_plain(child, depth + 1) for child in value]
    if depth < _MAX_DEPTH and isinstance(value, Mapping):
        named = ((key, child) for key, child in value.items() if isinstance(key, str) and key)
        # Parquet cannot store a struct without fields.
        return {storable(key): _plain(child, depth + 1) for key, child in named} or None
    return None


def _plain_array(array: Any, depth: int) -> Any:
    kind = array.dtype.kind
    if kind not in "biufU" or (kind == "f" and array.itemsize > 8):
        return None
    if depth + array.ndim > _MAX_DEPTH:
        return None
    if array.ndim > 1 and not array.size:
        return None
    if kind == "U" or not array.ndim:
        return _plain(array.tolist(), depth)
    if array.ndim > 1 and array.dtype == np.uint8:
        return array.tobytes()  # Parquet would spend four bytes and much time on each pixel
    if array.ndim > 1:
        return [_plain_array(row, depth + 1) for row in array]
    # Arrow takes only this machine's byte order, and small floats do not widen to other types.
    return array.astype("f4" if kind == "f" and array.itemsize < 4 else f"{kind}{array.itemsize}")
