"""A value's types, dtypes and shapes, read from its frame's header. No value is built."""

from typing import Any

import msgpack
import numpy as np

from rl_transport._codec import Bytes
from rl_transport._codec import frame as f
from rl_transport._errors import Damaged

_MOST_ELEMENTS, _MOST_FIELDS, _MOST_CHARACTERS = 8, 1000, 60
_CONTAINERS = {
    f.LIST: "list",
    f.PLAIN_LIST: "list",
    f.TUPLE: "tuple",
    f.DICT: "dict",
    f.ORDERED_DICT: "OrderedDict",
}
_BUFFERS = {f.BYTES: "bytes", f.TEXT: "str", f.PICKLE: "pickle"}


def header_of(frame: bytes | Bytes) -> bytes:
    """A copy of the header, so that the rest of the frame need not be touched."""
    prefix = bytes(frame[: f.PREFIX.size]).ljust(f.PREFIX.size, b"\0")
    magic, version, length = f.PREFIX.unpack(prefix)
    if (magic, version) != (f.MAGIC, f.FORMAT) or length > f.MAX_HEADER:
        return b""
    return bytes(frame[f.PREFIX.size : f.PREFIX.size + length])


def structure(header: bytes) -> dict[str, Any]:
    """A node has `type`, and some of `dtype`, `shape`, `gpu`, `bytes`, `value` and `length`.

    A container's `children` are its first few nodes, each with its `key`.
    """
    try:
        scanner = msgpack.Unpacker(max_buffer_size=len(header))
        scanner.feed(header)
        scanner.skip()  # proves that the elements are there before room is made for them
        tree = msgpack.unpackb(
            header, use_list=False, unicode_errors="surrogatepass", max_map_len=0, max_ext_len=0
        )
        return _node(tree)
    except Exception:  # whatever a malformed header trips in msgpack or NumPy
        raise Damaged(f"the stored bytes are not a frame of format {f.FORMAT}") from None


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."


def _dtype(node: Any) -> str:
    return str(np.dtype(node)) if type(node) is str else "structured"


def _node(node: Any) -> dict[str, Any]:
    if type(node) is not tuple:
        return {"type": type(node).__name__, "value": _short(node)}
    tag, *parts = node
    if tag in _CONTAINERS:
        if tag in (f.DICT, f.ORDERED_DICT):
            keys = [_key(key) for key in parts[0][:_MOST_FIELDS]]
        else:
            keys = [str(index) for index in range(_MOST_ELEMENTS)]
        children = [{"key": key, **_node(n)} for key, n in zip(keys, parts[-1], strict=False)]
        return {"type": _CONTAINERS[tag], "length": len(parts[-1]), "children": children}
    if tag in _BUFFERS:
        return {"type": _BUFFERS[tag], "bytes": int(parts[0])}
    if tag == f.ARRAY:
        return {"type": "ndarray", "dtype": _dtype(parts[0]), "shape": [*map(int, parts[1])]}
    if tag == f.TENSOR:
        shape, gpu = [*map(int, parts[1])], parts[2] is not None
        return {"type": "Tensor", "dtype": str(parts[0]), "shape": shape, "gpu": gpu}
    if tag == f.PARAMETER:
        return {**_node(parts[0]), "type": "Parameter"}
    if tag == f.REGISTERED:
        return {
            "type": str(parts[0]),
            "length": 1,
            "children": [{"key": "state", **_node(parts[1])}],
        }
    if tag == f.BIG_INTEGER:
        return {"type": "int", "bytes": len(parts[0])}
    if tag != f.SCALAR:
        raise ValueError("a node of no known kind")
    found = {"type": f"numpy.{_dtype(parts[0])}"}
    if type(parts[0]) is str and np.dtype(parts[0]).kind in "biufc":
        found["value"] = str(np.frombuffer(parts[1], parts[0])[0])
    return found


def _key(node: Any) -> str:
    if type(node) is not tuple:
        return repr(node)
    found = _node(node)
    return str(found.get("value") or f"<{found['type']}>")
