"""The writing side of a queue: puts, pacing and producers."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rl_transport._base.errors import Closed, Outdated, TransportError
from rl_transport._base.fork import PerProcess
from rl_transport._base.operations import on_failure
from rl_transport._delivery.limits import Limits
from rl_transport._delivery.pacing import Version, held_back, label_now, line_of
from rl_transport._objects.queue import scripts
from rl_transport._objects.queue.replies import Put, Reserved
from rl_transport._objects.queue.slots import Slot
from rl_transport._payload.destination import Destination
from rl_transport._payload.entry import Entry
from rl_transport._payload.record import Labels
from rl_transport._payload.writer import ALONE, Writer
from rl_transport._run.block import CUT_SHORT, Block
from rl_transport._run.client import ObjectClient, Seat
from rl_transport._run.membership import ending, limit_closing
from rl_transport._run.waiting import Mutex, rounds
from rl_transport._server.replies import Reply
from rl_transport._values.codec import Frame


@dataclass
class _Counts:
    """What each process counts for itself, and a forked child starts afresh."""

    serials: Iterator[int] = field(default_factory=itertools.count)
    """The numbers by which errors list unconfirmed puts."""
    slots: Iterator[int] = field(default_factory=itertools.count)
    producers: set[object] = field(default_factory=set)
    """One token for each `producer()` block that this process is inside."""
    producing: Mutex = field(default_factory=Mutex)


def _start_counting(client: ObjectClient) -> _Counts:
    client.fields["producing"] = "0"  # a forked child is not inside its parent's blocks
    return _Counts()


@dataclass(slots=True, eq=False)
class QueueEntry(Entry):
    """An item on its way into a queue."""

    reservation: bytes = b""
    pushed_out: int = 0
    """How many items "drop_oldest" has dropped for it."""

    def arguments(self) -> tuple[bytes, ...]:
        version = self.labels.version
        return b"-" if version is None else b"%d" % version, self.reservation


def entry_of(frame: Frame, labels: Labels, position: int) -> QueueEntry:
    entry = QueueEntry(frame, labels)
    entry.number = position
    return entry


def version_of(entry: Entry) -> int | None:
    """The items of a bundle have one version, since pacing goes by that."""
    return entry.labels.version


def _pushed_out(entry: QueueEntry) -> int:
    return sum(map(_pushed_out, entry.pieces)) if entry.pieces else entry.pushed_out


def _note_pushed_out(reply: Put, taken: list[QueueEntry]) -> None:
    """The server counts them for the whole commit, whose entries may be different calls'."""
    if taken and (left := reply.pushed_out):
        for entry in reversed(taken):
            entry.pushed_out, left = min(1, left), max(0, left - 1)
        taken[-1].pushed_out += left


def queue_destination(limits: Limits) -> Destination:
    return limits.destination(scripts.PUT, _note_pushed_out)


class Producer:
    """Does one handle's puts, reservations and `producer()` blocks."""

    def __init__(self, client: ObjectClient, writer: Writer) -> None:
        self._client = client
        self._title = client.title
        self._writer = writer
        self._counts = PerProcess(functools.partial(_start_counting, client))

    def put(self, labels: Labels, reservation: bytes, value: Any, confirm: bool) -> int:
        writer = self._writer
        frame = writer.encode(value)
        if confirm:
            return self.put_now([QueueEntry(frame, labels, reservation)])
        number, key = next(self._counts.here.serials), ALONE if reservation else labels[1]
        if writer.backlog.join(frame, labels, number, key) is None:
            entry = QueueEntry(frame, labels, reservation)
            entry.number = number
            writer.write_later(entry, key)
        return 0

    def entry_for(self, labels: Labels, reservation: bytes, value: Any) -> QueueEntry:
        return QueueEntry(self._writer.encode(value), labels, reservation)

    def put_now(self, entries: list[QueueEntry]) -> int:
        self._writer.write(entries, lists_unconfirmed=True)
        return sum(map(_pushed_out, entries))

    def reserve(self, version: Version) -> Slot:
        self._client.as_writer()
        serial, label, current = next(self._counts.here.slots), None, 0

        def ask(seat: Seat) -> tuple[str, Reserved]:
            reservation = f"{seat.id} {serial}"
            named: dict[str, Any] = {"reservation": reservation, "version": label, "cancels": False}

            def undo(reply: Reply | None) -> None:
                if reply is not None and reply.status == b"ok":
                    self._cancel(reservation, None)

            reply = self._client.call_from(seat, scripts.RESERVE, undo=undo, **named)
            return reservation, reply

        def describe(elapsed: str) -> str:
            return held_back(self._title, current if label is None else label, current, elapsed)

        signal = self._client.signal("pace", "room", counter="pace_wait_us")
        for _ in rounds(signal, describe, (line_of(version),)):
            label = label_now(version)
            reservation, reply = self._client.with_seat(ask)
            if reply.status == b"ok":
                break
            self._client.check(reply, so=", and takes no new items")
            current = reply.version
            if reply.status == b"outdated" and not callable(version):
                raise Outdated(describe("now"))
        label = reply.version
        put = functools.partial(self.put, Labels(None, label), reservation.encode())
        entry_for = functools.partial(self.entry_for, Labels(None, label), reservation.encode())
        cancel = functools.partial(self._cancel, reservation)
        return Slot(label, put, entry_for, self._writer, cancel, self._client.upkeep)

    def enter(self) -> Block:
        self._client.as_writer()
        token = object()
        self._leave_on_failure(token, CUT_SHORT)
        # The server is told only totals. If another thread left between these two steps, the total
        # would not change, and the server would never count that departure.
        with self._counts.here.producing.take():
            self._counts.here.producers.add(token)
            status = self._count_producers(None)
        if status == b"finished":
            raise self._client.error(status, so="; clear() opens it again")
        return Block(functools.partial(self._stop_producing, token), self._client.upkeep)

    def _count_producers(self, error: BaseException | None) -> bytes:
        """Tell the server how many blocks are open. With `error`, the one just left has failed."""
        note = ending(error)["message"]
        if isinstance(note, bytes):
            note = (
                f"{self._client.membership.process_name} (failed)\n".encode(errors="replace") + note
            )
        with self._counts.here.producing.take():
            inside = len(self._counts.here.producers)
            status = self._client.call(scripts.PRODUCE, inside=inside, failure=note).status
            if status == b"ok":
                self._client.fields["producing"] = str(inside)
            return status

    def _leave_producers(self, token: object, error: BaseException | None) -> None:
        with self._counts.here.producing.take():
            self._counts.here.producers.discard(token)
            self._count_producers(error)

    def _leave_on_failure(self, token: object, error: BaseException | None) -> None:
        leave = functools.partial(self._leave_producers, token, error)
        on_failure(token, leave, self._client.upkeep)

    def _stop_producing(self, token: object, error: BaseException | None) -> None:
        if self._client.is_closed or token not in self._counts.here.producers:
            return
        self._leave_on_failure(token, error or CUT_SHORT)
        try:
            limit_closing(error)
            self._writer.flush()
        except TransportError as failure:
            self._leave_on_failure(token, error or failure)
            raise
        self._leave_on_failure(token, error)
        self._leave_producers(token, error)

    def _cancel(self, reservation: str, error: BaseException | None) -> None:
        def cancel() -> None:
            self._client.call(scripts.RESERVE, reservation=reservation, version=None, cancels=True)

        on_failure(reservation, cancel, self._client.upkeep)
        with contextlib.suppress(Closed):  # closing the handle has cancelled it
            cancel()
