"""The launcher's dealings with its run: the launch, and the processes that have failed for good."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

import rl_transport as rt
from rl_transport._base.errors import Closed, Fenced
from rl_transport._base.operations import operation
from rl_transport._base.text import shown
from rl_transport._run.launch import Launch, read_launch, report_loss, take_back_losses
from rl_transport._run.member import Member
from rl_transport._run.run import membership_of
from rl_transport._run.status import run_status
from rl_transport._server.address import parse_address
from rl_transport._server.server import Server
from rl_transport._tools.cli.launch.output import say
from rl_transport._tools.cli.launch.roles import Role
from rl_transport._tools.cli.launch.supervisor import Child
from rl_transport._tools.observe.client import ObserverClient

_NO_LAUNCH = Launch("", None, [], False)
_TROUBLE = (rt.TransportError, Fenced, Closed)
_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 5.0
_REACHING_SECONDS = 600.0


class Link:
    """Once the job runs, a thread does the talking, so a server that is away holds up nothing.

    Only a launcher with a trainer stays in the run. Any other looks from outside, since `--fresh`
    on another host would end its membership.
    """

    def __init__(self, url: str, run_name: str) -> None:
        self.latest = _NO_LAUNCH
        self.token = ""
        """Of the launch that this process has begun."""
        self._url, self._run_name = url, run_name
        self._server = Server(parse_address(url), _PATIENCE_SECONDS)
        self._run: rt.Run | None = None
        self._children: Sequence[Child] = ()
        self._told: set[Child] = set()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep_in_touch, daemon=True)

    @operation
    def reach_server(self) -> None:
        """A scheduler may well start the server after the job."""
        where = f"the server at {self._server.address}"
        notice = threading.Timer(3, say, [f"waiting up to {_REACHING_SECONDS:g} s for {where}"])
        notice.start()
        try:
            self._server.retrying(lambda timeout: None, patience=_REACHING_SECONDS)
        finally:
            notice.cancel()

    def begin(self, fresh: bool) -> None:
        self._run = self._connect()
        self._run.begin(fresh=fresh)
        self.token = membership_of(self._run).standing.token

    def await_launch(self) -> bool:
        """Wait while the last launch is over. False if the next has come and gone meanwhile."""
        first, since = self._look(), time.monotonic()
        launch, last_found, has_said = first, since, False
        while first.token:
            now = time.monotonic()
            with contextlib.suppress(rt.Unavailable, rt.Gone):
                if (launch := self._look()).status is not None:
                    last_found = now
                    if launch.token != first.token and launch.status["state"] == "closed":
                        return False
                    is_new = launch.token != first.token
                    if launch.is_under_way and (is_new or self._has_beaten(launch, now - since)):
                        break
                elif now > last_found + _PATIENCE_SECONDS:  # deleted, and not just being emptied
                    break
            if not has_said and (not launch.is_under_way or now > since + _PATIENCE_SECONDS):
                has_said, how = True, "has fallen silent" if launch.is_under_way else "is over"
                say(
                    f"the last launch of run {shown(self._run_name)} {how}; "
                    "waiting for a trainer to begin the next"
                )
            time.sleep(_POLL_SECONDS)
        return True

    def _has_beaten(self, launch: Launch, seconds: float) -> bool:
        """An owner that was killed looks alive until a member notices, but sends no heartbeat."""
        assert launch.status is not None
        owner = launch.status["host"], launch.status["pid"]
        ages = [
            member["silent_for"]
            for member in run_status(self._observer(), self._run_name)["members"]
            if (member["host"], member["pid"], member["state"]) == (*owner, "alive")
        ]
        return any(age < seconds for age in ages)

    @operation
    def take_back(self, roles: Sequence[Role]) -> None:
        """Whatever has become of these processes before, they are about to start."""
        if self._look().losses:
            with self._member() as member:
                for role in roles:
                    take_back_losses(member, role.name, role.indices, role.total)
        self.latest = self._look()

    def watch(self, children: Sequence[Child]) -> None:
        self._children = children
        self._thread.start()

    def close(self, failure: str | None = None) -> None:
        """End the launch, if this process has begun one. Only the first call counts."""
        if self._stopped.is_set():
            return
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()
            with contextlib.suppress(*_TROUBLE):
                self._exchange()
        if self._run is not None:
            # A launcher that was refused must not show as a failure in the other job's run.
            error = ChildProcessError(failure) if failure and self.token else None
            with contextlib.suppress(*_TROUBLE):
                membership_of(self._run).close(error)
        self._server.close()

    def _keep_in_touch(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            with contextlib.suppress(*_TROUBLE):
                self._exchange()

    @operation
    def _exchange(self) -> None:
        launch = self._look()
        if self.token and launch.token != self.token:
            return  # the run is another job's now
        if launch.token != self.latest.token:
            self._told.clear()  # a new launch forgets the losses of the one before
        self.latest = launch
        if untold := [each for each in self._children if each.loss and each not in self._told]:
            with self._member() as member:
                for child in untold:
                    assert child.role is not None
                    report_loss(member, child.role.name, child.index, child.role.total, child.loss)
                    self._told.add(child)

    def _observer(self) -> ObserverClient:
        return ObserverClient(self._server, self._run_name).checked()

    def _look(self) -> Launch:
        try:
            return read_launch(self._observer())
        except rt.Gone:
            return _NO_LAUNCH

    def _connect(self) -> rt.Run:
        return rt.connect(
            self._url, self._run_name, role="launch", reconnect_timeout=_PATIENCE_SECONDS
        )

    @contextlib.contextmanager
    def _member(self) -> Iterator[Member]:
        with contextlib.nullcontext(self._run) if self._run else self._connect() as run:
            yield membership_of(run).member()
