"""The fields that every step of a buffer has, and turning steps into bytes and columns back."""

import functools
import importlib
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np

from rl_transport._codec import gpu
from rl_transport._codec.builder import torch_dtype
from rl_transport._codec.encoder import flat_tensor
from rl_transport._codec.frame import COMMON_DTYPES, MAX_DEPTH
from rl_transport._containers import Path, is_tensor, tensor_dict_in
from rl_transport._errors import CodecError
from rl_transport._interrupts import is_interrupt

_DICT, _TENSOR_DICT, _TUPLE, _LEAF = range(4)
_BLOCK_BYTES = 64 * 2**10
_NUMBERS = (bool, int, float, complex, np.generic)
_NATIVE = {dtype.name for dtype in COMMON_DTYPES}
_RANK_OF_KIND = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


class Field(NamedTuple):
    path: Path
    dtype: str
    """NumPy's name, or that of a float which only torch and ml_dtypes have."""
    item_size: int
    shape: tuple[int, ...]
    is_tensor: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.item_size

    @property
    def storage(self) -> np.dtype[Any]:
        """The dtype of its column."""
        return np.dtype(self.dtype if self.is_native else f"u{self.item_size}")

    @property
    def is_native(self) -> bool:
        return self.dtype in _NATIVE

    @property
    def rows_in_a_block(self) -> int:
        """For a frame, which a learner keeps compressed. It is 0 for a small field."""
        if self.size < (2**10 if "int" in self.dtype or self.dtype == "bool" else 2**14):
            return 0
        return 1 if self.size > _BLOCK_BYTES else max(4, _BLOCK_BYTES // self.size)

    def shown(self, root: str = "step") -> str:
        return _shown(root, self.path)

    def typed(self, column: Any, device: Any = None) -> Any:
        """Rows of its column, as what its first writer gave."""
        if self.is_tensor:
            dtype, torch = torch_dtype(self.dtype), importlib.import_module("torch")
            tensor = torch.from_numpy(column).view(dtype)
            return tensor if device is None else gpu.move(tensor, device)
        if self.is_native:
            return column
        return column.view(getattr(importlib.import_module("ml_dtypes"), self.dtype))


def _shown(root: str, path: Path) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def _children(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping) and tensor_dict_in(value) is None:
        return value
    if (entries := tensor_dict_in(value)) is not None:
        return dict(entries.items())
    return dict(enumerate(value)) if isinstance(value, tuple) else None


def _elements(value: Any, where: str) -> Any:
    """A leaf as an array or a tensor of numbers."""
    if is_tensor(value):
        if value.layout is importlib.import_module("torch").strided and not value.is_nested:
            return value
    elif isinstance(value, (list, *_NUMBERS)) or hasattr(value, "__array__"):
        try:
            array = np.asarray(value)
        except ValueError as error:
            if is_interrupt(error):
                raise
            raise ValueError(f"{where} is a list whose elements differ in shape") from None
        if array.dtype.name in _NATIVE or array.dtype.type.__module__ == "ml_dtypes":
            return array
    what = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
    raise CodecError(f"{where} is {what}; a step holds only arrays, tensors and numbers")


def _dtype_name(elements: Any) -> str:
    return (
        str(elements.dtype).removeprefix("torch.") if is_tensor(elements) else elements.dtype.name
    )


def _tree_of(value: Any, path: Path, axes: int) -> list[Any]:
    if (children := _children(value)) is None:
        elements = _elements(value, _shown("step", path))
        name, size = _dtype_name(elements), elements.itemsize
        if path == ("reward",) and type(value) in (int, list) and name == "int64":
            name = "float64"  # many environments give 0 as an int, and other rewards as floats
        return [_LEAF, name, size, list(elements.shape[axes:]), is_tensor(elements)]
    if len(path) > MAX_DEPTH // 4:
        raise CodecError(f"{_shown('step', path[:4])} is nested too deeply, or contains itself")
    if odd := [key for key in children if not isinstance(key, str | int)]:
        raise CodecError(f"{_shown('step', path)} has the key {odd[0]!r}; use text or integers")
    kind = _TUPLE if isinstance(value, tuple) else _DICT
    kind = kind if tensor_dict_in(value) is None else _TENSOR_DICT
    return [kind, [[key, _tree_of(child, (*path, key), axes)] for key, child in children.items()]]


def _check_root(value: Any, root: str) -> None:
    if _children(value) is None or isinstance(value, tuple):
        raise TypeError(f"{root} must be a dict or a TensorDict, not {type(value).__name__}")


class Layout:
    def __init__(self, encoded: bytes) -> None:
        self.encoded = encoded
        self._tree = msgpack.unpackb(encoded)
        self.fields = list(self._fields(self._tree, ()))
        self.step_bytes = sum(field.size for field in self.fields)
        self._numbers = {field.path: number for number, field in enumerate(self.fields)}
        self._quick = self._quick_packer(self._tree, ())

    @classmethod
    def of(cls, step: Any, *, has_time_axis: bool = False) -> "Layout":
        _check_root(step, "steps" if has_time_axis else "a step")
        layout = cls(msgpack.packb(_tree_of(step, (), int(has_time_axis))))
        if not layout.fields:
            raise ValueError("a step must have at least one field")
        return layout

    def _fields(self, node: list[Any], path: Path) -> Iterator[Field]:
        if node[0] == _LEAF:
            yield Field(path, node[1], node[2], tuple(node[3]), node[4])
        else:
            for key, child in node[1]:
                yield from self._fields(child, (*path, key))

    def _quick_packer(self, node: list[Any], path: Path) -> Callable[[Any], Any]:
        """For a step just like the first. It gives each field's bytes, or raises `_Unusual`."""
        if node[0] == _LEAF:
            return _quick_leaf(self.fields[self._numbers[path]])
        children = [(key, self._quick_packer(child, (*path, key))) for key, child in node[1]]

        def pack(value: Any) -> list[bytes]:
            if type(value) is not dict or len(value) != len(children):
                raise _Unusual
            row: list[bytes] = []
            for key, pack_child in children:
                row += pack_child(value.get(key))
            return row

        return pack

    def pack(self, step: Any) -> Sequence[bytes]:
        """The bytes of each field."""
        try:
            return self._quick(step)  # type: ignore[no-any-return]
        except _Unusual:
            pass
        leaves = self._leaves(step, "step")
        return [_bytes_of(field, leaves[field.path], (), "step") for field in self.fields]

    def pack_many(self, steps: Any) -> tuple[int, list[bytes]]:
        """How many steps there are, and the bytes of each field for all of them."""
        leaves, first = self._leaves(steps, "steps"), self.fields[0]
        shape = _elements(leaves[first.path], first.shown("steps")).shape
        if not shape:
            raise ValueError(f"{first.shown('steps')} needs a leading time axis")
        return shape[0], [_bytes_of(f, leaves[f.path], shape[:1], "steps") for f in self.fields]

    def pack_last(self, last: Any) -> tuple[list[bytes], bool]:
        """Missing fields are zeros. Also returns whether it has a whole observation."""
        leaves = self._leaves(last, "last", is_partial=True)
        row = [
            _bytes_of(field, leaves[field.path], (), "last")
            if field.path in leaves
            else bytes(field.size)
            for field in self.fields
        ]
        return row, all(field.path in leaves for field in self.fields if field.path[0] == "obs")

    def _leaves(self, value: Any, root: str, *, is_partial: bool = False) -> dict[Path, Any]:
        found: dict[Path, Any] = {}

        def visit(node: list[Any], value: Any, path: Path) -> None:
            children, where = _children(value), _shown(root, path)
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
                raise ValueError(f"{where}[{key!r}] is no field of this buffer; it has {[*known]}")
            for key, child in known.items():
                if key in children:
                    visit(child, children[key], (*path, key))
                elif not is_partial:
                    raise ValueError(
                        f"{where}[{key!r}] is missing; every step of this buffer has it"
                    )

        _check_root(value, root)
        visit(self._tree, value, ())
        return found

    def below(self, key: str) -> list[int]:
        """The numbers of the fields under a top-level key."""
        return [number for number, field in enumerate(self.fields) if field.path[0] == key]

    def nested(self, leaves: Mapping[int, Any], key: str | None = None) -> Any:
        """The structure of a step, or of its part under `key`, with these leaves. It has dicts."""
        if key is None:
            return self._built(self._tree, (), leaves)
        return self._built(dict(self._tree[1])[key], (key,), leaves)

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

    def pack(value: Any) -> tuple[bytes]:
        kind = type(value)
        if kind is np.ndarray and value.dtype is dtype and value.shape == shape:
            return (value.tobytes(),)
        if kind in packers and (kind is not int or -(2**63) <= value < 2**63):
            return (packers[kind](value),)
        if dtype is None or shape or not isinstance(value, _NUMBERS):
            raise _Unusual
        return (_bytes_of(field, value, (), "step"),)

    return pack


def _bytes_of(field: Field, value: Any, axes: tuple[int, ...], root: str) -> bytes:
    """Arrays must have the field's dtype. Single numbers and lists are converted where they fit."""
    where = functools.partial(field.shown, root)
    elements = _elements(value, where())
    if (shape := tuple(elements.shape)) != (wanted := (*axes, *field.shape)):
        raise ValueError(f"{where()} has the shape {shape}; this buffer needs {wanted}")
    name = _dtype_name(elements)
    if name == field.dtype and is_tensor(elements):
        return bytes(flat_tensor(elements).cpu().numpy().tobytes() if field.size else b"")
    if name == field.dtype:
        return bytes(elements.astype(elements.dtype.newbyteorder("="), copy=False).tobytes())
    if field.is_native and (not field.shape or isinstance(value, list)):
        numbers = np.asarray(elements.tolist()) if is_tensor(elements) else elements
        rank, own = _RANK_OF_KIND.get(numbers.dtype.kind, 2), _RANK_OF_KIND[field.storage.kind]
        with np.errstate(over="ignore"):
            converted = numbers.astype(field.storage) if rank <= own else None
        if converted is not None and np.array_equal(
            *((converted, numbers) if own < 2 else map(np.isinf, (converted, numbers)))
        ):
            return bytes(converted.tobytes())
    raise ValueError(f"{where()} has dtype {name}, and does not fit this buffer's {field.dtype}")
