"""Ending every process that descends from a job, even one that has left its process group.

Each process of a job has a mark in its environment, which its descendants inherit. Run as a
program, this file ends them all once its input closes, so that they do not outlive a supervisor
that was killed. It imports only the standard library, since it starts without the package. It has
no need of `wait_for_end_of`: the supervisor keeps no forks that could hold the input open.
"""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

MARK = "RL_TRANSPORT_PROCESS_MARK"
STOPPING_SECONDS = 5.0


def marked(mark: str, groups: set[int]) -> list[int]:
    """The living processes whose mark starts with this one, or that are in one of the groups."""
    found, wanted = [], f"\0{MARK}={mark}".encode()
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError, ValueError):
            state, _, group = (path.parent / "stat").read_bytes().rpartition(b")")[2].split()[:3]
            if state != b"Z" and (int(group) in groups or wanted in b"\0" + path.read_bytes()):
                found.append(int(path.parent.name))
    return found


def is_in_use(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True


def end_marked(mark: str, groups: set[int]) -> None:
    """Ask them and these process groups to end, and kill those that have not after a while."""
    limit = time.monotonic() + STOPPING_SECONDS
    asked: set[int] = set()
    while (pids := marked(mark, groups)) and time.monotonic() < limit + STOPPING_SECONDS:
        is_late = time.monotonic() > limit
        for pid in pids if is_late else set(pids) - asked:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL if is_late else signal.SIGTERM)
        asked.update(pids)
        time.sleep(0.05)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to every process
    living: set[int] = set()
    for line in sys.stdin:  # each is a process group that has begun or, with a minus, has ended
        living = living - {-int(line)} if line.startswith("-") else living | {int(line)}
    end_marked(sys.argv[1], living)
