"""Naming a part of a nested value in an error, as in `value['info'][3]`."""

import functools
from collections.abc import Sequence
from typing import Any

_MOST_KEYS = 12


def subscript(parent: str, key: Any) -> str:
    return f"{parent}[{key!r}]"


def shown_path(path: Sequence[Any], root: str = "value") -> str:
    text = functools.reduce(subscript, path[:_MOST_KEYS], root)
    return text if len(path) <= _MOST_KEYS else f"{text}..."
