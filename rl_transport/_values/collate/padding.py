"""Padding rows of different lengths into one array."""

import cmath
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rl_transport._base.arguments import integer
from rl_transport._values.collate.leaves import NUMBERS, as_arrays, library, of_same_library
from rl_transport._values.collate.structure import zip_leaves
from rl_transport._values.collate.tokens import is_image
from rl_transport._values.containers import Path, fields_of, is_tensor, is_uneven, rebuild
from rl_transport._values.paths import shown_path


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
    may be a dict by key, in which a missing key means 0. Keys keep the rows' order, are sorted
    if the rows disagree, or are those in `keys`. Single numbers are stacked and have length 1.
    Other fields, such as text or what only some rows have, come as a list, with None for lengths.
    """
    rows = rows_of(values)
    multiple_of, axis = integer("multiple_of", multiple_of, 1), integer("axis", axis, -64, 63)
    if rows:
        pad_value = _checked_pad_value(pad_value, rows, ())
    if keys is not None:
        rows = selected(rows, keys)
    lengths: dict[Path, Any] = {}

    def join(leaves: Sequence[Any], path: Path) -> Any:
        arrays = as_arrays(leaves, path)
        if arrays is None:
            lengths[path] = None
            return list(leaves)
        fill = pad_value
        for key in path:
            fill = fill.get(key, 0) if isinstance(fill, Mapping) else fill
        multiple, along = (1, 0) if is_image(path) else (multiple_of, axis)
        padded, counts = pad(arrays, fill, multiple, along, packed, path)
        lengths[path] = of_same_library(library(padded).asarray(counts), leaves)
        return of_same_library(padded, leaves)

    return zip_leaves(rows, join), zip_leaves(rows, lambda _, path: lengths[path])


def rows_of(values: Iterable[Any]) -> list[Any]:
    """A list of rows, also from a batch."""
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"values must be a list of rows, not {type(values).__name__}")
    return [item.value for item in values] if hasattr(values, "put_back") else list(values)


def selected(rows: list[Any], keys: Iterable[Any]) -> list[Any]:
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise TypeError(f"keys must be a list, not {type(keys).__name__}")
    keys = list(keys)
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise TypeError(f"keys is for dicts, and item {index} is a {type(row).__name__}")
    if rows and (missing := [key for key in keys if all(key not in row for row in rows)]):
        raise ValueError(f"every item lacks the keys {missing}")
    return [_with_only(keys, row) for row in rows]


def _with_only(keys: list[Any], row: Any) -> Any:
    fields = fields_of(row) or {}
    if is_uneven(row):
        return rebuild(row, {index: _with_only(keys, member) for index, member in fields.items()})
    return rebuild(row, {key: fields[key] for key in keys if key in fields})


def _checked_pad_value(pad_value: Any, values: list[Any], path: Path) -> Any:
    """`pad_value`, with a named tuple's field names turned into the numbers of `fields_of`."""
    if not isinstance(pad_value, Mapping):
        return pad_value
    rows, checked = [fields_of(value) or {} for value in values], {}
    names = getattr(values[0], "_fields", ())
    for name, fill in pad_value.items():
        key = names.index(name) if name in names else name
        if not (children := [row[key] for row in rows if key in row]):
            raise ValueError(f"pad_value names {name!r}, which {shown_path(path)} does not have")
        checked[key] = _checked_pad_value(fill, children, (*path, key))
    return checked


def pad(
    arrays: list[Any], fill: Any, multiple_of: int, axis: int, packed: bool, path: Path
) -> tuple[Any, list[int]]:
    first = arrays[0]
    for index, array in enumerate(arrays):
        if array.ndim != first.ndim or array.dtype != first.dtype:
            raise ValueError(
                f"{shown_path(path)} is {first.ndim}-dimensional {first.dtype} in item 0 and "
                f"{array.ndim}-dimensional {array.dtype} in item {index}"
            )
    if not first.ndim:
        return library(first).stack(arrays), [1] * len(arrays)
    if not -first.ndim <= axis < first.ndim:
        raise ValueError(
            f"{shown_path(path)} has no axis {axis}: its shape is {tuple(first.shape)}"
        )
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


def _filled(like: Any, shape: list[int], fill: Any, path: Path) -> Any:
    if not isinstance(fill, NUMBERS):
        raise TypeError(f"pad_value must be a number or a dict of them, not {type(fill).__name__}")
    fill = fill.item() if isinstance(fill, np.generic) else fill
    tensor = is_tensor(like)
    if fill == 0:  # also empty text, and zeros in every field of a structured dtype
        return like.new_zeros(shape) if tensor else np.zeros(shape, like.dtype)
    try:
        with np.errstate(all="raise"):
            sample = like.new_full((), fill) if tensor else np.full((), fill, like.dtype)
        held = sample.item()
        is_rounded = isinstance(held, float | complex) and all(map(cmath.isfinite, (held, fill)))
        fits = is_rounded or held == fill or (cmath.isnan(held) and cmath.isnan(fill))
    except (ArithmeticError, RuntimeError, TypeError, ValueError):
        fits = False
    if not fits:
        raise ValueError(
            f"pad_value {fill!r} does not fit {shown_path(path)}, which is {like.dtype}; a "
            "dict gives each key its own"
        )
    return like.new_full(shape, fill) if tensor else np.full(shape, sample)
