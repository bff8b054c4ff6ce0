"""The only user of Zstandard. Bytes that it cannot decompress raise `Damaged`."""

import threading
from typing import Any

import zstandard

from rl_transport._base.errors import Damaged
from rl_transport._base.interrupts import unless_interrupt


class _Contexts(threading.local):
    """Making a context costs more than using it, and threads cannot share one."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_contexts = _Contexts()


def compress(data: Any) -> bytes:
    return _contexts.compress(data)


def compress_with_checksum(data: Any) -> bytes:
    """For bytes that no other checksum covers."""
    return zstandard.ZstdCompressor(write_checksum=True).compress(data)


def is_compressed(data: Any) -> bool:
    return bytes(data[:4]) == zstandard.FRAME_HEADER


def decompress(data: Any, least: int, most: int, what: str) -> bytes:
    """The size is checked before any memory is taken. `what` names the data in an error."""
    try:
        if least <= zstandard.frame_content_size(data) <= most:
            return _contexts.decompress(data, allow_extra_data=False)
    except unless_interrupt(zstandard.ZstdError) as error:
        raise Damaged(f"{what} is damaged: {error}") from None
    raise Damaged(f"{what} is damaged: it would decompress to the wrong size")
