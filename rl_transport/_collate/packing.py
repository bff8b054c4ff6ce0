"""Sorting rows of different lengths into micro-batches without padding."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_transport._arguments import integer
from rl_transport._collate.leaves import as_arrays, library, of_same_library
from rl_transport._collate.padding import collate, rows_of, selected
from rl_transport._collate.structure import shown, zip_leaves
from rl_transport._containers import Path, is_tensor


@dataclass(frozen=True, eq=False)
class Packed:
    """One micro-batch. Row `rows[i]` lies at `cu_seqlens[i]:cu_seqlens[i + 1]` of each array.

    `position_ids` start again at 0 with each row, and with the padding that may follow the last.
    """

    data: Any
    cu_seqlens: Any
    position_ids: Any
    rows: list[int]


def pack(
    values: Iterable[Any],
    *,
    max_tokens: int | None = None,
    multiple_of: int = 1,
    keys: Iterable[Any] | None = None,
) -> list[Packed]:
    """Sort rows into few micro-batches of at most `max_tokens`, and join each end to end.

    The arrays of one row must have one length. Single numbers are stacked, and other fields come
    as lists. A row that is longer than `max_tokens` comes alone. Each micro-batch is filled up
    with zeros to a multiple of `multiple_of`. `keys` selects fields of dicts.
    """
    rows, multiple_of = rows_of(values), integer("multiple_of", multiple_of, 1)
    if max_tokens is not None:
        max_tokens = integer("max_tokens", max_tokens, 1)
        if max_tokens < multiple_of:
            raise ValueError(f"max_tokens, {max_tokens}, is below multiple_of, {multiple_of}")
    rows = rows if keys is None else selected(rows, keys)
    if not rows:
        return []
    lengths, leaves = _lengths(rows)
    room = sum(lengths) if max_tokens is None else max_tokens - max_tokens % multiple_of
    packed = []
    for chosen in _bins(lengths, room):
        data, _ = collate([rows[row] for row in chosen], multiple_of=multiple_of, packed=True)
        sizes = [lengths[row] for row in chosen]
        ends = np.cumsum([0, *sizes], dtype=np.int32)
        positions = np.concatenate([np.arange(n) for n in (*sizes, -sum(sizes) % multiple_of)])
        packed.append(Packed(data, _like(leaves, ends), _like(leaves, positions), chosen))
    return packed


def _lengths(rows: list[Any]) -> tuple[list[int], Sequence[Any]]:
    """Each row's length, and the first field that has those lengths."""
    fields: dict[Path, tuple[list[int], Sequence[Any]]] = {}

    def measure(leaves: Sequence[Any], path: Path) -> Any:
        arrays = as_arrays(leaves, path)
        if arrays is not None and any(array.ndim for array in arrays):
            if (single := next((n for n, a in enumerate(arrays) if not a.ndim), None)) is not None:
                raise ValueError(f"{shown(path)} is a single value in row {single}, and not in all")
            fields[path] = [array.shape[0] for array in arrays], leaves
        return leaves[0]  # what is built from these is not used

    zip_leaves(rows, measure)
    if not fields:
        raise ValueError("the rows have no array that all of them share, so nothing can be joined")
    first, *others = fields
    for path in others:
        for row, (own, length) in enumerate(zip(fields[path][0], fields[first][0], strict=True)):
            if own != length:
                raise ValueError(
                    f"in row {row}, {shown(first)} has length {length} and {shown(path)} has "
                    f"{own}. The arrays of a row must have one length; keys=[...] selects some"
                )
    return fields[first]


def _bins(lengths: list[int], room: int) -> list[list[int]]:
    """The longest rows first, each into the fullest micro-batch that has room for it."""
    bins: list[list[int]] = []
    free: list[tuple[int, int]] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        place = bisect.bisect_left(free, (lengths[row], 0))
        left, number = free.pop(place) if place < len(free) else (room, len(bins))
        if number == len(bins):
            bins.append([])
        bins[number].append(row)
        bisect.insort(free, (left - lengths[row], number))
    return sorted(map(sorted, bins))


def _like(leaves: Sequence[Any], array: Any) -> Any:
    if is_tensor(leaves[0]):
        return library(leaves[0]).from_numpy(array).to(leaves[0].device)
    return of_same_library(array, leaves)
