"""Frames made by hand: any header in either format, and any value as the first release wrote it."""

import pickle
import struct
from collections import OrderedDict
from typing import Any

import msgpack
import numpy as np
import torch
from numpy.lib.format import dtype_to_descr

from rl_transport._values.codec import composites, registry
from rl_transport._values.codec import frame as layout


def extension(code: int, data: bytes) -> Any:
    return tuple.__new__(msgpack.ExtType, (code, data))  # its own constructor refuses our codes


def tag(number: int) -> Any:
    return extension(layout.TAG_CODE, bytes([number]))


def array(*shape: int) -> Any:
    """The node of an array of uint8."""
    return extension(layout.FIRST_ARRAY_CODE + 5, struct.pack(f"<{len(shape)}Q", *shape))


def format_2(header: Any, body: bytes = b"", flags: int = layout.HAS_TAGS) -> bytearray:
    """`header` is packed, unless it is bytes."""
    header = header if type(header) is bytes else msgpack.packb(header)
    rest = header + (body and bytes(-(17 + len(header)) % 64) + body)
    return bytearray(struct.pack("<3sBIBQ", b"RLT", 2, len(header), flags, 17 + len(rest)) + rest)


def with_header(tree: Any, body: bytes = b"") -> bytearray:
    """A frame of format 1."""
    header = msgpack.packb(tree, unicode_errors="surrogatepass")
    head = struct.pack("<3sBI", b"RLT", 1, len(header)) + header
    return bytearray(head + bytes(-len(head) % 64) + body)


def in_format_1(value: Any) -> bytearray:
    body = bytearray()
    return with_header(_node(value, body), bytes(body))


def _add(raw: bytes, body: bytearray) -> int:
    body += bytes(-len(body) % (16 if len(raw) < 4096 else 64)) + raw
    return len(raw)


def _node(value: Any, body: bytearray) -> Any:
    kind = type(value)
    if kind is int and not -(2**63) <= value < 2**64:
        return 11, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    if kind is bytes and len(value) > 1024:
        return 9, _add(value, body)
    if kind is str and len(value) > 1024:
        return 10, _add(value.encode(errors="surrogatepass"), body)
    if value is None or kind in (bool, int, float, str, bytes):
        return value
    if kind is np.ndarray or isinstance(value, np.generic):
        data = np.asarray(value)
        dtype = _node(dtype_to_descr(data.dtype), body) if data.dtype.names else data.dtype.str
        if kind is not np.ndarray:
            return 6, dtype, data.tobytes()
        _add(data.tobytes(), body)
        return 5, dtype, data.shape
    if kind in (torch.Tensor, torch.nn.Parameter):
        if value.numel():
            _add(value.detach().reshape(-1).view(torch.uint8).numpy().tobytes(), body)
        node = 7, str(value.dtype).removeprefix("torch."), tuple(value.shape), None
        return node if kind is torch.Tensor else (8, node, value.requires_grad)
    if kind in (dict, OrderedDict):
        keys = [key if type(key) is str else _node(key, body) for key in value]
        return 2 if kind is dict else 3, keys, [_node(child, body) for child in value.values()]
    if kind in (list, tuple):
        nodes, kinds = [_node(child, body) for child in value], set(map(type, value))
        are_numbers = kinds <= {float, bool, type(None)} or (kinds == {int} and nodes == value)
        return 1 if kind is tuple else 4 if len(value) > 8 and are_numbers else 0, nodes
    if known := registry.by_type.get(kind) or composites.for_type(kind):
        return 12, known.name, _node(known.encode(value), body)
    return 13, _add(pickle.dumps(value, protocol=5), body)
