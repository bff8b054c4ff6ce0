"""A frame's fields as data that Arrow can hold, found without the writer's classes or torch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rl_transport._base.interrupts import ignoring
from rl_transport._values.codec.decoder import read
from rl_transport._values.codec.sketch import Sketch, StandIn

_MAX_DEPTH = 16


class _SketchWithTensors(Sketch):
    """Gives a tensor's stand-in its elements, where NumPy can hold them."""

    def tensor(self, name: Any, shape: Any, uuid: Any) -> Any:
        found = super().tensor(name, shape, uuid)
        # Some of torch's dtypes and shapes do not exist in NumPy. Such a tensor gets no column.
        with ignoring(TypeError, ValueError):
            dtype = np.dtype("<u2" if name == "bfloat16" else name)
            count = int(np.prod(shape))
            start = self._claimed if count else 0
            array = np.frombuffer(self.data, dtype, count, start).reshape(shape)
            if name == "bfloat16":  # the upper half of a float32
                array = np.asarray(array.astype("<u4") << 16, "<u4").view("<f4")
            found.content = array
        return found

    def claim(self, size: Any) -> int:
        self._claimed = super().claim(size)
        return self._claimed

    def claim_on_gpu(self, size: Any) -> int:
        start = super().claim_on_gpu(size)
        self._claimed = self.gpu_start + start
        return start


def fields_of(frame: bytes) -> dict[str, Any]:
    """A value that has no fields of its own is the one field "value"."""
    value = _plain(read(frame, _SketchWithTensors(frame)), 0)
    return value if isinstance(value, dict) else {"value": value}


def storable(text: str) -> str:
    """Parquet's text is UTF-8, which has no lone surrogates."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _plain(value: Any, depth: int) -> Any:
    """None stands for whatever a column cannot hold."""
    while isinstance(value, StandIn):
        value = value.content
    if isinstance(value, np.ndarray | np.generic):
        return _plain_array(np.asarray(value), depth)
    if isinstance(value, str):
        return storable(value)
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**63 else None
    if isinstance(value, float | bytes):
        return value
    if depth < _MAX_DEPTH and isinstance(value, list | tuple):
        return [_plain(child, depth + 1) for child in value]
    if depth < _MAX_DEPTH and isinstance(value, Mapping):
        named = ((key, child) for key, child in value.items() if isinstance(key, str) and key)
        # Parquet cannot store a struct without fields.
        return {storable(key): _plain(child, depth + 1) for key, child in named} or None
    return None


def _plain_array(array: Any, depth: int) -> Any:
    kind = array.dtype.kind
    if kind not in "biufU" or (kind == "f" and array.itemsize > 8):
        return None
    if depth + array.ndim > _MAX_DEPTH:
        return None
    if array.ndim > 1 and not array.size:
        return None
    if kind == "U" or not array.ndim:
        return _plain(array.tolist(), depth)
    if array.ndim > 1 and array.dtype == np.uint8:
        return array.tobytes()  # Parquet would spend four bytes and much time on each pixel
    if array.ndim > 1:
        return [_plain_array(row, depth + 1) for row in array]
    # Arrow takes only this machine's byte order, and small floats do not widen to other types.
    return array.astype("f4" if kind == "f" and array.itemsize < 4 else f"{kind}{array.itemsize}")
