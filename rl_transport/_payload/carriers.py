"""The choice among carriers, and putting a frame where the choice says."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rl_transport._arguments import choice
from rl_transport._codec import Frame
from rl_transport._errors import Full
from rl_transport._payload import chunks, scripts, segment, shm
from rl_transport._payload.record import Labels, Location
from rl_transport._payload.service import Payloads
from rl_transport._run.handle import Seat
from rl_transport._run.member import member_of
from rl_transport._server import names
from rl_transport._text import amount

INLINE_BYTES = 8 * 2**10
MAX_INLINE_BYTES = 512 * 2**10
LARGE_BYTES = 2**20


def checked_via(via: str) -> str:
    choice("via", via, ("auto", "inline", "redis", "shm"))
    if via == "shm" and not segment.SUPPORTED:
        raise ValueError("via='shm' needs Linux")
    return via


@dataclass(slots=True, eq=False)
class Entry:
    """One value on its way to the server."""

    frame: Frame
    labels: Labels
    extras: tuple[Any, ...] = ()
    """What the object's write script needs to know besides."""
    key: Any = None
    staged: Location | None = None
    admitted: bool = False


class Carriers:
    """Stages the payloads of one seat."""

    def __init__(self, seat: Seat, scope: str, via: str, warn: Callable[[str, str], None]) -> None:
        self.seat = seat
        self.payloads = Payloads.of(seat.member)
        self.audience = b""
        """The version of the list of readers on which the choice rests."""
        self.freed_slots = 0
        self._scope = scope
        self._via = via
        self._warn = warn
        self._readers: dict[str, bool] = {}
        self._shares_memory = False

    def learn_audience(self, deadline: float) -> bool:
        """Returns whether the choice may now be another."""
        seat = self.seat
        reply = seat.member.call(
            scripts.READERS, scope=self._scope, seat=seat.id, deadline=deadline, reads=None
        )
        if reply[0] != b"ok":  # the write that follows will be told the same
            return False
        readers = {member_of(reader.decode()) for reader in reply[2]}
        self._readers = {
            reader: self._readers.get(reader) or shm.finds_token(seat.member, reader)
            for reader in readers
        }
        before = self._shares_memory
        self._shares_memory = bool(readers) and all(self._readers.values())
        self.audience = reply[1]
        return before != self._shares_memory

    @property
    def has_remote_reader(self) -> bool:
        return not all(self._readers.values())

    def is_inline(self, frame: Frame) -> bool:
        return self._via == "inline" or (frame.size <= INLINE_BYTES and self._via != "shm")

    def stage(self, entries: Sequence[Entry], deadline: float) -> None:
        """Set `staged` on each entry. If this raises, what is set is for the caller to drop."""
        if self._via == "auto" and not self.audience:
            self.learn_audience(deadline)
        in_redis = []
        for entry in entries:
            if self._via == "shm" or self._shares_memory:
                self._stage_in_shm(entry, deadline)
            if entry.staged is None:
                entry.staged = self.payloads.chunk_location(entry.frame.size)
                in_redis.append((entry.staged, entry.frame))
        if in_redis:
            chunks.write(self.seat.member, in_redis, deadline)

    def _stage_in_shm(self, entry: Entry, deadline: float) -> None:
        arena, size = self.payloads.arena, entry.frame.size

        def reclaim() -> None:
            if self.freed_slots:
                self.freed_slots = 0
                self.payloads.reclaim(deadline)

        self.payloads.listen()
        try:
            try:
                held = arena.take(size, self._scope, reclaim)
            except OSError:
                self.payloads.reclaim(deadline)
                arena.trim(idle_seconds=0)
                held = arena.take(size, self._scope, reclaim)
        except OSError as error:
            problem = (
                f"{names.shm_directory()} cannot take another {amount(size)} ({error.strerror}); "
                "under Docker, raise shm_size"
            )
            if self._via == "shm":
                raise Full(problem) from None
            self._warn("shm", f"{problem}. What does not fit goes through Redis")
            return
        entry.staged = held.location
        entry.frame.write_into(held.area.segment.data(held.location.slot, size))
