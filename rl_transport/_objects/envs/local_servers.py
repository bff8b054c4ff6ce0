"""Servers that a pool starts and stops itself, in threads or in local processes."""

import contextlib
import functools
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rl_transport._base import operations
from rl_transport._base.cores import usable_cores
from rl_transport._base.fork import reset_in_children
from rl_transport._objects.envs.process import STOPPING_SECONDS, ServerProcess
from rl_transport._objects.envs.server import serve, takes_id
from rl_transport._run.client import Part
from rl_transport._run.run import Run
from rl_transport._run.waiting import Cancellation, Cancelled, cancellation


class _InThread:
    """A server on a thread of the trainer, with the same methods as `ServerProcess`."""

    def __init__(self, work: Callable[..., None]) -> None:
        self._cancel = Cancellation()
        self._error: BaseException | None = None
        self._has_progressed = False
        self._thread = threading.Thread(
            target=self._run, args=(work,), name="rl_transport-envs", daemon=True
        )
        self.start, self.is_alive = self._thread.start, self._thread.is_alive

    def _run(self, work: Callable[..., None]) -> None:
        cancellation.set(self._cancel)
        try:
            work(shielded=self._noting_progress)
        except (Exception, SystemExit, Cancelled) as error:  # the pool reports it
            self._error = error

    @contextlib.contextmanager
    def _noting_progress(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._has_progressed = True

    def has_progressed(self) -> bool:
        answer, self._has_progressed = self._has_progressed, False
        return answer

    def stop(self) -> None:
        self._cancel.request()

    force = stop  # a thread cannot be ended from outside

    def join(self, timeout: float) -> None:
        if self.is_alive():
            self._thread.join(timeout)

    def ending(self) -> str:
        return f"its thread has ended with {self._error!r}"


class LocalServers(Part):
    """The servers that a pool runs itself. Each serves one share of the environments' ids."""

    def __init__(
        self,
        run: Run,
        make_env: Callable[..., Any],
        shares: list[range],
        threads: bool,
        start_method: str | None,
        **options: Any,
    ) -> None:
        takes_id(make_env)
        self._serve = functools.partial(serve, run, make_env, **options)
        cores = max(1, usable_cores() // len(shares))
        in_process = functools.partial(ServerProcess, start_method=start_method, cores=cores)
        self._kind: Callable[..., _InThread | ServerProcess] = _InThread if threads else in_process
        self._shares = shares
        self._servers: dict[range, _InThread | ServerProcess] = {}
        reset_in_children(self)

    def _after_fork(self) -> None:
        self._shares, self._servers = [], {}

    def wind_down(self, has_failed: bool) -> None:
        # After an error, the call's limit is the library's choice, and not a caller's timeout.
        left = operations.deadline() - time.monotonic()
        self.stop(None if left == math.inf or has_failed else left)

    def abandon(self) -> None:
        self.stop()

    @property
    def is_stopped(self) -> bool:
        return not self._shares

    def shares_of(self, ids: Iterable[int]) -> list[range]:
        numbers = set(ids)
        return [share for share in self._shares if not numbers.isdisjoint(share)]

    def start(self, share: range) -> str:
        """Start the share's server, in place of any that hangs. Returns its tag."""
        self.discard(share)
        tag = secrets.token_hex(8)
        server = self._servers[share] = self._kind(functools.partial(self._serve, share, tag))
        server.start()
        return tag

    def ended(self) -> dict[range, str]:
        """How each server has ended, for those that have ended and are not yet discarded."""
        servers = list(self._servers.items())
        return {share: server.ending() for share, server in servers if not server.is_alive()}

    def discard(self, share: range) -> None:
        if server := self._servers.pop(share, None):
            server.force()

    def stop(self, timeout: float | None = None) -> None:
        """Without a timeout, wait for as long as the servers keep closing environments."""
        servers = list(self._servers.values())
        self._servers, self._shares = {}, []
        for server in servers:
            server.has_progressed()  # what it has done until now does not count
            server.stop()
        while servers:
            limit = time.monotonic() + (STOPPING_SECONDS if timeout is None else timeout)
            for server in servers:
                server.join(max(0.0, limit - time.monotonic()))
            for server in list(servers):
                if not (timeout is None and server.is_alive() and server.has_progressed()):
                    server.force()
                    servers.remove(server)
