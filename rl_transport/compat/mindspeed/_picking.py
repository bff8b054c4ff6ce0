"""Which rows a consumer gets. A unit is a group or a single row, as a range of indexes."""

import random
from collections.abc import Sequence

from rl_transport.compat.mindspeed._board import Board
from rl_transport.compat.mindspeed._layout import Layout, View, whole_number
from rl_transport.compat.mindspeed._names import BALANCED_CONSUMERS, LENGTH_COLUMNS, ROLLOUT

# The host seeds the global generator alike in every worker, which would make them all collide.
_random = random.SystemRandom()


def checked_count(layout: Layout, count: int | None, grouped: bool) -> int:
    if count is None:
        raise ValueError("get_experience needs experience_count or indexes")
    count = whole_number("experience_count", count, 1)
    if count > layout.size:
        raise ValueError(f"experience_count is {count}, and there are only {layout.size} rows")
    if grouped and count % layout.group_size:
        raise ValueError(
            f"with get_n_samples, experience_count must be a multiple of n_samples_per_prompt, "
            f"{layout.group_size}, not {count}"
        )
    return count


def units_of(view: View, eligible: set[int], grouped: bool) -> list[range]:
    """Lowest first."""
    return view.whole_groups(eligible) if grouped else [range(i, i + 1) for i in sorted(eligible)]


def first(units: Sequence[range], count: int, *, or_fewer: bool = False) -> list[int]:
    indexes = [index for unit in units for index in unit][:count]
    return indexes if or_fewer or len(indexes) == count else []


def _leftovers(view: View, consumer: str, eligible: set[int], count: int) -> list[int]:
    """A rollout worker that died halfway through a batch leaves rows that make no whole one."""
    if consumer != ROLLOUT or len(eligible) + len(view.taken(ROLLOUT)) < view.layout.size:
        return []
    return sorted(eligible)[:count] if any(ROLLOUT in r.returns for r in view.rows.values()) else []


def spread(
    board: Board,
    view: View,
    consumer: str,
    ready: set[int],
    count: int,
    grouped: bool,
    balance: bool,
) -> list[int]:
    """`count` rows: a share of even weight where that is asked for and possible, else any."""
    units = units_of(view, ready, grouped)
    eligible = [index for unit in units for index in unit]
    if len(eligible) <= count:
        return first(units, count) or _leftovers(view, consumer, ready, count)
    wanted = count // len(units[0])
    if (
        balance
        and consumer in BALANCED_CONSUMERS
        and len(eligible) % count == 0
        and view.ready(LENGTH_COLUMNS, partial=True).issuperset(eligible)
    ):
        columns = board.read(view.layout, list(LENGTH_COLUMNS), eligible).values()
        lengths = {i: sum(map(int, cells)) for i, *cells in zip(eligible, *columns, strict=True)}
        weights = {unit: sum(lengths[index] for index in unit) for unit in units}
        return sorted(first(_first_full_bin(weights, wanted), count))
    return first(_random.sample(units, wanted), count)


def _first_full_bin(weights: dict[range, int], size: int) -> list[range]:
    """Deal the heaviest unit to the lightest bin, until one has `size` of them."""
    bins: list[list[range]] = [[] for _ in range(len(weights) // size)]
    loads = [0] * len(bins)
    for unit in sorted(weights, key=lambda unit: -weights[unit]):
        lightest = loads.index(min(loads))
        bins[lightest].append(unit)
        loads[lightest] += weights[unit]
        if len(bins[lightest]) == size:
            break
    return bins[lightest]
