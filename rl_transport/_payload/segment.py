"""A file in shared memory with equal slots, each stamped with the payload that it holds.

A view pins its slot by a lock that belongs to the open file: the kernel keeps it while the reader
is paused and drops it when the reader is killed.
"""

import fcntl
import itertools
import mmap
import os
import struct
import time
import weakref

import numpy as np

from rl_transport import _fork
from rl_transport._codec import Bytes

SUPPORTED = hasattr(fcntl, "F_OFD_SETLK")

_HEAD = struct.Struct("<4sIQ")  # magic and format, slots, slot size
_MAGIC = b"RLS\x01"
_STAMP = struct.Struct("<QQ")  # the payload's stamp and size
_NOTE_AT = 128
_STAMPS_AT = 256
_FLOCK = struct.Struct("hhqqi4x")
# Each slot has a range of lock offsets, in which each pin takes a byte of its own.
_PINS_PER_SLOT = 2**40


def create_file(path: str) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW, 0o600)


def lock_range(descriptor: int, command: int, kind: int, start: int, length: int = 1) -> int:
    """Returns the kind of lock that a query has found in the way."""
    found = fcntl.fcntl(descriptor, command, _FLOCK.pack(kind, 0, start, length, 0))
    return int(_FLOCK.unpack(found)[0])


def _data_start(slots: int) -> int:
    end = _STAMPS_AT + slots * _STAMP.size
    return end + -end % mmap.PAGESIZE


class Segment:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._pins = itertools.count()
        self.forks = _fork.forks
        self.used = time.monotonic()
        head = os.pread(descriptor, _HEAD.size, 0)
        if len(head) < _HEAD.size or not head.startswith(_MAGIC):
            raise FileNotFoundError("the file is not a segment")
        _, self.slots, self.slot_size = _HEAD.unpack(head)
        self._start = _data_start(self.slots)
        self._map = mmap.mmap(descriptor, 0)

    @classmethod
    def create(cls, path: str, slots: int, slot_size: int) -> "Segment":
        descriptor = create_file(path)
        try:
            os.posix_fallocate(descriptor, 0, _data_start(slots))
            os.ftruncate(descriptor, _data_start(slots) + slots * slot_size)
            os.pwrite(descriptor, _HEAD.pack(_MAGIC, slots, slot_size), 0)
        except OSError:
            os.close(descriptor)
            os.unlink(path)
            raise
        return cls(descriptor)

    @classmethod
    def open(cls, path: str) -> "Segment":
        return cls(os.open(path, os.O_RDWR | os.O_NOFOLLOW))

    @property
    def is_unlinked(self) -> bool:
        return os.fstat(self._descriptor).st_nlink == 0

    @property
    def note(self) -> memoryview:
        """Room for what a carrier has to say about the whole segment."""
        return memoryview(self._map)[_NOTE_AT:_STAMPS_AT]

    def reserve(self, slot: int, size: int) -> None:
        """Raises OSError if memory is full, where writing unreserved pages would be a SIGBUS."""
        os.posix_fallocate(self._descriptor, self._start + slot * self.slot_size, size)

    def data(self, slot: int, size: int) -> Bytes:
        return np.frombuffer(self._map, np.uint8, size, self._start + slot * self.slot_size)

    def mark(self, slot: int, stamp: int, size: int) -> None:
        _STAMP.pack_into(self._map, _STAMPS_AT + slot * _STAMP.size, stamp, size)

    def holds(self, slot: int, stamp: int, size: int) -> bool:
        at = _STAMPS_AT + slot * _STAMP.size
        return slot < self.slots and _STAMP.unpack_from(self._map, at) == (stamp, size)

    def pin(self, slot: int, view: object) -> None:
        """Keep the writer from reusing a slot while `view` lives. Check the stamp afterwards."""
        offset = slot * _PINS_PER_SLOT + next(self._pins)
        lock_range(self._descriptor, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, offset)
        weakref.finalize(view, self._unpin, offset).atexit = False

    def _unpin(self, offset: int) -> None:
        # After a fork two processes share the lock. It then lasts until both have closed the file.
        if self.forks == _fork.forks:
            lock_range(self._descriptor, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, offset)

    def is_pinned(self, slot: int) -> bool:
        """Clear the stamp first: then a reader that pins later finds that it is too late."""
        pins = slot * _PINS_PER_SLOT, _PINS_PER_SLOT
        found = lock_range(self._descriptor, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, *pins)
        return found != fcntl.F_UNLCK
