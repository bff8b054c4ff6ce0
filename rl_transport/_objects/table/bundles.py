"""Neighbouring cells of one column travel as one array, since a payload costs more than its bytes.

A bundle is freed with the last of its cells, and is read whole, so it is kept small.
"""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

BUNDLE_BYTES = 256 * 2**10
BUNDLE_CELLS = 256
CELL_OVERHEAD = 64
"""What a cell in a bundle counts against the budget besides its data, as it would on its own."""


class Cell(NamedTuple):
    """One value that is to be written. write.lua lists the kinds."""

    row: int
    kind: str
    value: Any


def _family(value: Any) -> Any:
    """Equal for cells that can be joined along their first axis, and None for any other."""
    if type(value) is np.ndarray:
        is_plain = value.ndim and value.dtype.kind in "biufc" and value.dtype.isbuiltin == 1
        return (value.dtype.str, value.shape[1:]) if is_plain else None
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor or value.layout is not torch.strided:
        return None
    is_plain = value.ndim and value.is_cpu and not (value.is_nested or value.is_quantized)
    return (value.dtype, value.shape[1:]) if is_plain else None


def bundled(cells: list[Cell], most: int) -> Iterator[list[Cell]]:
    bundle: list[Cell] = []
    current, size = None, 0
    for cell in cells:
        family = _family(cell.value)
        size += cell.value.nbytes if family else 0
        is_full = size > BUNDLE_BYTES or len(bundle) >= most
        if bundle and (family is None or family != current or is_full):
            yield bundle
            bundle, size = [], cell.value.nbytes if family else 0
        bundle.append(cell)
        current = family
    if bundle:
        yield bundle


def part_of(bundle: Any, start: int, length: int, copy: bool) -> Any:
    part = bundle[start : start + length]
    # Tensors that share their storage are saved together, and confuse autograd.
    return part.clone() if copy and type(part) is not np.ndarray else part
