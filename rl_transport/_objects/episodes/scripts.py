"""The scripts and stored settings of episodes."""

import functools

from rl_transport._base.arguments import byte_size, integer
from rl_transport._delivery import scripts as shared
from rl_transport._run.client import ObjectType
from rl_transport._run.scripts import Kind
from rl_transport._run.settings import Setting
from rl_transport._server.script import ReplyFields

MAX_WORKERS = 1_000_000

_SETTINGS = {
    "num_workers": Setting(None, functools.partial(integer, low=1, high=MAX_WORKERS)),
    "max_bytes": Setting(2 * 2**30, byte_size),
}

_kind = Kind("episodes")
PUBLISHER = ObjectType(_kind, _SETTINGS, "RolloutPublisher", "episodes", ("opened", "guest"))
FETCHER = ObjectType(_kind, _SETTINGS, "TrainerFetcher", "episodes")

STORE = _kind.write(
    "store",
    "worker agent #opened #helps #counts_itself",
    "any: #taken last following numbering #stale #has_finished #last_doubtful",
)
CLAIM = _kind.once(
    "claim", "worker agent #opened #done #takes", "number: #number #attempt numbering"
)
WANTED = _kind.repeatable("wanted", "worker agent", "ok: *pools")
_FAILURES = "restarted: round | gone no_steps: #number | failed_twice: #number notes"
FETCH = _kind.repeatable(
    "fetch",
    "#size #at_least #max_steps agents round #opened #grace #looks progress #is_last",
    f"ok: round positions records cut | more: round positions progress | {_FAILURES} | "
    "agents: agents",
)
RECORDS = _kind.repeatable("records", "agents round", "ok: records")
MISSING = _kind.repeatable("missing", "#give_up", "ok: missing partial")
REQUEST = _kind.job("request", "#again")
FREE = _kind.job("free", "round outcome")
REJECT = _kind.repeatable("reject", "number record outcome")
RESTART = _kind.once("restart", "#at", "ok: round")
RESTARTER = _kind.repeatable("restarter", "", "ok: restarter")
FINISH = _kind.once("finish")
UNFREED = _kind.repeatable("unfreed", "#start #size", "ok: round bounds")
STORED = _kind.repeatable("stored", "cursor", "ok: cursor numbers")
AGREE = shared.agree(_kind)
DECISION = ReplyFields(f"ok: round listed | {_FAILURES} | {shared.TEAM_REPLIES}")
"""What ranks agree on. `listed` has the numbers found and those beyond the cap, as JSON."""


def padded(number: int) -> bytes:
    return b"%015d" % number
