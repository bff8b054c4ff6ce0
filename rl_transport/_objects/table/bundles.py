"""Neighbouring cells of one column travel as one value, since a record costs more than its bytes.

A bundle is freed with the last of its cells, and is read whole, so it is kept small.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

BUNDLE_BYTES = 256 * 2**10
BUNDLE_CELLS = 256
CELL_OVERHEAD = 64
"""What a cell in a bundle counts against the budget besides its data, as it would on its own."""


NUMBER_BYTES = 25
"""What a number in a list counts: the frame of a float."""
_NUMBERS = frozenset(
    {float, bool, np.float16, np.float32, np.float64, np.int32, np.int64, np.bool_}
)


class Cells(NamedTuple):
    """Values of one column that are to be written. write.lua lists the kinds."""

    rows: Sequence[int]
    kinds: Sequence[str]
    values: Sequence[Any]


def is_number(value: Any) -> bool:
    """Whether it is bundled in a list."""
    return type(value) in _NUMBERS or (type(value) is int and value.bit_length() < 64)


def _family(value: Any) -> Any:
    """Equal for cells that can be bundled, and None for any other."""
    if type(value) is np.ndarray:
        is_plain = value.ndim and value.dtype.kind in "biufc" and value.dtype.isbuiltin == 1
        return (value.dtype.str, value.shape[1:]) if is_plain else None
    if is_number(value):
        return list
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor or value.layout is not torch.strided:
        return None
    is_plain = value.ndim and value.is_cpu and not (value.is_nested or value.is_quantized)
    return (value.dtype, value.shape[1:]) if is_plain else None


def bundled(cells: Cells, most: int) -> Iterator[Cells]:
    rows, kinds, values = cells
    first, current, size = 0, None, 0
    for at, value in enumerate(values):
        family = _family(value)
        size += (own := value.nbytes if type(family) is tuple else 0)
        is_full = size > BUNDLE_BYTES or at - first >= most
        if at and (family is None or family != current or is_full):
            yield Cells(rows[first:at], kinds[first:at], values[first:at])
            first, size = at, own
        current = family
    if values:
        yield Cells(rows[first:], kinds[first:], values[first:])


def part_of(bundle: Any, start: bytes, length: bytes, copy: bool) -> Any:
    """A cell, by the fields of its word. cells.lua describes those."""
    if start[:1] == b"#":
        return bundle[int(start[1:])]
    part = bundle[(first := int(start)) : first + int(length.rstrip(b"?"))]
    # Tensors that share their storage are saved together, and confuse autograd.
    return part.clone() if copy and type(part) is not np.ndarray else part
