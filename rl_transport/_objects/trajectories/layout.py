"""The fields that every step of a buffer has, and turning steps into bytes and columns back."""

import importlib
import itertools
import math
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgpack
import numpy as np

from rl_transport._base.errors import CodecError
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._objects.trajectories.fields import (
    EXACT_IN_A_FLOAT,
    LONG_INTEGERS,
    NUMBERS,
    Field,
    elements_of,
    rows_where,
)
from rl_transport._values.codec.frame import MAX_DEPTH
from rl_transport._values.codec.limits import check_size
from rl_transport._values.containers import Path, is_tensor, tensor_dict_in
from rl_transport._values.paths import shown_path, subscript

_DICT, _TENSOR_DICT, _TUPLE, _LEAF = range(4)
_MOST_FIELDS = 2**16


class TooNarrow(Exception):
    """A step is valid, but a layout would change its values. `wider` would not."""

    def __init__(self, wider: "Layout") -> None:
        self.wider = wider


def _children(value: Any) -> Mapping[Any, Any] | None:
    if (entries := tensor_dict_in(value)) is not None:
        return dict(entries.items())
    if isinstance(value, Mapping):
        return value
    return dict(enumerate(value)) if isinstance(value, tuple) else None


def _children_of_rows(value: Any) -> Mapping[Any, Any] | None:
    """Gymnasium's final observations are an array with a dict, a tuple or None in each place."""
    if not (isinstance(value, np.ndarray) and value.dtype == object):
        return None
    columns: dict[Any, Any] = defaultdict(lambda: np.empty(value.shape, object))
    for place, row in np.ndenumerate(value):
        for key, part in (_children(row) or {}).items():
            columns[key][place] = part
    return dict(columns) or None


def _leaf_of(field: Field) -> list[Any]:
    notes: dict[str, Any] = {"original": field.original} if field.original else {}
    if field.dtype in LONG_INTEGERS and not field.has_huge_integers:
        notes["fits_float"] = True
    leaf = [_LEAF, field.dtype, field.item_size, field.shape, field.is_tensor]
    return [*leaf, notes] if notes else leaf


def _field_of(leaf: list[Any], path: Path) -> Field:
    _, dtype, item_size, shape, is_tensor, *optional = leaf
    notes = dict(*optional)
    is_huge = dtype in LONG_INTEGERS and not notes.get("fits_float")
    original = tuple(notes["original"]) if "original" in notes else None
    return Field(path, dtype, item_size, tuple(shape), is_tensor, is_huge, original)


def _tree_of(value: Any, path: Path, axes: int, seen: Iterator[int]) -> list[Any]:
    if next(seen) > _MOST_FIELDS:
        raise CodecError(f"a step has more than {_MOST_FIELDS} fields; use arrays")
    if (children := _children(value)) is None:
        field = Field.of(path, elements_of(value, "step", path), axes)
        is_plain = type(value) in (int, list) and field.dtype == "int64"
        if path[0] == "reward" and is_plain and not field.has_huge_integers:
            # Many environments give 0 as an int, and other rewards as floats.
            field = field._replace(dtype="float64")
        return _leaf_of(field)
    if len(path) > MAX_DEPTH // 4:
        raise CodecError(f"{shown_path(path[:4], 'step')} is nested too deeply, or contains itself")
    if odd := [key for key in children if not isinstance(key, str | int)]:
        raise CodecError(f"{shown_path(path, 'step')} has the key {odd[0]!r}; use text or integers")
    kind = _TUPLE if isinstance(value, tuple) else _DICT
    kind = kind if tensor_dict_in(value) is None else _TENSOR_DICT
    below = [[key, _tree_of(child, (*path, key), axes, seen)] for key, child in children.items()]
    return [kind, below]


def _check_root(value: Any, root: str) -> None:
    if _children(value) is None or isinstance(value, tuple):
        raise TypeError(f"{root} must be a dict or a TensorDict, not {type(value).__name__}")


class Layout:
    """The structure of a buffer's steps. It turns a step into the bytes of its fields."""

    def __init__(self, encoded: bytes) -> None:
        self.encoded = encoded
        self._tree = msgpack.unpackb(encoded)
        self.fields = list(self._fields(self._tree, ()))
        self.step_bytes = sum(field.size for field in self.fields)
        self._numbers = {field.path: number for number, field in enumerate(self.fields)}
        self._below: dict[Path, list[int]] = {}
        self._quick = self._quick_packer(self._tree, ())
        self.blocks = [field.rows_in_a_block for field in self.fields]
        self.originals = [field.original or (field.dtype, field.item_size) for field in self.fields]
        self.dtypes = None
        """Each field's dtype and item size if any has been widened. A chunk then names them."""
        if any(field.original for field in self.fields):
            self.dtypes = tuple((field.dtype, field.item_size) for field in self.fields)

    @classmethod
    def of(cls, step: Any, axes: int = 0) -> "Layout":
        """The first `axes` of each leaf are not part of a step."""
        _check_root(step, "steps" if axes else "a step")
        check_size(step)
        layout = cls(msgpack.packb(_tree_of(step, (), axes, itertools.count())))
        if not layout.fields:
            raise ValueError("a step must have at least one field")
        return layout

    def _fields(self, node: list[Any], path: Path) -> Iterator[Field]:
        if node[0] == _LEAF:
            yield _field_of(node, path)
        else:
            for key, child in node[1]:
                yield from self._fields(child, (*path, key))

    def with_fields(self, fields: Sequence[Field]) -> "Layout":
        def rebuilt(node: list[Any], path: Path) -> list[Any]:
            if node[0] == _LEAF:
                return _leaf_of(fields[self._numbers[path]])
            return [node[0], [[key, rebuilt(child, (*path, key))] for key, child in node[1]]]

        return Layout(msgpack.packb(rebuilt(self._tree, ())))

    def widened_for(self, other: "Layout", whose: str) -> "Layout":
        """One that also holds the steps of another layout. That may be this one."""
        ours, theirs = ({field.path: field for field in each.fields} for each in (self, other))
        fields = []
        for path in {**ours, **theirs}:
            own, given = ours.get(path), theirs.get(path)
            wider = own.widened_for(given) if own and given and own.shape == given.shape else None
            if wider is None:
                raise ValueError(
                    f"{shown_path(path, 'step')} differs between {whose} and the buffer"
                )
            fields.append(wider)
        return self if fields == self.fields else self.with_fields(fields)

    def holds(self, fields: Sequence[Field]) -> bool:
        """Whether its fields are these, or have come from them by widening."""
        return len(fields) == len(self.fields) and all(
            (own.path, own.shape, own.rows_in_a_block) == (its.path, its.shape, its.rows_in_a_block)
            and own.holds(its)
            for own, its in zip(self.fields, fields, strict=True)
        )

    def _quick_packer(self, node: list[Any], path: Path) -> Callable[[Any], Any]:
        """For a step just like the first. It gives each field's bytes, or raises `_Unusual`."""
        if node[0] == _LEAF:
            return _quick_leaf(self.fields[self._numbers[path]])
        children = [(key, self._quick_packer(child, (*path, key))) for key, child in node[1]]

        def pack(value: Any) -> list[bytes]:
            value = value if type(value) is dict else _children(value)
            if value is None or len(value) != len(children):
                raise _Unusual
            row: list[bytes] = []
            for key, pack_child in children:
                row += pack_child(value.get(key))
            return row

        return pack

    def pack(self, step: Any) -> Sequence[bytes]:
        """The bytes of each field. Like the other ways to pack, it may raise `TooNarrow`."""
        try:
            return self._quick(step)  # type: ignore[no-any-return]
        except _Unusual:
            pass
        return self._packed((self._leaves(step, "step"), (), "step"))[0]

    def pack_many(self, steps: Any) -> tuple[int, list[bytes]]:
        """How many steps there are, and the bytes of each field for all of them."""
        leaves, first = self._leaves(steps, "steps"), self.fields[0]
        shape = elements_of(leaves[first.path], "steps", first.path).shape
        if not shape:
            raise ValueError(f"{first.shown('steps')} needs a leading time axis")
        return shape[0], self._packed((leaves, shape[:1], "steps"))[0]

    def pack_block(self, steps: Any, axes: tuple[int, ...]) -> list[bytes]:
        """For steps whose leaves all begin with these axes."""
        return self._packed((self._leaves(steps, "steps"), axes, "steps"))[0]

    def pack_last(self, last: Any) -> tuple[list[bytes], tuple[int, ...]]:
        """Missing fields are zeros. Also returns their numbers."""
        leaves = self._leaves(last, "last", is_partial=True)
        return self._packed((leaves, (), "last"))[0], self._missing(leaves)

    def pack_with_last(
        self, steps: Any, last: Any, has_ended: Any
    ) -> tuple[list[bytes], list[bytes], tuple[int, ...]]:
        """A block, the rows of `last` where it `has_ended`, and the fields that those lack."""
        leaves = self._leaves(last, "last", is_partial=True)
        leaves = {path: rows_where(leaf, has_ended, "last", path) for path, leaf in leaves.items()}
        columns, rows = self._packed(
            (self._leaves(steps, "steps"), has_ended.shape, "steps"),
            (leaves, (int(np.count_nonzero(has_ended)),), "last"),
        )
        return columns, rows, self._missing(leaves)

    def _missing(self, leaves: dict[Path, Any]) -> tuple[int, ...]:
        return tuple(number for path, number in self._numbers.items() if path not in leaves)

    def _packed(self, *parts: tuple[dict[Path, Any], tuple[int, ...], str]) -> list[list[bytes]]:
        """Each part is leaves, their leading axes, and what errors call them.

        Every field is checked first, so that a step which is refused widens nothing.
        """
        rows: list[list[Any]] = [
            [
                field.packed(leaves[field.path], axes, root)
                if field.path in leaves
                else bytes(math.prod(axes) * field.size)
                for field in self.fields
            ]
            for leaves, axes, root in parts
        ]
        for row in rows:
            if not all(isinstance(each, bytes) for each in row):
                pairs = zip(self.fields, row, strict=True)
                raise TooNarrow(
                    self.with_fields([f if isinstance(r, bytes) else r for f, r in pairs])
                )
        return rows

    def _leaves(self, value: Any, root: str, *, is_partial: bool = False) -> dict[Path, Any]:
        found: dict[Path, Any] = {}

        def visit(node: list[Any], value: Any, path: Path) -> None:
            children, where = _children(value), shown_path(path, root)
            if children is None and is_partial and node[0] != _LEAF:
                children = _children_of_rows(value)
            if (node[0] == _LEAF) != (children is None):
                has = "one array" if node[0] == _LEAF else "fields inside"
                raise ValueError(
                    f"{where} is a {type(value).__name__}; this buffer has {has} there"
                )
            if children is None:
                found[path] = value
                return
            known = dict(node[1])
            for key in [key for key in children if key not in known][:1]:
                raise ValueError(
                    f"{subscript(where, key)} is no field of this buffer; it has {[*known]}"
                )
            for key, child in known.items():
                if key in children:
                    visit(child, children[key], (*path, key))
                elif not is_partial:
                    raise ValueError(
                        f"{subscript(where, key)} is missing; every step of this buffer has it"
                    )

        _check_root(value, root)
        visit(self._tree, value, ())
        return found

    def below(self, path: Path) -> list[int]:
        """The numbers of the fields at or under a path."""
        if path not in self._below:
            self._below[path] = [n for own, n in self._numbers.items() if own[: len(path)] == path]
        return self._below[path]

    def nested(self, leaves: Mapping[int, Any], path: Path = ()) -> Any:
        """The structure of a step, or of its part at `path`, with these leaves. It has dicts."""
        node = self._tree
        for key in path:
            node = dict(node[1])[key]
        return self._built(node, path, leaves)

    def _built(self, node: list[Any], path: Path, leaves: Mapping[int, Any]) -> Any:
        if node[0] == _LEAF:
            return leaves[self._numbers[path]]
        children = {key: self._built(child, (*path, key), leaves) for key, child in node[1]}
        return tuple(children.values()) if node[0] == _TUPLE else children

    def finished(self, data: dict[Any, Any], batch_size: tuple[int, ...]) -> Any:
        """A sample's data, as a TensorDict if the steps were."""
        if self._tree[0] != _TENSOR_DICT:
            return data
        return importlib.import_module("tensordict").TensorDict(data, batch_size)


class _Unusual(Exception):
    """A step needs the general way, which also says what is wrong with it."""


def _quick_leaf(field: Field) -> Callable[[Any], tuple[bytes]]:
    shape, dtype = field.shape, field.storage if field.is_native else None
    packers: dict[type, Callable[[Any], bytes]] = {}
    if dtype is not None and not shape:
        packers[dtype.type] = dtype.type.tobytes
        plain = {"bool": bool, "int64": int, "float64": float}.get(field.dtype)
        packers.update({plain: struct.Struct(dtype.char).pack} if plain else {})

    is_bounded = field.dtype in LONG_INTEGERS and not field.has_huge_integers
    most = EXACT_IN_A_FLOAT if is_bounded else 2**63 - 1
    signs = b"\x00\xff" if field.dtype == "int64" else b"\x00"

    def pack(value: Any) -> tuple[bytes]:
        kind = type(value)
        if kind is not np.ndarray and kind not in packers and is_tensor(value):
            try:
                value, kind = value.numpy(), np.ndarray
            except unless_interrupt(TypeError, RuntimeError):  # on a GPU, or of torch's own dtypes
                raise _Unusual from None
        if kind is np.ndarray and value.dtype is dtype and value.shape == shape:
            data = value.tobytes()
            # An integer whose top two bytes only repeat its sign is far from huge. Looking at those
            # takes a tenth of the time that NumPy needs for a minimum and a maximum.
            if not is_bounded or ((top := data[7::8]) == data[6::8] and not top.strip(signs)):
                return (data,)
        elif kind in packers and (not (is_bounded or kind is int) or -most <= int(value) <= most):
            return (packers[kind](value),)
        if (kind is np.ndarray or isinstance(value, NUMBERS)) and isinstance(
            packed := field.packed(value, (), "step"), bytes
        ):
            return (packed,)
        raise _Unusual

    return pack
