"""Who reads an end's sockets. One thread at a time does, and hands each message to its call.

A blocked caller reads for itself, which spares two changes of thread in each call. A thread of the
pump's own reads for those who cannot: awaited calls, and threads that found the turn taken.
"""

import contextlib
import functools
import selectors
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from rl_transport._base.interrupts import Wakeup, ignoring, start_thread
from rl_transport._base.operations import on_failure, this_operation
from rl_transport._run.waiting import POLL_SECONDS, Signal, Waiter, cancellation

READ, WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE


class Pump:
    """Calls each watched socket's handler when it is ready, and `before_sleep` before it blocks."""

    def __init__(self, before_sleep: Callable[[], None]) -> None:
        self.selector = selectors.DefaultSelector()
        self.backlogs: set[object] = set()
        """The links that wait to write. The pump's thread serves them if nobody else does."""
        self.sleepers: dict[object, tuple[Signal, int]] = {}
        self.has_read = False
        self._before_sleep = before_sleep
        self._turn: dict[int, list[int]] = {}
        """Under 0, a token of the call that is reading, which holds its thread's id."""
        self._bell = socket.socketpair()
        self._wakeup = Wakeup()
        self._thread: dict[int, object] = {}
        self._is_stopped = False
        for each in self._bell:
            each.setblocking(False)
        self.selector.register(self._bell[0], READ, self._hear_bell)

    def _hear_bell(self, events: int) -> None:
        with ignoring(OSError):
            self._bell[0].recv(4096)

    def _is_anothers_turn(self) -> bool:
        return (token := self._turn.get(0)) is not None and token[0] != threading.get_ident()

    def nudge(self) -> None:
        """Have the thread that reads, if it is another, look up."""
        if self._is_anothers_turn():
            with ignoring(OSError):
                self._bell[1].send(b"\0")

    def with_turn(self, action: Callable[..., Any], *arguments: Any) -> bool:
        """Returns False at once if another thread is reading."""
        me = [threading.get_ident()]
        on_failure(self, functools.partial(self._pass_on, me))
        if self._turn.setdefault(0, me) is not me:
            return False
        try:
            if not self._is_stopped:
                action(*arguments)
        finally:
            self._pass_on(me)
        return True

    def _pass_on(self, token: list[int]) -> None:
        if self._turn.get(0) is token:
            del self._turn[0]
        if self.sleepers or self.backlogs:
            self.call_for_help()

    def read(self, timeout: float, signal: Signal | None = None, seen: int = 0) -> bool:
        """With the turn. Returns whether anything was ready. It does not wait if `signal` rang."""
        self.has_read = True
        if timeout:
            self._before_sleep()
            if signal is not None and signal.rings != seen:
                return False
        ready = self.selector.select(timeout)
        for key, events in ready:
            key.data(events)
        return bool(ready)

    def read_once(self, is_wanted: Callable[[], object]) -> None:
        """A blocked caller's first wait, which is usually its last. It costs no signal."""
        if cancellation.get() is None:
            self.with_turn(self._read_if, is_wanted)

    def _read_if(self, is_wanted: Callable[[], object]) -> None:
        if is_wanted():
            left = this_operation().wait_deadline - time.monotonic()
            self.read(POLL_SECONDS if left > POLL_SECONDS else max(0, left))

    def _is_needed(self) -> bool:
        waits = list(self.sleepers.values())
        return bool(self.backlogs) or any(signal.rings == seen for signal, seen in waits)

    def call_for_help(self) -> None:
        if not self._thread:
            start_thread("pump", functools.partial(self._run, token := object()))
            self._thread.setdefault(0, token)
        if not self._turn:
            self._wakeup.wake()

    def _run(self, token: object) -> None:
        def read_while_needed() -> None:
            while self._is_needed() and not self._is_stopped:
                self.read(POLL_SECONDS)

        while self._thread.setdefault(0, token) is token and not self._is_stopped:
            if not (self._is_needed() and self.with_turn(read_while_needed)):
                self._wakeup.sleep(60)

    def stop(self) -> bool:
        """Returns whether nobody is reading any more, so that the sockets may be closed."""
        self._is_stopped = True
        self._wakeup.wake()
        self.nudge()
        return not self._is_anothers_turn()

    def close(self) -> None:
        """Harmless in a forked child, since it changes nothing that the parent shares."""
        self._is_stopped = True
        for each in self.selector, *self._bell:
            with contextlib.suppress(OSError):
                each.close()


class PumpSignal(Signal):
    """Whoever waits on it sees to it that the pump runs."""

    def __init__(self, pump: Pump) -> None:
        super().__init__()
        self._pump = pump

    def ring(self) -> None:
        super().ring()
        self._pump.nudge()

    def wait(self, seen: int, timeout: float, waiter: Waiter | None = None) -> None:
        pump, token = self._pump, object()
        is_blocked = waiter is None and cancellation.get() is None
        if is_blocked and pump.with_turn(pump.read, timeout, self, seen):
            return
        on_failure((pump, self), functools.partial(pump.sleepers.pop, token, None))
        pump.sleepers[token] = self, seen
        pump.call_for_help()
        super().wait(seen, timeout, waiter)
        del pump.sleepers[token]
