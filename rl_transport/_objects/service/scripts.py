"""The scripts of services, and what they answer. They introduce the ends and keep the counters."""

from rl_transport._run.client import ObjectType
from rl_transport._run.scripts import Kind
from rl_transport._server.replies import Reply

MOST_SERVERS = 1024
"""Also in serve.lua."""


class Roster(Reply, ok="version servers silent failures shares"):
    version: bytes
    servers: list[bytes] | None
    silent: list[bytes]
    failures: list[bytes]
    shares: list[bytes]


_kind = Kind("service")
SERVICE = ObjectType(_kind, {}, "Service", "requests")
SERVE = _kind.repeatable("serve", "file #unanswered #is_idle")
ROSTER = _kind.repeatable("roster", "known #opened #waits").replying(Roster)
