"""Turning a list of like values into one value of arrays."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_NUMBERS = (bool, int, float, np.number, np.bool_)


def stack(values: Sequence[Any]) -> Any:
    return _zip_leaves(values, _stack_leaves, "value")


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _fields(value: Any) -> dict[Any, Any] | None:
    """The named children of a container, or None for a leaf. A list of numbers is a leaf."""
    if isinstance(value, dict):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(enumerate(value)) if isinstance(value, tuple) else None


def _rebuild(like: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(like, dict):
        return type(like)(fields)
    if isinstance(like, tuple):
        return getattr(like, "_make", tuple)(fields.values())
    rebuilt = copy.copy(like)
    for name, value in fields.items():
        object.__setattr__(rebuilt, name, value)
    return rebuilt


def _zip_leaves(values: Sequence[Any], join: Callable[[Sequence[Any], str], Any], path: str) -> Any:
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
                f"{path} has the fields {list(first)} in item 0 and {list(fields)} in item {index}"
            )
    return _rebuild(
        values[0],
        {
            name: _zip_leaves([fields[name] for fields in children], join, f"{path}[{name!r}]")
            for name in first
        },
    )


def _as_arrays(leaves: Sequence[Any]) -> Sequence[Any] | None:
    """The leaves as all tensors or all arrays; None if they are not numeric."""
    if all(map(_is_tensor, leaves)):
        return leaves
    for leaf in leaves:
        if not isinstance(leaf, (np.ndarray, *_NUMBERS)) and not (
            isinstance(leaf, list) and all(isinstance(x, (np.ndarray, *_NUMBERS)) for x in leaf)
        ):
            return None
    return [np.asarray(leaf) for leaf in leaves]


def _stack_leaves(leaves: Sequence[Any], path: str) -> Any:
    arrays = _as_arrays(leaves)
    if arrays is None:
        return list(leaves)
    shapes = list(dict.fromkeys(tuple(array.shape) for array in arrays))
    if len(shapes) > 1:
        raise ValueError(f"cannot stack {path}: it has the shapes {shapes[0]} and {shapes[1]}")
    return (sys.modules["torch"] if _is_tensor(arrays[0]) else np).stack(list(arrays))
