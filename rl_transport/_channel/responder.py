"""The end of a channel that takes requests from any number of callers, and answers them."""

import socket
import time
import weakref
from abc import abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from rl_transport._base import operations
from rl_transport._base.interrupts import ignoring, undisturbed, unless_interrupt
from rl_transport._base.text import log
from rl_transport._channel import links
from rl_transport._channel.end import End
from rl_transport._channel.inbox import RedisLink
from rl_transport._channel.links import Link
from rl_transport._channel.packets import (
    FAILURE,
    LACKING,
    NO_VERSION,
    REPLY,
    REQUEST,
    Message,
    numbers_in,
    pack_numbers,
)
from rl_transport._channel.pump import PumpSignal
from rl_transport._run.client import ObjectClient, Seat
from rl_transport._run.waiting import POLL_SECONDS, rounds, sleep_on, stop_if_cancelled
from rl_transport._server import names
from rl_transport._values.codec import Frame

_PARTING_SECONDS = 2.0


class Incoming:
    """A request that has arrived. Its link knows it only weakly, and so sees if it is dropped."""

    __slots__ = "__weakref__", "link", "message"

    def __init__(self, link: Link, message: Message) -> None:
        self.link, self.message = link, message


class Responder(End):
    """A kind of object says in a subclass how callers learn of it."""

    own_list, peers_list, topic = "requests", "replies", "data"

    def __init__(self, client: ObjectClient, **options: Any) -> None:
        super().__init__(client, **options)
        self.waiting: OrderedDict[Incoming, None] = OrderedDict()
        self.counts: Counter[str] = Counter()
        """Of the requests since it has had its present seat, by what has become of them."""
        self.signal = PumpSignal(self.pump)
        self._error: Exception | None = None
        self._listening: socket.socket | None = None
        self._file = "-"

    @abstractmethod
    def _announce(self, seat: Seat, file: str) -> None:
        """Tell the server of this responder and its socket's file, or "-". It is called often."""

    def take(self, most: int, linger: float, describe: Callable[[str], str]) -> list[Incoming]:
        """At least one request that its caller still waits for. Inside an operation."""
        if not self.waiting:
            self.pump.read_once(self._is_idle)
        if taken := self._take_now(most, linger):
            return taken
        for _ in rounds(self.signal, describe):
            if taken := self._take_now(most, linger):
                break
        return taken

    def _is_idle(self) -> bool:
        return not (self.waiting or self._error)

    def _take_now(self, most: int, linger: float) -> list[Incoming]:
        if (error := self.failure or self._error) is not None:
            self._error = None
            raise error
        seen = self.signal.rings
        self.catch_up()
        if linger and self.waiting:
            until = min(time.monotonic() + linger, operations.this_operation().wait_deadline)
            while 0 < len(self.waiting) < most and time.monotonic() < until and not self.failure:
                sleep_on(self.signal, seen, until)
                stop_if_cancelled()
                seen = self.signal.rings
                self.catch_up()
        taken: list[Incoming] = []
        operations.on_failure(self, lambda: self.put_back(taken))
        with self._lock:
            waiting = self.waiting
            for _ in range(min(most, len(waiting))):
                taken.append(next(iter(waiting)))
                waiting.popitem(last=False)
        return taken

    def put_back(self, requests: list[Incoming]) -> None:
        """For requests that have not reached the code that was to answer them."""
        with self._lock:
            for each in reversed(requests):
                if each.link.is_open and each.message.number in each.link.calls:
                    self.waiting[each] = None
                    self.waiting.move_to_end(each, last=False)
        self.signal.ring()

    def lose(self, request: Incoming) -> None:
        """For one whose slot has gone. If its caller still waits, it sends it again."""
        with self._lock:
            self._forget(request.link, request.message.number)

    def reply(self, answers: Iterable[tuple[Incoming, Frame]], version: int | None) -> None:
        self._answer(REPLY, answers, NO_VERSION if version is None else version, "consumed")

    def fail(self, requests: Iterable[Incoming], text: str) -> None:
        frame = Frame.of(text.encode(errors="backslashreplace")[-links.PACKET_BYTES :])
        self._answer(FAILURE, [(each, frame) for each in requests], NO_VERSION, "failed")

    def _answer(
        self, kind: int, answers: Iterable[tuple[Incoming, Frame]], version: int, outcome: str
    ) -> None:
        """Passes over a request that has been answered, or whose caller has given it up."""
        count = 0
        with self._lock:
            for request, frame in answers:
                link, number = request.link, request.message.number
                if link.is_open and number in link.calls:
                    link.send(kind, number, frame, b"", version)
                    del link.calls[number]
                    count += 1
            self.counts[outcome] += count
            self._flush()

    def _on_message(self, link: Link, message: Message) -> None:
        if message.kind == REQUEST:
            self.waiting[request := Incoming(link, message)] = None
            link.calls[message.number] = weakref.ref(request)
            self.signal.ring_with_turn()
            return
        wanted = numbers_in(message.body)
        for number in {*link.calls, *link.slots, *(number for number, _ in link.outbox)} - wanted:
            if 0 < number <= message.number:
                self._forget(link, number)
        for number in wanted & link.calls.keys():
            if link.calls[number]() is None:
                link.send(FAILURE, number, _DROPPED, b"", NO_VERSION)
                del link.calls[number]
                self.counts["failed"] += 1
        if lacking := wanted - link.calls.keys():  # the caller knows which it has had a reply to
            link.put(-1, pack_numbers(LACKING, 0, lacking))

    def _forget(self, link: Link, number: int) -> None:
        link.withdraw(number)
        link.free_slot(number)
        if (reference := link.calls.pop(number, None)) is not None:
            self.waiting.pop(reference(), None)
            self.counts["dropped_discarded"] += 1

    def _on_closed(self, link: Link) -> None:
        for number in list(link.calls):
            self._forget(link, number)

    def _on_stranger(self, peer: str) -> RedisLink:
        return self._link_by_redis(peer)

    def _on_error(self, error: Exception) -> None:
        self._error = error
        self.signal.ring()

    def _needs_inbox(self) -> bool:
        return True

    @property
    def unanswered(self) -> int:
        """Those that wait, and those that have been handed out."""
        with self._lock:
            return sum(len(link.calls) for link in self._links)

    def _keep_up(self, seat: Seat, has_news: bool) -> None:
        self._announce(seat, self._file)

    def _start_over(self, seat: Seat) -> None:
        self._stop_listening()
        super()._start_over(seat)
        self.counts.clear()
        file = f"{seat.member.id}-{next(seat.member.serials)}"
        with ignoring(OSError):  # callers then come through Redis
            if self._uses_sockets and self.failure is None:
                self._listening = links.listen(names.file_path(seat.member.epoch, file))
                self.pump.watch(self._listening, self._accept)
                self._file = file

    def _accept(self, events: int) -> None:
        """An interrupt inside `accept` would leave a socket open that nobody ever reads."""
        with ignoring(TimeoutError):  # the thread goes on
            undisturbed(self._accept_now, POLL_SECONDS)

    def _accept_now(self) -> None:
        try:
            with self._lock:
                if self._listening is None:
                    return
                opened, _ = self._listening.accept()
                opened.setblocking(False)
                self._link_by_socket("", opened) if links.is_own_user(opened) else opened.close()
        except unless_interrupt(OSError) as error:
            if not isinstance(error, BlockingIOError | ConnectionAbortedError):
                log.warning("%s: further callers come through Redis: %s", self.client.title, error)
                self._stop_listening()

    def _stop_listening(self) -> None:
        with self._lock:
            listening, self._listening, file, self._file = self._listening, None, self._file, "-"
            if listening is not None and self._seat is not None:
                names.remove_files(self._seat.member.epoch, [file])
                self.pump.unwatch(listening)
                listening.close()

    def part(self) -> None:
        """Give the last replies a moment to reach their callers."""
        limit = min(time.monotonic() + _PARTING_SECONDS, operations.deadline())
        while self.failure is None and time.monotonic() < limit:
            with self._lock:
                if not any(link.outbox or link.slots for link in self._links):
                    self._sending.check()
                    return
            if not self.pump.with_turn(self.pump.read, 0.01):
                time.sleep(0.01)

    def stop(self, error: Exception | None = None) -> None:
        super().stop(error)
        self._stop_listening()

    def forget(self) -> None:
        super().forget()
        if self._listening is not None:
            self._listening.close()


_DROPPED = Frame.of(b"its server has dropped the request without an answer")
