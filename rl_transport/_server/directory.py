"""The directory in which a server that the library has started keeps its data."""

import contextlib
import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from rl_transport._base.errors import Unavailable

PRIVATE_UMASK = 0o077
"""For the server's process, so that only its user can open the files and sockets that it makes."""
IN_USE = "another local server is using"
_DATA = "appendonlydir"
_BLOCK_BYTES = 2**16


@contextlib.contextmanager
def claimed(directory: Path) -> Iterator[int]:
    """Keep other servers out of the directory, and other users out of the data in it.

    A directory that exists may hold the user's other files, so its own mode is left alone.
    Yields the lock's descriptor.
    """
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock, data = directory / "server.lock", directory / _DATA
    with open(os.open(lock, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Unavailable(f"{IN_USE} {directory}") from None
        # A umask does nothing for files that are there already, or under a default ACL.
        data.mkdir(mode=0o700, exist_ok=True)
        for path in (lock, data):
            if (mode := stat.S_IMODE(path.stat().st_mode)) & PRIVATE_UMASK:
                path.chmod(mode & ~PRIVATE_UMASK)
        for path in data.glob("*.incr.aof"):
            _drop_trailing_zeros(path)
        yield file.fileno()


def discard_data(directory: Path) -> None:
    with claimed(directory):
        shutil.rmtree(directory / _DATA)


def _drop_trailing_zeros(path: Path) -> None:
    """A crash of the host can leave zeros where the last writes should be.

    Redis loads a file that ends in mid-command, but not that. A whole command never ends in a zero.
    """
    with path.open("r+b") as file:
        size = end = file.seek(0, os.SEEK_END)
        while end:
            start = file.seek(max(0, end - _BLOCK_BYTES))
            if (end := start + len(file.read(end - start).rstrip(b"\0"))) > start:
                break
        if end < size:
            file.truncate(end)
