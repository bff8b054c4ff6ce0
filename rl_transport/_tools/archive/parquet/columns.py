"""Finding one Arrow type for values that may disagree, and fitting each value to it.

Types are chosen leaf by leaf, so a leaf that does not fit costs nothing but itself.
"""

import contextlib
import itertools
import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]

from rl_transport._base.interrupts import unless_interrupt

_MISFITS = (pa.ArrowException, OverflowError, TypeError, ValueError)
_NUMBERS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
_KINDS = {
    str: "text",
    bytes: "bytes",
    dict: "struct",
    list: "list",
    np.ndarray: "list",
    **dict.fromkeys(_NUMBERS, "number"),
}


@dataclass
class Room:
    """How many more fields may get a column."""

    fields: int


class Column:
    """Counts the kinds of value that one place has held, and takes the type of the usual kind."""

    def __init__(self, room: Room) -> None:
        self._room = room
        self._counts = Counter[str]()
        self._kind = ""
        self._number = pa.bool_()
        self._fields: dict[str, Column] = {}
        self._element: Column | None = None

    @classmethod
    def of(cls, kind: pa.DataType, rows: int, room: Room) -> "Column":
        """To go on from `rows` that were written with the type `kind`."""
        column = cls(room)
        if pa.types.is_null(kind):
            return column
        column._kind = _kind_of(kind)
        column._counts[column._kind] = rows
        if column._kind == "struct":
            room.fields -= kind.num_fields
            column._fields = {field.name: cls.of(field.type, rows, room) for field in kind}
        elif column._kind == "list":
            column._element = cls.of(kind.value_type, rows, room)
        elif column._kind == "number":
            column._number = kind
        return column

    @property
    def type(self) -> pa.DataType:
        if self._kind == "struct" and self._fields:  # Parquet has no struct without fields
            return pa.struct({name: column.type for name, column in self._fields.items()})
        if self._kind == "list" and self._element:
            return pa.list_(self._element.type)
        leaves = {"text": pa.string(), "bytes": pa.binary(), "number": self._number}
        return leaves.get(self._kind, pa.null())

    def count(self, values: Any) -> None:
        """Takes a list of items' fields, or an array of numbers."""
        if isinstance(values, np.ndarray):
            self._counts["number"] += len(values)
            self._number = _wider(self._number, pa.from_numpy_dtype(values.dtype))
        else:
            for kind, count in Counter(map(type, values)).items():
                if kind in _KINDS:
                    self._counts[_KINDS[kind]] += count
                if kind in _NUMBERS:
                    self._number = _wider(self._number, _NUMBERS[kind])
            self._count_children(values)
        for usual, count in self._counts.most_common(1):
            # A change has the whole archive written again, so it takes a clear majority.
            if count > 2 * self._counts[self._kind]:
                self._kind = usual

    def _count_children(self, values: list[Any]) -> None:
        if self._counts["struct"]:
            children: dict[str, list[Any]] = {}
            for value in values:
                for name, child in value.items() if type(value) is dict else ():
                    children.setdefault(name, []).append(child)
            for name in children:  # these come before their own fields, which may use up the room
                if name not in self._fields and self._room.fields > 0:
                    self._fields[name] = Column(self._room)
                    self._room.fields -= 1
            for name, found in children.items():
                if name in self._fields:
                    self._fields[name].count(found)
        if self._counts["list"]:
            self._element = self._element or Column(self._room)
            self._element.count(_joined([value for value in values if _is_list(value)]))


def array_of(values: Any, kind: pa.DataType) -> pa.Array:
    """A value of another kind is its JSON among text, and null elsewhere."""
    if pa.types.is_null(kind):
        return pa.nulls(len(values))
    wanted = _kind_of(kind)
    if isinstance(values, np.ndarray):
        if wanted == "number":
            with contextlib.suppress(*_MISFITS):
                return pa.array(values).cast(kind)
        values = values.tolist()
    if wanted == "text":
        return pa.array([v if v is None or type(v) is str else _json(v) for v in values], kind)
    if odd := {found for found in set(map(type, values)) if _KINDS.get(found) != wanted}:
        values = [None if type(value) in odd else value for value in values]
    if wanted == "bytes":
        return pa.array(values, kind)
    if wanted == "number":
        try:
            return pa.array(values, kind)
        except _MISFITS:
            return pa.array([_number(value, kind) for value in values], kind)
    gaps = pa.array([value is None for value in values], pa.bool_())
    if wanted == "struct":
        children = [
            array_of([value and value.get(name) for value in values], child)
            for name, child in ((field.name, field.type) for field in kind)
        ]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=gaps)
    ends = np.cumsum([0, *(0 if value is None else len(value) for value in values)])
    elements = array_of(_joined([value for value in values if value is not None]), kind.value_type)
    return pa.ListArray.from_arrays(pa.array(ends, pa.int32()), elements, kind, mask=gaps)


def _kind_of(kind: pa.DataType) -> str:
    if pa.types.is_struct(kind):
        return "struct"
    if pa.types.is_list(kind):
        return "list"
    return "text" if kind == pa.string() else "bytes" if kind == pa.binary() else "number"


def _is_list(value: Any) -> bool:
    return type(value) in (list, np.ndarray)


def _joined(lists: list[Any]) -> Any:
    """Their elements. Arrays of one dtype stay an array, which is faster and keeps the dtype."""
    lists = [each for each in lists if type(each) is np.ndarray or each]
    if lists and all(type(each) is np.ndarray and each.dtype == lists[0].dtype for each in lists):
        return np.concatenate(lists)
    plain = (each if type(each) is list else each.tolist() for each in lists)
    return list(itertools.chain.from_iterable(plain))


def _wider(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    if one == other or pa.bool_() in (one, other):
        return other if one == pa.bool_() else one
    schemas = [pa.schema([("number", kind)]) for kind in (one, other)]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


def _number(value: Any, kind: pa.DataType) -> Any:
    """None if the type cannot hold it exactly."""
    if type(value) is bool and kind != pa.bool_():
        return int(value)
    try:
        pa.scalar(value, kind)
    except _MISFITS:
        return None
    return value


def _json(value: Any) -> str | None:
    try:
        return json.dumps(value, ensure_ascii=False, default=np.ndarray.tolist)
    except unless_interrupt(TypeError):  # it holds bytes
        return None
