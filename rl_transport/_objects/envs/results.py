"""Makes what a pool hands out from the results that its orders hold."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rl_transport._objects.envs.calling import Order
from rl_transport._objects.envs.columns import Column, merge, split, stacked, take
from rl_transport._objects.envs.messages import COLUMNS, Ids

_PYTHON_NUMBERS = frozenset({float, int, bool})

Piece: TypeAlias = tuple[Order, Ids, Sequence[Column]]
"""An order, some of its environments, and the five columns of those. They may be shared memory."""


@dataclass(slots=True, eq=False)
class Step:
    """What environment `id` returned. After a reset, the reward is 0 and `is_reset` is true."""

    id: int
    observation: Any
    reward: Any
    terminated: bool
    truncated: bool
    info: Any
    is_reset: bool = False


@dataclass(slots=True, eq=False)
class Steps:
    """What several environments returned. Each array has a row for each of `ids`.

    `observation` has the structure of one observation, with a new first axis on each leaf.
    """

    ids: NDArray[np.int64]
    observation: Any
    reward: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    info: list[Any]
    is_reset: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.ids)


def piece_of(order: Order, ids: list[int]) -> Piece:
    """`ids` are in the order's own order."""
    if len(ids) == len(order.answered):
        return order, order.answered, order.columns
    places = dict(zip(order.answered, itertools.count(), strict=False))
    return order, ids, take(order.columns, [places[number] for number in ids])


def pieces_of(ready: Mapping[int, Order]) -> list[Piece]:
    return [
        piece_of(order, list(ids)) for order, ids in itertools.groupby(ready, ready.__getitem__)
    ]


def listed(pieces: Iterable[Piece]) -> list[Step]:
    steps: list[Step] = []
    for order, ids, columns in pieces:
        count, sent, values = len(ids), order.reply or (), []
        for name, column in zip(COLUMNS, columns, strict=True):
            if name in sent or name == "info":
                values.append(split(column, count))
            elif name == "observation":
                values.append(split(merge([(slice(None), count, column)], count), count))
            else:
                values.append(column.tolist())
        steps += map(Step, ids, *values, map(order.resets.__contains__, ids))
    return steps


def stacked_steps(pieces: Sequence[Piece], ids: list[int]) -> Steps:
    total, start, parts = len(ids), 0, []
    reward, terminated, truncated = np.empty(total), np.empty(total, bool), np.empty(total, bool)
    is_reset, infos = np.zeros(total, bool), []
    for order, own, columns in pieces:
        index = slice(start, start := start + len(own))
        parts.append((index, len(own), columns[0]))
        for target, place in (reward, 1), (terminated, 2), (truncated, 3):
            target[index] = _numbers(columns[place], len(own), COLUMNS[place])
        if order.resets:
            is_reset[index] = list(map(order.resets.__contains__, own))
        infos += split(columns[4], len(own))
    observation = stacked(merge(parts, total)) if parts else np.empty(0)
    numbers = np.array(ids, np.int64)
    return Steps(numbers, observation, reward, terminated, truncated, infos, is_reset)


def _numbers(column: Column, count: int, name: str) -> Any:
    """An assignment would take a dict for True, and None for NaN."""
    if type(column) is list and _PYTHON_NUMBERS.issuperset(map(type, column)):
        return column
    if type(column) is list:
        column = np.array([np.ravel(each) for each in column if np.size(each) == 1])
    if type(column) is not np.ndarray or column.dtype.kind not in "biuf" or column.size != count:
        raise TypeError(f"with stack=True, each environment's {name} must be a single number")
    return column.reshape(count)
