"""The scripts and stored settings of queues."""

import functools

from rl_transport._base.arguments import byte_size, choice, integer
from rl_transport._delivery import scripts as shared
from rl_transport._run.client import ObjectType
from rl_transport._run.scripts import Kind
from rl_transport._run.settings import Setting, optional, positive

_SETTINGS = {
    "max_items": Setting(None, optional(positive)),
    "max_waiting": Setting(None, optional(positive)),
    "max_bytes": Setting(2 * 2**30, byte_size),
    "when_full": Setting(
        "wait", functools.partial(choice, options=("wait", "drop_oldest", "raise"))
    ),
    "max_attempts": Setting(5, optional(positive)),
    "max_lag": Setting(None, optional(functools.partial(integer, high=1000))),
    "per_version": Setting(None, optional(positive)),
    "producers": Setting(None, optional(positive)),
}

_kind = Kind("queue")
QUEUE = ObjectType(_kind, _SETTINGS, "Queue")
PUT = _kind.write("put", "token", "too_large: #taken #size | any: #taken #pushed_out")
RESERVE = _kind.once("reserve", "reservation #version #cancels", "any: #version")
PRODUCE = _kind.once("produce", "#inside failure")
CLEAR = _kind.once("clear")
REMOVE_GROUP = _kind.once("remove_group", "group")
LIST_LETTERS = _kind.repeatable("letters", "group after #most", "ok: after ids records")
MOVE_LETTERS = _kind.job("move_letters", "group action #all", "ok: #moved")
FOLLOWING = _kind.repeatable("following", "id #most", "ok: records")
DROPS = _kind.repeatable("drops", "", "ok: drops")
LEASES = shared.LeaseScripts(_kind)
