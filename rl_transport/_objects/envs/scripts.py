"""The scripts of pools, and what they answer. They introduce the ends and keep the counters."""

from collections.abc import Mapping

from rl_transport._base.arguments import flag
from rl_transport._channel.ends import Ends
from rl_transport._payload.carriers import checked_via
from rl_transport._run.client import ObjectClient, ObjectType
from rl_transport._run.replies import Page
from rl_transport._run.run import Run
from rl_transport._run.scripts import Kind, fields_of, scan
from rl_transport._server.replies import Reply


class Report(Reply, ok="version silent"):
    version: bytes
    silent: list[bytes]


class RosterPage(Page, ok="cursor entries"):
    entries: list[bytes]


_kind = Kind("envs")
SERVE = _kind.repeatable("serve", "file #opened")
REPORT = _kind.repeatable("report", "awaited #age").replying(Report)
ROSTER = _kind.repeatable("roster", "cursor of").replying(RosterPage)


def open_seat(
    run: Run, name: str, fields: Mapping[str, str], via: str, compress: bool
) -> tuple[ObjectClient, Ends]:
    """For a pool or a server. Of the carriers, `redis` and `inline` keep to Redis."""
    way = "redis" if checked_via(via) in ("redis", "inline") else "auto"
    flag("compress", compress)
    handle_name = "EnvPool" if fields["role"] == "pool" else "server"
    object_type = ObjectType(_kind, {}, handle_name, "messages")
    client = ObjectClient(run, name, object_type, {}, fields, reads=False)
    return client, Ends(client, way, compress)


def read_roster(client: ObjectClient, of: str) -> dict[str, str]:
    """The entry `of` each of the "environments", or the socket's file of each of the "servers"."""
    entries: dict[str, str] = {}
    for page in scan(client.call, ROSTER, of=of):
        entries.update(fields_of(page.entries))
    return entries
