"""Mapping files as arrays.

Python's own `mmap` keeps a file descriptor for each mapping, and a large model has thousands of
pieces. It also cannot place one mapping beside another.
"""

import ctypes
import errno
import fcntl
import functools
import io
import mmap
import os
from typing import Any, NamedTuple

import numpy as np

from rl_transport._base.interrupts import ignoring, when_collected
from rl_transport._values.codec import Bytes

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_MAP_FIXED = 0x10
_MAP_POPULATE = getattr(mmap, "MAP_POPULATE", 0)


class Mapped(NamedTuple):
    """A piece's bytes and, if they lie in a file, where."""

    data: Any
    path: str = ""
    start: int = 0


class _Memory:
    """A mapping that NumPy can view. It is unmapped with its last view."""

    def __init__(self, address: int, size: int) -> None:
        when_collected(self, functools.partial(_libc.munmap, address, size))
        self.keeps: list[Any] = []
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False)}


def _map(size: int, flags: int, descriptor: int = -1, start: int = 0, at: int | None = None) -> int:
    address = _libc.mmap(at, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, start)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(address)


def opened(path: str, mode: str = "r+", more_flags: int = 0) -> io.FileIO:
    more_flags |= os.O_NOFOLLOW
    return io.FileIO(
        path, mode, opener=lambda path, flags: os.open(path, flags | more_flags, 0o600)
    )


def _share(file: io.FileIO, path: str, end: int) -> None:
    """Take the lock that keeps a file from being patched. A mapping holds it until it ends."""
    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    found = os.fstat(file.fileno())
    # Whoever patches a file renames it first.
    if not os.path.samestat(found, os.lstat(path)) or found.st_size < end:
        raise OSError(errno.ENOENT, "the file has been replaced, or is cut short")


def is_unused(path: str, size: int) -> bool:
    with ignoring(BlockingIOError), opened(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_UN)
        return os.fstat(file.fileno()).st_size == size
    return False


def writable(path: str, size: int) -> Bytes:
    with opened(path) as file:
        return np.asarray(_Memory(_map(size, mmap.MAP_SHARED | _MAP_POPULATE, file.fileno()), size))


def copy_on_write(path: str, size: int) -> Mapped:
    """What is written to the array stays in this process."""
    with opened(path) as file:
        _share(file, path, size)
        return Mapped(np.asarray(_Memory(_map(size, mmap.MAP_PRIVATE, file.fileno()), size)), path)


class OverlaidMemory:
    """Private memory in which stretches of files stand in for copies, until they are written to."""

    def __init__(self, size: int) -> None:
        self._address = _map(size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._memory = _Memory(self._address, size)
        self.data: Bytes = np.asarray(self._memory)

    def place(self, position: int, piece: Mapped, offset: int, size: int) -> None:
        """Have `size` bytes of the piece, from `offset` on, appear at `position`."""
        page, start = mmap.PAGESIZE, piece.start + offset
        head = min(size, -position % page)
        body, mapped = (size - head) // page * page, 0
        if body and piece.path and (start - position) % page == 0:
            with ignoring(OSError), opened(piece.path) as file:
                _share(file, piece.path, start + size)
                at = self._address + position + head
                _map(body, mmap.MAP_PRIVATE | _MAP_FIXED, file.fileno(), start + head, at)
                self._memory.keeps.append(piece.data)  # which pins a writer's slot
                mapped = body
        source, target = piece.data[offset : offset + size], self.data[position : position + size]
        target[:head], target[head + mapped :] = source[:head], source[head + mapped :]
