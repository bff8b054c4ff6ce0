"""What a pool asks of one server in one round trip, and what it gets back.

The channel may deliver an order twice, or after later ones. So the orders to one server are
numbered, and the server carries out each of them once and in turn.

An order's environments are in rising order. Its body is a dict with `questions`, or with the
`resets` of some environments and a column of `actions` for the others. It has `ids` unless the head
gives them as a range. The usual order, a small array of actions and any plain resets for a range,
needs no codec: those follow the head, and the body is empty.

A reply is a dict with `failures` by id, and with the `answers` or the columns of the other
environments. It leaves out a column that lies in the shared arrays, and infos that are all empty.
If that leaves nothing, its body is empty. It may also describe the shared `arrays`, have the
`finals` of episodes that the server has restarted, or be only the `refusal` of an unreadable order.
"""

import enum
import struct
from array import array
from collections.abc import Mapping, Sequence
from operator import countOf
from typing import Any, TypeAlias

import numpy as np

from rl_transport._values.codec import Frame

HEAD = struct.Struct("<8sQQQBxxxQiii")
"""An order's key in the channel: the name of its series of orders, the pool's term, its serial, the
oldest serial that the pool still waits for, the mode, the number of the shared arrays that it has
or 0, and the start, stop and step of its ids."""

_ARRAY = struct.Struct("<cxxxii4x")  # the dtype's letter, the size, and the length of a row or -1
_ARRAY_AT = HEAD.size + _ARRAY.size
_MOST_BARE_BYTES = 8192

UNSEEDED = {"seed": None}
EMPTY = Frame.of(b"")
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


def bare(actions: Any, resets: Mapping[int, Any]) -> bytes:
    """The bytes that follow the head, or none if this order needs the codec."""
    if type(actions) is not np.ndarray or actions.ndim > 2 or not actions.dtype.isnative:
        return b""
    if not 0 < actions.nbytes <= _MOST_BARE_BYTES - 4 * len(resets):
        return b""
    if resets and countOf(resets.values(), UNSEEDED) < len(resets):
        return b""
    width = actions.shape[1] if actions.ndim == 2 else -1
    packed = _ARRAY.pack(actions.dtype.char.encode(), actions.size, width) + actions.tobytes()
    return packed + array("i", resets).tobytes() if resets else packed


def read_bare(key: bytes) -> dict[str, Any]:
    """The order as its body would have it."""
    letter, size, width = _ARRAY.unpack_from(key, HEAD.size)
    actions = np.frombuffer(bytearray(key), letter, size, _ARRAY_AT)
    order: dict[str, Any] = {"actions": actions if width < 0 else actions.reshape(-1, width)}
    if rest := key[_ARRAY_AT + actions.nbytes :]:
        order["resets"] = dict.fromkeys(array("i", rest), UNSEEDED)
    return order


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
