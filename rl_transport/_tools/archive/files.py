"""What the writers of files share: locks, replacing a file at once, and the ids it has."""

import contextlib
import fcntl
import os
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from rl_transport._base.errors import Unavailable


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def lock(descriptor: int, path: Path, title: str) -> None:
    """The lock counts only if `path` still names the file, which its last holder may have moved."""
    with contextlib.suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            return
    raise Unavailable(f"another archive is writing to {title}")


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


@contextlib.contextmanager
def replacing(path: Path, title: str, draft: Path | None = None) -> Iterator[BinaryIO]:
    """An empty draft, which takes the place of `path` if the block ends without an error.

    A crash leaves either the old file or the new one.
    """
    draft = draft or draft_of(path)
    with draft.open("a+b") as file:
        lock(file.fileno(), draft, title)
        try:
            file.truncate(0)  # a killed writer may have left something
            file.seek(0)
            if path.is_file():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
            draft.replace(path)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
    sync_directory(path.parent)


class WrittenIds:
    """The ids that an archive has already, so that an item which comes again is saved once."""

    def __init__(self) -> None:
        # A nameless database spills to disk, so memory stays level in an endless run.
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE ids (id TEXT PRIMARY KEY) WITHOUT ROWID")

    def add(self, identifier: str) -> bool:
        """Returns whether it is new."""
        cursor = self._database.execute("INSERT OR IGNORE INTO ids VALUES (?)", [identifier])
        return cursor.rowcount > 0

    def close(self) -> None:
        self._database.close()
