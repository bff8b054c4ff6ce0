"""The one way to wait: try, sleep until woken or a moment has passed, and say why if it lasts."""

import contextvars
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from rl_transport._arguments import seconds
from rl_transport._errors import Timeout
from rl_transport._server.listener import Listener
from rl_transport._text import duration, log

POLL_SECONDS = 1.0
"""What a lost wake-up costs."""
REPORT_SECONDS = 30.0


class Signal:
    """Rings when one of some channels does. It subscribes when it is first waited on."""

    def __init__(self, listener: Listener | None = None, channels: Sequence[bytes] = ()) -> None:
        self.rings = 0
        self.waited = 0.0
        self._listener = listener
        self._channels = channels
        self._subscribed = False
        self._condition = threading.Condition()

    def ring(self) -> None:
        with self._condition:
            self.rings += 1
            self._condition.notify_all()

    def subscribe(self) -> None:
        with self._condition:
            first, self._subscribed = not self._subscribed, True
        if first and self._listener is not None:
            self._listener.add(self._channels, self.ring)

    def wait(self, seen: int, timeout: float) -> None:
        """Return as soon as there have been more rings than `seen`."""
        self.subscribe()
        started = time.monotonic()
        with self._condition:
            if self.rings == seen:
                self._condition.wait(timeout)
            self.waited += time.monotonic() - started

    def close(self) -> None:
        if self._subscribed and self._listener is not None:
            self._listener.remove(self._channels, self.ring)
        self._subscribed = True
        self.ring()


class Cancelled(BaseException):
    """Ends the wait of a call that its caller has given up."""


class Cancellation:
    """Lets one thread end the waits of another."""

    def __init__(self) -> None:
        self.requested = False
        self.signal: Signal | None = None
        self.undo: Callable[[], object] = lambda: None

    def request(self) -> None:
        self.requested = True
        if self.signal is not None:
            self.signal.ring()


cancellation: contextvars.ContextVar[Cancellation | None] = contextvars.ContextVar(
    "cancellation", default=None
)


def if_cancelled(undo: Callable[[], object]) -> None:
    """Say how to undo the present call, should its caller give it up before getting the result."""
    if (cancel := cancellation.get()) is not None:
        cancel.undo = undo


def stop_if_cancelled(undo: Callable[[], object]) -> None:
    if (cancel := cancellation.get()) is not None and cancel.requested:
        undo()
        raise Cancelled


class Turns:
    """A lock for calls that may wait, so that those behind keep their own timeouts."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._lock = threading.Lock()
        self._free = Signal()
        self._contended = False

    def take(self, wait: "Wait") -> "Turns":
        """Use the result in `with`, whose end passes the turn on."""
        if not self._lock.acquire(False):
            self._contended = True
            for _ in wait.rounds(self._free, self._describe):
                if self._lock.acquire(False):
                    break
        return self

    def _describe(self, elapsed: str) -> str:
        return f"another thread has been {self._what} on this handle for {elapsed}"

    def __enter__(self) -> None:
        pass

    def __exit__(self, *outcome: object) -> None:
        self._lock.release()
        if self._contended:
            self._free.ring()


class Wait:
    """The time that one call may take."""

    __slots__ = ("_reported", "deadline", "started")

    def __init__(self, timeout: float | None) -> None:
        self.started = self._reported = time.monotonic()
        self.deadline = math.inf if timeout is None else self.started + seconds("timeout", timeout)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def rounds(self, signal: Signal, describe: Callable[[str], str]) -> Iterator[None]:
        """Yield once for each attempt. `describe` gets the time so far and says what is awaited."""
        cancel = cancellation.get()
        while True:
            seen = signal.rings
            if cancel is not None:
                cancel.signal = signal
                if cancel.requested:
                    raise Cancelled
            yield
            now = time.monotonic()
            if now >= self.deadline:
                raise Timeout(describe(duration(now - self.started)))
            if now - self._reported >= REPORT_SECONDS:
                self._reported = now
                log.warning("still waiting: %s", describe(duration(now - self.started)))
            signal.wait(seen, min(POLL_SECONDS, self.deadline - now))
