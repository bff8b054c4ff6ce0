"""The writing side: long-lived allocations on one GPU, each exported once."""

import contextlib
import os
import struct
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from rl_transport._base.errors import Fenced, NoSlot
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._base.text import amount, log
from rl_transport._payload.arena import SEGMENT_BYTES, Area, Arena, Held
from rl_transport._payload.cuda import driver
from rl_transport._payload.cuda.control import (
    NOTE,
    SLOT_HEAD,
    SLOT_OVERHEAD,
    AllocationLocks,
    aligned,
)
from rl_transport._run.member import Member
from rl_transport._values.codec import Frame, buffers, gpu

_GRANULE = 2 * 2**20  # anything smaller would share its handle with other allocations
_LETTING_GO_SECONDS = 5.0

own_addresses: dict[tuple[int, bytes], int] = {}
"""By process id and handle. The driver does not let a process open its own handle."""


def quietly(pid: int, action: Callable[..., None], *arguments: Any) -> None:
    """Clean up, unless this is a forked child of `pid`, which cannot use its parent's CUDA."""
    if os.getpid() == pid:
        try:
            action(*arguments)
        except unless_interrupt(OSError):  # the driver may be shutting down
            pass


class _Memory:
    """Freed with its last reference, since another thread may be in the middle of a copy."""

    def __init__(self, device: Any, size: int) -> None:
        self.size = size
        self.address, self.handle = driver.allocate(device, size)
        free = weakref.finalize(self, quietly, os.getpid(), driver.free, device, self.address)
        free.atexit = False


class _GpuArea(Area):
    @property
    def is_empty(self) -> bool:
        """Removing an area that is still viewed would free nothing, and lose its other slots."""
        return super().is_empty and not any(map(self.segment.is_pinned, self.unoccupied))


class GpuArena(Arena):
    """One member's slots on one GPU. The host section of each lies in shared memory."""

    carrier = "cuda"

    def __init__(self, member: Member, uuid: str, device: Any, max_bytes: int) -> None:
        super().__init__(member)
        self._uuid = uuid
        self._device = device
        self._max_bytes = max_bytes
        self._allocations: dict[int, tuple[_Memory, AllocationLocks]] = {}
        self._freeing: list[tuple[threading.Thread, float]] = []
        """Each thread that waits for readers to unmap memory, and until when we wait for it."""

    def take(self, size: int, scope: str, reclaim: Callable[[], None]) -> Held:
        try:
            return super().take(size, scope, reclaim)
        except NoSlot:
            if not self._freeing or self._slot_size(size) > self._max_bytes:
                raise
        self._await_freeing()
        return super().take(size, scope, reclaim)

    def _no_slot(self, size: int, error: OSError) -> NoSlot:
        return NoSlot(f"there is no GPU slot for {amount(size)}: {error}")

    def write(self, held: Held, frame: Frame, *, starts_cuda: bool = True) -> None:
        """Raises `NoSlot` if the driver refuses, or shared memory cannot take the host section."""
        try:
            self._write(held, frame, starts_cuda)
        except unless_interrupt(OSError) as error:
            raise self._no_slot(frame.size, error) from None

    def _write(self, held: Held, frame: Frame, starts_cuda: bool) -> None:
        target = self._gpu_section(held, frame.host_size)
        if target is None:  # the member has ended since it took the slot
            raise Fenced(b"fenced")
        sizes = [len(tensor) for _, tensor in frame.gpu_parts]
        head = SLOT_HEAD.pack(frame.host_size, len(sizes), not starts_cuda)
        tail = struct.pack(f"<{len(sizes)}Q", *sizes)
        size = len(head) + frame.host_size + len(tail)
        segment, slot = held.area.segment, held.location.slot
        segment.reserve(slot, size)
        Frame([head, *frame.parts, tail], size, [], size).write_into(segment.data(slot, size))
        try:
            with gpu.sparing_captures():
                for offset, tensor in frame.gpu_parts:  # queued behind the caller's own work
                    start = offset - aligned(frame.host_size)
                    target[start : start + len(tensor)].copy_(tensor)
        finally:
            gpu.synchronize(target)

    def frame(self, held: Held) -> Frame | None:
        """None if the payload has been freed since the caller found it."""
        segment, slot = held.area.segment, held.location.slot
        size, *_ = SLOT_HEAD.unpack(segment.data(slot, SLOT_HEAD.size).data)
        if held.location.id not in self.held or (section := self._gpu_section(held, size)) is None:
            return None
        host = segment.data(slot, SLOT_HEAD.size + size)[SLOT_HEAD.size :]
        return Frame([host], size, [(aligned(size), section)], held.location.size)

    def _gpu_section(self, held: Held, host_size: int) -> Any:
        if (allocation := self._allocations.get(held.area.number)) is None:
            return None
        memory, _ = allocation
        address = memory.address + held.location.slot * held.area.slot_size
        return driver.view(self._device, address, held.location.size - aligned(host_size), memory)

    def retire(self) -> None:
        for identifier in list(self.held):
            self.give_back(identifier)
        with self._lock:
            for areas in self._areas.values():
                while areas:
                    self._remove(areas.pop())
        self._await_freeing()
        if self._allocations:
            log.warning(
                "readers still use this process's GPU memory, which is freed when they let go. "
                "Views from copy=False must not outlive this process"
            )

    def _slot_size(self, size: int) -> int:
        size += SLOT_OVERHEAD
        coarse = super()._slot_size(size)
        return coarse if coarse < SEGMENT_BYTES else buffers.size_class(size)

    def _create(self, number: int, slots: int, slot_size: int) -> Area:
        # Under a low cap, the first size of slot must leave room for other sizes.
        share = max(_GRANULE, self._max_bytes // 8) // slot_size
        room = self._max_bytes - sum(memory.size for memory, _ in list(self._allocations.values()))
        slots = min(slots, max(1, share), (room - room % _GRANULE) // slot_size)
        if slots < 1:
            raise OSError(f"the arena has reached max_gpu_bytes, {amount(self._max_bytes)}")
        memory = _Memory(self._device, slots * slot_size + -slots * slot_size % _GRANULE)
        with contextlib.ExitStack() as undo:
            area = super()._create(number, slots, slot_size)
            undo.callback(super()._remove, area)
            locks = AllocationLocks(self._path(number))
            undo.pop_all()
        locks.own()
        area.segment.note[:] = NOTE.pack(memory.handle, self._uuid.encode())
        self._allocations[number] = memory, locks
        own_addresses[os.getpid(), memory.handle] = memory.address
        return _GpuArea(number, area.segment, slot_size)

    def _reserve(self, area: Area, slot: int, size: int) -> None:
        """Only the host section needs shared memory, and `write` reserves that."""

    def _remove(self, area: Area) -> None:
        super()._remove(area)  # which tells readers to let go
        try:
            self._free(area.number, wait=False)
        except unless_interrupt(OSError):
            thread = threading.Thread(
                target=self._free, args=(area.number, True), name="rl_transport-gpu", daemon=True
            )
            thread.start()
            earlier = [each for each in self._freeing if each[0].is_alive()]
            self._freeing = [*earlier, (thread, time.monotonic() + _LETTING_GO_SECONDS)]

    def _await_freeing(self) -> None:
        for thread, limit in self._freeing:
            thread.join(max(0.0, limit - time.monotonic()))

    def _free(self, number: int, wait: bool) -> None:
        memory, locks = self._allocations[number]
        locks.outlast_readers(wait=wait)
        del own_addresses[os.getpid(), memory.handle], self._allocations[number]
        locks.close()
