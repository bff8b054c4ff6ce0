"""A writer's slots. Reusing one is several times faster than touching fresh memory."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from rl_transport._codec import Frame
from rl_transport._payload.record import Location
from rl_transport._payload.segment import Segment
from rl_transport._run.member import Member
from rl_transport._server import names

SEGMENT_BYTES = 64 * 2**20
MAX_SLOTS = 1024
IDLE_SECONDS = 10.0


@dataclass(eq=False)
class Area:
    """A segment, with what only its writer knows."""

    number: int
    segment: Segment
    slot_size: int
    free: list[int] = field(default_factory=list)
    reserved: list[int] = field(default_factory=list)
    """Bytes of real memory behind each slot that has been used so far."""

    @property
    def is_empty(self) -> bool:
        return len(self.free) == len(self.reserved)


class Held(NamedTuple):
    location: Location
    area: Area
    scope: str


class Arena:
    carrier = "shm"

    def __init__(self, member: Member) -> None:
        self.member = member
        self.held: dict[str, Held] = {}
        self._areas: dict[int, list[Area]] = {}
        self._lock = threading.Lock()

    def take(self, size: int, scope: str, reclaim: Callable[[], None]) -> Held:
        """A slot for `size` bytes, stamped for a new payload. OSError if there is no room."""
        slot_size = self._slot_size(size)
        with self._lock:
            found = self._reuse(slot_size)
        if found is None:
            reclaim()
        with self._lock:
            area, slot = found or self._reuse(slot_size) or self._fresh(slot_size)
            try:
                if area.reserved[slot] < size:
                    self._reserve(area, slot, size)
                    area.reserved[slot] = size
            except OSError:
                area.free.insert(0, slot)
                raise
            owner = self.member.id
            identifier = f"{owner}-{next(self.member.serials)}"
            location = Location(self.carrier, identifier, size, owner, area.number, slot)
            area.segment.mark(slot, location.stamp, size)
            area.segment.used = time.monotonic()
            held = self.held[identifier] = Held(location, area, scope)
            return held

    def write(self, held: Held, frame: Frame) -> None:
        frame.write_into(held.area.segment.data(held.location.slot, frame.size))

    def frame(self, held: Held) -> Frame | None:
        """What a slot holds, readable even if its file has been deleted."""
        return Frame.of(held.area.segment.data(held.location.slot, held.location.size))

    def give_back(self, identifier: str) -> None:
        with self._lock:
            if held := self.held.pop(identifier, None):
                held.area.segment.mark(held.location.slot, 0, 0)
                held.area.free.append(held.location.slot)

    def trim(self, idle_seconds: float = IDLE_SECONDS) -> None:
        """Remove the segments that have held nothing for a while."""
        cutoff = time.monotonic() - idle_seconds
        with self._lock:
            for areas in self._areas.values():
                for area in [a for a in areas if a.is_empty and a.segment.used <= cutoff]:
                    areas.remove(area)
                    self._remove(area)

    def retire(self) -> None:
        """Segments that hold payloads stay, since readers on this host may still want them."""
        self.trim(idle_seconds=0)

    def _reuse(self, slot_size: int) -> tuple[Area, int] | None:
        for area in self._areas.get(slot_size, ()):
            for index in reversed(range(len(area.free))):
                if not area.segment.is_pinned(area.free[index]):
                    return area, area.free.pop(index)
        return None

    def _fresh(self, slot_size: int) -> tuple[Area, int]:
        areas = self._areas.setdefault(slot_size, [])
        if not areas or len(areas[-1].reserved) == areas[-1].segment.slots:
            slots = max(1, min(MAX_SLOTS, SEGMENT_BYTES // slot_size))
            areas.append(self._create(next(self.member.serials), slots, slot_size))
        areas[-1].reserved.append(0)
        return areas[-1], len(areas[-1].reserved) - 1

    def _path(self, number: int) -> str:
        return names.file_path(self.member.epoch, f"{self.member.id}-{number}")

    def _slot_size(self, size: int) -> int:
        # Coarse, since the part of a slot that is never written takes no memory.
        return max(4096, 1 << (size - 1).bit_length())

    def _create(self, number: int, slots: int, slot_size: int) -> Area:
        return Area(number, Segment.create(self._path(number), slots, slot_size), slot_size)

    def _reserve(self, area: Area, slot: int, size: int) -> None:
        area.segment.reserve(slot, size)

    def _remove(self, area: Area) -> None:
        names.remove_files(self.member.epoch, [f"{self.member.id}-{area.number}"])
