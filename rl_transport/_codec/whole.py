"""Values as bytes, for storing them somewhere else."""

from typing import Any

from rl_transport._codec.decoder import decode
from rl_transport._codec.encoder import encode


def dumps(value: Any, *, allow_pickle: bool = False) -> bytes:
    """Any value that can travel, in the versioned format in which it does."""
    return encode(value, allow_pickle is True).to_bytes()


def loads(data: bytes, *, allow_pickle: bool = False) -> Any:
    return decode(bytearray(memoryview(data)), allow_pickle=allow_pickle is True)
