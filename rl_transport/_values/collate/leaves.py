"""Making arrays of the leaves of values, and stacking them."""

import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_transport._values.collate.structure import contains_itself, zip_leaves
from rl_transport._values.containers import (
    Path,
    fields_of,
    is_jax_array,
    is_tensor,
    rebuild,
    tensor_dict_in,
)
from rl_transport._values.paths import shown_path

NUMBERS = (bool, int, float, complex, np.number, np.bool_)


def stack(values: Sequence[Any]) -> Any:
    return zip_leaves(values, stack_leaves)


def unstack(value: Any, count: int, path: Path = ()) -> list[Any]:
    """The reverse of `stack`. The rows of arrays and tensors are views."""
    is_whole = isinstance(value, np.ndarray) or tensor_dict_in(value) is not None
    if not is_whole and (fields := fields_of(value)) is not None:
        columns = [unstack(child, count, (*path, name)) for name, child in fields.items()]
        rows = zip(*columns, strict=True) if columns else [()] * count
        return [rebuild(value, dict(zip(fields, row, strict=True))) for row in rows]
    shape = (len(value),) if isinstance(value, list) else tuple(getattr(value, "shape", ()))
    if shape[:1] != (count,):
        found = f"has {shape[0]} rows" if shape else "has no first axis"
        raise ValueError(f"{shown_path(path)} {found}, and must have {count}")
    return list(np.asarray(value) if is_jax_array(value) else value)


def library(array: Any) -> Any:
    return sys.modules["torch"] if is_tensor(array) else np


def of_same_library(array: Any, leaves: Sequence[Any]) -> Any:
    """JAX's arrays are joined by NumPy, since JAX would compile a program for each new shape."""
    return sys.modules["jax"].device_put(array) if all(map(is_jax_array, leaves)) else array


def _is_numeric(leaf: Any, path: Path, above: tuple[int, ...] = ()) -> bool:
    if isinstance(leaf, list | deque):
        if set(map(type, leaf)) <= {bool, int, float}:
            return True
        if id(leaf) in above:
            raise contains_itself(path)
        return all(_is_numeric(each, path, (*above, id(leaf))) for each in leaf)
    if isinstance(leaf, (np.ndarray, *NUMBERS)):
        return True
    if is_tensor(leaf):
        return not leaf.is_nested
    if is_jax_array(leaf):
        return isinstance(leaf.dtype, np.dtype)  # a random key has a dtype of JAX's own
    return isinstance(leaf, np.generic) and type(leaf).__module__ == "ml_dtypes"


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, list | deque) and leaf and all(map(is_tensor, leaf)):
        return sys.modules["torch"].stack(list(leaf))
    if is_tensor(leaf):
        return leaf
    array = np.asarray(leaf)
    is_float_list = isinstance(leaf, list | deque) and leaf and array.dtype.kind == "f"
    if is_float_list and all(type(each) is int for each in leaf):
        return np.array(leaf, _beyond_int64([array]))
    return array


def _beyond_int64(arrays: Sequence[Any]) -> np.dtype[Any]:
    """The dtype for integers that NumPy would round to floats, such as 64-bit seeds and hashes."""
    return np.dtype(object if any((array < 0).any() for array in arrays) else np.uint64)


def _with_typed_empties(leaves: Sequence[Any], arrays: list[Any]) -> list[Any]:
    """What is made from `[]` is a float by default, and must not turn integers into floats."""
    likes = [array for array in arrays if 0 not in array.shape] or [
        array
        for leaf, array in zip(leaves, arrays, strict=True)
        if not (isinstance(leaf, list | deque) and array.ndim == 1)
    ]
    like: Any = max(likes, key=lambda array: array.ndim, default=np.zeros(0, np.int64))

    def typed(array: Any) -> Any:
        shape = tuple(array.shape)
        if array.ndim == 1 and like.ndim > 1:  # it is empty along whichever axis is padded
            shape = tuple(like.shape) if 0 in like.shape else (0,) * like.ndim
        return like.new_zeros(shape) if is_tensor(like) else np.zeros(shape, like.dtype)

    return [typed(array) if 0 in array.shape else array for array in arrays]


def as_arrays(leaves: Sequence[Any], path: Path) -> list[Any] | None:
    """The leaves as all tensors or all arrays; None if they are not numeric."""
    if not all(_is_numeric(leaf, path) for leaf in leaves):
        return None
    try:
        arrays = [_as_array(leaf) for leaf in leaves]
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{shown_path(path)} is a list whose elements differ in shape") from error
    if any(0 in array.shape for array in arrays):
        arrays = _with_typed_empties(leaves, arrays)
    if len(set(map(is_tensor, arrays))) > 1:
        raise TypeError(f"{shown_path(path)} is a tensor in some items and not in others")
    if len({array.dtype for array in arrays}) > 1 and not is_tensor(arrays[0]):
        # Python numbers have no dtype to keep, and text arrays differ in width by chance.
        typed = any(
            isinstance(leaf, np.ndarray) and leaf.size and leaf.dtype.kind not in "SU"
            for leaf in leaves
        )
        if not typed:
            common = np.result_type(*{array.dtype for array in arrays})
            if common.kind == "f" and all(array.dtype.kind in "biu" for array in arrays):
                common = _beyond_int64(arrays)
            arrays = [array.astype(common) for array in arrays]
    return arrays


def stack_leaves(leaves: Sequence[Any], path: Path) -> Any:
    are_numbers = set(map(type, leaves)) == {np.ndarray} and leaves[0].dtype.kind in "biufc"
    if are_numbers and len({(leaf.dtype, leaf.shape) for leaf in leaves}) == 1:
        return np.array(leaves, leaves[0].dtype)  # several times faster than np.stack
    arrays = as_arrays(leaves, path)
    if arrays is None:
        return list(leaves)
    shapes = list(dict.fromkeys(tuple(array.shape) for array in arrays))
    if len(shapes) > 1:
        raise ValueError(
            f"cannot stack {shown_path(path)}: it has the shapes {shapes[0]} and {shapes[1]}; "
            "collate pads them"
        )
    return of_same_library(library(arrays[0]).stack(arrays), leaves)
