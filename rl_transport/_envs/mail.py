"""What a pool and its servers have in common: posting messages and collecting them."""

import contextlib
import time
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from rl_transport._codec import Frame
from rl_transport._envs.doorbell import Doorbell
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
from rl_transport._run.waiting import POLL_SECONDS, Wait
from rl_transport._server.script import lua

MAX_ENVS = 100_000
POOL = "pool"
"""The owner of the pool's mailbox. That of a server's is its seat."""

ENVS = Kind("envs", __package__, PAYLOADS, lua(__package__, "mail"))
POST = ENVS.once("post", "audience reader #serial", grows=True, details="write_details")
COLLECT = ENVS.repeatable("collect", "reader #serial roster")

_NO_LABELS = Labels()


class News(NamedTuple):
    finished_at: int
    roster_version: bytes
    roster: list[bytes]


class Mail(NamedTuple):
    messages: list[tuple[bytes, Item | TransportError]]
    """With their tickets. A reply has its request's, outside the value, which may be unreadable."""
    news: News | None


class Correspondent(Writer, Reader):
    _kind = ENVS
    _settings: Mapping[str, Any] = {}  # type: ignore[misc]
    _noun = "messages"
    _wait_counter: ClassVar[str]

    def _after_fork(self) -> None:
        super()._after_fork()
        self._serial = 0
        self._next_look = 0.0

    def _owner(self, seat: Seat) -> str:
        return seat.id

    def _open_doorbell(self, owner: str) -> Doorbell:
        """It takes the place of any earlier one."""
        prefix = self._link.keys.prefix + self._scope.encode()
        bell = Doorbell(self._link, prefix + b"data", prefix + f"mail:{owner}".encode())
        if earlier := self._signals.get(("mail",)):
            earlier.close()
        self._signals["mail",] = bell
        self._clocked = {**self._clocked, self._wait_counter: bell}
        return bell

    def _post(self, letters: Iterable[tuple[str, bytes, Frame]], wait: Wait) -> None:
        """Each letter is the mailbox's owner, a ticket and the message."""
        entries = [Entry(frame, _NO_LABELS, (to, ticket)) for to, ticket, frame in letters]
        self._write_now(entries, wait)

    def _commit(self, seat: Seat, entries: list[Any], **common: Any) -> list[Any]:
        reader = self._owner(seat)
        return self._call_from(seat, POST, entries, reader=reader, serial=self._serial, **common)

    def _read_mailbox(self, seat: Seat, deadline: float, roster: bytes | None = None) -> list[Any]:
        mark: dict[str, Any] = {"reader": self._owner(seat), "serial": self._serial}
        return self._call_from(seat, COLLECT, deadline=deadline, roster=roster, **mark)

    def _collect(
        self, bell: Doorbell, how: Reading, wait: Wait, roster: bytes | None = None
    ) -> Mail:
        """New messages. Asks the server, and has news, only now and then or if `bell` is stale."""
        try:
            lines, news, now = bell.take(), None, time.monotonic()
            if bell.is_stale or now >= self._next_look or now >= wait.deadline:
                bell.is_stale, self._next_look = False, now + POLL_SECONDS / 2
                _, lines, finished_at, version, entries = self._as_member(
                    lambda seat: self._read_mailbox(seat, wait.deadline, roster), wait.deadline
                )
                news = News(int(finished_at), version, entries)
                bell.listen()
            parts = [line.split(b" ", 4) for line in lines]
            parts = [part for part in parts if int(part[0]) > self._serial]
            if not parts:
                return Mail([], news)
            tickets = [part[3] for part in parts]
            items = self._load(tickets, [part[4] for part in parts], how, wait)
            self._serial = int(parts[-1][0])
            return Mail(list(zip(tickets, items, strict=True)), news)
        except BaseException:
            bell.is_stale = True  # what was taken from it is still stored
            raise

    def _wind_down(self, wait: Wait) -> None:
        if self._serial and self._seat is not None:  # or the last ones read count as discarded
            with contextlib.suppress(TransportError, Fenced, ValueError):
                self._read_mailbox(self._seat, self._link.server.short_deadline())
        super()._wind_down(wait)
