"""Equality down to types, dtypes, shapes and bits."""

import dataclasses
import struct
import sys

import numpy as np

from rl_transport._codec import decode, encode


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
        return kind, value.dtype, value.shape, value.tobytes()
    if torch is not None and isinstance(value, torch.Tensor):
        dense = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
        return kind, value.dtype, value.shape, dense.reshape(-1).view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return kind, [(fingerprint(key), fingerprint(child)) for key, child in value.items()]
    if isinstance(value, list | tuple):
        return kind, [fingerprint(child) for child in value]
    if dataclasses.is_dataclass(value):
        return kind, fingerprint(vars(value))
    return kind, struct.pack("d", value) if kind is float else value
