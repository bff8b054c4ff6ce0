"""The end of a channel that sends requests, and holds each until it is answered."""

import itertools
import time
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rl_transport._base.errors import TransportError
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._base.operations import current
from rl_transport._channel import links
from rl_transport._channel.end import End
from rl_transport._channel.inbox import RedisLink
from rl_transport._channel.links import Link, SocketLink
from rl_transport._channel.packets import (
    HEAD,
    LACKING,
    NO_VERSION,
    REPLY,
    REQUEST,
    WANTED,
    WHOLE,
    Message,
    numbers_in,
    pack_numbers,
)
from rl_transport._channel.pump import TICKS_A_SECOND
from rl_transport._run.client import ObjectClient, Seat
from rl_transport._run.waiting import POLL_SECONDS, Signal, cancellation
from rl_transport._server import names
from rl_transport._values.codec import Frame

MOST_CALLS = 4096
MOST_BYTES = 64 * 2**20
"""What one caller may have on its way or with responders. Further calls wait where they are."""
_FIRST_CHECK_SECONDS, _LAST_CHECK_SECONDS = 0.5, 8.0
_HEAD_SIZE = HEAD.size
_CHECK = 0
"""The number under which a WANTED is put on a link, so that the next can replace it."""


@dataclass(slots=True, eq=False)
class Call:
    """One request, from `Caller.send` until `Caller.finish`."""

    frame: Frame
    key: bytes = b""
    signal: Signal | None = None
    """Rings when it has its outcome."""
    outcome: Message | Exception | None = None
    link: Link | None = None
    number: int = 0
    """New each time that it is sent, so that no reply can be taken for another's."""

    def is_under_way(self) -> bool:
        return self.outcome is None and self.link is not None


class Caller(End):
    """A kind of object says in a subclass which responders there are, and which gets a call.

    A call that is lost on the way is sent again, so it may reach a responder more than once.
    """

    own_list, peers_list, topic = "replies", "requests", "servers"

    def __init__(self, client: ObjectClient, **options: Any) -> None:
        super().__init__(client, **options)
        self.links: dict[str, Link] = {}
        """By the responder's seat."""
        self.doubtful: set[str] = set()
        """Responders whose socket is on this host and refuses, so that they have probably died."""
        self.unsent: dict[Call, None] = {}
        self._numbers = itertools.count(1)
        self._newest = 0
        self._sent_calls = self._sent_bytes = 0
        self._checks: dict[Link, tuple[int, float, float]] = {}
        """For each link: its oldest call, when to ask about that next, and the pause before."""

    @abstractmethod
    def _choose(self, call: Call) -> Link | None:
        """With the lock. None if it has to wait."""

    @abstractmethod
    def _on_cut_off(self, call: Call, responder: str) -> None:
        """With the lock. Its link has closed. It is sent again, unless this gives it an outcome."""

    @abstractmethod
    def _look_for_responders(self, seat: Seat, has_news: bool) -> None:
        """Ask the server, if there is a reason to, and call `_follow`."""

    def send(self, call: Call) -> None:
        """The caller must `finish` it, also after an interrupt in here."""
        with self._lock:
            if self.failure is not None:
                raise self.failure
            if self.unsent or not self._try_to_send(call):
                self.unsent[call] = None
                self._send_unsent()
            if self._sending.links:
                self._sending.flush()
        if call.link is None:
            self.start()
            self._ask_for_upkeep()

    def exchange(self, call: Call) -> tuple[bytearray, int] | None:
        """`send`, and a blocked thread's first wait, which is usually its last.

        If a whole reply comes first, by a socket, this finishes the call and returns the reply's
        frame and version. That is the usual call, and it has a short way because its process wakes
        with cold caches, where each further function costs about a microsecond.
        """
        self.send(call)
        pump, link, this = self.pump, call.link, current.operation
        if (
            type(link) is not SocketLink
            or pump.before_sleep is not None
            or cancellation.get() is not None
            or this is None
            or this.wait_deadline < time.monotonic() + POLL_SECONDS
        ):
            pump.read_once(call.is_under_way)
            return None
        found: list[tuple[bytearray, int]] = []
        pump.with_turn(self._read_reply, call, link, found)
        return found[0] if found else None

    def _read_reply(self, call: Call, link: SocketLink, found: list[tuple[bytearray, int]]) -> None:
        if call.outcome is not None or call.link is not link:
            return
        self.pump.has_read = True
        if (ready := self.pump.poll(POLL_SECONDS * TICKS_A_SECOND)) != link.alone_ready:
            self.pump.dispatch(ready)
            return
        with self._lock:
            try:
                size = link.socket.recv_into(packet := self._received)
            except unless_interrupt(OSError):
                return
            if not size:  # the next read finds that too, and closes the link
                return
            kind, form, _, number, version = HEAD.unpack_from(packet)
            is_own = number == call.number and call.link is link and call.outcome is None
            if is_own and kind == REPLY and form == WHOLE and not self.unsent:
                self._take_back(call)
                found.append((bytearray(packet[_HEAD_SIZE:size]), version))
            elif (message := link.read(packet[:size])) is not None:
                self._on_message(link, message)
                self._flush()

    def _has_room_for(self, call: Call) -> bool:
        calls, size = self._sent_calls, self._sent_bytes + call.frame.size
        return not calls or (calls < MOST_CALLS and size <= MOST_BYTES)

    def _try_to_send(self, call: Call) -> bool:
        if (self._sent_calls and not self._has_room_for(call)) or not (link := self._choose(call)):
            return False
        number = self._newest = next(self._numbers)
        # No call comes between these lines, so an interrupt finds all of them done or none.
        call.link, call.number, link.calls[number] = link, number, call
        self._sent_calls += 1
        self._sent_bytes += call.frame.size
        link.send(REQUEST, number, call.frame, call.key, NO_VERSION)
        return True

    def _send_unsent(self, *, overtakes: bool = False) -> None:
        """With `overtakes`, a call that has no responder yet does not hold up the others."""
        firsts = iter(lambda: next(iter(self.unsent), None), None)
        for call in list(self.unsent) if overtakes else firsts:
            if call.link is not None or self._try_to_send(call):
                del self.unsent[call]
            elif not (overtakes and self._has_room_for(call)):
                return

    def _take_back(self, call: Call) -> Link | None:
        if (link := call.link) is not None:
            if link.slots:  # first, since a repeat after an interrupt needs `call.link`
                link.free_slot(call.number)
            call.link = None
            del link.calls[call.number]
            self._sent_calls -= 1
            self._sent_bytes -= call.frame.size
        return link

    def finish(self, call: Call) -> None:
        """Give a call up or, once its reply has been decoded, let go of that. Safe to repeat."""
        with self._lock:
            self.unsent.pop(call, None)
            outcome = call.outcome
            if (link := self._take_back(call)) is not None and link.is_open:
                if type(outcome) is not Message:
                    link.withdraw(call.number)
                elif type(link) is RedisLink and link.pushed:
                    link.pushed.pop(call.number, None)
                if type(outcome) is not Message or type(outcome.body) is not bytearray:
                    self._say_what_is_wanted(link)
            if self.unsent:
                self._send_unsent()
            if self._sending.links:
                self._sending.flush()

    def send_again(self, call: Call) -> None:
        """For a reply whose slot has gone before it was read."""
        self.finish(call)
        call.outcome = None
        self.send(call)

    def _say_what_is_wanted(self, link: Link) -> None:
        link.withdraw(_CHECK)
        link.put(_CHECK, pack_numbers(WANTED, self._newest, link.calls))

    def _settle(self, call: Call, outcome: Message | Exception) -> None:
        call.outcome = outcome
        self.pump.nudge() if call.signal is None else call.signal.ring()

    def _on_message(self, link: Link, message: Message) -> None:
        if message.kind == LACKING:
            self._move([call for n in numbers_in(message.body) if (call := link.calls.get(n))])
        elif (call := link.calls.get(message.number)) is not None and call.outcome is None:
            call.outcome = message
            if call.signal is not None:
                call.signal.ring()

    def _move(self, calls: list[Call]) -> None:
        """Send those again that have no outcome, ahead of all that have not been sent yet."""
        calls = sorted((call for call in calls if call.outcome is None), key=lambda c: c.number)
        self.unsent = dict.fromkeys([*calls, *self.unsent])  # first, so that no interrupt loses one
        for call in calls:
            if (link := self._take_back(call)) is not None:
                link.withdraw(call.number)
        self._send_unsent(overtakes=True)

    def _on_closed(self, link: Link) -> None:
        if self.links.get(link.peer) is link:
            del self.links[link.peer]
        self._checks.pop(link, None)
        calls = [call for call in link.calls.values() if call.outcome is None]
        for call in calls:
            self._on_cut_off(call, link.peer)
        self._move(calls)
        self.note_news()

    def _on_error(self, error: Exception) -> None:
        with self._lock:
            for call in self._open_calls():
                if call.outcome is None:
                    self._settle(call, error)
            self.unsent = {}

    def _open_calls(self) -> list[Call]:
        return [*self.unsent, *(call for link in self._links for call in link.calls.values())]

    @property
    def is_waiting(self) -> bool:
        return bool(self.unsent or self._sent_calls)

    def _follow(self, seat: Seat, sockets: Mapping[str, str]) -> None:
        """With the lock. `sockets` has each responder's seat, with its socket's file or "-"."""
        for peer, link in list(self.links.items()):
            if peer not in sockets:
                link.end() if link.calls else self._bury(link)
        self.doubtful &= sockets.keys()
        for peer in sockets.keys() - self.links.keys() if self.failure is None else ():
            self.links[peer] = self._link_to(peer, seat, sockets[peer])

    def _link_to(self, peer: str, seat: Seat, file: str) -> Link:
        if self._uses_sockets and file != "-":
            try:
                path = names.file_path(seat.member.epoch, names.escape(file))
                return self._link_by_socket(peer, links.connect(path))
            except ConnectionRefusedError:
                self.doubtful.add(peer)
            except OSError:  # it is on another host, or another user's
                pass
        link = self._link_by_redis(peer)
        link.pushed = {}
        return link

    def _keep_up(self, seat: Seat, has_news: bool) -> None:
        try:
            self._look_for_responders(seat, has_news)
        except TransportError:
            self._has_news |= has_news
            raise
        with self._lock:
            self._send_unsent(overtakes=True)
            if self.pump.has_read:  # otherwise the replies may only be unread
                self.pump.has_read = False
                for link in self.links.values():
                    self._check_on(link)
            self._flush()

    def part(self) -> None:
        """Leave nothing in the lists, since a responder may have died unnoticed."""
        with self._lock:
            for link in self.links.values():
                for number in _CHECK, *link.calls:
                    link.withdraw(number)
            self._flush()
            self._sending.check()

    def _check_on(self, link: Link) -> None:
        """Ask whether the responder has the calls that take long. One may have been lost."""
        now, oldest = time.monotonic(), next(iter(link.calls), 0)
        known, due, pause = self._checks.get(link, (0, 0.0, 0.0))
        if oldest != known:
            self._checks[link] = oldest, now + _FIRST_CHECK_SECONDS, _FIRST_CHECK_SECONDS
        elif oldest and now >= due:
            pause = min(2 * pause, _LAST_CHECK_SECONDS)
            self._checks[link] = oldest, now + pause, pause
            self._say_what_is_wanted(link)
