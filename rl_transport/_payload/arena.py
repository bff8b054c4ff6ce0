"""A writer's slots. Reusing one is several times faster than touching fresh memory."""

import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from rl_transport._base.errors import NoSlot, Timeout
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._base.operations import on_failure
from rl_transport._base.text import amount
from rl_transport._payload.record import Location
from rl_transport._payload.segment import Segment
from rl_transport._run.member import Member
from rl_transport._server import names
from rl_transport._values.codec import Frame

SEGMENT_BYTES = 64 * 2**20
_SEGMENTS_OF_A_SIZE = 8
MAX_SLOTS = 1024
IDLE_SECONDS = 10.0
SPARE_SECONDS = 1.5
"""How long a free slot keeps its memory. Each writer has slots of its own, so this is short."""
_PINNED_CHECKS = 8
"""How many pinned slots are checked, on average, in one search for a free slot."""


@dataclass(eq=False)
class Area:
    """A segment, with what only its writer knows."""

    number: int
    segment: Segment
    slot_size: int
    free: list[int] = field(default_factory=list)
    pinned: list[int] = field(default_factory=list)
    """Slots that would be free, but that a reader still had in use when they were last checked."""
    reserved: list[int] = field(default_factory=list)
    """Bytes of real memory behind each slot that has been used so far."""
    freed_at: dict[int, float] = field(default_factory=dict)
    """For the free slots that still have memory."""

    @property
    def unoccupied(self) -> list[int]:
        return self.pinned + self.free

    @property
    def is_empty(self) -> bool:
        return len(self.free) + len(self.pinned) == len(self.reserved)


class Held(NamedTuple):
    """A slot that has a payload in it, and the object that the payload belongs to."""

    location: Location
    area: Area
    scope: str


class Arena:
    """One member's slots in shared memory. Each area has slots of one size."""

    carrier = "shm"

    def __init__(self, member: Member) -> None:
        self.member = member
        self.held: dict[str, Held] = {}
        self._areas: dict[int, list[Area]] = {}
        self._excess_checks: dict[int, int] = {}
        """For each slot size, the checks of pinned slots beyond the average that is allowed."""
        self._lock = threading.Lock()

    def take(self, size: int, scope: str, reclaim: Callable[[], None]) -> Held:
        """A slot for `size` bytes, stamped for a new payload. Raises `NoSlot` if there is no room.

        After an interrupt the slot is free again, unless the caller has called `dismiss(arena)`.
        """
        slot_size, owner = self._slot_size(size), self.member.id
        identifier = f"{owner}-{next(self.member.serials)}"
        on_failure(self, functools.partial(self.give_back, identifier))
        try:
            with self._lock:
                if area := self._reuse(slot_size):
                    return self._occupy(area, identifier, size, scope)
            reclaim()
            with self._lock:
                area = self._reuse(slot_size) or self._fresh(slot_size)
                return self._occupy(area, identifier, size, scope)
        except Timeout:  # from `reclaim`; it is an OSError too
            raise
        except unless_interrupt(OSError) as error:
            raise self._no_slot(size, error) from None

    def _no_slot(self, size: int, error: OSError) -> NoSlot:
        return NoSlot(
            f"{names.shm_directory()} cannot take another {amount(size)} ({error.strerror}); "
            "under Docker, raise shm_size"
        )

    def _occupy(self, area: Area, identifier: str, size: int, scope: str) -> Held:
        """Takes the last of the area's free slots."""
        slot = area.free[-1]
        if area.reserved[slot] < size:
            try:
                self._reserve(area, slot, size)
            except OSError:
                area.free.sort(key=lambda each: each != slot)  # another may have the memory
                raise
            area.reserved[slot] = size
        location = Location(self.carrier, identifier, size, self.member.id, area.number, slot)
        held = Held(location, area, scope)
        # No call comes between these two, so no interrupt can lose the slot.
        del area.free[-1]
        self.held[identifier] = held
        area.freed_at.pop(slot, None)
        area.segment.mark(slot, location.stamp, size)
        area.segment.used = time.monotonic()
        return held

    def shrink(self, held: Held, size: int) -> Location:
        """Say how much of a slot its payload has come to fill."""
        location = held.location._replace(size=size)
        with self._lock:
            if location.id in self.held:
                held.area.segment.mark(location.slot, location.stamp, size)
                self.held[location.id] = held._replace(location=location)
        return location

    def write(self, held: Held, frame: Frame) -> None:
        frame.write_into(held.area.segment.data(held.location.slot, frame.size))

    def frame(self, held: Held) -> Frame | None:
        """What a slot holds, readable even if its file has been deleted."""
        return Frame.of(held.area.segment.data(held.location.slot, held.location.size))

    def give_back(self, identifier: str) -> None:
        with self._lock:
            if held := self.held.get(identifier):
                area, slot = held.area, held.location.slot
                area.segment.mark(slot, 0, 0)
                area.freed_at[slot] = time.monotonic()
                del self.held[identifier]
                area.free.append(slot)

    def trim(self, idle_seconds: float = IDLE_SECONDS) -> None:
        """Return the memory of slots, and remove the segments, that have long been unused."""
        now = time.monotonic()
        with self._lock:
            for areas in self._areas.values():
                for area in list(areas):
                    if area.is_empty and area.segment.used <= now - idle_seconds:
                        areas.remove(area)
                        self._remove(area)
                    else:
                        self._release_spare(area, now - min(idle_seconds, SPARE_SECONDS))

    def _release_spare(self, area: Area, cutoff: float) -> None:
        free = set(area.unoccupied) if area.freed_at else ()
        for slot, freed_at in list(area.freed_at.items()):
            if freed_at <= cutoff and slot in free and not area.segment.is_pinned(slot):
                del area.freed_at[slot]
                area.reserved[slot] = 0
                area.segment.release(slot)

    def retire(self) -> None:
        """Segments that hold payloads stay, since readers on this host may still want them."""
        self.trim(idle_seconds=0)

    def _reuse(self, slot_size: int) -> Area | None:
        """An area whose last free slot can be written."""
        # A reader may pin thousands of slots for long. Each check is a system call, so pinned
        # slots are set aside, and the more there are, the less often they are checked again.
        excess = max(0, self._excess_checks.get(slot_size, 0) - _PINNED_CHECKS)
        self._excess_checks[slot_size] = excess
        for area in self._areas.get(slot_size, ()):
            if area.pinned and not excess:
                area.free, area.pinned = area.unoccupied, []
            while area.free:
                slot = area.free[-1]
                if not area.segment.is_pinned(slot):
                    return area
                del area.free[-1]
                area.pinned += [slot]
                self._excess_checks[slot_size] += 1
        return None

    def _fresh(self, slot_size: int) -> Area:
        areas = self._areas.setdefault(slot_size, [])
        if not areas or len(areas[-1].reserved) == areas[-1].segment.slots:
            # Each segment takes file descriptors, so a writer that needs many makes larger ones.
            size = SEGMENT_BYTES << len(areas) // _SEGMENTS_OF_A_SIZE
            slots = max(1, min(MAX_SLOTS, size // slot_size))
            areas.append(self._create(next(self.member.serials), slots, slot_size))
        area, slot = areas[-1], len(areas[-1].reserved)
        area.reserved += [0]
        area.free += [slot]
        return area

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
