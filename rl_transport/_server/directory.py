"""The directory in which a server that the library has started keeps its data."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from rl_transport._base.errors import Unavailable

PRIVATE_UMASK = 0o077
"""For the server's process, so that only its user can open the files and sockets that it makes."""


@contextlib.contextmanager
def claimed(directory: Path) -> Iterator[None]:
    """Keep other servers out of the directory, and other users out of the data in it.

    A directory that exists may hold the user's other files, so its own mode is left alone.
    """
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock, data = directory / "server.lock", directory / "appendonlydir"
    with open(os.open(lock, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Unavailable(f"another local server is using {directory}") from None
        # A umask does nothing for files that are there already, or under a default ACL.
        data.mkdir(mode=0o700, exist_ok=True)
        for path in (lock, data):
            if (mode := stat.S_IMODE(path.stat().st_mode)) & PRIVATE_UMASK:
                path.chmod(mode & ~PRIVATE_UMASK)
        yield
