"""The scripts and stored settings of trajectory buffers."""

import functools

from rl_transport._arguments import byte_size, choice
from rl_transport._delivery import replay
from rl_transport._run.connection import ObjectType
from rl_transport._run.scripts import Kind
from rl_transport._run.settings import Setting, optional, positive

_SAMPLERS = ("uniform", "prioritized")

_SETTINGS = {
    "max_steps": Setting(1_000_000, optional(positive)),
    "max_bytes": Setting(None, optional(byte_size)),
    "min_steps": Setting(1, positive),
    "sampler": Setting("uniform", functools.partial(choice, options=_SAMPLERS), shapes_data=True),
    **replay.SETTINGS,
}

_kind = Kind("trajectories")
TRAJECTORIES = ObjectType(_kind, _SETTINGS, "TrajectoryBuffer", "steps")
DECLARE = _kind.once(
    "declare", "layout", "ok: #source #window", details="trajectories.log.stored_layout"
)
APPEND = _kind.write("append", "token", "too_large: #taken #size | any: #taken #window")
FOLLOW = _kind.repeatable(
    "follow",
    "cursor #has_layout updates #sampled #reported",
    "ok: entries has_more #floor #end #steps settings layout updates pages",
)
REJECT = _kind.once("reject", "entry outcome")
DRAW = _kind.once(
    "draw",
    "#size #most cursor opened",
    "ok: #granted",
    details="trajectories.log.writers_failures",
)
PRIORITIZE = _kind.once("prioritize", "#page top update", "ok: #number #is_long")
PRIORITIES = _kind.repeatable("priorities", "#page #after", "ok: #number updates")
COMPACT = _kind.repeatable("compact", "#page #number update")
CLEAR = _kind.once("clear")
FINISH = _kind.once("finish")
