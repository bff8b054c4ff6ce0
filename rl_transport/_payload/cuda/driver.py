"""Every call into the CUDA driver. Each raises OSError, naming the cause, if it is refused.

Memory comes from cuMemAlloc, so that torch's allocator and its settings play no part. A `device`
is a torch device of this process.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from rl_transport._base.interrupts import unless_interrupt
from rl_transport._base.text import log
from rl_transport._values.codec import gpu

HANDLE_BYTES = 64
_LEGACY_STREAM = 1  # torch's default stream; to the bindings, 0 can mean one for each thread


@functools.cache
def _api() -> Any:
    try:
        from cuda.bindings import driver  # type: ignore[import-untyped]
    except unless_interrupt(Exception) as error:
        if not isinstance(error, ModuleNotFoundError):
            raise OSError(f"importing cuda-bindings raised {error!r}") from error
        raise OSError("cuda-bindings is not installed; it comes with the extra [cuda]") from None
    # The extra excludes this release, but another package may have installed it.
    if getattr(sys.modules["cuda.bindings"], "__version__", None) == "12.9.0":
        log.warning(
            "cuda-bindings 12.9.0 holds the GIL while it waits for the GPU, which stops this "
            "process's heartbeats. Install 12.9.1 or later"
        )
    return driver


def _call(name: str, *arguments: Any) -> Any:
    function = getattr(_api(), name)
    try:
        status, *results = function(*arguments)
    except unless_interrupt(RuntimeError) as error:  # there is no driver to load
        cause = str(error).partition("\n")[0]
        raise OSError(f"{name} failed: no NVIDIA driver could be used: {cause}") from None
    if status != _api().CUresult.CUDA_SUCCESS:
        raise OSError(f"{name} failed with {status.name}")
    return results[0] if results else None


@functools.cache
def _primary_context(index: int) -> Any:
    # ROCm's torch calls its GPUs "cuda" too. Asking the bindings would advise installing them.
    if getattr(getattr(sys.modules.get("torch"), "version", None), "hip", None):
        raise OSError("this torch is built for ROCm, and only NVIDIA GPUs can share their memory")
    _call("cuInit", 0)
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))


@contextlib.contextmanager
def _on(device: Any) -> Iterator[None]:
    """The context that torch uses too, on any thread."""
    with gpu.sparing_captures():
        _call("cuCtxPushCurrent", _primary_context(device.index))
        try:
            yield
        finally:
            _call("cuCtxPopCurrent")


def allocate(device: Any, size: int) -> tuple[int, bytes]:
    """The address of new memory, and the handle by which other processes open it."""
    with _on(device):
        address = _call("cuMemAlloc", size)
        try:
            handle = _call("cuIpcGetMemHandle", address)
        except OSError:
            _call("cuMemFree", address)
            raise
    return int(address), ctypes.string_at(handle.getPtr(), HANDLE_BYTES)


def free(device: Any, address: int) -> None:
    with _on(device):
        _call("cuMemFree", address)


def open_handle(device: Any, handle: bytes) -> int:
    """Map another process's memory, which may lie on a peer of `device`."""
    opaque = _api().CUipcMemHandle()
    ctypes.memmove(opaque.getPtr(), handle, HANDLE_BYTES)
    flags = _api().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    with _on(device):
        return int(_call("cuIpcOpenMemHandle", opaque, int(flags)))


def close_handle(device: Any, address: int) -> None:
    with _on(device):
        _call("cuIpcCloseMemHandle", address)


def synchronize(device: Any) -> None:
    """Wait for every stream of this process on the device."""
    with _on(device):
        _call("cuCtxSynchronize")


def copy_out(device: Any, spans: Sequence[tuple[int, int]]) -> list[Any]:
    """A finished copy of each (address, size), as a uint8 tensor on `device`."""
    import torch

    with _on(device):
        targets = [torch.empty(size, dtype=torch.uint8, device=device) for _, size in spans]
        # Earlier users of the targets' memory may still be queued on this stream.
        stream = torch.cuda.current_stream(device).cuda_stream or _LEGACY_STREAM
        for target, (address, size) in zip(targets, spans, strict=True):
            _call("cuMemcpyAsync", target.data_ptr(), address, size, stream)
        _call("cuStreamSynchronize", stream)
    return targets


class _Span:
    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def view(device: Any, address: int, size: int, owner: object = None) -> Any:
    """Memory on `device` itself as a uint8 tensor. It and its views keep `owner` alive."""
    import torch

    with _on(device):
        tensor = torch.as_tensor(_Span(address, size, owner), device=device)
    if tensor.data_ptr() != address:  # what is written to a copy would never reach a reader
        raise OSError(f"torch does not take the shared memory to be on {device}")
    return tensor
