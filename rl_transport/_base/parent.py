"""How a process that the library has started learns that its parent has ended, in whatever way."""

import os
import select
from pathlib import Path

_POLL_MILLISECONDS = 250


def wait_for_end_of(parent: int, pipe: int) -> None:
    """Return once that process has ended, or has written to its end of the pipe or closed it.

    The pipe alone is not enough, since the parent's forked children hold it open too.
    """
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    while _is_running(parent) and not poller.poll(_POLL_MILLISECONDS):
        pass


def _is_running(parent: int) -> bool:
    if os.getppid() == parent:
        return True
    try:  # with multiprocessing's fork server, it was never the direct parent
        after_name = Path(f"/proc/{parent}/stat").read_bytes().rpartition(b") ")[2]
    except (FileNotFoundError, ProcessLookupError):
        return False
    return not after_name.startswith(b"Z")
