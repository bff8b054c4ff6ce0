"""Locking files, and replacing them so that a crash leaves either the old one or the new one."""

import contextlib
import fcntl
import os
import shutil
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
    """An empty draft, which takes the place of `path` if the block ends without an error."""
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
