"""The scripts and stored settings of trajectory buffers."""

import functools

from rl_transport._base.arguments import byte_size, choice
from rl_transport._delivery import buffers
from rl_transport._delivery.scripts import SnapshotScripts
from rl_transport._objects.trajectories import replies
from rl_transport._run.client import ObjectType
from rl_transport._run.scripts import Kind
from rl_transport._run.settings import Setting, optional, positive

_SAMPLERS = ("uniform", "prioritized")

_SETTINGS = {
    "max_steps": Setting(1_000_000, optional(positive)),
    "max_bytes": Setting(None, optional(byte_size)),
    "min_steps": Setting(1, positive),
    "sampler": Setting("uniform", functools.partial(choice, options=_SAMPLERS), shapes_data=True),
    **buffers.SETTINGS,
}

_kind = Kind("trajectories")
TRAJECTORIES = ObjectType(_kind, _SETTINGS, "TrajectoryBuffer", "steps")
_LAYOUT = "trajectories.log.stored_layout"
DECLARE = _kind.once("declare", "layout", details=_LAYOUT).replying(replies.Declared)
WIDEN = _kind.once("widen", "known wider", details=_LAYOUT)
APPEND = _kind.write("append", "token").replying(replies.Appended)
FOLLOW = _kind.repeatable(
    "follow", "cursor layout updates #most_steps #sampled #reported"
).replying(replies.LogPage)
REJECT = _kind.once("reject", "entry outcome")
DRAW = _kind.once(
    "draw", "#size #most cursor opened", details="trajectories.log.writers_failures"
).replying(replies.Granted)
PRIORITIZE = _kind.once("prioritize", "top").replying(replies.Prioritized)
PRIORITIES = _kind.repeatable("priorities").replying(replies.StoredPriorities)
COMPACT = _kind.repeatable("compact")
LOADING = _kind.repeatable("loading", "#has_begun")
SNAPSHOTS = SnapshotScripts(_kind)
CLEAR = _kind.once("clear")
FINISH = _kind.once("finish")
