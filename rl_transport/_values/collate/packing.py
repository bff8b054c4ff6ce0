"""Sorting rows of different lengths into micro-batches without padding."""

import bisect
import functools
import math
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
    return pack_like([], values, 0, max_tokens=max_tokens, multiple_of=multiple_of, keys=keys)


def pack_like(
    lengths_by_rank: list[list[int]],
    values: Iterable[Any],
    fillers: int,
    /,
    *,
    max_tokens: int | None,
    multiple_of: int = 1,
    keys: Iterable[Any] | None = None,
) -> list[Packed]:
    """Make as many micro-batches as the rank needs whose rows need the most.

    The last `fillers` values only show what a row looks like.
    """
    rows, multiple_of = rows_of(values), integer("multiple_of", multiple_of, 1)
    if max_tokens is not None:
        max_tokens = integer("max_tokens", max_tokens, 1)
        if max_tokens < multiple_of:
            raise ValueError(f"max_tokens, {max_tokens}, is below multiple_of, {multiple_of}")
    rows = rows if keys is None else selected(rows, keys)
    if not rows and any(lengths_by_rank):
        raise ValueError("this rank has no row that could give its micro-batches a shape")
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
                return stack_leaves(leaves, path)[: len(chosen)]
            return list(leaves)[: len(chosen)]
        field, axis = joined[path]
        # An empty row does not know the other axes, so one that has tokens lends them.
        empty = field.arrays[longest][(slice(None),) * axis + (slice(0),)]
        arrays = [field.arrays[row] if lengths[row] else empty for row in chosen]
        if not chosen:
            zeros = library(empty).zeros_like(field.arrays[longest])
            arrays = [zeros[(slice(None),) * axis + (slice(1),)]]
        return of_same_library(pad(arrays, 0, multiple_of, axis, True, path)[0], field.leaves)

    room = math.inf if max_tokens is None else max_tokens - max_tokens % multiple_of
    bins = _bins(lengths[: len(rows) - fillers], room)
    if lengths_by_rank:
        bins = _spread(bins, lengths, max(len(_bins(each, room)) for each in lengths_by_rank))
    packed = []
    for chosen in bins:
        like = [rows[row] for row in chosen or [longest]]
        data = zip_leaves(like, functools.partial(join, chosen))
        sizes = [lengths[row] for row in chosen]
        ends = np.cumsum([0, *sizes], dtype=np.int32)
        padding = -sum(sizes) % multiple_of if chosen else multiple_of
        positions = np.concatenate([np.arange(n) for n in (*sizes, padding)])
        packed.append(Packed(data, _like(counted, ends), _like(counted, positions), chosen))
    return packed


def _bins(lengths: list[int], room: float) -> list[list[int]]:
    """The longest rows first, each into the fullest micro-batch that has room for it."""
    bins: list[list[int]] = []
    free: list[tuple[float, int]] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        place = bisect.bisect_left(free, (lengths[row], 0))
        left, number = free.pop(place) if place < len(free) else (room, len(bins))
        if number == len(bins):
            bins.append([])
        bins[number].append(row)
        bisect.insort(free, (left - lengths[row], number))
    return sorted(map(sorted, bins))


def _spread(bins: list[list[int]], lengths: list[int], count: int) -> list[list[int]]:
    """Halve the heaviest micro-batches until there are `count`, and then add empty ones."""
    if len(bins) > count:
        raise ValueError(
            f"this rank's rows need {len(bins)} micro-batches, but by their token_columns no "
            f"rank's need more than {count}. Take with token_columns that count all that is packed"
        )

    def weight(rows: list[int]) -> int:
        return sum(lengths[row] for row in rows)

    while len(bins) < count and (several := [rows for rows in bins if len(rows) > 1]):
        bins.remove(heaviest := max(several, key=weight))
        by_length = sorted(heaviest, key=lengths.__getitem__)
        bins += sorted(by_length[::2]), sorted(by_length[1::2])
    return sorted(bins) + [[] for _ in range(count - len(bins))]


def _like(field: Field, array: Any) -> Any:
    if is_tensor(first := field.arrays[0]):
        return library(first).from_numpy(array).to(first.device)
    return of_same_library(array, field.leaves)
