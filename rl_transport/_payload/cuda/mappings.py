"""The reading side: other processes' allocations, opened once and kept."""

import contextlib
import os
import weakref
from typing import Any

from rl_transport._codec import Bytes, buffers, gpu
from rl_transport._errors import TransportError
from rl_transport._payload.cuda import driver
from rl_transport._payload.cuda.arena import gpu_start, own_addresses
from rl_transport._payload.cuda.control import NOTE, SLOT_HEAD, Presence
from rl_transport._payload.record import Location
from rl_transport._payload.segment import Segment
from rl_transport._payload.shm import Mappings
from rl_transport._run.member import Member
from rl_transport._server import names


class _Mapping:
    """One allocation as this process sees it. Raises OSError if it is out of reach."""

    def __init__(self, segment: Segment, path: str) -> None:
        handle, uuid = NOTE.unpack(segment.note)
        try:
            devices = gpu.visible()
        except ImportError:
            raise OSError("it has no torch") from None
        home = devices.get(uuid.rstrip(b"\0").decode(errors="replace"))
        self.is_peer = home is None
        with contextlib.ExitStack() as undo:
            self.presence = Presence(path)
            undo.callback(self.presence.close)
            self.presence.map()
            if not self.presence.owner_lives:
                raise OSError("the writer has died")
            if (address := own_addresses.get((os.getpid(), handle))) is not None:
                self.device, self.address = home, address
            else:
                self._open(handle, list(devices.values()) if home is None else [home])
                undo.callback(_quietly, os.getpid(), driver.close_handle, self.device, self.address)
            weakref.finalize(self, undo.pop_all().close).atexit = False

    def _open(self, handle: bytes, candidates: list[Any]) -> None:
        refusal = OSError("it has no GPU")
        for self.device in candidates:
            try:
                self.address = driver.open_handle(self.device, handle)
            except OSError as error:
                refusal = error
            else:
                return
        raise refusal


class _Viewer:
    """Lives as long as the tensors that view a slot."""


def _quietly(pid: int, action: Any, *arguments: Any) -> None:
    if os.getpid() == pid:  # a forked child cannot use its parent's CUDA
        with contextlib.suppress(OSError):
            action(*arguments)


def _finish_viewing(pid: int, mapping: _Mapping, pin: object) -> None:
    """Kernels that read the view may still be queued, so its pin outlasts them."""
    _quietly(pid, driver.synchronize, mapping.device)


class GpuMappings:
    """Each lasts as long as its segment stays open, or a view of it lives."""

    def __init__(self, member: Member, segments: Mappings) -> None:
        self._member = member
        self._segments = segments
        self._open: weakref.WeakKeyDictionary[Segment, _Mapping] = weakref.WeakKeyDictionary()

    def open(self, file: str) -> tuple[Segment, _Mapping]:
        segment = self._segments.segment(file)
        if segment is None:
            raise FileNotFoundError(file)
        if segment not in self._open:
            self._open[segment] = _Mapping(segment, names.file_path(self._member.epoch, file))
        return segment, self._open[segment]

    def read(self, location: Location, *, copy: bool) -> tuple[Bytes, Any] | None:
        """The host section and the GPU section. None if they are out of reach or not there."""
        try:
            segment, mapping = self.open(location.file)
        except OSError:
            return None
        slot, identity = location.slot, (location.slot, location.stamp, location.size)

        def is_intact() -> bool:
            return segment.holds(*identity) and mapping.presence.owner_lives

        if SLOT_HEAD.size + location.size > segment.slot_size or not is_intact():
            return None
        (host_size,) = SLOT_HEAD.unpack(segment.data(slot, SLOT_HEAD.size).data)
        size = location.size - gpu_start(host_size)
        if size <= 0:
            return None
        host = buffers.copy_of(segment.data(slot, SLOT_HEAD.size + host_size)[SLOT_HEAD.size :])
        address = mapping.address + slot * segment.slot_size
        try:
            if copy or mapping.is_peer:
                data = driver.copy_out(mapping.device, address, size)
            else:
                viewer, pin = _Viewer(), _Viewer()
                segment.pin(slot, pin)
                weakref.finalize(viewer, _finish_viewing, os.getpid(), mapping, pin).atexit = False
                data = driver.view(mapping.device, address, size, viewer)
        except (OSError, RuntimeError) as error:
            if is_intact():
                raise TransportError(f"cannot read GPU memory: {error}") from error
            return None
        return (host, data) if is_intact() else None

    def trim(self) -> None:
        """A dead writer's memory is not returned to the GPU while anybody maps it."""
        for segment, mapping in list(self._open.items()):
            if not mapping.presence.owner_lives:
                self._open.pop(segment, None)

    def clear(self) -> None:
        self._open.clear()
