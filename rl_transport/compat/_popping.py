"""For hosts that pop items from a queue and never acknowledge anything."""

import atexit
import collections
import contextlib
import logging
import multiprocessing.util
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import rl_transport as rt
from rl_transport._base.errors import Closed
from rl_transport._base.fork import PerProcess
from rl_transport._base.interrupts import unless_interrupt

T = TypeVar("T")

SLICE_SECONDS = 0.1
"""How long one blocking call may wait, and so how long a cancellation may take."""

_EXIT_SECONDS = 3.0

_log = logging.getLogger(__name__)
_made = PerProcess[dict[tuple[Any, ...], Any]](dict)
_lock = PerProcess(threading.RLock)


def shared(make: Callable[..., T], run: rt.Run, *arguments: Any) -> T:
    """`make(run, *arguments)`, once in a process, however many copies of a client it unpickles."""
    key, made = (make, run, arguments), _made.here
    if key not in made:
        with _lock.here:
            if key not in made:
                made[key] = make(run, *arguments)
    return cast(T, made[key])


class InUse:
    """Batches that the host has been given. If it crashes with them, they are delivered again."""

    def __init__(self) -> None:
        self._batches: collections.deque[rt.Batch] = collections.deque()
        # Both run before the run closes. multiprocessing's children end without atexit.
        atexit.register(self._at_exit)
        multiprocessing.util.Finalize(None, self._at_exit, exitpriority=20)

    def add(self, batch: rt.Batch) -> None:
        self._batches.append(batch)

    def acknowledge(self) -> None:
        for _ in range(len(self._batches)):
            try:
                self._batches.popleft().ack()
            except unless_interrupt(IndexError):  # another thread has been quicker
                return
            except rt.LeaseLost as error:
                _log.info("%s", error)

    def _at_exit(self) -> None:
        def acknowledge() -> None:
            with contextlib.suppress(rt.TransportError, Closed):
                self.acknowledge()

        if self._batches and not (getattr(sys, "last_value", None) or sys.exc_info()[1]):
            # On a thread, so that a server that has gone does not hold up the exit.
            thread = threading.Thread(target=acknowledge, daemon=True)
            try:
                thread.start()
                thread.join(_EXIT_SECONDS)
            except RuntimeError:  # Python 3.12 starts none this late
                acknowledge()
        self._batches.clear()
