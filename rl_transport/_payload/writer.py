"""The write pipeline, which is the one way in which values reach an object.

A write stages its large payloads, and then commits their records with the object's write script. If
the object has no room, it waits and tries again.
"""

import contextlib
import functools
import itertools
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from rl_transport._base.errors import CodecError, Fenced, Full, Overdue, TransportError, Unavailable
from rl_transport._base.fork import reset_in_children
from rl_transport._base.operations import limit_time, on_failure, operation
from rl_transport._base.text import amount, log
from rl_transport._payload import chunks
from rl_transport._payload.backlog import MAX_BYTES, Backlog, Opening
from rl_transport._payload.carriers import INLINE_BYTES, MAX_INLINE_BYTES, Carriers, checked_via
from rl_transport._payload.destination import Destination
from rl_transport._payload.entry import (
    BUNDLE_BYTES,
    COMMIT_ENTRIES,
    LARGE_BYTES,
    PIPELINED_BYTES,
    Bundled,
    Entry,
    bundled,
    front,
)
from rl_transport._payload.sender import Losses
from rl_transport._run.client import ObjectClient, Part, Seat
from rl_transport._run.member import UNKNOWN
from rl_transport._run.replies import Written
from rl_transport._run.waiting import Signal, rounds, sleep_on, stop_if_cancelled
from rl_transport._values.codec import Frame, encode
from rl_transport._values.codec.compression import packed

_CAUTIOUS_WRITES = 8
_EntryT = TypeVar("_EntryT", bound=Entry)

ALONE = object()
"""In place of a bundle's key, for an entry that no other value may join."""


class Writer(Part):
    """Writes the entries of one handle: at once, or later through its backlog."""

    def __init__(
        self,
        client: ObjectClient,
        destination: Destination,
        via: str,
        compress: bool = False,
        *,
        starts_cuda: bool = True,
    ) -> None:
        self._compress = compress
        self.via = checked_via(via)
        # Compressing a bundle would make its items' sizes meaningless, and each read unpack it all.
        self._bundle_bytes = 0 if compress else INLINE_BYTES if via == "inline" else BUNDLE_BYTES
        self._starts_cuda = starts_cuda and via == "cuda"
        self._client = client
        self._destination = destination
        self._warned: set[str] = set()
        self._carriers: Carriers | None = None
        self._room: Signal | None = None
        keep_alive = functools.partial(_keep_alive, client, weakref.ref(self))
        self.losses = Losses(client.type.noun, client.title, keep_alive)
        self.backlog = Backlog(self.losses)
        self._cautious_writes = 1
        """For how many more writes it asks for room before it stages large payloads."""
        self._most_offered = COMMIT_ENTRIES
        """Falls when entries are refused, since each offer packs them anew."""
        client.attach(self)
        reset_in_children(self)

    def _after_fork(self) -> None:
        self._carriers, self._room, self.backlog = None, None, Backlog(self.losses)

    def encode(self, value: Any, where: str = "") -> Frame:
        try:
            frame = encode(value, self._client.membership.allow_pickle)
        except CodecError as error:
            if where:
                error.args = (f"{where}: {error}",)
            raise
        if frame.size > MAX_INLINE_BYTES and self.via == "inline":
            raise ValueError(
                f"via='inline' carries at most {amount(MAX_INLINE_BYTES)}, not {amount(frame.size)}"
            )
        return frame

    def write_later(
        self, entry: Entry, key: Hashable = ALONE, stride: int | None = 0
    ) -> list[Bundled] | None:
        """Hand an entry to the sender thread.

        With a `key`, further values may `backlog.join` it. The result then lists all that have.
        """
        client = self._client
        if client.is_closed or client.is_inherited or client.reads:
            client.seat()
            client.as_writer()
        opening = None
        if key is not ALONE and self._bundle_bytes and not entry.frame.gpu_parts:
            opening = self._open_bundle(entry, key, stride)
        if opening is None:
            entry.frame.detach()
        self.backlog.add(entry, opening, self.write_now)
        return opening.items if opening else None

    def _open_bundle(self, entry: Entry, key: Hashable, stride: int | None) -> Opening | None:
        """A value that is to go by shared memory is copied there now, and not again."""
        size, most, carriers = entry.frame.size, self._bundle_bytes, self._carriers
        is_local = carriers and carriers.stays_local and carriers.seat is self._client.last_seat
        if carriers and is_local and INLINE_BYTES < size <= MAX_BYTES:
            # A writer that the sender keeps up with gets no more memory than each value needs.
            room = size if size > most // 2 or self.backlog.is_clear else most
            self.backlog.guard_home(entry)
            if place := carriers.give_home(entry, room):
                return Opening(key, min(room, most), most, stride, place)
        if size > most // 2:
            return None
        entry.frame.parts = [entry.frame.to_bytes()]
        return Opening(key, most, INLINE_BYTES if is_local else most, stride)

    def bundled(
        self, entries: Iterable[_EntryT], key: Callable[[_EntryT], Hashable]
    ) -> list[_EntryT]:
        """The same values in few entries. Only those with one key may share a bundle."""
        return bundled(entries, self._bundle_bytes, key)

    def write(self, entries: Sequence[Entry], *, lists_unconfirmed: bool = False) -> None:
        """Write after all that came before. An error can list the entries that were not stored."""
        self._client.as_writer()
        self.drain()
        try:
            self.write_now(entries)
        except TransportError as error:
            if lists_unconfirmed:
                error.unconfirmed = [n for entry in entries for n, _ in entry.unconfirmed()]
            raise

    def drain(self) -> None:
        """Wait for the backlog. Raises if the caller's own writes have been lost."""
        self.backlog.await_sender()
        self.backlog.check()

    def check(self) -> None:
        """Like `drain`, without waiting."""
        self.backlog.check()

    def flush(self) -> None:
        """Wait for the backlog. Raises if the sender or the server has lost anybody's writes."""
        self.backlog.await_sender()
        self.report_losses()
        self.backlog.check()
        self._client.confirm_writes()

    @operation
    def write_what_fits(self, entries: Sequence[Entry], timeout: float | None) -> None:
        """For the entries of several calls. Those left unconfirmed must be written by themselves.

        It takes none while there are unconfirmed writes, which must go first or be reported.
        """
        limit_time(timeout)
        if self.backlog.is_clear:
            self._client.as_writer()
            self.write_now(entries, waits_for_room=False)

    @operation
    def write_now(self, entries: Sequence[Entry], *, waits_for_room: bool = True) -> None:
        """Write without waiting for the backlog. This is what a sender's thread calls."""
        client, pending = self._client, deque(entries)
        on_failure(self, functools.partial(self._drop, pending), client.upkeep)
        try:
            if (signal := self._room) is None:
                topics = self._destination.room_topics()
                signal = self._room = client.signal(*topics, counter="writer_wait_us")
            rings = signal.rings
            if self._write_while_room(pending, False):
                return
            if waits_for_room:
                self._wait_for_room(pending, signal, rings)
            else:
                self._unstage(list(pending))
        except BaseException as error:
            self._destination.on_error()
            if isinstance(error, Overdue):  # a Timeout would promise that nothing was stored
                raise Unavailable(f"{error}; the write may have been stored") from None
            raise

    def _write_while_room(self, pending: deque[Entry], is_blocked: bool) -> bool:
        """Returns whether all have been written."""
        while pending:
            offer = functools.partial(self._offer, pending, is_blocked)
            if is_blocked := self._client.with_seat(offer) == b"blocked":
                return False
        return True

    def _wait_for_room(self, pending: deque[Entry], signal: Signal, rings: int) -> None:
        """`rings` is what the signal had counted before the write was refused."""

        def describe(elapsed: str) -> str:
            return (self._destination.describe_wait or self._describe)(pending[0], elapsed)

        size = _size_of(pending).bit_length()
        line = (len(pending), size) if self._destination.waits_in_line else None
        for attempt, _ in enumerate(rounds(signal, describe, line)):
            is_worth_trying = attempt > 0 or signal.rings != rings
            if is_worth_trying and self._write_while_room(pending, True):
                return

    def _describe(self, entry: Entry, elapsed: str) -> str:
        found, title = self._client.inspect(), self._client.title
        return (
            f"{title} has had no room for {amount(entry.frame.size)} for {elapsed}: it holds "
            f"{found.stats['items']} {self._client.type.noun}, {amount(found.stats['bytes'])} "
            f"of {amount(found.settings['max_bytes'])}, and readers have not freed enough"
        )

    def _offer(self, pending: deque[Entry], is_blocked: bool, seat: Seat) -> bytes:
        """One round trip for the entries at the front. Returns the script's status."""
        carriers = self._carriers
        if carriers is None or carriers.seat is not seat:
            warn = functools.partial(warn_once, self._client.title, self._warned)
            carriers = self._carriers = Carriers(
                seat, self._client.scope, self.via, warn, self._starts_cuda
            )
        if self._compress:
            _pack(carriers, pending, self._destination.is_atomic)
        first, is_atomic = pending[0], self._destination.is_atomic
        if first.author is not None and not self._compress:  # compressed sizes are not known yet
            first.backlog_bytes = _size_of(pending) + self.backlog.waiting_size
        unit = list(pending) if is_atomic else [first]
        # Large payloads should wait in their writer until there is room, and not fill Redis. So a
        # writer that has lately had to wait asks first. Any other saves that round trip.
        is_cautious = self._cautious_writes > 0
        asks = is_cautious and not first.admitted and _is_large(unit)
        # Asking also spares a blocked writer from sending inline frames again at each try.
        asks = asks or (is_blocked and first.staged is None)
        if asks or is_atomic or len(pending) == 1:
            group = unit
        else:
            offered = itertools.islice(pending, self._most_offered)
            group = front(offered, joins_large=not (is_cautious or carriers.stays_local))
        rings = self._room.rings if self._room else 0
        reply = self._ask(carriers, group) if asks else self._commit(carriers, group)

        status, taken = reply.status, [pending.popleft() for _ in range(reply.taken)]
        if reply.details:
            carriers.payloads.take_back(reply.details)
        if status in (b"blocked", b"tight", b"split"):
            self._most_offered = reply.taken + 2
        elif reply.taken == self._most_offered:
            self._most_offered = min(2 * reply.taken, COMMIT_ENTRIES)
        if status == b"blocked":
            self._cautious_writes, first.admitted = _CAUTIOUS_WRITES, False
            group = group[reply.taken :]
            if _is_large(group) if is_atomic else any(e.frame.size > LARGE_BYTES for e in group):
                self._unstage(group)
        elif status in (b"tight", b"split"):
            if status == b"split" or not self._waits_a_moment(pending[0], rings):
                self._split(pending, reply.fitting)
        elif taken:
            self._cautious_writes -= is_cautious
        elif status == b"room":
            first.admitted = True
        elif status == b"readers_changed" and carriers.learn_readers():
            self._unstage(list(pending))
        elif status == b"chunks_missing":
            self._unstage(group)
            carriers.sends_chunks_along = False
        self._destination.on_reply(reply, taken)
        return status

    def _waits_a_moment(self, entry: Entry, rings: int) -> bool:
        """Only the sender does, since a caller's thread may be the one that is to make room."""
        entry.splits_at = entry.splits_at or time.monotonic() + self._destination.patience
        if entry.author is None or not self._room or time.monotonic() > entry.splits_at:
            return False
        sleep_on(self._room, rings, entry.splits_at)
        stop_if_cancelled()
        return True

    def _split(self, pending: deque[Entry], fitting: int) -> None:
        entry = pending[0]
        entry.split(fitting)
        self._drop([entry])
        pending.popleft()
        pending.extendleft(reversed(entry.pieces or ()))

    def _ask(self, carriers: Carriers, group: list[Entry]) -> Written:
        words = [word for entry in group for word in (entry.sizes(), b"?", b"", *entry.arguments())]
        return self._call(carriers, group[0], words, True)

    def _commit(self, carriers: Carriers, group: list[Entry]) -> Written:
        outside = carriers.not_inline(group)
        unsent = []
        if outside:
            member = carriers.seat.member
            if stale := [e for e in outside if e.staged and e.staged.writer != member.id]:
                self._unstage(stale)
            unsent = carriers.stage([entry for entry in outside if entry.staged is None])
        words: list[Any] = []
        for entry in group:
            if entry.staged is None:
                location, record = b"-", entry.record(entry.frame.to_bytes())
            else:
                text = str(entry.staged)
                location, record = text.encode(), entry.record(text)
            words += (entry.sizes(), location, record, *entry.arguments())

        def hand_over(reply: Written | None) -> None:
            """The payloads of the entries that the script has taken now belong to the server."""
            if reply is UNKNOWN:  # only the ledger knows whose they are
                staged = [entry.staged for entry in group if entry.staged]
                for entry in group:
                    entry.let_go()
                carriers.payloads.unstage_orphans(staged)
            elif reply is not None:
                for entry in group[: reply.taken]:
                    entry.confirmed = True
                    if entry.staged or entry.home:
                        entry.let_go()
                carriers.has_stored |= reply.taken > 0

        def undo(reply: Written | None) -> None:
            hand_over(reply)
            if reply is not None:
                self._destination.on_undo(reply)

        named: dict[str, Any] = {"undo": undo}
        if unsent:
            named["along"] = along = chunks.commands(carriers.seat.member, unsent)
            named["sent_along"] = b" ".join(along.keys)
        try:
            reply = self._call(carriers, group[0], words, bool(outside), **named)
        except Fenced as fenced:
            hand_over(UNKNOWN) if fenced.forgotten else self._unstage(group)
            raise
        hand_over(reply)
        if unsent and not reply.taken and reply.status != b"chunks_missing":
            self._unstage(group)  # the script may have stopped before it looked for the chunks
        return reply

    def _call(
        self,
        carriers: Carriers,
        first: Entry,
        words: list[Any],
        has_payloads: bool,
        sent_along: bytes = b"",
        **named: Any,
    ) -> Written:
        return self._client.call_from(
            carriers.seat,
            self._destination.script,
            words,
            readers_version=carriers.readers_version if has_payloads else b"",
            sent_along=sent_along,
            reclaimed=carriers.payloads.last_reclaimed if has_payloads else b"",
            is_first=b"0" if carriers.has_stored else b"1",
            **self._destination.arguments(carriers.seat, first),
            **named,
        )

    def _unstage(self, entries: Iterable[Entry]) -> None:
        """An entry keeps its home, since its bytes are nowhere else."""
        staged = [entry for entry in entries if entry.staged]
        if staged and self._carriers is not None:
            self._carriers.payloads.unstage(
                [entry.staged for entry in staged if entry.staged and not entry.is_at_home]
            )
            for entry in staged:
                entry.staged = None

    def _drop(self, entries: Sequence[Entry]) -> None:
        self._unstage(entries)
        for entry in entries:
            entry.leave_home()

    def await_writes(self) -> None:
        self.backlog.await_writes()

    def wind_down(self, has_failed: bool) -> None:
        try:
            self.backlog.wind_down(has_failed)
        finally:
            try:
                if self._carriers is not None:
                    with contextlib.suppress(Fenced):
                        self._carriers.payloads.move_out(self._client.scope)
            except (Full, Unavailable) as error:
                title, scope = self._client.title, self._client.scope
                if self._carriers is not None and self._carriers.payloads.holds_gpu_payloads(scope):
                    message = f"{title} has items on this process's GPU, which end with it"
                    raise type(error)(
                        f"{message}. Moving them into Redis failed: {error}"
                    ) from None
                log.warning("%s: could not move payloads into Redis: %s", title, error)

    def abandon(self) -> None:
        self.backlog.abandon()

    def report_losses(self) -> None:
        self.losses.report(of_all=True)


def _pack(carriers: Carriers, pending: deque[Entry], is_atomic: bool) -> None:
    """Compress what the next commit may send through Redis. Budgets then count the smaller size."""
    size = 0
    for entry in pending:
        if not (entry.is_packed or entry.staged) and carriers.uses_redis(entry.frame):
            entry.frame, entry.is_packed = packed(entry.frame), True
        if (size := size + entry.frame.size) > PIPELINED_BYTES and not is_atomic:
            return


def _keep_alive(client: ObjectClient, writer: "weakref.ref[Writer]", is_needed: bool) -> None:
    """While losses are untold, the run holds the writer, so that closing the run raises them."""
    if is_needed and (alive := writer()) is not None:
        client.membership.unreported[client] = alive
    else:
        client.membership.unreported.pop(client, None)


def warn_once(title: str, warned: set[str], topic: str, message: str) -> None:
    if topic not in warned:
        warned.add(topic)
        log.warning("%s: %s", title, message)


def _size_of(entries: Iterable[Entry]) -> int:
    return sum([entry.frame.size for entry in entries])


def _is_large(entries: Sequence[Entry]) -> bool:
    return _size_of([entry for entry in entries if not entry.home]) > LARGE_BYTES
