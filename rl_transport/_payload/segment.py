"""A file in shared memory with equal slots, each stamped with the payload that it holds.

A view pins its slot by a lock that belongs to the open file: the kernel keeps it while the reader
is paused and drops it when the reader is killed.
"""

import errno
import fcntl
import functools
import itertools
import mmap
import os
import struct
import time

import numpy as np

from rl_transport._base import fork
from rl_transport._base.interrupts import forget_watch, ignoring, when_collected
from rl_transport._server.locks import lock_range, lock_request
from rl_transport._values.codec import Bytes, buffers

_HEAD = struct.Struct("<4sIQ")  # magic and format, slots, slot size
_MAGIC = b"RLS\x01"
_STAMP = struct.Struct("<QQ")  # the payload's stamp and size
_NOTE_AT = 128
_STAMPS_AT = 256
# Each slot has a range of lock offsets, in which each pin takes a byte of its own.
_PINS_PER_SLOT = 2**40
# The rest of a job needs shared memory too, for its locks, queues and data loaders.
_HEADROOM_SHARE, _MOST_HEADROOM = 4, 256 * 2**20

_pin_watches: dict[object, object] = {}


def _keep_pins() -> None:
    """After a fork two processes share each lock. It then lasts until both have closed the file."""
    while _pin_watches:
        forget_watch(_pin_watches.popitem()[1])


os.register_at_fork(before=_keep_pins)


def create_file(path: str) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW, 0o600)


def reserve(descriptor: int, start: int, size: int) -> None:
    """Raises OSError if memory is full, where writing unreserved pages would be a SIGBUS."""
    space = os.fstatvfs(descriptor)
    total, free = space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize
    if total and free - size < min(total // _HEADROOM_SHARE, _MOST_HEADROOM):
        raise OSError(errno.ENOSPC, "the rest is left for other programs")
    os.posix_fallocate(descriptor, start, size)


def _data_start(slots: int) -> int:
    end = _STAMPS_AT + slots * _STAMP.size
    return end + -end % mmap.PAGESIZE


class Segment:
    """One such file, open and mapped in this process."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        when_collected(self, functools.partial(os.close, descriptor))
        self._pins = itertools.count()
        self.forks = fork.forks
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

    def start_of(self, slot: int) -> int:
        return int(self._start + slot * self.slot_size)

    def reserve(self, slot: int, size: int) -> None:
        reserve(self._descriptor, self.start_of(slot), size)

    def release(self, slot: int) -> None:
        """Return a slot's memory to the system. Nobody may have it pinned."""
        start, page = self.start_of(slot), mmap.PAGESIZE
        first, end = start + -start % page, (start + self.slot_size) // page * page
        with ignoring(OSError):  # some file systems cannot
            self._map.madvise(mmap.MADV_REMOVE, first, max(0, end - first))

    def data(self, slot: int, size: int) -> Bytes:
        return np.frombuffer(self._map, np.uint8, size, self._start + slot * self.slot_size)

    def mark(self, slot: int, stamp: int, size: int) -> None:
        _STAMP.pack_into(self._map, _STAMPS_AT + slot * _STAMP.size, stamp, size)

    def holds(self, slot: int, stamp: int, size: int) -> bool:
        at = _STAMPS_AT + slot * _STAMP.size
        return slot < self.slots and _STAMP.unpack_from(self._map, at) == (stamp, size)

    def pin(self, slot: int, view: object) -> None:
        """Keep the writer from reusing a slot while `view` lives. Check the stamp afterwards."""
        offset, token = slot * _PINS_PER_SLOT + next(self._pins), object()
        unlock = (self._descriptor, fcntl.F_OFD_SETLK, lock_request(fcntl.F_UNLCK, offset))
        _pin_watches[token] = when_collected(
            view,
            functools.partial(fcntl.fcntl, *unlock),
            functools.partial(_pin_watches.pop, token, self),  # which also keeps the file open
        )
        lock_range(self._descriptor, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, offset)

    def copy(self, slot: int, stamp: int, size: int) -> Bytes | None:
        """A payload in private memory, or None if it is no longer there.

        The slot is pinned meanwhile. Reading memory that the writer has returned to the system
        would be a SIGBUS if the system had none left.
        """
        offset = slot * _PINS_PER_SLOT + next(self._pins)
        lock, unlock = lock_request(fcntl.F_RDLCK, offset), lock_request(fcntl.F_UNLCK, offset)
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLK, lock)
            return buffers.copy_of(self.data(slot, size)) if self.holds(slot, stamp, size) else None
        finally:
            fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLK, unlock)

    def is_pinned(self, slot: int) -> bool:
        """Clear the stamp first: then a reader that pins later finds that it is too late."""
        pins = slot * _PINS_PER_SLOT, _PINS_PER_SLOT
        found = lock_range(self._descriptor, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, *pins)
        return found != fcntl.F_UNLCK
