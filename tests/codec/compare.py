"""Equality down to types, dtypes, shapes and bits."""

import dataclasses
import enum
import struct
import sys
from collections import defaultdict, deque

import numpy as np

from rl_transport._values.codec import decode, encode
from rl_transport._values.containers import attributes_of


def frame_of(value, **options):
    return bytearray(encode(value, **options).to_bytes())


def round_trip(value):
    return decode(frame_of(value))


def fingerprint(value):
    """Plain data that is equal for two values only if nobody could tell them apart."""
    kind = type(value)
    torch = sys.modules.get("torch")
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.names:  # the bytes between fields mean nothing
            return kind, value.dtype, [fingerprint(value[name]) for name in value.dtype.names]
        if value.dtype.kind in "OT":
            return kind, value.dtype, value.shape, [fingerprint(each) for each in value.flat]
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, getattr(sys.modules.get("jax"), "Array", ())):
        return "jax", value.weak_type, fingerprint(np.asarray(value))
    if isinstance(value, enum.Enum):
        return kind, value.value
    if kind in (set, frozenset):
        return kind, sorted(repr(fingerprint(each)) for each in value)
    if kind is deque:
        return kind, value.maxlen, fingerprint(list(value))
    if kind is defaultdict:
        return kind, value.default_factory, fingerprint(dict(value))
    if kind is complex:
        return kind, struct.pack("dd", value.real, value.imag)
    if torch is not None and isinstance(value, torch.Tensor):
        dense = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
        return kind, value.dtype, value.shape, dense.reshape(-1).view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return kind, [(fingerprint(key), fingerprint(child)) for key, child in value.items()]
    if isinstance(value, list | tuple):
        return kind, [fingerprint(child) for child in value]
    if dataclasses.is_dataclass(value):
        return kind, fingerprint(attributes_of(value))
    return kind, struct.pack("d", value) if kind is float else value
