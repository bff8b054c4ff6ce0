"""The writing side: long-lived allocations on one GPU, each exported once."""

import contextlib
import os
import threading
import time
from typing import Any, NamedTuple

from rl_transport._codec import Frame, buffers, gpu
from rl_transport._codec.frame import SECTION_ALIGNMENT
from rl_transport._payload.arena import SEGMENT_BYTES, Area, Arena, Held
from rl_transport._payload.cuda import driver
from rl_transport._payload.cuda.control import NOTE, SLOT_HEAD, Presence
from rl_transport._run.member import Member
from rl_transport._text import amount, log

_GRANULE = 2 * 2**20  # anything smaller would share its handle with other allocations
_LETTING_GO_SECONDS = 5.0

own_addresses: dict[tuple[int, bytes], int] = {}
"""By process id and handle. The driver does not let a process open its own handle."""


class _Allocation(NamedTuple):
    address: int
    size: int
    handle: bytes
    presence: Presence


def gpu_start(host_size: int) -> int:
    return host_size + -host_size % SECTION_ALIGNMENT


class GpuArena(Arena):
    carrier = "cuda"

    def __init__(self, member: Member, uuid: str, device: Any, max_bytes: int) -> None:
        super().__init__(member)
        self._uuid = uuid
        self._device = device
        self._max_bytes = max_bytes
        self._allocations: dict[int, _Allocation] = {}
        self._freeing: list[threading.Thread] = []

    def write(self, held: Held, frame: Frame) -> None:
        segment, slot, size = held.area.segment, held.location.slot, frame.host_size
        segment.reserve(slot, SLOT_HEAD.size + size)
        host = Frame([SLOT_HEAD.pack(size), *frame.parts], SLOT_HEAD.size + size, [], 0)
        host.write_into(segment.data(slot, host.host_size))
        target = self._gpu_section(held, size)
        for offset, tensor in frame.gpu_parts:  # queued behind the caller's own work
            start = offset - gpu_start(size)
            target[start : start + len(tensor)].copy_(tensor)
        gpu.synchronize(target)

    def frame(self, held: Held) -> Frame:
        segment, slot = held.area.segment, held.location.slot
        (size,) = SLOT_HEAD.unpack(segment.data(slot, SLOT_HEAD.size).data)
        host = segment.data(slot, SLOT_HEAD.size + size)[SLOT_HEAD.size :]
        gpu_parts = [(gpu_start(size), self._gpu_section(held, size))]
        return Frame([host], size, gpu_parts, held.location.size)

    def _gpu_section(self, held: Held, host_size: int) -> Any:
        start = held.location.slot * held.area.slot_size
        address = self._allocations[held.area.number].address + start
        return driver.view(self._device, address, held.location.size - gpu_start(host_size))

    def retire(self) -> None:
        for identifier in list(self.held):
            self.give_back(identifier)
        super().retire()
        limit = time.monotonic() + _LETTING_GO_SECONDS
        for thread in self._freeing:
            thread.join(max(0.0, limit - time.monotonic()))
        if self._allocations:
            log.warning(
                "readers still use this process's GPU memory, which is freed when they let go. "
                "Views from copy=False must not outlive this process"
            )

    def _slot_size(self, size: int) -> int:
        size += SLOT_HEAD.size
        coarse = super()._slot_size(size)
        return coarse if coarse < SEGMENT_BYTES else buffers.size_class(size)

    def _create(self, number: int, slots: int, slot_size: int) -> Area:
        room = self._max_bytes - sum(each.size for each in list(self._allocations.values()))
        slots = min(slots, (room - room % _GRANULE) // slot_size)
        if slots < 1:
            raise OSError(f"the arena has reached max_gpu_bytes, {amount(self._max_bytes)}")
        size = slots * slot_size + -slots * slot_size % _GRANULE
        with contextlib.ExitStack() as undo:
            address, handle = driver.allocate(self._device, size)
            undo.callback(driver.free, self._device, address)
            area = super()._create(number, slots, slot_size)
            undo.callback(super()._remove, area)
            presence = Presence(self._path(number))
            undo.pop_all()
        presence.own()
        area.segment.note[:] = NOTE.pack(handle, self._uuid.encode())
        self._allocations[number] = _Allocation(address, size, handle, presence)
        own_addresses[os.getpid(), handle] = address
        return area

    def _reserve(self, area: Area, slot: int, size: int) -> None:
        """Only the host section needs shared memory, and `write` reserves that."""

    def _remove(self, area: Area) -> None:
        super()._remove(area)  # which tells readers to let go
        try:
            self._free(area.number, wait=False)
        except OSError:
            thread = threading.Thread(
                target=self._free, args=(area.number, True), name="rl_transport-gpu", daemon=True
            )
            thread.start()
            self._freeing = [thread, *filter(threading.Thread.is_alive, self._freeing)]

    def _free(self, number: int, wait: bool) -> None:
        address, _, handle, presence = self._allocations[number]
        presence.outlast_readers(wait=wait)
        del own_addresses[os.getpid(), handle]
        with contextlib.suppress(OSError):  # the driver may be shutting down
            driver.free(self._device, address)
        del self._allocations[number]
        presence.close()
