"""What a pool and its servers have in common: posting messages and collecting them."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rl_transport._base import operations
from rl_transport._base.arguments import flag
from rl_transport._base.errors import Closed, Fenced, Gone, TransportError
from rl_transport._base.fork import reset_in_children
from rl_transport._base.operations import on_failure
from rl_transport._objects.envs import replies
from rl_transport._objects.envs.mail_signal import MailSignal
from rl_transport._payload.carriers import checked_via
from rl_transport._payload.destination import Destination
from rl_transport._payload.entry import Entry
from rl_transport._payload.reader import Reader, Reading
from rl_transport._payload.record import NO_LABELS
from rl_transport._payload.writer import Writer
from rl_transport._run.client import ObjectClient, ObjectType, Part, Seat
from rl_transport._run.replies import Written
from rl_transport._run.run import Run
from rl_transport._run.scripts import Kind
from rl_transport._run.waiting import POLL_SECONDS
from rl_transport._values.codec import Frame
from rl_transport._values.items import Item

MAX_ENVS = 100_000
POOL = "pool"
"""The name of the pool's mailbox. A server's mailbox is named after its seat."""

_kind = Kind("envs")
POST = _kind.write("post", "reader #serial").replying(Written)
COLLECT = _kind.repeatable("collect", "reader #serial").replying(replies.Collected)
ROSTER = _kind.repeatable("roster", "cursor").replying(replies.RosterPage)


class Mail(NamedTuple):
    """What one `Inbox.collect` has found."""

    messages: list[tuple[bytes, Item | TransportError]]
    """Each with its request's ticket, which is kept outside the value, as that may be damaged."""
    news: replies.Collected | None
    """The state of the pool and its servers, if the stored mailbox has been read to its end."""
    serial: int
    """The last message's serial. The handle sets `Inbox.serial` to it once it has handled them."""


class Inbox(Part):
    """The messages for a pool or for a server."""

    def __init__(self, client: ObjectClient) -> None:
        self.serial = 0
        """The serial of the last message handled. The next call frees the messages up to it."""
        self._client = client
        self._is_pool = client.fields["role"] == POOL
        self._reader = Reader(client)
        self._next_read = 0.0
        self._rechecked_up_to = 0
        client.attach(self)
        reset_in_children(self)

    def _after_fork(self) -> None:
        self.serial = 0

    def mark(self, seat: Seat) -> dict[str, Any]:
        return {"reader": POOL if self._is_pool else seat.id, "serial": self.serial}

    def open_signal(self, owner: str) -> MailSignal:
        """It takes the place of any earlier one."""
        client = self._client
        channels = client.channel("data"), client.channel(f"mail:{owner}")
        signal = MailSignal(client.membership, *channels)
        client.adopt_signal(signal, "reader_wait_us" if self._is_pool else "server_wait_us", "mail")
        return signal

    def _read(self, seat: Seat) -> replies.Collected:
        return self._client.call_from(seat, COLLECT, **self.mark(seat))

    def collect(self, signal: MailSignal, how: Reading) -> Mail:
        """New messages. Asks the server only now and then, or if `signal` is stale."""
        on_failure(signal, signal.resubscribe, unless=TransportError)
        try:
            lines, news, now = signal.take(), None, time.monotonic()
            if signal.is_stale or now >= self._next_read or now >= operations.deadline():
                signal.is_stale, self._next_read = False, now + POLL_SECONDS / 2
                reply = self._client.with_seat(self._read)
                lines = reply.messages
                if reply.has_more:
                    signal.ring()
                else:
                    news = reply
                signal.listen()
            parts = [line.split(b" ", 4) for line in lines]
            parts = [part for part in parts if int(part[0]) > self.serial]
            if not parts:
                return Mail([], news, self.serial)
            tickets = [part[3] for part in parts]
            items = self._reader.try_to_load(tickets, [part[4] for part in parts], how)
            serials = [int(part[0]) for part in parts]
            if (count := self._count_deliverable(serials, items)) < len(parts):
                signal.ring()
                news = None
            last = serials[count - 1] if count else self.serial
            return Mail(list(zip(tickets, items, strict=True))[:count], news, last)
        except TransportError:
            signal.is_stale = True  # what was taken from it is still stored
            raise

    def _count_deliverable(self, serials: list[int], items: list[Item | TransportError]) -> int:
        """How many of these messages to hand on before the server must be asked again.

        A master announces a message before its replicas have it. If it dies just then, the new
        master knows nothing of the payload, and the sender posts the message again.
        """
        for at, (serial, item) in enumerate(zip(serials, items, strict=True)):
            if isinstance(item, Gone) and serial > self._rechecked_up_to:
                self._rechecked_up_to = serials[-1]
                return at
        return len(items)

    def wind_down(self, has_failed: bool) -> None:
        seat = self._client.last_seat
        if self.serial and seat is not None:  # or the last ones read count as discarded
            with contextlib.suppress(TransportError, Fenced, Closed), self._client.briefly():
                self._read(seat)


def open_mail(
    run: Run, name: str, fields: Mapping[str, str], via: str, compress: bool = False
) -> tuple[ObjectClient, Inbox, Writer]:
    checked_via(via)
    flag("compress", compress)
    handle_name = "EnvPool" if fields["role"] == POOL else "server"
    client = ObjectClient(run, name, ObjectType(_kind, {}, handle_name, "messages"), {}, fields)
    inbox = Inbox(client)
    destination = Destination(POST, arguments=lambda seat, first: inbox.mark(seat))
    return client, inbox, Writer(client, destination, via, compress)


@dataclass(slots=True, eq=False)
class Message(Entry):
    """Requests or replies on their way to the mailbox of `owner`."""

    owner: str
    ticket: bytes

    def arguments(self) -> tuple[bytes, ...]:
        return self.owner.encode(), self.ticket


def message_for(owner: str, ticket: bytes, frame: Frame) -> Message:
    return Message(frame, NO_LABELS, owner, ticket)
