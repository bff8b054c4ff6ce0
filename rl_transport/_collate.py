"""Turning a list of like values into one value of arrays."""

import copy
import dataclasses
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rl_transport._arguments import integer

_NUMBERS = (bool, int, float, np.number, np.bool_)

_Path = tuple[Any, ...]


def stack(values: Sequence[Any]) -> Any:
    return _zip_leaves(values, _stack_leaves, ())


def collate(
    values: Iterable[Any],
    *,
    pad_value: Any = 0,
    multiple_of: int = 1,
    axis: int = 0,
    packed: bool = False,
    keys: Iterable[Any] | None = None,
) -> tuple[Any, Any]:
    """Pad rows of different lengths into one array or tensor. Returns it and the rows' lengths.

    A row is an array, a tensor or a list of numbers, and its length is that of its `axis`. That
    axis is padded at its end to a multiple of `multiple_of`, and any other to its longest row.
    With `packed`, rows are joined end to end along `axis`, and only the whole is rounded up.

    Given dicts, tuples or dataclasses of rows, both results have that structure, and `pad_value`
    may be a dict by key, in which a missing key means 0. Keys come in the first value's order, or
    are those in `keys`. Single numbers are stacked and have length 1. Other fields, such as text,
    come back as a list, with None for lengths.
    """
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"values must be a list of rows, not {type(values).__name__}")
    rows = [item.value for item in values] if hasattr(values, "put_back") else list(values)
    multiple_of, axis = integer("multiple_of", multiple_of, 1), integer("axis", axis, -64, 63)
    if rows:
        _check_pad_keys(pad_value, rows[0], ())
    if keys is not None:
        rows = _selected(rows, keys)
    lengths: dict[_Path, Any] = {}

    def join(leaves: Sequence[Any], path: _Path) -> Any:
        arrays = _as_arrays(leaves, path)
        if arrays is None:
            lengths[path] = None
            return list(leaves)
        fill = pad_value
        for key in path:
            fill = fill.get(key, 0) if isinstance(fill, Mapping) else fill
        padded, counts = _pad(arrays, fill, multiple_of, axis, packed, path)
        lengths[path] = _library(padded).asarray(counts)
        return padded

    return _zip_leaves(rows, join, ()), _zip_leaves(rows[:1], lambda _, path: lengths[path], ())


def _shown(path: _Path) -> str:
    return "value" + "".join(f"[{key!r}]" for key in path)


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _library(array: Any) -> Any:
    return sys.modules["torch"] if _is_tensor(array) else np


def _fields(value: Any) -> dict[Any, Any] | None:
    """The named children of a container, or None for a leaf. A list of numbers is a leaf."""
    if isinstance(value, dict):
        return value
    if isinstance(value, Mapping):  # iterating over a TensorDict gives its rows, not its keys
        return {key: value[key] for key in value.keys()}  # noqa: SIM118
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(enumerate(value)) if isinstance(value, tuple) else None


def _rebuild(like: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(like, Mapping):
        return OrderedDict(fields) if isinstance(like, OrderedDict) else fields
    if isinstance(like, tuple):
        return getattr(like, "_make", tuple)(fields.values())
    rebuilt = copy.copy(like)
    for name, value in fields.items():
        object.__setattr__(rebuilt, name, value)
    return rebuilt


def _zip_leaves(
    values: Sequence[Any], join: Callable[[Sequence[Any], _Path], Any], path: _Path
) -> Any:
    """The structure that all values share, with `join` applied to each set of matching leaves."""
    if not values:
        raise ValueError("there are no values to put together")
    first = _fields(values[0])
    if first is None:
        return join(values, path)
    children = [_fields(value) or {} for value in values]
    for index, fields in enumerate(children):
        if fields.keys() != first.keys():
            raise ValueError(
                f"{_shown(path)} has the fields {list(first)} in item 0 and {list(fields)} in "
                f"item {index}"
            )
    return _rebuild(
        values[0],
        {
            name: _zip_leaves([fields[name] for fields in children], join, (*path, name))
            for name in first
        },
    )


def _selected(rows: list[Any], keys: Iterable[Any]) -> list[Any]:
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise TypeError(f"keys must be a list, not {type(keys).__name__}")
    keys = list(keys)
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise TypeError(f"keys is for dicts, and item {index} is a {type(row).__name__}")
        if missing := [key for key in keys if key not in row]:
            raise ValueError(f"item {index} lacks the keys {missing}")
    return [_rebuild(row, {key: row[key] for key in keys}) for row in rows]


def _check_pad_keys(pad_value: Any, value: Any, path: _Path) -> None:
    if isinstance(pad_value, Mapping):
        fields = _fields(value) or {}
        for key, fill in pad_value.items():
            if key not in fields:
                raise ValueError(f"pad_value names {key!r}, which {_shown(path)} does not have")
            _check_pad_keys(fill, fields[key], (*path, key))


def _is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, list):
        return set(map(type, leaf)) <= {bool, int, float} or all(map(_is_numeric, leaf))
    return isinstance(leaf, (np.ndarray, *_NUMBERS)) or _is_tensor(leaf)


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, list) and leaf and all(map(_is_tensor, leaf)):
        return sys.modules["torch"].stack(leaf)
    return leaf if _is_tensor(leaf) else np.asarray(leaf)


def _as_arrays(leaves: Sequence[Any], path: _Path) -> list[Any] | None:
    """The leaves as all tensors or all arrays; None if they are not numeric."""
    if not all(map(_is_numeric, leaves)):
        return None
    try:
        arrays = [_as_array(leaf) for leaf in leaves]
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{_shown(path)} is a list whose elements differ in shape") from error
    # An empty list has no dtype of its own, and must not turn integers into floats.
    empty = [isinstance(leaf, list) and not leaf for leaf in leaves]
    if any(empty):
        like = np.zeros(0, np.int64) if all(empty) else arrays[empty.index(False)]
        none = like[:0] if like.ndim else like[None][:0]
        arrays = [none if blank else array for array, blank in zip(arrays, empty, strict=True)]
    if len(set(map(_is_tensor, arrays))) > 1:
        raise TypeError(f"{_shown(path)} is a tensor in some items and not in others")
    if len({array.dtype for array in arrays}) > 1 and not _is_tensor(arrays[0]):
        # Python numbers have no dtype to keep, and text arrays differ in width by chance.
        typed = any(isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "SU" for leaf in leaves)
        if not typed:
            common = np.result_type(*{array.dtype for array in arrays})
            arrays = [array.astype(common) for array in arrays]
    return arrays


def _stack_leaves(leaves: Sequence[Any], path: _Path) -> Any:
    are_numbers = set(map(type, leaves)) == {np.ndarray} and leaves[0].dtype.kind in "biufc"
    if are_numbers and len({(leaf.dtype, leaf.shape) for leaf in leaves}) == 1:
        return np.array(leaves, leaves[0].dtype)  # several times faster than np.stack
    arrays = _as_arrays(leaves, path)
    if arrays is None:
        return list(leaves)
    shapes = list(dict.fromkeys(tuple(array.shape) for array in arrays))
    if len(shapes) > 1:
        raise ValueError(
            f"cannot stack {_shown(path)}: it has the shapes {shapes[0]} and {shapes[1]}; "
            "collate pads them"
        )
    return _library(arrays[0]).stack(arrays)


def _pad(
    arrays: list[Any], fill: Any, multiple_of: int, axis: int, packed: bool, path: _Path
) -> tuple[Any, list[int]]:
    first = arrays[0]
    for index, array in enumerate(arrays):
        if array.ndim != first.ndim or array.dtype != first.dtype:
            raise ValueError(
                f"{_shown(path)} is {first.ndim}-dimensional {first.dtype} in item 0 and "
                f"{array.ndim}-dimensional {array.dtype} in item {index}"
            )
    if not first.ndim:
        return _library(first).stack(arrays), [1] * len(arrays)
    if not -first.ndim <= axis < first.ndim:
        raise ValueError(f"{_shown(path)} has no axis {axis}: its shape is {tuple(first.shape)}")
    lengths = [array.shape[axis] for array in arrays]
    shape = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
    longest = sum(lengths) if packed else max(lengths)
    shape[axis] = longest + -longest % multiple_of
    padded = _filled(first, shape if packed else [len(arrays), *shape], fill, path)
    start = 0
    for index, array in enumerate(arrays):
        place = [slice(size) for size in array.shape]
        if packed:
            place[axis] = slice(start, start := start + lengths[index])
        padded[tuple(place) if packed else (index, *place)] = array
    return padded, lengths


def _filled(like: Any, shape: list[int], fill: Any, path: _Path) -> Any:
    if not isinstance(fill, _NUMBERS):
        raise TypeError(f"pad_value must be a number or a dict of them, not {type(fill).__name__}")
    fill = fill.item() if isinstance(fill, np.generic) else fill
    tensor = _is_tensor(like)
    if fill == 0:  # also empty text, and zeros in every field of a structured dtype
        return like.new_zeros(shape) if tensor else np.zeros(shape, like.dtype)
    try:
        with np.errstate(all="raise"):
            sample = like.new_full((), fill) if tensor else np.full((), fill, like.dtype)
        fits = isinstance(sample.item(), float | complex) or sample.item() == fill
    except (ArithmeticError, RuntimeError, TypeError, ValueError):
        fits = False
    if not fits:
        raise ValueError(
            f"pad_value {fill!r} does not fit {_shown(path)}, which is {like.dtype}; a dict gives "
            "each key its own"
        )
    return like.new_full(shape, fill) if tensor else np.full(shape, sample)
