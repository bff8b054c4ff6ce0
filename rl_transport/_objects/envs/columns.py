"""A column has one value for each of some environments, in a form that is quick to move.

It is an array whose rows are the values, a list of the values, or a dict or tuple of columns, if
the values are dicts or tuples that are alike. The values come out with the types that they had.
"""

import itertools
from collections.abc import Mapping, Sequence
from operator import attrgetter, countOf
from typing import Any, TypeAlias

import numpy as np

from rl_transport._values.collate.leaves import stack, unstack

Column: TypeAlias = Any
Part: TypeAlias = tuple[Any, int, Column]
"""Where its values belong in a longer column, as a slice or a list; how many they are; and they."""

_STACKED_BYTES = 4096  # stacking larger arrays would cost more than it saves
_DEEPEST = 6
shape_and_dtype = attrgetter("shape", "dtype")


def is_row(value: Any) -> bool:
    """Whether it is the same again after it has been a row of an array."""
    if type(value) is np.ndarray:
        return value.ndim > 0 and value.dtype.kind in "biufc"
    is_scalar = isinstance(value, np.generic) and type(value) is value.dtype.type
    return is_scalar and value.dtype.kind in "biufc"


def has_text_keys(value: dict[Any, Any]) -> bool:
    """Other keys can be equal without being the same, as 1 and True are."""
    return countOf(map(type, value), str) == len(value)


def join(values: Sequence[Any], depth: int = _DEEPEST) -> Column:
    count = len(values)
    if count and depth and countOf(map(type, values), kind := type(values[0])) == count:
        first = values[0]
        if kind is dict:
            if not any(values):
                return {}
            if countOf(map(tuple, values), tuple(first)) == count and has_text_keys(first):
                parts = zip(first, zip(*map(dict.values, values), strict=True), strict=True)
                return {key: join(part, depth - 1) for key, part in parts}
        elif kind is tuple:
            if first and countOf(map(len, values), len(first)) == count:
                return tuple(join(part, depth - 1) for part in zip(*values, strict=True))
        elif (
            is_row(first)
            and first.nbytes <= _STACKED_BYTES
            and countOf(map(shape_and_dtype, values), shape_and_dtype(first)) == count
        ):
            return np.array(values, first.dtype)
    return list(values)


def split(column: Column, count: int) -> list[Any]:
    """The reverse of `join`. Arrays are views of the column."""
    kind = type(column)
    if kind is list:
        return column  # type: ignore[no-any-return]
    if kind is np.ndarray:  # iterating to the end would raise an IndexError, which is slow
        return list(itertools.islice(column, count))
    if not column:
        return [kind() for _ in range(count)]
    parts = [split(part, count) for part in (column.values() if kind is dict else column)]
    rows = zip(*parts, strict=True)
    return [dict(zip(column, row, strict=True)) for row in rows] if kind is dict else list(rows)


def take(column: Column, index: Any) -> Column:
    """The values at a slice, which gives views, or at a list of places."""
    kind = type(column)
    if kind is dict:
        return {key: take(part, index) for key, part in column.items()}
    if kind is tuple:
        return tuple([take(part, index) for part in column])
    if kind is list and type(index) is list:
        return [column[place] for place in index]
    return column[index]


def merge(parts: Sequence[Part], total: int) -> Column:
    """One column from several. Its arrays are new."""
    first = parts[0][2]
    kind = type(first)
    if kind is np.ndarray:
        shape, dtype = first.shape[1:], first.dtype
        merged = np.empty((total, *shape), dtype)
        for index, _, column in parts:
            if type(column) is not kind or column.shape[1:] != shape or column.dtype != dtype:
                break
            merged[index] = column
        else:
            return merged
    elif kind is not list:
        keys = _keys_of(first)
        if all(type(column) is kind and _keys_of(column) == keys for _, _, column in parts):
            inner = [merge([(at, n, each[key]) for at, n, each in parts], total) for key in keys]
            return dict(zip(keys, inner, strict=True)) if kind is dict else tuple(inner)
    values: list[Any] = [None] * total
    for index, count, column in parts:
        own = column if type(column) is list else split(take(column, [*range(count)]), count)
        if type(index) is slice:
            values[index] = own
        else:
            for place, value in zip(index, own, strict=True):
                values[place] = value
    return values


def _keys_of(column: Column) -> Sequence[Any]:
    return list(column) if type(column) is dict else range(len(column))


def stacked(column: Column) -> Any:
    """The column as a value whose leaves all have a first axis."""
    kind = type(column)
    if kind is dict:
        return {key: stacked(part) for key, part in column.items()}
    if kind is tuple:
        return tuple(map(stacked, column))
    return stack(column) if kind is list else column


def from_stacked(value: Any, count: int) -> Column:
    """The reverse of `stacked`. A list counts as a leaf."""
    if type(value) is list or (type(value) is np.ndarray and is_row(value)):
        if len(value) != count:
            raise ValueError(f"there are {len(value)} actions for {count} environments")
        return value
    if isinstance(value, Mapping):
        return {key: from_stacked(part, count) for key, part in value.items()}
    if type(value) is tuple:
        return tuple(from_stacked(part, count) for part in value)
    return unstack(value, count)
