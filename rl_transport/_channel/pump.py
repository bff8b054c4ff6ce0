"""Who reads an end's sockets. One thread at a time does, and hands each message to its call.

A blocked caller reads for itself, which spares two changes of thread in each call. A thread of the
pump's own reads for those who cannot: awaited calls, and threads that found the turn taken.
"""

import contextlib
import functools
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from rl_transport._base.interrupts import Wakeup, ignoring, start_thread
from rl_transport._base.operations import current, on_failure
from rl_transport._run.waiting import POLL_SECONDS, Signal, Waiter, cancellation

READ, WRITE = select.POLLIN, select.POLLOUT

# The `selectors` module is written in Python, so an interrupt can make it lose a socket.
_Poller, TICKS_A_SECOND = (select.epoll, 1) if hasattr(select, "epoll") else (select.poll, 1000)


class _Source(Protocol):
    """A socket, or a connection to Redis."""

    def fileno(self) -> int: ...


class Pump:
    """Calls each watched socket's handler, with the events, when it is ready."""

    def __init__(self) -> None:
        self.before_sleep: Callable[[], None] | None = None
        self.backlogs: set[object] = set()
        """The links that wait to write. The pump's thread serves them if nobody else does."""
        self.sleepers: dict[object, tuple[Signal, int]] = {}
        self.has_read = False
        self._poller: Any = _Poller()
        self.poll: Callable[[float], list[tuple[int, int]]] = self._poller.poll
        """With the turn. What it finds ready goes to `dispatch`."""
        self._handlers: dict[int, Callable[[int], object]] = {}
        self._turn: dict[int, list[int]] = {}
        """Under 0, a token of the call that is reading, which holds its thread's id."""
        self._bell = socket.socketpair()
        self._wakeup = Wakeup()
        self._thread: dict[int, object] = {}
        self._is_stopped = False
        for each in self._bell:
            each.setblocking(False)
        self.watch(self._bell[0], self._hear_bell)

    def watch(self, source: _Source, handler: Callable[[int], object]) -> None:
        self._handlers[source.fileno()] = handler
        self._poller.register(source.fileno(), READ)

    def watch_for(self, source: _Source, events: int) -> None:
        with ignoring(OSError, ValueError):  # it has been closed
            self._poller.modify(source.fileno(), events)

    def unwatch(self, source: _Source) -> None:
        """Before it is closed. Safe to repeat."""
        with ignoring(OSError, KeyError, ValueError):
            self._poller.unregister(source.fileno())
        self._handlers.pop(source.fileno(), None)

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
        me, turn = [threading.get_ident()], self._turn
        try:
            if turn.setdefault(0, me) is not me:
                return False
            if not self._is_stopped:
                action(*arguments)
            return True
        finally:
            # No call comes before the turn is given up, so no interrupt can keep it. If the call
            # for help is cut short, the sleepers repeat it when they poll.
            if 0 in turn and turn[0] is me:
                del turn[0]
                if self.sleepers or self.backlogs:
                    self.call_for_help()

    def read(self, timeout: float, is_wanted: Callable[[], object] | None = None) -> bool:
        """With the turn. Returns whether anything was ready."""
        self.has_read = True
        if timeout and self.before_sleep is not None:
            self.before_sleep()
        if is_wanted is not None and not is_wanted():
            return False
        return self.dispatch(self.poll(timeout * TICKS_A_SECOND))

    def dispatch(self, ready: list[tuple[int, int]]) -> bool:
        for descriptor, events in ready:
            if (handler := self._handlers.get(descriptor)) is not None:
                handler(events)
        return bool(ready)

    def read_once(self, is_wanted: Callable[[], object]) -> None:
        """A blocked caller's first wait, which is usually its last. It costs no signal."""
        if cancellation.get() is None and (this := current.operation) is not None:
            left = this.wait_deadline - time.monotonic()
            timeout = POLL_SECONDS if left > POLL_SECONDS else max(0, left)
            self.with_turn(self.read, timeout, is_wanted)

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
        for each in self._poller, *self._bell:
            with contextlib.suppress(OSError, AttributeError):  # `poll` has nothing to close
                each.close()


class PumpSignal(Signal):
    """Whoever waits on it sees to it that the pump runs."""

    def __init__(self, pump: Pump) -> None:
        super().__init__()
        self._pump = pump

    ring_with_turn = Signal.ring
    """The thread that reads need not be made to look up."""

    def ring(self) -> None:
        super().ring()
        self._pump.nudge()

    def wait(self, seen: int, timeout: float, waiter: Waiter | None = None) -> None:
        pump, token = self._pump, object()
        is_blocked = waiter is None and cancellation.get() is None
        if is_blocked and pump.with_turn(pump.read, timeout, lambda: self.rings == seen):
            return
        on_failure((pump, self), functools.partial(pump.sleepers.pop, token, None))
        pump.sleepers[token] = self, seen
        pump.call_for_help()
        super().wait(seen, timeout, waiter)
        del pump.sleepers[token]
