"""Every call into torch's CUDA side. GPUs are named by UUID, since indices differ by process."""

import contextlib
import ctypes
import functools
import os
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

from rl_transport._base.errors import Unplaced
from rl_transport._base.interrupts import pop_last, unless_interrupt
from rl_transport._values.codec.blame import blame_reader

STAGING_BYTES = 8 * 2**20

UNMOVED = object()
"""As a reader's device: each tensor stays in the memory, host or GPU, in which its bytes came."""

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

_staging: deque[Any] = deque(maxlen=4)


def device_of(tensor: Any) -> Any:
    """Where a tensor is. It is a function so that the tests' stand-in GPUs can answer too."""
    return tensor.device


def uuid_of(tensor: Any) -> str | None:
    """The GPU that holds a tensor, or None for a tensor elsewhere."""
    return _uuid_at(tensor.device.index) if tensor.is_cuda else None


@functools.cache
def _uuid_at(index: int) -> str:
    torch = sys.modules["torch"]
    properties = torch.cuda.get_device_properties(index)
    if not hasattr(properties, "uuid"):
        raise Unplaced(f"torch {torch.__version__} cannot tell GPUs apart, as 2.5 and later can")
    return str(properties.uuid)


os.register_at_fork(after_in_child=_uuid_at.cache_clear)  # so that `visible` asks torch again


def visible() -> dict[str, Any]:
    """The torch device of each GPU that this process can use, by UUID.

    Raises `Unplaced` if the process has GPUs, but CUDA does not start or torch cannot name them.
    """
    import torch

    try:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return {_uuid_at(index): torch.device("cuda", index) for index in range(count)}
    except unless_interrupt(Exception) as error:  # some of torch's are plain Exceptions
        if isinstance(error, RuntimeError) and "forked" in str(error):
            return {}  # a child can never use the CUDA that its parent has started
        blame_reader(error, "looking for this process's GPUs", Unplaced)


def started_cuda() -> Any:
    """`torch.cuda` if this process has started it, or else None."""
    cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
    # Another thread may be in the middle of importing torch.
    return cuda if hasattr(cuda, "is_initialized") and cuda.is_initialized() else None


@functools.cache
def _driver_library() -> Any:
    """Loaded directly, because torch's copies need it too, and they work without cuda-bindings."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except unless_interrupt(OSError):  # torch may be a build for another maker's GPUs
        return None


def _exchange_capture_mode(mode: int) -> int | None:
    """Set this thread's stream capture mode. Returns the one before, or None if it cannot."""
    library, value = _driver_library(), ctypes.c_int(mode)
    if library is None or library.cuThreadExchangeStreamCaptureMode(ctypes.pointer(value)) != 0:
        return None
    return value.value


@contextlib.contextmanager
def sparing_captures() -> Iterator[None]:
    """Keep this thread's CUDA calls from spoiling a graph that another thread is capturing.

    By default, CUDA refuses to allocate, free or wait on any thread during a capture, and the
    attempt invalidates the capture. The library's threads cannot know when the user captures.
    """
    before = _exchange_capture_mode(_RELAXED) if started_cuda() else None
    try:
        yield
    finally:
        if before is not None:
            _exchange_capture_mode(before)


def like_this_thread() -> contextlib.AbstractContextManager[None]:
    """A context in which a new thread works on the caller's current GPU and stream.

    The new thread keeps them until it ends. Restoring its own, as `torch.cuda.stream` does, would
    select GPU 0, which creates a context of several hundred MB there.
    """
    cuda = started_cuda()
    return contextlib.nullcontext() if cuda is None else _adopting(cuda, cuda.current_stream())


@contextlib.contextmanager
def _adopting(cuda: Any, stream: Any) -> Iterator[None]:
    with sparing_captures():
        cuda.set_stream(stream)  # this also selects the stream's GPU
        yield


def _staging_buffer() -> Any:
    if (idle := pop_last(_staging)) is not None:
        return idle
    torch = sys.modules["torch"]
    # A tensor that is made in inference mode could never be written to outside that mode.
    with torch.inference_mode(False), sparing_captures():
        return torch.empty(STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)


def download(flat: Any) -> Iterator[Any]:
    """A flat uint8 GPU tensor as host parts, which take turns in one reused pinned buffer."""
    pinned = _staging_buffer()
    try:
        for part in flat.split(STAGING_BYTES):
            with sparing_captures():
                copied = pinned[: len(part)].copy_(part)
            yield copied.numpy()
    finally:
        _staging.append(pinned)


def snapshot(flat: Any) -> Any:
    """A copy that is complete, so that any thread may read it on any stream."""
    copy = flat.clone()
    synchronize(copy)
    return copy


def synchronize(tensor: Any) -> None:
    """Wait for this thread's stream on the tensor's GPU."""
    with sparing_captures():
        sys.modules["torch"].cuda.current_stream(tensor.device).synchronize()


def move(tensor: Any, device: Any) -> Any:
    """Raises `Unplaced` if the device is missing, full or broken."""
    try:
        if started_cuda() is None:
            return tensor.to(device)
        with sparing_captures():
            return tensor.to(device)
    except unless_interrupt(Exception) as error:
        blame_reader(error, f"cannot put a tensor on {device}: torch", Unplaced)
