"""What a pool asks of one server in one round trip, and what it gets back.

The channel may deliver an order twice, or after later ones. So the orders to one server are
numbered, and the server carries out each of them once and in turn.

An order's body is a dict. It has `questions`, or a column of `actions` for the first of its
environments and the `resets` of the others. It has `ids` unless the head gives them as a range. If
it would have only an array of actions, it is that array.

A reply is a dict with `failures` by id, and with the `answers` or the columns of the other
environments. It leaves out a column that lies in the shared arrays, and infos that are all empty.
If that leaves nothing, its body is empty. It may also describe the shared `arrays`, have the
`finals` of episodes that the server has restarted, or be only the `refusal` of an unreadable order.
"""

import enum
import struct
from collections.abc import Sequence
from typing import Any, TypeAlias

HEAD = struct.Struct("<8sQQQB?iii")
"""An order's key in the channel: the name of its series of orders, the pool's term, its serial, the
oldest serial that the pool still waits for, the mode, whether the pool has the shared arrays, and
the start, stop and step of its ids."""

COLUMNS = "observation", "reward", "terminated", "truncated", "info"

Ids: TypeAlias = range | list[int]


class Mode(enum.IntEnum):
    """All but the first are for vector environments, which get results ready for a batch."""

    POOL = 0
    NO_AUTORESET = 1
    NEXT_STEP = 2
    SAME_STEP = 3
    SB3 = 4
    """Like `SAME_STEP`, but an observation is forced into its space, as `DummyVecEnv` does."""


def compact(numbers: Sequence[int]) -> Ids:
    """A range if they make a rising one. That is quick to send, to look up and to index by."""
    listed = list(numbers)
    step = listed[1] - listed[0] if len(listed) > 1 else 1
    if listed and step > 0 and listed[-1] - listed[0] == step * (len(listed) - 1):
        span = range(listed[0], listed[-1] + 1, step)
        if list(span) == listed:
            return span
    return listed


def as_index(numbers: Ids) -> Any:
    return slice(numbers.start, numbers.stop, numbers.step) if type(numbers) is range else numbers
