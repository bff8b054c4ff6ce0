"""A cell's length and its number of tokens, which the server keeps since it cannot read values."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rl_transport._values.containers import is_tensor

_MOST_WRAPPINGS = 4
"""A pickled cell may contain itself."""


def length_word(cell: Any) -> str:
    """The length of its first axis, followed by ":tokens" if those differ, or "?" if unknown."""
    shape = getattr(cell, "shape", None)
    if type(cell) is np.ndarray and cell.ndim == 1 and cell.dtype.kind in "biuf":
        return str(len(cell))  # the usual cell, of which a write has thousands
    if shape is not None:
        length = int(shape[0]) if len(shape) else 1
    else:
        length = len(cell) if isinstance(cell, Sequence) else 1
    tokens = _tokens(cell, _MOST_WRAPPINGS)
    if tokens is None:
        return f"{length}?"
    return str(length) if tokens == length else f"{length}:{tokens}"


def _tokens(cell: Any, wrappings: int) -> int | None:
    """None unless the cell is one sequence of numbers.

    Several sequences may be turns, which add up, or views of the same tokens, which do not.
    """
    if cell is None:
        return 0
    if isinstance(cell, str | bytes | bytearray):
        return None if cell else 0
    if hasattr(cell, "keys"):  # a TensorDict has a shape too, so this comes first
        has_ids = isinstance(cell, Mapping) and "input_ids" in cell and wrappings
        return _tokens(cell["input_ids"], wrappings - 1) if has_ids else None
    if (shape := getattr(cell, "shape", None)) is not None:
        size = math.prod(shape)
        is_numeric = not isinstance(cell, np.ndarray) or cell.dtype.kind not in "OSU"
        return int(size) if size == 0 or (is_numeric and size in shape) else None
    if not isinstance(cell, Sequence):
        return None
    if set(map(type, cell)) <= {int, float, bool} or all(map(_is_number, cell)):
        return len(cell)
    return _tokens(cell[0], wrappings - 1) if len(cell) == 1 and wrappings else None


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray) or is_tensor(value):
        return not value.ndim
    # Engines give None as the log-probability of a prompt's first token.
    return value is None or isinstance(value, numbers.Number | np.bool_)
