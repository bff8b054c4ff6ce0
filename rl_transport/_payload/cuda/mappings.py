"""The reading side: other processes' allocations, opened once and kept."""

import contextlib
import os
import struct
import weakref
from collections.abc import Iterator
from typing import Any

from rl_transport._base.errors import Unplaced
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._payload.cuda import driver
from rl_transport._payload.cuda.arena import own_addresses, quietly
from rl_transport._payload.cuda.control import (
    NOTE,
    SLOT_HEAD,
    SLOT_OVERHEAD,
    AllocationLocks,
    aligned,
)
from rl_transport._payload.cuda.peer import PeerSection
from rl_transport._payload.record import Location
from rl_transport._payload.segment import Segment
from rl_transport._payload.shm import Mappings
from rl_transport._run.member import Member
from rl_transport._server import names
from rl_transport._values.codec import Bytes, buffers, gpu
from rl_transport._values.codec.blame import blame_reader


class _Mapping:
    """One allocation as this process sees it. Raises OSError if it is out of reach."""

    def __init__(self, segment: Segment, path: str) -> None:
        handle, uuid = NOTE.unpack(segment.note)
        try:
            devices = gpu.visible()
        except unless_interrupt(Exception) as error:
            # The writer is told why, and sends the bytes another way.
            if isinstance(error, ModuleNotFoundError) and error.name == "torch":
                raise OSError("it has no torch") from None
            raise OSError(f"it cannot use CUDA: {error}") from error
        home = devices.get(uuid.rstrip(b"\0").decode(errors="replace"))
        self.is_peer = home is None
        with contextlib.ExitStack() as undo:
            self.locks = AllocationLocks(path)
            undo.callback(self.locks.close)
            try:
                self.locks.map()
            except unless_interrupt(BlockingIOError):
                # It is being freed, which says nothing about reach.
                raise FileNotFoundError(path) from None
            if not self.locks.owner_lives:
                raise OSError("the writer has died")
            if (address := own_addresses.get((os.getpid(), handle))) is not None:
                self.device, self.address = home, address
            else:
                self._open(handle, list(devices.values()) if home is None else [home])
                undo.callback(quietly, os.getpid(), driver.close_handle, self.device, self.address)
            weakref.finalize(self, undo.pop_all().close).atexit = False

    def _open(self, handle: bytes, candidates: list[Any]) -> None:
        refusal = OSError("it has no GPU")
        for self.device in candidates:
            try:
                self.address = driver.open_handle(self.device, handle)
            except unless_interrupt(Exception) as error:
                refusal = OSError(str(error) or repr(error))
            else:
                return
        raise refusal


class _Viewer:
    """Lives as long as the tensors that view a slot."""


class GpuSection:
    """Sliced like one uint8 tensor, but each of the frame's tensors has a storage of its own.

    With one storage, changing a tensor in place would break the gradients of all the others, and
    torch.save would refuse their different dtypes.
    """

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.spans: list[tuple[int, int]] = []
        self._end = 0
        self._tensors: dict[tuple[int, int], Any] = {}
        for size in sizes:
            self.spans.append((aligned(self._end), size))
            self._end = aligned(self._end) + size

    def fill(self, tensors: list[Any]) -> None:
        self._tensors = dict(zip(self.spans, tensors, strict=True))

    def __len__(self) -> int:
        return self._end

    def __getitem__(self, span: slice) -> Any:
        return self._tensors[span.start, span.stop - span.start]

    def split(self, most: int) -> Iterator[Any]:
        """All its bytes in order, with the padding, for a reader that keeps the frame whole."""
        position = 0
        for (start, size), tensor in self._tensors.items():
            if start > position:
                yield tensor.new_zeros(start - position, device="cpu")
            yield from tensor.split(most)
            position = start + size


def _finish_viewing(pid: int, mapping: _Mapping, pin: object) -> None:
    """Kernels that read the view may still be queued, so its pin outlasts them."""
    quietly(pid, driver.synchronize, mapping.device)


class GpuMappings:
    """The GPU allocations that one member has open for reading.

    Each lasts as long as its segment stays open, or a view of it lives.
    """

    def __init__(self, member: Member, segments: Mappings) -> None:
        self._member = member
        self._segments = segments
        self._open: weakref.WeakKeyDictionary[Segment, _Mapping] = weakref.WeakKeyDictionary()

    def open(self, file: str) -> tuple[Segment, _Mapping]:
        segment = self._segments.segment(file)
        if segment is None:
            raise FileNotFoundError(file)
        if (mapping := self._open.get(segment)) is None:
            path = names.file_path(self._member.epoch, file)
            mapping = self._open.setdefault(segment, _Mapping(segment, path))
        return segment, mapping

    def read(
        self, location: Location, *, copy: bool, on_demand: bool = False
    ) -> tuple[Bytes, GpuSection | PeerSection] | None:
        """The host section and the GPU section. None if they are out of reach or not there.

        A peer GPU's memory cannot be viewed. It is copied at once, or with `on_demand` when sliced.
        """
        try:
            if self._declines(location):
                return None
            segment, mapping = self.open(location.file)
        except unless_interrupt(OSError):
            return None
        slot, identity = location.slot, (location.slot, location.stamp, location.size)

        def is_intact() -> bool:
            return segment.holds(*identity) and mapping.locks.owner_lives

        if SLOT_OVERHEAD + location.size > segment.slot_size or not is_intact():
            return None
        stored = segment.data(slot, SLOT_OVERHEAD + location.size)
        host_size, count, _ = SLOT_HEAD.unpack_from(stored.data)
        host_end = SLOT_HEAD.size + host_size
        if host_end + 8 * count > len(stored):
            return None
        sizes = struct.unpack_from(f"<{count}Q", stored.data, host_end)
        if aligned(host_size) + sum(map(aligned, sizes)) != aligned(location.size):
            return None
        host, section = buffers.copy_of(stored[SLOT_HEAD.size : host_end]), GpuSection(sizes)
        address = mapping.address + slot * segment.slot_size
        if on_demand and mapping.is_peer:
            on_peer = PeerSection(
                mapping.device, address, len(section), lambda: mapping.locks.owner_lives
            )
            segment.pin(slot, on_peer)
            return (host, on_peer) if is_intact() else None
        spans = [(address + start, size) for start, size in section.spans]
        try:
            if copy or mapping.is_peer:
                section.fill(driver.copy_out(mapping.device, spans))
            else:
                viewer, pin = _Viewer(), _Viewer()
                segment.pin(slot, pin)
                weakref.finalize(viewer, _finish_viewing, os.getpid(), mapping, pin).atexit = False
                section.fill([driver.view(mapping.device, *span, viewer) for span in spans])
        except unless_interrupt(Exception) as error:
            if is_intact():
                blame_reader(error, "cannot read GPU memory: CUDA", Unplaced)
            return None
        return (host, section) if is_intact() else None

    def _declines(self, location: Location) -> bool:
        """A reader that joins after a write was not asked, so the slot says if it may decline."""
        if gpu.started_cuda():
            return False
        segment = self._segments.segment(location.file)
        if segment is None or not segment.holds(location.slot, location.stamp, location.size):
            return True
        return bool(SLOT_HEAD.unpack(segment.data(location.slot, SLOT_HEAD.size).data)[2])

    def writer_still_holds(self, location: Location) -> bool:
        """Whether a payload lies in the GPU memory of a living process on this host.

        This needs no CUDA. If it is true, the payload is not lost, even though this reader cannot
        open it and the server takes its writer for dead: the writer moves it when it rejoins.
        """
        segment = self._segments.segment(location.file) if location.carrier == "cuda" else None
        if segment is None or not segment.holds(location.slot, location.stamp, location.size):
            return False
        try:
            locks = AllocationLocks(names.file_path(self._member.epoch, location.file))
        except unless_interrupt(FileNotFoundError):
            return False
        with contextlib.closing(locks):
            return locks.owner_lives

    def trim(self) -> None:
        """A dead writer's memory is not returned to the GPU while anybody maps it."""
        for reference in self._open.keyrefs():  # a list, since other threads may be adding
            segment = reference()
            if segment and (found := self._open.get(segment)) and not found.locks.owner_lives:
                self._open.pop(segment, None)

    def clear(self) -> None:
        self._open.clear()
