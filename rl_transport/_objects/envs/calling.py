"""A pool's end of the channel. It holds each order until it is answered or its server has gone."""

import secrets
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rl_transport._base.errors import Closed, Unavailable
from rl_transport._base.operations import this_operation
from rl_transport._channel.caller import Call, Caller
from rl_transport._channel.links import Link
from rl_transport._channel.packets import Message
from rl_transport._channel.pump import PumpSignal
from rl_transport._objects.envs import scripts
from rl_transport._objects.envs.columns import Column
from rl_transport._objects.envs.messages import HEAD, Ids
from rl_transport._objects.envs.shared_arrays import SharedArrays
from rl_transport._run.client import ObjectClient, Seat
from rl_transport._run.waiting import cancellation

_FIRST_WAIT_SECONDS = 0.05
"""A failure among the first replies is not seen for at most so long."""
_AWAITED_SECONDS = 0.002
"""An awaited call keeps its thread for so long, which spares quick steps two changes of thread."""
_SLOW_SECONDS = 0.5
_MOST_AWAITED = 1000
_NO_RANGE = range(0)
_GIVEN_UP = Closed("the order has been given up")


@dataclass(slots=True, eq=False)
class Server:
    """One seat of a server, as the pool knows it."""

    seat: str
    mode: int
    series: bytes = field(default_factory=lambda: secrets.token_bytes(8))
    last_serial: int = 0
    open: dict[int, "Order"] = field(default_factory=dict)
    """By serial, the orders whose replies have yet to be filed. The caller's lock guards it."""
    arrays: SharedArrays | None = None


@dataclass(slots=True, eq=False)
class Question:
    """One `EnvPool.call`. `outcomes` gets each environment's answer, in a tuple, or its failure."""

    asked: tuple[str, Any, Any]
    outcomes: dict[int, Any] = field(default_factory=dict)
    is_wanted: bool = True


@dataclass(slots=True, eq=False, kw_only=True)
class Order(Call):
    """Steps and resets, or a question, for some environments of one server."""

    server: Server
    ids: Ids
    resets: Mapping[int, Any]
    """The keywords for those of the environments that are to be reset."""
    bare: bytes = b""
    question: Question | None = None
    serial: int = 0
    given_at: float = 0.0
    answered: Ids = _NO_RANGE
    """The environments that have not failed. `columns` has their results."""
    columns: tuple[Column, ...] = ()
    reply: Mapping[str, Any] | None = None


class PoolCaller(Caller):
    """Its thread keeps the links, and reports to the run. The pool's callers do all the rest."""

    def __init__(self, client: ObjectClient, **options: Any) -> None:
        super().__init__(client, **options)
        self.signal = PumpSignal(self.pump)
        """Rings for a reply, and for news of the servers."""
        self.servers: dict[str, Server] = {}
        self.arrived: dict[Order, None] = {}
        """In the order of their replies. One may be listed a moment before it has its outcome."""
        self.error: Exception | None = None
        """For the next caller. It costs no order, since none may be skipped."""
        self.version = b"-"
        self.silent: frozenset[bytes] = frozenset()
        self.has_lost_link = False
        self.counts: Counter[str] = Counter()
        self._term = 0
        self._files: dict[str, str] = {}
        self._version_of_files = b"-"

    def post(self, orders: Iterable[Order]) -> None:
        """Safe to repeat. An order that has been posted, and has no reply yet, is sent again."""
        with self._lock:
            now = time.monotonic()
            again: list[Call] = []
            for order in orders:
                if order.serial:
                    again.append(order)
                    continue
                # No call comes between these lines, so an interrupt leaves no gap in the serials.
                server = order.server
                order.serial = server.last_serial = server.last_serial + 1
                order.signal, order.given_at = self.signal, now
                server.open[order.serial], self.unsent[order] = order, None
            if again:
                self._move(again)
            else:
                self._send_unsent(overtakes=True)
            if self._sending.links:
                self._sending.flush()
        if self.unsent:
            self._ask_for_upkeep()

    def read_replies(self) -> None:
        """The first wait, and usually the last. It ends when all replies are in, or at news."""
        is_awaited = cancellation.get() is not None
        self.pump.with_turn(self._read_for, _AWAITED_SECONDS if is_awaited else _FIRST_WAIT_SECONDS)

    def _read_for(self, seconds: float) -> None:
        until = min(time.monotonic() + seconds, this_operation().wait_deadline)
        arrived, signal = self.arrived, self.signal
        seen = signal.rings - len(arrived)
        # Each reply rings once, so any further ring is news.
        while len(arrived) < self._sent_calls and signal.rings == seen + len(arrived):
            if (left := until - time.monotonic()) <= 0 or not self.pump.read(left):
                return

    def note_wait(self, started: float) -> None:
        self.counts["reader_wait_us"] += int((time.monotonic() - started) * 1e6)

    def ask_again(self, order: Order) -> None:
        """For a reply whose slot has gone before it was read, or the refusal of an old term."""
        with self._lock:
            order.outcome = None
            self.post([order])

    def is_outdated(self, order: Order) -> bool:
        """Whether the pool has been taken for dead, and has returned, since it sent the order."""
        return bool(HEAD.unpack_from(order.key)[1] < self._term)

    def close(self, order: Order) -> None:
        """Once its reply has been filed. Safe to repeat."""
        with self._lock:
            if order.server.open.pop(order.serial, None) and order.link is not None:
                self.counts["via_" + order.link.via] += 2  # the order and its reply
            self.finish(order)
            self.arrived.pop(order, None)

    def open_orders(self, server: Server) -> list[Order]:
        with self._lock:
            return list(server.open.values())

    def drop(self, server: Server) -> None:
        """Give up all its orders."""
        with self._lock:
            for order in list(server.open.values()):
                order.outcome = None  # so that `finish` takes it back
                self.finish(order)
                order.outcome = _GIVEN_UP
                self.arrived.pop(order, None)
                del server.open[order.serial]
                self.counts["dropped_discarded"] += 1
            self.servers.pop(server.seat, None)
        self._ask_for_upkeep()

    def _choose(self, call: Call) -> Link | None:
        assert isinstance(call, Order)
        server, ids = call.server, call.ids if type(call.ids) is range else _NO_RANGE
        head = HEAD.pack(
            server.series,
            self._term,
            call.serial,
            next(iter(server.open), call.serial),
            server.mode,
            server.arrays.number if server.arrays else 0,
            ids.start,
            ids.stop,
            ids.step,
        )
        call.key = head + call.bare
        return self.links.get(server.seat)

    def _on_message(self, link: Link, message: Message) -> None:
        if (order := link.calls.get(message.number)) is not None:
            self.arrived[order] = None
        super()._on_message(link, message)

    def _on_cut_off(self, call: Call, responder: str) -> None:
        """Only the roster can tell whether its server has gone."""

    def _on_closed(self, link: Link) -> None:
        super()._on_closed(link)
        self.has_lost_link = True
        self.signal.ring()

    def _on_error(self, error: Exception) -> None:
        self.error = error
        self.signal.ring()

    def _start_over(self, seat: Seat) -> None:
        self._term = int(seat.fields["term"])
        if self._seat is not None:
            self.counts.clear()
        super()._start_over(seat)

    def _all_open(self) -> list[Order]:
        with self._lock:
            return [order for each in list(self.servers.values()) for order in each.open.values()]

    def _slow_orders(self) -> list[Order]:
        before = time.monotonic() - _SLOW_SECONDS
        return [
            each for each in self._all_open() if each.outcome is None and each.given_at < before
        ]

    def report(self) -> None:
        """Bring the run's counters up to date, and learn whether the roster has changed."""
        slow = self._slow_orders()
        awaited = sorted({number for order in slow for number in order.ids})[:_MOST_AWAITED]
        age = time.monotonic() - min(order.given_at for order in slow) if slow else 0
        named = {"awaited": " ".join(map(str, awaited)), "age": round(age * 1e6)}

        def call(seat: Seat) -> scripts.Report:
            self._term = int(seat.fields["term"])
            # The totals are those of one seat, and begin again with the next.
            counts = list(self.counts.items()) if seat is self._seat else []
            totals = [word for pair in counts for word in pair]
            return self.client.call_from(seat, scripts.REPORT, totals, **named)

        reply = self.client.with_seat(call)
        self.version, self.silent = reply.version, frozenset(reply.silent)

    def _look_for_responders(self, seat: Seat, has_news: bool) -> None:
        if self._slow_orders():
            self.catch_up()  # the replies may only be unread
        known = self.version
        self.report()
        if isinstance(self.error, Unavailable) and not self.client.membership.rollbacks.count:
            self.error = None  # the outage is over, and nobody has had to wait for Redis
        if (version := self.version) != known or self.doubtful:
            self.signal.ring()
        if version != self._version_of_files:
            self._files = scripts.read_roster(self.client, "servers")
            self._version_of_files = version
        with self._lock:
            self._follow(seat, {n: file for n, file in self._files.items() if n in self.servers})
            for order in self._all_open():
                if order.link is None and order.outcome is None:  # an interrupt may have dropped it
                    self.unsent.setdefault(order)

    def part(self) -> None:
        for server in list(self.servers.values()):
            self.drop(server)
        super().part()
        if self.failure is None:
            self.report()
