"""What can be queried of a frame, found without the writer's classes, torch or pickle."""

import math
import re
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rl_transport._codec import frame as f
from rl_transport._codec.decoder import _Builder, _count, _Plan, _Source
from rl_transport._errors import Damaged

_NUMPY_KINDS = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")
_NOTHING: Any = object()


class Outline(NamedTuple):
    value: Any
    """Data that JSON can hold."""
    is_whole: bool
    """Whether `value` is the very value. Otherwise it has the top-level numbers and strings."""
    has_pickle: bool


def outline(frame: bytes) -> Outline:
    """Raises `Damaged` for bytes that no reader could decode."""
    try:
        magic, version, length = f.PREFIX.unpack_from(frame)
        if (magic, version) != (f.MAGIC, f.FORMAT):
            raise ValueError(f"it does not start like a frame of format {f.FORMAT}")
        plan = _Sketch(frame[f.PREFIX.size : f.PREFIX.size + length])
        if plan.size != len(frame):
            raise ValueError(f"it has {len(frame)} bytes, but its header describes {plan.size}")
        value = plan.build(_Source(frame, True, False, None, None))
    except MemoryError:
        raise
    except Exception as error:  # whatever a malformed header trips in msgpack, NumPy or the plan
        raise Damaged(f"the frame is malformed: {str(error)[:200] or repr(error)}") from None
    if _is_json(value):
        return Outline(value, True, False)
    return Outline(_top_level(value), False, plan.has_pickle)


@dataclass(eq=False)
class _StandIn:
    """Takes the place of an object, with as much of its content as is plain."""

    content: Any = _NOTHING


class _Sketch(_Plan):
    """The decoder's plan, with stand-ins for all that would need an import or run code."""

    has_pickle = False

    def _node(self, node: Any, depth: int) -> _Builder:
        tag = node[0] if type(node) is tuple else None
        if tag == f.TENSOR:
            return self._tensor(*node[1:])
        if tag == f.PICKLE:
            self.has_pickle = True
            self._claim(node[1])
            return lambda source: _StandIn()
        if tag in (f.REGISTERED, f.PARAMETER) and depth <= f.MAX_DEPTH:
            build = self._node(node[2 if tag == f.REGISTERED else 1], depth + 1)
            return lambda source: _StandIn(build(source))
        return super()._node(node, depth)

    def _tensor(self, dtype: str, shape: Any, gpu: Any) -> _Builder:
        bits = re.search(r"\d+", dtype)  # torch names each dtype by its width, except bool
        size = _count(shape) * max(1, int(bits[0]) // 8 if bits else 1)
        start = 0
        if size and gpu is None:
            start = self._claim(size).start
        elif size:
            start = self._gpu_end + -self._gpu_end % f.SECTION_ALIGNMENT
            self._gpu_end = start + size

        def build(source: _Source) -> _StandIn:
            if shape:
                return _StandIn()
            offset = start if gpu is None else self._gpu_start + start
            raw = source.data[offset : offset + size]
            if dtype == "bfloat16":  # the upper half of a float32
                return _StandIn(np.frombuffer(bytes(2) + raw, "<f4")[0])
            return _StandIn(
                np.frombuffer(raw, dtype)[0] if _NUMPY_KINDS.fullmatch(dtype) else _NOTHING
            )

        return build


def _is_json(value: Any) -> bool:
    """Whether strict JSON gives back the same types and bits."""
    kind = type(value)
    if kind is dict:
        return all(type(key) is str and _is_json(key) for key in value) and all(
            map(_is_json, value.values())
        )
    if kind is list:
        return all(map(_is_json, value))
    if kind is str:
        return bool(value.isascii() or not re.search("[\ud800-\udfff]", value))
    if kind is int:
        return bool(-(2**63) <= value < 2**64)
    return math.isfinite(value) if kind is float else value is None or kind is bool


def _top_level(value: Any) -> Any:
    while isinstance(value, _StandIn):
        value = value.content
    if type(value) not in (dict, OrderedDict):
        return None if (scalar := _scalar(value)) is _NOTHING else scalar
    fields = ((key, _scalar(field)) for key, field in value.items() if type(key) is str)
    return {_scalar(key): field for key, field in fields if field is not _NOTHING}


def _scalar(value: Any) -> Any:
    while isinstance(value, _StandIn):
        value = value.content
    if isinstance(value, np.generic | np.ndarray) and not value.shape:
        kind = {"b": bool, "i": int, "u": int, "f": float, "U": str}.get(value.dtype.kind)
        value = kind(value) if kind else _NOTHING
    if type(value) is str:
        return value.encode(errors="replace").decode()
    if value is None or type(value) in (bool, int, float):
        return value if _is_json(value) else None
    return _NOTHING
