"""What can be queried of a frame, found without the writer's classes, torch or pickle."""

import math
import re
from collections import OrderedDict
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from rl_transport._base.interrupts import unless_interrupt
from rl_transport._values.codec.blame import blame_reader
from rl_transport._values.codec.decoder import read
from rl_transport._values.codec.frame import MAX_DEPTH
from rl_transport._values.codec.sketch import NOTHING, Sketch, StandIn


class Outline(NamedTuple):
    """What an archive shows of a value in readable form."""

    value: Any
    """Data that JSON can hold."""
    is_whole: bool
    """Whether `value` is the very value. Otherwise it has the top-level numbers and strings."""
    has_pickle: bool


def outline(frame: bytes) -> Outline:
    """Raises `Damaged` for bytes that no reader could decode, and else a plain `CodecError`."""
    value = read(frame, sketch := Sketch(frame))
    try:
        if _is_json(value):
            return Outline(value, True, False)
        return Outline(_top_level(value), False, sketch.has_pickle)
    except unless_interrupt(Exception) as error:
        blame_reader(error, "reading the frame in this process")


def content_of(value: Any) -> Any:
    while isinstance(value, StandIn):
        value = value.content
    return value


def storable(text: str) -> str:
    """Parquet and databases hold UTF-8, which has no lone surrogates."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _is_json(value: Any, depth: int = 0) -> bool:
    """Whether strict JSON gives back the same types and bits."""
    kind = type(value)
    if kind is dict:
        has_text_keys = all(type(key) is str and _is_json(key) for key in value)
        return has_text_keys and _is_json(list(value.values()), depth)
    if kind is list:
        return depth < MAX_DEPTH and all(map(_is_json, value, repeat(depth + 1)))
    if kind is str:
        return bool(value.isascii() or not re.search("[\ud800-\udfff]", value))
    if kind is int:
        return bool(-(2**63) <= value < 2**64)
    return math.isfinite(value) if kind is float else value is None or kind is bool


def _top_level(value: Any) -> Any:
    value = content_of(value)
    if type(value) not in (dict, OrderedDict):
        return None if (scalar := _scalar(value)) is NOTHING else scalar
    fields = ((key, _scalar(field)) for key, field in value.items() if type(key) is str)
    return {_scalar(key): field for key, field in fields if field is not NOTHING}


def _scalar(value: Any) -> Any:
    value = content_of(value)
    if isinstance(value, np.generic | np.ndarray) and not value.shape:
        kind = {"b": bool, "i": int, "u": int, "f": float, "U": str}.get(value.dtype.kind)
        value = kind(value) if kind else NOTHING
    if type(value) is str:
        return storable(value)
    if value is None or type(value) in (bool, int, float):
        return value if _is_json(value) else None
    return NOTHING
