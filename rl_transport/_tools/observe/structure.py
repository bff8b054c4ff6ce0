"""A value's types, dtypes and shapes, read from its frame's header. No code is run for that."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from rl_transport._base.errors import CodecError
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._values.codec import Bytes
from rl_transport._values.codec.blame import blame_reader
from rl_transport._values.codec.compression import is_packed, unpacked
from rl_transport._values.codec.decoder import header_end, read
from rl_transport._values.codec.frame import MAX_DEPTH
from rl_transport._values.codec.sketch import NOTHING, Sketch, StandIn, dtype_name

_MOST_ELEMENTS, _MOST_FIELDS, _MOST_CHARACTERS = 8, 1000, 60
_LONG = 1024


def header_of(frame: bytes | Bytes) -> bytes:
    """A copy of the frame up to the end of its header, so that the rest need not be touched."""
    start = bytes(frame[:8])
    try:
        if is_packed(frame):
            return header_of(unpacked(frame))
        return bytes(frame[: header_end(start)])
    except CodecError:  # `structure` will say what is wrong
        return start


def structure(header: bytes, index: int | None = None) -> dict[str, Any]:
    """A node has `type`, and some of `dtype`, `shape`, `gpu`, `bytes`, `value` and `length`.

    A container's `children` are its first few nodes, each with its `key`. With an `index`, a
    list is a bundle of values, of which that one is described.
    """
    value = read(header, Sketch(None))
    if index is not None and type(value) is list and index < len(value):
        value = value[index]
    try:
        return describe(value)
    except unless_interrupt(Exception) as error:
        blame_reader(error, "describing the value in this process")


def describe(value: Any, depth: int = 0) -> dict[str, Any]:
    """The node for a value that has a `StandIn` for each array."""
    kind = type(value).__name__
    if isinstance(value, StandIn):
        if value.content is NOTHING:
            return {"type": value.type, **value.details}
        return _container(value.type, 1, [("state", value.content)], depth)
    if isinstance(value, dict):
        fields = islice(value.items(), _MOST_FIELDS)
        return _container(kind, len(value), ((_key(k, depth), v) for k, v in fields), depth)
    if type(value) in (list, tuple):
        elements = enumerate(value[:_MOST_ELEMENTS])
        return _container(kind, len(value), ((str(at), child) for at, child in elements), depth)
    if isinstance(value, np.generic):
        shown = {"value": str(value)} if value.dtype.kind in "biufc" else {}
        return {"type": f"numpy.{dtype_name(value.dtype)}", **shown}
    if type(value) in (str, bytes) and len(value) > _LONG:
        raw = value if type(value) is bytes else value.encode(errors="surrogatepass")
        return {"type": kind, "bytes": len(raw)}
    if type(value) is int and not -(2**63) <= value < 2**64:
        return {"type": kind, "bytes": value.bit_length() // 8 + 1}
    text = repr(value)
    is_short = len(text) <= _MOST_CHARACTERS
    return {"type": kind, "value": text if is_short else f"{text[:_MOST_CHARACTERS]}..."}


def _container(kind: str, length: int, children: Iterable[Any], depth: int) -> dict[str, Any]:
    shown = children if depth < MAX_DEPTH else ()
    nodes = [{"key": key, **describe(child, depth + 1)} for key, child in shown]
    return {"type": kind, "length": length, "children": nodes}


def _key(key: Any, depth: int) -> str:
    if type(key) is str:
        return repr(key)
    found = describe(key, depth + 1)
    return str(found.get("value") or f"<{found['type']}>")
