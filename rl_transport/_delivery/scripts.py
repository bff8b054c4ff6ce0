"""The shared Lua helpers, and the shared scripts as they are joined with one kind's helpers."""

from rl_transport._payload.scripts import PAYLOADS
from rl_transport._run.scripts import Call, Kind, Scripts
from rl_transport._server.script import lua

TEAMS = lua(__package__, "teams")
RANGES = lua(__package__, "ranges")
SUPPLY = (PAYLOADS, lua(__package__, "supply"))
LEASING = (*SUPPLY, TEAMS, lua(__package__, "marks"), lua(__package__, "leases"))


def _for(kind: Kind) -> Scripts:
    return Scripts(__package__, *kind.helpers[1:])


def agree(kind: Kind) -> Call:
    return _for(kind).repeatable("agree", "ticket proposal")


def finish(kind: Kind) -> Call:
    return _for(kind).repeatable("finish")


class LeaseScripts:
    def __init__(self, kind: Kind) -> None:
        scripts = _for(kind)
        self.take = scripts.once(
            "take", "group #most #least ticket #copies #opened #give_up", details="take_details"
        )
        self.settle = scripts.once("settle", "number holder action")
        self.trained = scripts.repeatable("trained", "team step place token")
        self.commit = scripts.repeatable("commit", "team #dry")
        self.agree = agree(kind)
