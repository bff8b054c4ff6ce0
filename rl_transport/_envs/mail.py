"""What a pool and its servers have in common: posting messages and collecting them."""

import time
from collections.abc import Mapping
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
from rl_transport._run.scripts import Kind
from rl_transport._run.waiting import POLL_SECONDS, Signal, Wait
from rl_transport._server.script import lua

MAX_ENVS = 100_000

ENVS = Kind("envs", __package__, PAYLOADS, lua(__package__, "mail"))
POST = ENVS.once("post", "audience", grows=True, details="write_details")
COLLECT = ENVS.repeatable("collect", "#serial #is_pool roster")

# A request is (environment, ticket, one of these, argument). Its reply is (environment, ticket,
# the same or FAILED, result).
RESET, STEP, CALL, FAILED = range(4)


class Mail(NamedTuple):
    messages: list[Item | TransportError]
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

    def _post(self, frames: Mapping[str, Frame], wait: Wait) -> None:
        self._write([Entry(frame, Labels(), (owner,)) for owner, frame in frames.items()], wait)

    def _commit(self, seat: Seat, entries: list[Any], **common: Any) -> list[Any]:
        return self._call_from(seat, POST, entries, **common)

    def _collect(
        self, signal: Signal, how: Reading, wait: Wait, roster: bytes | None
    ) -> Mail | None:
        """New messages. None, without asking, if nothing has rung since a moment ago."""
        rings, now = signal.rings, time.monotonic()
        if self._quiet[0] == rings and now < min(self._quiet[1], wait.deadline):
            return None
        named: dict[str, Any] = {"is_pool": roster is not None, "roster": roster}
        reply = self._call(COLLECT, deadline=wait.deadline, serial=self._serial, **named)
        parts = [message.split(b" ", 3) for message in reply[1]]
        messages = self._load(parts, [part[3] for part in parts], how, wait)
        self._serial = int(parts[-1][0]) if parts else self._serial
        self._quiet = (rings, now + POLL_SECONDS / 2)
        return Mail(messages, int(reply[2]), reply[3], reply[4])
