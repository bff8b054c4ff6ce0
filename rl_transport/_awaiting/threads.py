"""A bounded pool of threads, on which a call that waits gives its thread to other calls.

Each call runs in a greenlet, which is a stack of its own that can be set aside. The library waits
for data in one place only, `sleep_on`. There the call is *parked*: its thread goes on with other
calls, and comes back to it when its signal rings or its time is up. So the same code serves both
interfaces. A greenlet cannot change threads, so each thread keeps its own parked calls.
"""

import atexit
import heapq
import itertools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from greenlet import getcurrent, greenlet

from rl_transport._base import operations
from rl_transport._base.fork import reset_in_children
from rl_transport._base.interrupts import Wakeup, pop_first

_IDLE_SECONDS = 2.0
_EXIT_SECONDS = 2.0
_SPARE_GREENLETS = 256


class Runnable:
    """What a `ThreadPool` runs. It is also the `Waiter` that parks it."""

    def __init__(self) -> None:
        self.thread: _Thread | None = None
        self.stack: Any = None
        """Its greenlet, from its start to its end."""
        self.operation: operations.Operation | None = None
        self.parked_until: float | None = None
        self._is_woken = False

    def run(self) -> None:
        """Must not raise."""
        raise NotImplementedError

    def can_park(self) -> bool:
        return self.stack is getcurrent()

    def wake(self) -> None:
        """Wake it, from any thread. If it is not parked now, its next `sleep` returns at once."""
        self._is_woken = True
        if self.parked_until is not None and self.thread is not None:
            self.thread.resume(self)

    def sleep(self, timeout: float) -> None:
        assert self.thread is not None
        self.parked_until = time.monotonic() + timeout
        if not self._is_woken:
            self.thread.park(self, self.parked_until)
        self.parked_until, self._is_woken = None, False


class ThreadPool:
    """Starts threads as calls come, up to a limit, and ends those that are idle."""

    def __init__(self, most_threads: int) -> None:
        self._most_threads = most_threads
        self._after_fork()
        self.idle_seconds = _IDLE_SECONDS
        reset_in_children(self)
        atexit.register(self._end_threads)

    def _after_fork(self) -> None:
        self.lock = threading.RLock()  # a finalizer may submit a call at any moment
        self.queued: deque[Runnable] = deque()
        self.idle: set[_Thread] = set()
        self.threads = 0
        self._started: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def _end_threads(self) -> None:
        """Python would end them wherever they are, which can crash a thread that has greenlets."""
        limit = time.monotonic() + _EXIT_SECONDS
        with self.lock:
            self.idle_seconds, threads = 0, list(self._started)
            for each in self.idle:
                each.wakeup.wake()
        for thread in threads:
            thread.join(max(0, limit - time.monotonic()))

    def submit(self, runnable: Runnable) -> None:
        self.queued.append(runnable)
        self.wake_a_thread()

    def wake_a_thread(self) -> None:
        """A long call delays the calls that are parked on its thread, so it picks one with few."""
        with self.lock:
            thread = min(self.idle, key=lambda each: each.parked, default=None)
            if self.threads >= self._most_threads or (thread is not None and not thread.parked):
                if thread is not None:
                    self.idle.discard(thread)
                    thread.wakeup.wake()
                return
            self.threads += 1
        # Not under the lock: `start` waits for the new thread, where a finalizer may submit a call.
        try:
            new = threading.Thread(target=_Thread(self).run, name="rl_transport-aio", daemon=True)
            new.start()
        except BaseException:
            with self.lock:
                self.threads -= 1
            raise
        with self.lock:
            self._started.add(new)


class _Thread:
    """One thread of a pool. It switches between new calls and those that are parked on it."""

    def __init__(self, pool: ThreadPool) -> None:
        self.wakeup = Wakeup()
        self.parked = 0
        self.busy_since: float | None = None
        self._pool = pool
        self._woken: deque[Runnable] = deque()
        self._alarms: list[tuple[float, int, Runnable]] = []
        self._serials = itertools.count()
        self._spare: list[Any] = []

    def resume(self, runnable: Runnable) -> None:
        self._woken.append(runnable)
        self.wakeup.wake()

    def park(self, runnable: Runnable, until: float) -> None:
        heapq.heappush(self._alarms, (until, next(self._serials), runnable))
        self.parked += 1
        runnable.stack.parent.switch(False)
        self.parked -= 1

    def run(self) -> None:
        current = operations.current
        while (runnable := self._next()) is not None:
            if runnable.stack is None:
                if not self._spare:
                    self._spare.append(greenlet(_serve))
                    self._spare[0].switch()
                runnable.thread, runnable.stack = self, self._spare.pop()
            self.busy_since, current.operation = time.monotonic(), runnable.operation
            has_ended = runnable.stack.switch([runnable])
            runnable.operation, current.operation, self.busy_since = current.operation, None, None
            if has_ended:
                if len(self._spare) < _SPARE_GREENLETS:
                    self._spare.append(runnable.stack)
                runnable.stack = None
            del runnable

    def _next_due(self) -> Runnable | None:
        """A parked call that has been woken, or whose time is up."""
        while self._alarms and (not self.parked or self._alarms[0][0] <= time.monotonic()):
            until, _, runnable = heapq.heappop(self._alarms)
            if runnable.parked_until == until:
                return runnable
        while self._woken:
            if (runnable := self._woken.popleft()).parked_until is not None:
                return runnable
        return None

    def _next(self) -> Runnable | None:
        pool, idle_since = self._pool, time.monotonic()
        while True:
            if (runnable := self._next_due()) is not None:
                if pool.queued and pool.idle:  # this thread may have been woken for those
                    pool.wake_a_thread()
                return runnable
            if (runnable := pop_first(pool.queued)) is not None:
                return runnable
            with pool.lock:
                ends_at = idle_since + pool.idle_seconds
                until = self._alarms[0][0] if self.parked else ends_at
                if pool.queued:
                    continue
                if not self.parked and time.monotonic() >= ends_at:
                    pool.threads -= 1
                    return None
                pool.idle.add(self)
            self.wakeup.sleep(until - time.monotonic())
            with pool.lock:
                pool.idle.discard(self)


def _serve() -> None:
    """A greenlet runs one call after another, since making one costs more than a short call.

    It must take no arguments. If a call is still running when Python ends its thread at exit,
    greenlet frees them without holding the GIL, which crashes the process.
    """
    while True:
        getcurrent().parent.switch(True).pop().run()


def on_a_thread_of_its_own(runnable: Runnable) -> None:
    threading.Thread(target=runnable.run, name="rl_transport-aio", daemon=True).start()


Submit = Callable[[Runnable], None]
