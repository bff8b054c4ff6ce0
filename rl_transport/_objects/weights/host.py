"""The pieces that the readers of one host share: a file for each, named by its checksum.

A version that is or was read here also has a *marker*. That file lists its pieces, which keeps them
from being evicted, and through it readers share out the downloads. Markers only save work. If one
is lost, a piece may be downloaded twice, but each file is still whole and is checked before use.
"""

import fcntl
import functools
import io
import math
import os
import struct
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from rl_transport._base.fork import reset_in_children
from rl_transport._base.interrupts import ignoring, when_collected
from rl_transport._objects.weights import mapping
from rl_transport._payload import segment
from rl_transport._run.member import Member
from rl_transport._server import locks, names
from rl_transport._values.codec import Frame

# For each piece: its checksum, when it was last verified, and when its downloader last showed life.
_ENTRY = struct.Struct("<16sdd")
_TIME = struct.Struct("<d")
_VERIFIED, _ALIVE = 16, 24
# Lock offsets. Each piece has that of its number. A reader that patches may need older pieces.
_IN_USE, _PATCHING = 2**40, 2**40 + 1
_BY_LABEL, _BY_LABEL_SECONDS = ".labelled", 600


def _is_locked(file: io.FileIO, offset: int) -> bool:
    found = locks.lock_range(file.fileno(), fcntl.F_OFD_GETLK, fcntl.F_WRLCK, offset)
    return found != fcntl.F_UNLCK


class Marker:
    """One reader's or publisher's hold on the marker of a version.

    Without usable shared memory it does nothing, and every reader works alone.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._file: io.FileIO | None = None
        self._held: set[int] = set()
        reset_in_children(self)

    def _after_fork(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None

    def open(self) -> None:
        if locks.SUPPORTED:
            with ignoring(OSError):
                self._file = file = mapping.opened(self._path, "r+", os.O_CREAT)
                when_collected(self, functools.partial(file.close))
                self._lock(fcntl.F_RDLCK, _IN_USE)

    def set_patching(self, is_patching: bool) -> None:
        self._lock(fcntl.F_RDLCK if is_patching else fcntl.F_UNLCK, _PATCHING)

    def _lock(self, kind: int, offset: int) -> None:
        if (file := self._file) is not None:
            locks.lock_range(file.fileno(), fcntl.F_OFD_SETLK, kind, offset)

    def _write(self, number: int, offset: int, data: bytes) -> None:
        if (file := self._file) is not None:
            with ignoring(OSError):
                os.pwrite(file.fileno(), data, number * _ENTRY.size + offset)

    def _time(self, number: int, offset: int) -> float:
        file = self._file
        raw = os.pread(file.fileno(), 8, number * _ENTRY.size + offset) if file else b""
        return float(_TIME.unpack(raw)[0]) if len(raw) == 8 else -math.inf

    def name_piece(self, number: int, checksum: bytes) -> None:
        self._write(number, 0, checksum)

    def claim(self, number: int) -> bool:
        """Whether this reader is now the only one that works on the piece."""
        try:
            self._lock(fcntl.F_WRLCK, number)
        except (BlockingIOError, PermissionError):
            return False
        self._held.add(number)
        return True

    def give_up(self, number: int) -> None:
        self._held.discard(number)
        self._lock(fcntl.F_UNLCK, number)

    def show_life(self) -> None:
        for number in list(self._held):
            self._write(number, _ALIVE, _TIME.pack(time.monotonic()))

    def sign_of_life(self, number: int) -> float:
        return self._time(number, _ALIVE)

    def note_verified(self, number: int, at: float) -> None:
        self._write(number, _VERIFIED, _TIME.pack(at))

    def was_verified(self, number: int, since: float) -> bool:
        return since <= self._time(number, _VERIFIED) <= time.monotonic()

    def close(self) -> None:
        """Threads that an interrupt has left running may still use the file, so it stays open."""
        self.set_patching(False)
        self._lock(fcntl.F_UNLCK, _IN_USE)

    def close_draft(self, serial: int | None) -> None:
        """Make a publisher's marker that of the version with this serial, or else remove it."""
        if self._file is not None:
            with ignoring(OSError):
                if serial is None:
                    os.unlink(self._path)
                else:
                    start, _, owner = self._path.rpartition(".")
                    os.rename(self._path, f"{start.rpartition('-')[0]}-v{serial}.{owner}")
            self.close()


class _Listed(NamedTuple):
    """What a marker says."""

    name: str
    serial: int
    is_in_use: bool
    is_patching: bool
    files: list[str]
    """By the number of the piece."""
    is_wanted_again: bool


def _newest_pieces(
    markers: list[_Listed], files: set[str], numbers: Collection[int]
) -> dict[str, str]:
    """The newest of the files that is listed under each number, with the name of its marker."""
    newest = {
        number: (file, marker.name)
        for marker in sorted(markers, key=lambda marker: marker.serial)
        for number, file in enumerate(marker.files)
        if number in numbers and file in files
    }
    return dict(newest.values())


class Kept(NamedTuple):
    """What an eviction has left on this host."""

    files: set[str]
    """Those that the versions on this host need."""
    whole_versions: set[int]


class NewFile:
    """A piece in the making, under a name of its maker's. It is swept up if that dies."""

    def __init__(self, path: str, size: int) -> None:
        self.path = path
        self.data = mapping.writable(path, size)


class HostStore:
    """The pieces and markers of one series of weights in this host's shared memory."""

    def __init__(self, member: Member, scope: str) -> None:
        self.tag = member.id[:8]
        self._member = member
        self._prefix = names.host_prefix(member.id, scope)

    def _path(self, name: str) -> str:
        return names.file_path(self._member.epoch, self._prefix + name)

    def _own_path(self) -> str:
        return names.file_path(
            self._member.epoch, f"{self._member.id}-{next(self._member.serials)}"
        )

    def marker(self, serial: int) -> Marker:
        return Marker(self._path(f"v{serial}"))

    def draft_marker(self, newest: int) -> Marker:
        return Marker(self._path(f"v{newest + 1}.{self._member.id}{next(self._member.serials)}"))

    def lacks_room(self, error: OSError) -> str:
        return (
            f"{names.shm_directory()} cannot hold a whole version ({error.strerror}); under "
            "Docker, raise shm_size"
        )

    def find(self, checksum: bytes, size: int) -> mapping.Mapped | None:
        """The file stays as it is for as long as the result's data lives."""
        with ignoring(OSError):
            return mapping.copy_on_write(self._path(checksum.hex()), size)
        return None

    def has(self, checksum: bytes) -> bool:
        return os.path.exists(self._path(checksum.hex()))

    def remove(self, checksum: bytes) -> None:
        with ignoring(OSError):
            os.unlink(self._path(checksum.hex()))

    def create(self, size: int) -> NewFile:
        """Raises OSError if there is no room."""
        descriptor = segment.create_file(path := self._own_path())
        try:
            segment.reserve(descriptor, 0, size)
            return NewFile(path, size)
        except OSError:
            os.unlink(path)
            raise
        finally:
            os.close(descriptor)

    def take(self, checksum: bytes, size: int) -> NewFile | None:
        """A stored piece, to be changed in place. None if it is missing or mapped."""
        stored, path = self._path(checksum.hex()), self._own_path()
        with ignoring(OSError):
            os.rename(stored, path)
            if mapping.is_unused(path, size):
                return NewFile(path, size)
            os.rename(path, stored)
        return None

    def keep(self, new: NewFile, checksum: bytes) -> mapping.Mapped:
        """If the file has been swept up, as after a false death, its maker alone has the piece."""
        with ignoring(FileNotFoundError):
            mapped = mapping.copy_on_write(new.path, len(new.data))
            os.rename(new.path, path := self._path(checksum.hex()))
            return mapped._replace(path=path)
        return mapping.Mapped(new.data)

    def discard(self, new: NewFile) -> None:
        with ignoring(FileNotFoundError):
            os.unlink(new.path)

    def put(self, checksum: bytes, frame: Frame) -> None:
        if not self.has(checksum):
            new = self.create(frame.size)
            try:
                frame.write_into(new.data)
                os.rename(new.path, self._path(checksum.hex()))
            finally:
                self.discard(new)

    def note_by_label(self, serial: int) -> None:
        """The version last read by its label stays for a while, though the host has later ones."""
        self.forget_by_label()
        with ignoring(OSError):
            os.link(self._path(f"v{serial}"), self._path(f"v{serial}{_BY_LABEL}"))

    def forget_by_label(self) -> None:
        found = [self._prefix + name for name in self._names() if name.endswith(_BY_LABEL)]
        names.remove_files(self._member.epoch, found)

    def _names(self) -> list[str]:
        found = names.run_files(self._member.epoch)
        return [name.removeprefix(self._prefix) for name in found if name.startswith(self._prefix)]

    def _markers(self, found: list[str]) -> Iterator[_Listed]:
        for name in found:
            if name.startswith("v"):
                with ignoring(OSError), mapping.opened(self._path(name), "r") as file:
                    held = _is_locked(file, _IN_USE), _is_locked(file, _PATCHING)
                    raw = file.readall()
                    files = [raw[at : at + 16].hex() for at in range(0, len(raw), _ENTRY.size)]
                    age = time.time() - os.fstat(file.fileno()).st_mtime
                    again = name.endswith(_BY_LABEL) and age < _BY_LABEL_SECONDS
                    yield _Listed(name, int(name[1:].partition(".")[0]), *held, files, again)

    def evict(
        self,
        serial: int | None,
        retained: Collection[int],
        spared: Collection[int] = (),
        *,
        is_urgent: bool = False,
    ) -> Kept:
        """Remove the versions before `serial`, or before the newest here, and their pieces.

        Those that are retained or in use stay. So does the newest piece here with each number in
        `spared`: a reader that needs another part of the model than the caller will patch it.
        """
        # A piece is listed in a marker before its file is made, so this order spares new ones.
        found = self._names()
        files = {name for name in found if not name.startswith("v")}
        markers = list(self._markers(found))
        if serial is None:
            serial = max((marker.serial for marker in markers), default=0)
        kept = Kept(set(), set())
        bases = _newest_pieces(markers, files, spared)
        unneeded = []
        for marker in markers:
            is_wanted = marker.serial in retained or (marker.is_wanted_again and not is_urgent)
            if marker.serial >= serial or marker.is_in_use or is_wanted:
                kept.files.update(marker.files)
                kept.whole_versions.update([marker.serial] if set(marker.files) <= files else [])
            elif marker.name not in bases.values():
                unneeded.append(marker.name)
        if not any(marker.is_patching for marker in markers):
            unneeded += files - kept.files - bases.keys()
        elif is_urgent:
            given_up = {file for marker in markers for file in marker.files}
            unneeded += files & given_up - kept.files - bases.keys()
        names.remove_files(self._member.epoch, [self._prefix + name for name in unneeded])
        return kept
