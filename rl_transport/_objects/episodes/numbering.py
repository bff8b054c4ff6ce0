"""A worker's own numbers. With `confirm=False`, it must name each before the server can."""

from dataclasses import dataclass
from typing import Any

from rl_transport._base.errors import Timeout, TransportError
from rl_transport._base.fork import reset_in_children
from rl_transport._base.text import log
from rl_transport._objects.episodes import scripts
from rl_transport._objects.episodes.replies import OwnNext, Stored
from rl_transport._objects.episodes.scripts import padded
from rl_transport._payload.destination import Destination
from rl_transport._payload.entry import Bundled, Entry
from rl_transport._payload.record import Labels
from rl_transport._payload.writer import ALONE, Writer
from rl_transport._run.client import ObjectClient, Seat
from rl_transport._run.waiting import Signal, WaitingLock
from rl_transport._values.codec import Frame


@dataclass(slots=True, eq=False)
class EpisodeEntry(Entry):
    """An episode on its way."""

    is_numbered: bool = False
    """If not, the server chooses its number."""
    origin: bytes = b""
    """How it got its number: "c" for a claim or "n" by counting, and then under which numbering."""

    claims: bool = False
    """Whether the server is to hand the worker its next number too."""
    claimed: Stored | None = None
    """The reply, if it has."""

    def arguments(self) -> tuple[bytes, ...]:
        number, steps, stride = padded(self.number) if self.is_numbered else b"", b"-", b"0"
        if self.items is not None:
            stride = b"%d" % (self.items[1][3] - self.number)
            each = [item[2].steps for item in self.items]
            if each.count(None) < len(each):
                steps = ",".join(map(str, each)).replace("None", "-").encode()
        elif self.labels.steps is not None:
            steps = b"%d" % self.labels.steps
        return number, stride, self.origin, steps


class Numbering:
    """The server's numbering is "restarts/num_workers". A count holds only while that stays."""

    def __init__(self, client: ObjectClient, worker: int, agent: str) -> None:
        self._client = client
        self._worker = worker
        self._identity = {"worker": b"%d" % worker, "agent": agent.encode()}
        self.helps = False
        """Whether this worker may play the numbers of others."""
        self.is_outdated = False
        """Whether the server must be asked before the next number is used."""
        self._turns = WaitingLock("storing an episode")
        self._next: int | None = None
        self._bundled: list[Bundled] | None = None
        """The items of the last bundle, which may have used up more numbers since."""
        self._numbering = self._origin = b""
        self._stride = 1
        self._last_doubtful = -1
        """Up to this number, some of the worker's own may be taken already."""
        self._has_finished = False
        self._renumbered: Signal | None = None
        self._rings_seen = 0
        reset_in_children(self)

    def _after_fork(self) -> None:
        self._turns, self._next, self._renumbered = WaitingLock("storing an episode"), None, None
        self.helps = False

    def identity(self, seat: Seat) -> dict[str, Any]:
        return {**self._identity, "opened": seat.fields["opened"]}

    @property
    def destination(self) -> Destination:
        topics = "requests", f"requests:{self._worker}", f"room:{self._worker}"
        return Destination(
            scripts.STORE,
            self._arguments,
            self._note_reply,
            self._note_failure,
            room_topics=lambda: topics,
            patience=0.25,  # workers take turns, and a fetch that needs this one wakes it at once
        )

    def store_next(self, writer: Writer, entry: EpisodeEntry) -> None:
        """The server chooses the number."""
        with self._turns.take():
            self.is_outdated = True
            writer.write([entry])

    def store_next_later(self, writer: Writer, frame: Frame, labels: Labels) -> int:
        """The next number by this worker's own count."""
        renumbered = self._renumbered
        may_join = not (self.is_outdated or self._has_finished)
        if may_join and renumbered is not None and renumbered.rings == self._rings_seen:
            number = writer.backlog.join(frame, labels, None, self._origin)
            if number is not None:
                return number
        with self._turns.take():
            writer.backlog.close_bundle()
            if self._bundled and self._next is not None:
                self._next = self._bundled[-1][3] + self._stride
            self._bundled = None
            number = self._next_number(writer)
            entry = EpisodeEntry(frame, labels, True, self._origin)
            entry.number = number
            self._next = None  # after an interrupt, only the server can say whether it was used
            key = self._origin if number > self._last_doubtful else ALONE
            try:
                self._bundled = writer.write_later(entry, key, self._stride)
            except Timeout:
                self._next = number
                raise
            self._next = number + self._stride
            return number

    def _next_number(self, writer: Writer) -> int:
        if self._renumbered is None:
            signal = self._client.signal("numbering")
            signal.subscribe()
            self._renumbered = signal
        rings = self._renumbered.rings
        if rings != self._rings_seen and self._next is not None:  # a new subscription rings too
            try:
                self.is_outdated |= self._ask().numbering != self._numbering
            except TransportError:  # the backlog will say what that has left unconfirmed
                self.is_outdated = True
            self._rings_seen = rings
        if (
            self._next is None
            or self.is_outdated
            or self._has_finished
            or self._next <= self._last_doubtful
        ):
            writer.drain()
            self._rings_seen, self.is_outdated, self._next = rings, False, None
            reply = self._ask()
            self._numbering, self._origin = reply.numbering, b"n" + reply.numbering
            self._stride = int(self._numbering.partition(b"/")[2])
            self._last_doubtful, self._has_finished = reply.last_doubtful, reply.has_finished
            if self._has_finished or self._worker >= self._stride:
                status = b"finished" if self._has_finished else b"no_numbers"
                raise self._client.error(status, worker=self._worker)
            self._next = reply.number
        return self._next

    def _ask(self) -> OwnNext:
        def ask(seat: Seat) -> OwnNext:
            return self._client.call_from(seat, scripts.OWN_NEXT, **self.identity(seat))

        while (reply := self._client.with_seat(ask)).status == b"again":
            pass
        return reply

    def _arguments(self, seat: Seat, first: EpisodeEntry) -> dict[str, Any]:
        return {
            **self.identity(seat),
            "helps": self.helps,
            "claims": first.claims,
            "backlog": first.backlog_bytes,
        }

    def _note_reply(self, reply: Stored, taken: list[EpisodeEntry]) -> None:
        self._has_finished = reply.has_finished
        if reply.status != b"ok":
            self._client.check(reply, worker=self._worker)
        if taken:
            last = int(reply.last)
            if not taken[-1].is_numbered:
                taken[-1].number = last
            if reply.claimed is not None:
                taken[0].claimed = reply
            # Others have stored, or the trainer has freed, numbers that this worker was to use.
            self.is_outdated |= (
                reply.following != b"-" and int(reply.following) > last + self._stride
            )
        self.is_outdated |= reply.numbering != self._numbering
        if reply.stale:
            title = self._client.title
            log.info("%s: %d episodes from before a restart are dropped", title, reply.stale)

    def _note_failure(self) -> None:
        self.is_outdated = True  # the numbers of unconfirmed episodes are to be used again
