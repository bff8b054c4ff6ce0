"""Telling a killed process from a busy one, on the same host.

Each member holds a kernel lock on one byte of the shared-memory directory. The kernel keeps it
while the process is paused or holds the GIL, and drops it when the process ends in any way.
"""

import fcntl
import os
from collections.abc import Iterable

from rl_transport._base.fork import reset_in_children
from rl_transport._base.interrupts import ignoring, unless_interrupt
from rl_transport._server import names
from rl_transport._server.locks import SUPPORTED, lock_range


def _offset(member: str) -> int:
    return int(member[8:], 16)  # the random part of its id


class Presence:
    """A member's kernel lock, which its neighbours on the host can test."""

    def __init__(self, member: str) -> None:
        self._descriptor = -1
        reset_in_children(self)
        if SUPPORTED:
            with ignoring(OSError):  # without the lock, only heartbeats count
                self._descriptor = os.open(names.shm_directory(), os.O_RDONLY)
            try:
                lock_range(self._descriptor, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, _offset(member))
            except unless_interrupt(OSError, ValueError):
                self.close()

    @property
    def is_held(self) -> bool:
        return self._descriptor >= 0

    def ended_among(self, neighbours: Iterable[bytes]) -> list[bytes]:
        """Those of the host's other members whose processes have ended."""
        descriptor, query = self._descriptor, (fcntl.F_OFD_GETLK, fcntl.F_WRLCK)
        ended = []
        with ignoring(OSError, ValueError):
            ended = [
                each
                for each in neighbours
                if lock_range(descriptor, *query, _offset(each.decode())) == fcntl.F_UNLCK
            ]
        return ended if self.is_held else []  # if closed, another file may have been tested

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    _after_fork = close
