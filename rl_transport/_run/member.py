"""One identity in a run, and the calls made under it."""

import contextlib
import functools
import hashlib
import itertools
import math
import os
import secrets
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeAlias, cast

from rl_transport._base import operations
from rl_transport._base.errors import Fenced, Full, Overdue, TransportError, Unavailable
from rl_transport._base.interrupts import ignoring, pop_last
from rl_transport._base.operations import dismiss, on_failure, server_calls_until
from rl_transport._base.text import shown
from rl_transport._run import scripts
from rl_transport._run.replies import Unseated
from rl_transport._run.upkeep import Upkeep
from rl_transport._run.waiting import GRACE_SECONDS
from rl_transport._server import names
from rl_transport._server.connection import as_words
from rl_transport._server.replies import R, Reply
from rl_transport._server.script import RARE, Script
from rl_transport._server.server import PipelinedSets, Server

Undo: TypeAlias = Callable[[Any], None]
"""Cleans up after a failed operation. Gets the call's reply if it did run, and else None."""
UNKNOWN: Any = Reply.read([b"unknown"])
"""Stands for the reply where the server has forgotten the member, and with it the outcome."""

# What a script asks its caller to do afterwards. Also in entry.lua.
_DELETE_CHUNKS, _DELETE_FILES, _CONTINUE_JOBS = 1, 2, 4
# Longer input is sent ahead in pages of this size.
_INPUT_WORDS = 3072
_INPUT_BYTES = 4 * 2**20
_MOST_DOUBLINGS = 6


class MemberPayloads(Protocol):
    """What a later layer keeps for as long as a member lives."""

    def do_upkeep(self, news: bool) -> None:
        """Regular upkeep. `news` means that a member has died or asked for help."""

    def delete_garbage(self, files: bool) -> None:
        """A script has left chunks, and maybe files, to delete."""

    def show_as_reader(self) -> None:
        """Let writers find out whether they share memory with this member."""

    def move_out(self, scope: str | None) -> None:
        """Save the payloads that would not outlive the member."""

    def forget_object(self, scope: str) -> None:
        """The object has been deleted."""

    def retire(self) -> None:
        """The member has ended."""


@dataclass(slots=True, eq=False)
class _Sent:
    """A call that must not run twice, and what is known of its outcome."""

    script: Script[Any]
    scope: str
    lane: int
    serial: int
    undo: Undo | None
    is_decided: bool = False
    reply: Reply | None = None
    """None if it is decided that the call has not run."""


def _host_tag() -> str:
    """Equal for processes that probably share their shared memory. A hint, never a proof."""
    facts = socket.gethostname()
    with ignoring(OSError):
        directory = os.stat(names.shm_directory())
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        facts = f"{boot} {directory.st_dev} {directory.st_ino} {os.geteuid()}"
    return hashlib.sha256(facts.encode()).hexdigest()[:8]


def member_of(identifier: str) -> str:
    """Seats, payloads and files are named after the member that made them."""
    return identifier[:20]


def _pages(words: list[bytes]) -> Iterator[tuple[int, list[bytes]]]:
    """Long input, as each page's offset and words."""
    start = size = 0
    for index, word in enumerate(words):
        if index - start == _INPUT_WORDS or size > _INPUT_BYTES:
            yield start, words[start:index]
            start, size = index, 0
        size += len(word)
    yield start, words[start:]


class Member:
    """One identity of a process in a run, until it leaves or is fenced.

    All scripts are called through it. It sees to it that one which must not run twice does not,
    and that the jobs which a script has left are completed.
    """

    payloads: MemberPayloads

    def __init__(self, server: Server, keys: names.RunKeys, upkeep: Upkeep) -> None:
        self.id = _host_tag() + secrets.token_hex(6)
        self.epoch = ""
        self.server = server
        self.keys = keys
        self.upkeep = upkeep
        self.serials = itertools.count(1)
        self.confirmed = 0
        self.last_seat = 0
        """The highest serial of the seats that it has been given."""
        self.joined = 0
        self.rollbacks = 0
        """How many rollbacks its process had met when it joined."""
        self._rare_calls: dict[tuple[Script[Any], bytes, bool], tuple[int, int]] = {}
        """How many in a row, and how many more go straight to the whole script. By script, scope,
        and whether the call follows a wait, after which a read is far more likely to succeed."""
        self._lanes: deque[tuple[int, int]] = deque()
        """Each free lane, and the serial of its last call."""

    def call(
        self,
        script: Script[R],
        rest: Sequence[Any] = (),
        *,
        scope: str = "",
        seat: str | None = None,
        waited: str = "",
        undo: Callable[[R | None], None] | None = None,
        along: PipelinedSets | None = None,
        **named: Any,
    ) -> R:
        """Run a script. `undo` and `along` are only for one that runs once."""
        sharded = b"1" if self.server.topology.sharded else b"0"
        head = [scope.encode(), (seat or self.id).encode(), b"", sharded, waited.encode()]
        head += script.ordered(named)
        if not script.grows:  # a writer passes bytes only, and may pass thousands
            rest = as_words(rest)
        if script.needs_lane:
            parts, reply = self._call_once(script, head, rest, undo, along)
        else:
            parts, reply = self._run(script, [*head, *rest]), None
        if requests := parts.pop():
            self._follow_up(requests, scope)
        if reply is not None:
            self.confirmed += 1
            return cast(R, reply)
        if parts[0] in (b"fenced", b"forgotten", b"rolled_back", b"unopened"):
            raise Fenced(parts[0])
        if parts[0] == b"unseated":
            return cast(R, Unseated.read(parts))
        self.confirmed += script.is_counted and parts[0] == b"ok"
        return script.reply.read(parts)

    def _follow_up(self, requests: int, scope: str) -> None:
        if requests & (_DELETE_CHUNKS | _DELETE_FILES):
            self.payloads.delete_garbage(files=bool(requests & _DELETE_FILES))
        if requests & _CONTINUE_JOBS:
            with contextlib.suppress(TransportError):  # the object's next caller goes on with them
                self._continue_jobs(scope, self._end_of_patience())

    def _run(
        self, script: Script[Any], arguments: list[Any], along: PipelinedSets | None = None
    ) -> list[Any]:
        """Repeat the call until its object has no jobs left to do first."""
        patience = None
        while True:
            parts = self._send(script, arguments, along)
            if parts[0] not in (b"behind", b"pending"):
                return parts
            status, scope, requests = parts
            if status == b"pending":  # the job is this call's own, so it is no wait
                patience = math.inf
            patience = patience or self._end_of_patience()
            self._follow_up(requests & ~_CONTINUE_JOBS, "")
            self._continue_jobs(scope.decode(), patience)

    def _send(
        self, script: Script[Any], arguments: list[Any], along: PipelinedSets | None
    ) -> list[Any]:
        """Try the common script first, though less often the more of its calls have been rare."""
        parts: list[Any] = RARE
        keys = self.keys.declared
        if (common := script.common) is not None:
            key = script, arguments[0], arguments[4] != b""
            rare, skips = self._rare_calls.pop(key, (0, 0))
            if skips:
                self._rare_calls[key] = rare, skips - 1
            elif (parts := self.server.run(common, keys, arguments, along)) == RARE:
                self._rare_calls[key] = rare + 1, 2 ** min(rare, _MOST_DOUBLINGS) - 1
        return self.server.run(script, keys, arguments, along) if parts == RARE else parts

    def _end_of_patience(self) -> float:
        return max(operations.deadline(), time.monotonic() + GRACE_SECONDS)

    def _continue_jobs(self, scope: str, patience: float) -> None:
        kind, name, _ = scope.split(":")
        while True:
            with server_calls_until(patience):
                if self.call(scripts.KINDS[kind].review, scope=scope).status != b"more":
                    return
            if time.monotonic() > patience:
                raise Overdue(
                    f"{kind} {shown(names.unescape(name))} is still busy with a large call, such "
                    "as a resume, which must end before the next can begin"
                )

    def _call_once(
        self,
        script: Script[Any],
        head: list[Any],
        rest: Sequence[Any],
        undo: Undo | None,
        along: PipelinedSets | None,
    ) -> tuple[list[Any], Reply | None]:
        """What came from the server and, if the script has run, its reply."""
        lane, serial = pop_last(self._lanes) or (next(self.serials), 0)
        sent = _Sent(script, head[0].decode(), lane, serial + 1, undo)
        # With `undo`, this step stays after the reply has come, since the operation may yet fail
        # before its caller has the result. Calling the script again replaces the step: by then the
        # operation has dealt with the earlier reply.
        key, resolve = script if undo else sent, functools.partial(self._resolve, sent)
        on_failure(key, resolve, self.upkeep)
        try:
            ahead = 0
            if script.takes_long_input and (
                len(rest) > _INPUT_WORDS or sum(map(len, rest)) > _INPUT_BYTES
            ):
                self._send_ahead(sent, list(rest), script.grows)
                ahead, rest = len(rest), ()
            head[2] = b"%d %d %d %d" % (lane, sent.serial, self.confirmed, ahead)
            try:
                parts = self._run(script, [*head, *rest], along)
            except Full:
                # An earlier copy of the call may still be on its way, and find room.
                self._decide(sent)
                if sent.reply is None:
                    raise
                parts = self._run(script, [*head, *rest])
        except Unavailable:
            self.upkeep.defer(
                resolve, is_urgent=True
            )  # even if the operation goes on without this call
            raise
        reply = None
        if parts[0] == b"once":
            _, words, details, _ = parts
            reply = script.reply.read(words.split())
            reply.details = details
        sent.reply, sent.is_decided = UNKNOWN if parts[0] == b"forgotten" else reply, True
        self._lanes.append((lane, sent.serial))
        if undo is None:
            dismiss(key)
        return parts, reply

    def _send_ahead(self, sent: _Sent, words: list[bytes], grows: bool) -> None:
        named: dict[str, Any] = {"lane": sent.lane, "serial": sent.serial, "grows": grows}
        for offset, page in _pages(words):
            self.call(scripts.SEND_AHEAD, page, offset=offset, **named)

    def _decide(self, sent: _Sent) -> None:
        """Learn whether a call has run, and make sure that it cannot run later."""
        named: dict[str, Any] = {"object": sent.scope, "lane": sent.lane, "serial": sent.serial}
        reply = self.call(scripts.RESOLVE, **named)
        found = sent.script.reply.read(reply.words.split()) if reply.status == b"ran" else None
        sent.reply, sent.is_decided = UNKNOWN if reply.status == b"unknown" else found, True
        if sent.reply is None:
            self._lanes.append((sent.lane, sent.serial + 1))

    def _resolve(self, sent: _Sent) -> None:
        if not sent.is_decided:
            self._decide(sent)
            if sent.reply is not None and sent.reply is not UNKNOWN:
                self._lanes.append((sent.lane, sent.serial))
        if sent.undo is not None:
            sent.undo(sent.reply)
            sent.undo = None
