"""The scripts and stored settings of queues."""

import functools

from rl_transport._base.arguments import byte_size, choice
from rl_transport._base.errors import CodecError
from rl_transport._delivery import pacing
from rl_transport._delivery import scripts as shared
from rl_transport._objects.queue import replies
from rl_transport._run.client import ObjectType
from rl_transport._run.refusals import Refusal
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
    **pacing.SETTINGS,
    "producers": Setting(None, optional(positive)),
}

_REFUSALS = {
    b"overdrawn": Refusal(
        ValueError,
        "pacing of {title} will not admit {least} more items at version {version}: take "
        "per_version items in all, and then read with the next",
    ),
    b"not_rejected": Refusal(
        CodecError,
        "item {reply.refused} of {title} stays stored, but cannot be read here, and there is no "
        "room for more dead letters. dead_letters() says why those failed",
    ),
}

_kind = Kind("queue")
QUEUE = ObjectType(_kind, _SETTINGS, "Queue", refusals=_REFUSALS)
PUT = _kind.write("put", "token").replying(replies.Put)
RESERVE = _kind.once("reserve", "reservation #version #cancels").replying(replies.Reserved)
PRODUCE = _kind.once("produce", "#inside failure")
CLEAR = _kind.once("clear")
REMOVE_GROUP = _kind.once("remove_group", "group")
LIST_LETTERS = _kind.repeatable("letters", "group after #most").replying(replies.Letters)
MOVE_LETTERS = _kind.job("move_letters", "group action #all").replying(replies.Moved)
FOLLOWING = _kind.repeatable("following", "id #most").replying(replies.Following)
DROPS = _kind.repeatable("drops").replying(replies.Drops)
LEASES = shared.LeaseScripts(_kind)
for _script in PUT, LEASES.take, LEASES.end_lease:
    _kind.add_common_case(_script)
