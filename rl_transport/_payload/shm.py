"""The reading side of the shm carrier, and the proof that two members share their memory."""

import os
import time

from rl_transport._base import fork
from rl_transport._base.errors import TransportError
from rl_transport._base.interrupts import ignoring, unless_interrupt
from rl_transport._payload import segment
from rl_transport._payload.record import Location
from rl_transport._payload.segment import Segment
from rl_transport._run.member import Member
from rl_transport._server import locks, names
from rl_transport._values.codec import Bytes

_MAX_MAPPINGS = 128  # each takes two file descriptors
_IDLE_SECONDS = 60.0


def leave_token(member: Member) -> None:
    """A reader's proof: a writer that finds this file shares its memory and its user."""
    if locks.SUPPORTED:
        with ignoring(OSError):  # without the file, writers use Redis
            os.close(segment.create_file(names.file_path(member.epoch, f"{member.id}-token")))


def finds_token(member: Member, reader: str) -> bool:
    with ignoring(OSError):
        return os.lstat(names.file_path(member.epoch, f"{reader}-token")).st_uid == os.geteuid()
    return False


class Mappings:
    """The segments that one member has open for reading."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._open: dict[str, Segment] = {}
        fork.reset_in_children(self)

    def segment(self, file: str) -> Segment | None:
        found = self._open.get(file)
        if found is None or found.forks != fork.forks:
            if not locks.SUPPORTED:
                return None
            try:
                found = Segment.open(names.file_path(self._member.epoch, file))
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                return None
            except unless_interrupt(OSError) as error:
                raise TransportError(f"cannot open shared memory: {error}") from error
            if len(self._open) >= _MAX_MAPPINGS:
                self._open.pop(min(list(self._open.items()), key=lambda x: x[1].used)[0], None)
            self._open[file] = found
        found.used = time.monotonic()
        return found

    def read(self, location: Location, *, copy: bool) -> Bytes | None:
        """A private copy or a pinned view. None if the payload is out of reach or not there."""
        found = self.segment(location.file)
        identity = location.slot, location.stamp, location.size
        if found is None or not found.holds(*identity) or location.size > found.slot_size:
            return None
        if copy:
            return found.copy(*identity)
        data = found.data(location.slot, location.size)
        found.pin(location.slot, data)
        return data if found.holds(*identity) else None

    def trim(self) -> None:
        """A deleted file takes memory for as long as anybody maps it."""
        cutoff = time.monotonic() - _IDLE_SECONDS
        for file, found in list(self._open.items()):
            if found.used < cutoff or found.is_unlinked or found.forks != fork.forks:
                self._open.pop(file, None)

    def clear(self) -> None:
        self._open.clear()

    _after_fork = clear
