"""The scripts and stored settings of replay buffers."""

import functools

from rl_transport._base.arguments import byte_size, choice, real
from rl_transport._delivery import buffers
from rl_transport._delivery import scripts as shared
from rl_transport._objects.replay import replies
from rl_transport._run.client import ObjectType
from rl_transport._run.scripts import Kind
from rl_transport._run.settings import Setting, optional, positive

_SAMPLERS = ("uniform", "prioritized", "newest", "least_used", "highest")

_SETTINGS = {
    "max_items": Setting(None, optional(positive)),
    "max_bytes": Setting(2 * 2**30, optional(byte_size)),
    "sampler": Setting("uniform", functools.partial(choice, options=_SAMPLERS), shapes_data=True),
    "evict": Setting(
        "oldest", functools.partial(choice, options=("oldest", "lowest")), shapes_data=True
    ),
    "min_items": Setting(1, positive),
    "max_uses": Setting(None, optional(positive)),
    "decay": Setting(1.0, functools.partial(real, high=1)),
    "cooldown": Setting(None, optional(functools.partial(real, high=1e8))),
    **buffers.SETTINGS,
}

_kind = Kind("replay")
REPLAY = ObjectType(_kind, _SETTINGS, "ReplayBuffer")
ADD = _kind.write("add", "token #restores #keeps_all").replying(replies.Added)
SAMPLE = _kind.once(
    "sample",
    "#size min_version #seed read opened",
    details="replay.items.sampled_records",
    long_input=True,
).replying(replies.Sampled)
DRAWN = _kind.repeatable("drawn", "read #page").replying(replies.Drawn)
UNPIN = _kind.job("unpin", "read #failed")
PRIORITIZE = _kind.once("prioritize", "pairs_text").replying(replies.Prioritized)
SCAN = _kind.repeatable("scan", "#after #last #size").replying(replies.Scanned)
CLEAR = _kind.once("clear")
SNAPSHOTS = shared.SnapshotScripts(_kind)
FINISH = shared.finish(_kind)
