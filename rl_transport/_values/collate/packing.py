"""Sorting rows of different lengths into micro-batches without padding."""

import bisect
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_transport._base.arguments import integer
from rl_transport._values.collate.leaves import NUMBERS, library, of_same_library, stack_leaves
from rl_transport._values.collate.padding import pad, rows_of, selected
from rl_transport._values.collate.structure import zip_leaves
from rl_transport._values.collate.tokens import Field, count_tokens, fields_with_axes, token_axis
from rl_transport._values.containers import Path, is_tensor


@dataclass(frozen=True, eq=False)
class Packed:
    """One micro-batch. Row `rows[i]` lies at `cu_seqlens[i]:cu_seqlens[i + 1]` of the token axis.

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

    Each array is joined along the axis that has the row's tokens. Single numbers are stacked, and
    images and other fields come as lists. A row that is longer than `max_tokens` comes alone. Each
    micro-batch is filled up with zeros to a multiple of `multiple_of`. `keys` selects fields.
    """
    rows, multiple_of = rows_of(values), integer("multiple_of", multiple_of, 1)
    if max_tokens is not None:
        max_tokens = integer("max_tokens", max_tokens, 1)
        if max_tokens < multiple_of:
            raise ValueError(f"max_tokens, {max_tokens}, is below multiple_of, {multiple_of}")
    rows = rows if keys is None else selected(rows, keys)
    if not rows:
        return []
    fields = fields_with_axes(rows)
    counted, lengths = count_tokens(fields)
    longest = lengths.index(max(lengths))
    joined = {
        field.path: (field, axis)
        for field in fields
        if (axis := token_axis(field, counted, lengths)) is not None
    }

    def join(chosen: list[int], leaves: Sequence[Any], path: Path) -> Any:
        if path not in joined:
            if all(isinstance(each, NUMBERS) or getattr(each, "ndim", 1) == 0 for each in leaves):
                return stack_leaves(leaves, path)
            return list(leaves)
        field, axis = joined[path]
        # An empty row does not know the other axes, so one that has tokens lends them.
        empty = field.arrays[longest][(slice(None),) * axis + (slice(0),)]
        arrays = [field.arrays[row] if lengths[row] else empty for row in chosen]
        return of_same_library(pad(arrays, 0, multiple_of, axis, True, path)[0], field.leaves)

    room = sum(lengths) if max_tokens is None else max_tokens - max_tokens % multiple_of
    packed = []
    for chosen in _bins(lengths, room):
        data = zip_leaves([rows[row] for row in chosen], functools.partial(join, chosen))
        sizes = [lengths[row] for row in chosen]
        ends = np.cumsum([0, *sizes], dtype=np.int32)
        positions = np.concatenate([np.arange(n) for n in (*sizes, -sum(sizes) % multiple_of)])
        packed.append(Packed(data, _like(counted, ends), _like(counted, positions), chosen))
    return packed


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


def _like(field: Field, array: Any) -> Any:
    if is_tensor(first := field.arrays[0]):
        return library(first).from_numpy(array).to(first.device)
    return of_same_library(array, field.leaves)
