"""What a pool and its servers have in common: posting messages and collecting them."""

import contextlib
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from rl_transport._codec import Frame
from rl_transport._errors import TransportError
from rl_transport._items import Item
from rl_transport._payload.carriers import Entry
from rl_transport._payload.reader import Reader, Reading
from rl_transport._payload.record import Labels
from rl_transport._payload.scripts import PAYLOADS
from rl_transport._payload.writer import Writer
from rl_transport._run.handle import Seat
from rl_transport._run.member import Fenced
from rl_transport._run.scripts import Kind
from rl_transport._run.waiting import POLL_SECONDS, Signal, Wait
from rl_transport._server.script import lua

MAX_ENVS = 100_000

ENVS = Kind("envs", __package__, PAYLOADS, lua(__package__, "mail"))
POST = ENVS.once("post", "audience", grows=True, details="write_details")
COLLECT = ENVS.repeatable("collect", "#serial #is_pool roster")


class Mail(NamedTuple):
    messages: list[Item | TransportError]
    tickets: list[bytes]
    """A reply has its request's ticket. It lies outside the value, which may be unreadable."""
    finished_at: int
    roster_version: bytes
    roster: list[bytes]


class Correspondent(Writer, Reader):
    _kind = ENVS
    _settings: Mapping[str, Any] = {}  # type: ignore[misc]
    _noun = "messages"

    def _after_fork(self) -> None:
        super()._after_fork()
        self._serial = 0
        self._quiet = (-1, 0.0)

    def _post(self, letters: Iterable[tuple[str, bytes, Frame]], wait: Wait) -> None:
        """Each letter is the mailbox's owner, a ticket and the message."""
        self._write([Entry(frame, Labels(), (to, ticket)) for to, ticket, frame in letters], wait)

    def _commit(self, seat: Seat, entries: list[Any], **common: Any) -> list[Any]:
        return self._call_from(seat, POST, entries, **common)

    def _mark(self) -> dict[str, Any]:
        """Which mailbox is this handle's, and how far it has read."""
        return {"serial": self._serial, "is_pool": False, "roster": None}

    def _collect(self, signal: Signal, how: Reading, wait: Wait) -> Mail | None:
        """New messages. None, without asking, if nothing has rung since a moment ago."""
        rings, now = signal.rings, time.monotonic()
        if self._quiet[0] == rings and now < min(self._quiet[1], wait.deadline):
            return None
        reply = self._call(COLLECT, deadline=wait.deadline, **self._mark())
        parts = [message.split(b" ", 4) for message in reply[1]]
        tickets = [part[3] for part in parts]
        messages = self._load(tickets, [part[4] for part in parts], how, wait)
        self._serial = int(parts[-1][0]) if parts else self._serial
        self._quiet = (rings, now + POLL_SECONDS / 2)
        return Mail(messages, tickets, int(reply[2]), reply[3], reply[4])

    def _wind_down(self, wait: Wait) -> None:
        if self._serial and self._seat is not None:  # or the last ones read count as discarded
            deadline = self._link.server.short_deadline()
            with contextlib.suppress(TransportError, Fenced, ValueError):
                self._call_from(self._seat, COLLECT, deadline=deadline, **self._mark())
        super()._wind_down(wait)
