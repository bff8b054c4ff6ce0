"""How an observer calls the scripts of a run."""

from rl_transport._base.errors import Gone
from rl_transport._base.text import shown
from rl_transport._run.member import Member
from rl_transport._run.scripts import Scripts
from rl_transport._run.upgrade import check_format
from rl_transport._run.upkeep import Upkeep
from rl_transport._server import names
from rl_transport._server.replies import Reply
from rl_transport._server.server import Server


class _Found(Reply, ok="epoch format scopes"):
    """A run and its objects. The epoch is None if there is no such run."""

    epoch: bytes | None
    format: bytes
    scopes: list[bytes]


_FIND = Scripts("observe").read_only("find").replying(_Found)


class _NoUpkeep:
    """An observer deletes nothing. Garbage stays listed on the server until a member deletes it."""

    def do_upkeep(self, news: bool) -> None: ...
    def delete_garbage(self, files: bool) -> None: ...
    def show_as_reader(self) -> None: ...
    def move_out(self, scope: str | None) -> None: ...
    def forget_object(self, scope: str) -> None: ...
    def retire(self) -> None: ...


class ObserverClient(Member):
    """Calls a run's scripts as a member does, but never joins, so the run does not hear of it."""

    def __init__(self, server: Server, run: str) -> None:
        keys = names.RunKeys(names.checked_name("run", run))
        super().__init__(server, keys, Upkeep(lambda: False))
        self.payloads = _NoUpkeep()
        self.run = run
        found = self.call(_FIND)
        self._format, self.scopes = found.format, found.scopes
        if found.epoch is None:
            raise Gone(f"{server.address} has no run {shown(run)}")
        self.epoch = names.escape(found.epoch.decode())

    def checked(self) -> "ObserverClient":
        check_format(self.run, self._format)
        return self
