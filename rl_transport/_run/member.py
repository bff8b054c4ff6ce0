"""One identity in a run, and the calls made under it."""

import hashlib
import itertools
import math
import os
import secrets
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from rl_transport._errors import Full, TransportError, Unavailable
from rl_transport._run import scripts
from rl_transport._server import names
from rl_transport._server.server import Server

Undo: TypeAlias = Callable[[list[Any] | None], None]
"""Cleans up after a call that raised. Gets the call's reply if it did run, and else None."""


class Fenced(Exception):
    """The server no longer acts for this member. The call did nothing."""

    def __init__(self, status: bytes) -> None:
        self.forgotten = status == b"forgotten"


class Service(Protocol):
    """What a later layer keeps for as long as a member lives."""

    def tend(self, news: bool) -> None:
        """Regular upkeep. `news` means that a member has died or asked for help."""

    def tidy(self, files: bool) -> None:
        """A script has left chunks, and maybe files, to delete."""

    def move_out(self, scope: str | None) -> None:
        """Save the payloads that would not outlive the member."""

    def retire(self) -> None:
        """The member has ended."""


@dataclass
class _Lane:
    number: int
    serial: int = 0


def _host_tag() -> str:
    """Equal for processes that probably share their shared memory. A hint, never a proof."""
    try:
        directory = os.stat(names.shm_directory())
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        facts = f"{boot} {directory.st_dev} {directory.st_ino} {os.geteuid()}"
    except OSError:
        facts = socket.gethostname()
    return hashlib.sha256(facts.encode()).hexdigest()[:8]


def same_host(one: str, other: str) -> bool:
    return one[:8] == other[:8]


def member_of(identifier: str) -> str:
    """Seats, payloads and files are named after the member that made them."""
    return identifier[:20]


class Member:
    service: Service

    def __init__(
        self, server: Server, keys: names.RunKeys, later: Callable[[Callable[[], None]], None]
    ) -> None:
        self.id = _host_tag() + secrets.token_hex(6)
        self.epoch = ""
        self.server = server
        self.keys = keys
        self.later = later
        self.serials = itertools.count(1)
        self.confirmed = 0
        self.joined = 0
        self.setbacks = 0
        """How many rollbacks its process had met when it joined."""
        self._lanes: deque[_Lane] = deque()
        self._in_doubt: deque[tuple[_Lane, Undo | None]] = deque()
        self._settling = threading.RLock()

    def call(
        self,
        script: scripts.Call,
        rest: Sequence[Any] = (),
        *,
        scope: str = "",
        seat: str | None = None,
        waited: str = "",
        deadline: float = math.inf,
        undo: Undo | None = None,
        **named: Any,
    ) -> list[Any]:
        """Run a script. The reply of one that runs once is its words, then its details."""
        sharded = b"1" if self.server.topology.sharded else b"0"
        arguments = [scope, seat or self.id, b"", sharded, waited, *script.ordered(named), *rest]
        if script.needs_lane:
            reply = self._call_once(script, arguments, deadline, undo)
        else:
            reply = self._run(script, arguments, deadline)
        if litter := reply.pop():
            self.service.tidy(files=litter == 2)
        if reply[0] == b"once":
            self.confirmed += 1
            return [*reply[1].split(), *reply[2]]
        if reply[0] in (b"fenced", b"forgotten", b"rolled_back"):
            raise Fenced(reply[0])
        return reply  # type: ignore[no-any-return]

    def _run(self, script: scripts.Call, arguments: list[Any], deadline: float) -> Any:
        keys = self.keys.declared
        while (reply := self.server.run(script, keys, arguments, deadline))[0] == b"unreviewed":
            scope = arguments[0]
            self.call(scripts.KINDS[scope.partition(":")[0]].review, scope=scope, deadline=deadline)
        return reply

    def _call_once(
        self, script: scripts.Call, arguments: list[Any], deadline: float, undo: Undo | None
    ) -> Any:
        try:
            lane = self._lanes.pop()
        except IndexError:
            lane = _Lane(next(self.serials))
        lane.serial += 1
        arguments[2] = b"%d %d %d" % (lane.number, lane.serial, self.confirmed)
        try:
            reply = self._run(script, arguments, deadline)
        except Full:
            self._lanes.append(lane)
            if undo is not None:
                undo(None)
            raise
        except BaseException:
            self._in_doubt.append((lane, undo))
            self.later(self.settle)
            raise
        self._lanes.append(lane)
        return reply

    def settle(self) -> None:
        """Afterwards, no call that has raised so far can still run."""
        with self._settling:
            while self._in_doubt:
                call = self._in_doubt.popleft()
                try:
                    self._settle(*call)
                except Unavailable:
                    self._in_doubt.appendleft(call)
                    raise
                except (TransportError, Fenced, ValueError):
                    continue  # what it was about has ended in the meantime

    def _settle(self, lane: _Lane, undo: Undo | None) -> None:
        deadline = self.server.short_deadline()
        reply = self.call(scripts.SETTLE, deadline=deadline, lane=lane.number, serial=lane.serial)
        if undo is not None and reply[0] != b"unknown":
            undo(reply[1].split() if reply[0] == b"ran" else None)
        lane.serial += 1
        self._lanes.append(lane)
