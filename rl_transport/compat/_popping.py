"""For hosts that pop items from a queue and never acknowledge anything."""

import atexit
import collections
import contextlib
import logging
import multiprocessing.util
import sys
import threading

import rl_transport as rt
from rl_transport._base.errors import Closed
from rl_transport._base.interrupts import pop_first

SLICE_SECONDS = 0.1
"""How long one blocking call may wait, and so how long a cancellation may take."""

_EXIT_SECONDS = 3.0

_log = logging.getLogger(__name__)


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
            if (batch := pop_first(self._batches)) is None:  # another thread has been quicker
                return
            try:
                batch.ack()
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
