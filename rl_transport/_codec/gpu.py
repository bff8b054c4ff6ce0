"""Every call into torch's CUDA side. GPUs are named by UUID, since indices differ by process."""

import functools
import os
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

STAGING_BYTES = 8 * 2**20

_staging: deque[Any] = deque(maxlen=4)


def uuid_of(tensor: Any) -> str | None:
    """The GPU that holds a tensor, or None for a tensor elsewhere."""
    return _uuid_at(tensor.device.index) if tensor.is_cuda else None


@functools.cache
def _uuid_at(index: int) -> str:
    return str(sys.modules["torch"].cuda.get_device_properties(index).uuid)


os.register_at_fork(after_in_child=_uuid_at.cache_clear)  # so that `visible` asks torch again


def visible() -> dict[str, Any]:
    """The torch device of each GPU that this process can use, by UUID."""
    import torch

    try:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return {_uuid_at(index): torch.device("cuda", index) for index in range(count)}
    except RuntimeError:  # a forked child cannot use its parent's CUDA
        return {}


def _staging_buffer() -> Any:
    try:
        return _staging.pop()
    except IndexError:
        torch = sys.modules["torch"]
        with torch.inference_mode(False):  # or it could never be written to outside that mode
            return torch.empty(STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)


def download(flat: Any) -> Iterator[Any]:
    """A flat uint8 GPU tensor as host pieces, which take turns in one reused pinned buffer."""
    pinned = _staging_buffer()
    try:
        for piece in flat.split(STAGING_BYTES):
            yield pinned[: len(piece)].copy_(piece).numpy()
    finally:
        _staging.append(pinned)


def snapshot(flat: Any) -> Any:
    """A copy that is complete, so that any thread may read it on any stream."""
    copy = flat.clone()
    synchronize(copy)
    return copy


def synchronize(tensor: Any) -> None:
    """Wait for this thread's stream on the tensor's GPU."""
    sys.modules["torch"].cuda.current_stream(tensor.device).synchronize()


def move(tensor: Any, device: Any) -> Any:
    return tensor.to(device)
