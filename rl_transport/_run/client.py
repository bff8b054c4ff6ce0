"""A handle's client of its object. It hides fencing, repeated calls and forks from the rest."""

import contextlib
import functools
import json
import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from rl_transport._base.errors import (
    Closed,
    Fenced,
    Finished,
    Gone,
    LeaseLost,
    TransportError,
    Unavailable,
)
from rl_transport._base.fork import reset_in_children
from rl_transport._base.interrupts import forget_watch
from rl_transport._base.operations import dismiss, is_undoing, on_failure, operation
from rl_transport._base.text import log, shown
from rl_transport._run import scripts
from rl_transport._run.member import Member
from rl_transport._run.membership import ending, is_failure
from rl_transport._run.refusals import REFUSALS, Refusal
from rl_transport._run.replies import Unseated
from rl_transport._run.run import Run, membership_of
from rl_transport._run.settings import GivenSettings, Setting
from rl_transport._run.status import Inspection, inspect
from rl_transport._run.upkeep import Upkeep
from rl_transport._run.waiting import Mutex, Signal
from rl_transport._server.names import checked_name, escape
from rl_transport._server.replies import R, Reply
from rl_transport._server.script import Script

T = TypeVar("T")


class Seat(NamedTuple):
    """A handle's place in its object, which lasts no longer than its member."""

    id: str
    member: Member
    fields: dict[str, str]


class ObjectType(NamedTuple):
    """What a kind of object tells the shared layers about one class of its handles."""

    kind: scripts.Kind
    settings: Mapping[str, Setting]
    handle_name: str
    """What errors call the handle."""
    noun: str = "items"
    kept_fields: tuple[str, ...] = ("opened",)
    """What a handle takes along from its old seat to a new one."""
    refusals: Mapping[bytes, Refusal] = {}
    """Its own rows for the table of errors. They take the place of common ones."""


class Part:
    """A part of a handle that has work to do when the handle closes. They are called in order."""

    def await_writes(self) -> None:
        """The handle is still open, so that an interrupt here loses nothing."""

    def wind_down(self, has_failed: bool) -> None:
        """The handle still has its seat. `has_failed` says that an error is what closes it."""

    def abandon(self) -> None:
        """Stop, without a word to the server."""

    def report_losses(self) -> None:
        """Raise for unconfirmed writes that have failed."""


class ObjectClient:
    """How one handle talks to its object on the server.

    It holds the handle's seat, calls scripts from there, and takes a new seat when the process has
    become a new member. It also closes the handle's parts in order.
    """

    @operation
    def __init__(
        self,
        run: Run,
        name: str,
        object_type: ObjectType,
        settings: Mapping[str, Any],
        fields: Mapping[str, Any],
        *,
        reads: bool = True,
    ) -> None:
        self.run, self.membership = run, membership_of(run)
        self.name = checked_name("name", name)
        self.type = object_type
        self._refusals = {**REFUSALS, **object_type.refusals}
        self.scope = f"{object_type.kind.name}:{escape(name)}:"
        self.title = f"{object_type.kind.name} {name!r} of run {shown(self.membership.name)}"
        self.fields = {field: str(value) for field, value in fields.items() if value is not None}
        """What the server is told about each new seat."""
        self.token = secrets.token_hex(8)
        """Names this handle in this process, across its seats."""
        self.reads = reads
        self.is_closed = self._is_deleted = False
        self.is_inherited = False
        """Whether it has come through a fork, and has not been used in this process yet."""
        self.last_seat: Seat | None = None
        self._has_read = False
        self._settings = GivenSettings(object_type.settings, settings)
        self._rollbacks = self.membership.rollbacks.count
        """How many of them this handle's callers have been told of."""
        self._has_stored = False
        # The parts refer to their client. With strong references both ways, a handle that is
        # dropped would keep its seat until the next full garbage collection.
        self._parts: list[weakref.ref[Part]] = []
        self._seating, self._closing = Mutex(), Mutex()
        self._signals: dict[tuple[str, ...], Signal] = {}
        self._timed_signals: dict[str, Signal] = {}
        self._watch: object = None
        self.seat()
        self._settings = GivenSettings(object_type.settings, {})  # must not undo a later configure
        self.membership.clients.add(self)
        reset_in_children(self)

    def _after_fork(self) -> None:
        self.is_inherited, self.token, self._has_stored = True, secrets.token_hex(8), False
        self._seating, self._closing = Mutex(), Mutex()
        self._signals, self._timed_signals, self._watch = {}, {}, None

    @property
    def upkeep(self) -> Upkeep:
        return self.membership.upkeep

    def briefly(self) -> contextlib.AbstractContextManager[None]:
        return self.membership.server.briefly()

    def attach(self, part: Part) -> None:
        """Parts are closed in the reverse of the order in which they were attached."""
        self._parts = [weakref.ref(part), *self._parts]

    def _living_parts(self) -> list[Part]:
        return [part for reference in self._parts if (part := reference()) is not None]

    def seat(self) -> Seat:
        """The seat under the current member, taken anew after a fork or a false death."""
        if self.is_closed:
            raise Closed(f"this {self.type.handle_name} is closed")
        seat = self.last_seat
        if seat is not None and seat.member is self.membership.current:
            return seat
        with self._seating.take():
            while self.last_seat is None or self.last_seat.member is not self.membership.current:
                member = self.membership.member()
                try:
                    self._take_seat(member)
                except Fenced as fenced:
                    self.membership.recover(member, fenced)
            return self.last_seat

    def _take_seat(self, member: Member) -> None:
        previous = self.last_seat
        known = previous.fields if previous else {}
        kept = {name: known[name] for name in self.type.kept_fields if name in known}
        kept |= {"has_read": "1"} if self._has_read else {}
        serial = next(member.serials)
        seat_id = f"{member.id}.{serial}"
        vacate = functools.partial(_vacate, member, self.type.kind, self.scope, seat_id)

        def vacate_unless_taken() -> None:
            if self.last_seat is None or self.last_seat.id != seat_id:
                vacate()

        on_failure(seat_id, vacate_unless_taken, self.membership.upkeep)
        if self.reads:
            member.payloads.show_as_reader()
        reply = member.call(
            self.type.kind.open,
            scope=self.scope,
            seat=seat_id,
            settings=self._settings.json,
            fields=json.dumps({**self.fields, **kept, "token": self.token}),
            previous=previous and previous.id,
            forked=self.is_inherited,
            reads=self.reads,
            last_seat=member.last_seat,
        )
        self.check(reply, **self._settings.facts_of(reply))
        if reply.status == b"unseated":
            raise self._unseated()
        member.last_seat = max(member.last_seat, serial)
        forget_watch(self._watch)
        forget = functools.partial(_forget, self._signals, vacate)
        self._watch = self.upkeep.defer_until_collected(self, forget)
        self.last_seat = Seat(seat_id, member, scripts.fields_of(reply.fields))
        self.is_inherited = False
        if self.is_closed:  # by another thread, which may have left the earlier seat instead
            vacate()
            raise self._unseated()

    def _unseated(self) -> Exception:
        handle = self.type.handle_name
        if self.is_closed:
            return Closed(f"this {handle} is closed")
        return LeaseLost(
            f"a newer {handle} has taken this one's place in {self.title}. If both are to work "
            "side by side, give each a name of its own"
        )

    def follow_member(self) -> None:
        """Take a seat under a new member without waiting for the next call."""
        if not self.is_inherited:
            with contextlib.suppress(LeaseLost, Closed):
                self.seat()

    def with_seat(self, action: Callable[[Seat], T]) -> T:
        """Do something from this handle's seat, and again from a new one if that was fenced."""
        membership = self.membership
        if membership.upkeep.urgent and not self.is_closed:
            membership.upkeep.finish_urgent()
        try:
            while True:
                seat = self.seat()
                if self._rollbacks != membership.rollbacks.count and not is_undoing():
                    raise self._report_rollback()
                try:
                    return action(seat)
                except Fenced as fenced:
                    membership.recover(seat.member, fenced)
        except Unavailable:
            if membership.lost and not is_undoing():
                membership.rollbacks.reported = membership.rollbacks.count
            raise

    def _report_rollback(self) -> Unavailable:
        self._rollbacks = self.membership.rollbacks.count
        return self.membership.rollbacks.report(self.membership.lost)

    def confirm_writes(self) -> None:
        """Raise if the server has lost what it had confirmed."""
        if self._has_stored:
            self.with_seat(
                lambda seat: seat.member.call(scripts.AUDIT, confirmed=seat.member.confirmed)
            )

    def _confirm_before_closing(self) -> None:
        membership = self.membership
        if self._has_stored:
            membership.audit()
            # Once a caller has heard that the whole run is gone, closing it must work.
            heard = membership.rollbacks.reported if membership.lost else self._rollbacks
            if heard != membership.rollbacks.count:
                raise self._report_rollback()

    def call(
        self,
        script: Script[R],
        rest: Sequence[Any] = (),
        **named: Any,
    ) -> R:
        return self.with_seat(lambda seat: self.call_from(seat, script, rest, **named))

    def call_from(self, seat: Seat, script: Script[R], rest: Sequence[Any] = (), **named: Any) -> R:
        """Raises `Fenced` if the seat's member has ended, so use it inside `with_seat`."""
        reply = seat.member.call(
            script, rest, scope=self.scope, seat=seat.id, waited=self._time_waited(), **named
        )
        self._has_stored |= script.stores
        if isinstance(reply, Unseated):
            is_same_object = reply.born in (None, seat.fields["born"].encode())
            raise self._unseated() if is_same_object else self._deleted(seat)
        return reply

    def check(self, reply: Reply, **facts: Any) -> None:
        """Raise if the reply's status stands for an error. `facts` are for its message."""
        if reply.status in self._refusals:
            raise self.error(reply.status, reply=reply, **facts)

    def error(self, status: bytes, **facts: Any) -> Exception:
        known = {"title": self.title, "noun": self.type.noun, "run": shown(self.membership.name)}
        return self._refusals[status].raised_for({**known, **facts})

    def _deleted(self, seat: Seat) -> Exception:
        seat.member.payloads.forget_object(self.scope)
        return self._unseated() if self.is_closed else Gone(f"{self.title} has been deleted")

    def delete(self) -> None:
        if self._is_deleted:
            return
        seat = self.seat()
        for part in reversed(self._living_parts()):
            part.abandon()
        with contextlib.suppress(Gone):  # by another handle
            self.call(self.type.kind.delete)
        self._is_deleted = True
        self.abandon()
        self.membership.unreported.pop(self, None)
        seat.member.payloads.forget_object(self.scope)

    def inspect(self) -> Inspection:
        seat = self.seat()
        context = {"seat": seat.id, "born": seat.fields["born"], "waited": self._time_waited()}
        try:
            return inspect(seat.member, self.scope, with_seats=False, **context)
        except Gone:
            raise self._deleted(seat) from None
        except Fenced as fenced:
            self.membership.recover(seat.member, fenced)
            return self.inspect()

    def configure(self, settings: Mapping[str, Any]) -> None:
        given = GivenSettings(self.type.settings, settings, change=True)
        reply = self.call(self.type.kind.configure, settings=given.json)
        self.check(reply, **given.facts_of(reply))

    def note_read(self) -> None:
        """From now on, this handle's failure is not taken for that of a writer to be."""
        if not self._has_read:
            self.call(scripts.NOTE_READ)
            self._has_read = True

    def as_reader(self) -> None:
        """Writers choose their carrier for the readers that they know of."""
        self.note_read()
        if not self.reads:
            self.seat().member.payloads.show_as_reader()
            self.call(scripts.READERS, reads=True)
            self.reads = True

    def as_writer(self) -> None:
        """A handle that can do both counts as a reader until it writes without having read."""
        if self.reads and not self._has_read:
            self.call(scripts.READERS, reads=False)
            self.reads = False

    def channel(self, topic: str) -> bytes:
        return self.membership.keys.prefix + (self.scope + topic).encode()

    def signal(self, *topics: str, counter: str = "") -> Signal:
        """Rings on these topics. Time spent waiting on it is added to the object's `counter`."""
        key = (counter, *topics)
        if key not in self._signals:
            signal = Signal(self.membership.listener, list(map(self.channel, topics)))
            signal = self._signals.setdefault(key, signal)
            if counter:
                self._timed_signals = {**self._timed_signals, counter: signal}
        return self._signals[key]

    def _time_waited(self) -> str:
        """Time waited since the last call, which rides along with the next one."""
        for counter, signal in self._timed_signals.items():
            if signal.waited:
                waited, signal.waited = signal.waited, 0.0
                return f"{counter} {round(waited * 1e6)}"
        return ""

    def await_writes(self) -> None:
        for part in self._living_parts():
            part.await_writes()

    @operation
    def close(self, error: BaseException | None) -> None:
        """With `error`, the seat ends as failed, and a failure to close is only logged."""
        if self._is_deleted:
            return
        self.await_writes()
        with self._closing.take():
            try:
                self._close_once(error)
                for part in self._living_parts():
                    part.report_losses()
            except TransportError as failure:
                if error is None:
                    raise
                if not isinstance(failure, Finished):
                    log.error("while closing %s: %s", self.title, failure)

    def _close_once(self, error: BaseException | None) -> None:
        if self.is_closed or self.is_inherited:  # then it holds nothing in this process
            self.is_closed = True
            return
        upkeep = self.upkeep

        def leave() -> None:
            self.abandon()
            assert self.last_seat is not None
            with self.briefly():
                self.call_from(self.last_seat, self.type.kind.close, (), **ending(error))

        on_failure(leave, leave, upkeep)
        try:
            with contextlib.suppress(Unavailable), self.briefly():
                upkeep.finish_urgent()
            for part in self._living_parts():
                part.wind_down(has_failed=is_failure(error))
            self._confirm_before_closing()
        except TransportError as failure:
            error = error or failure
            raise
        finally:
            try:
                leave()
            except Unavailable:
                upkeep.defer(leave, is_urgent=True)
            except (Fenced, Closed):
                pass  # the seat has ended already
            dismiss(leave)

    def abandon(self) -> None:
        """Stop, without a word to the server."""
        self.is_closed = True
        self.membership.clients.discard(self)
        forget_watch(self._watch)
        for signal in list(self._signals.values()):
            signal.close()
        for part in reversed(self._living_parts()):
            part.abandon()


def _vacate(member: Member, kind: scripts.Kind, scope: str, seat: str) -> None:
    with member.server.briefly():
        member.call(kind.close, scope=scope, seat=seat, state="closed", message="")


def _forget(signals: dict[Any, Signal], vacate: Callable[[], None]) -> None:
    for signal in signals.values():
        signal.close()
    vacate()
