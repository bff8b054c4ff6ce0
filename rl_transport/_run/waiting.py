"""The one way to wait: try, sleep until woken or a moment has passed, and say why if it lasts."""

import contextvars
import itertools
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from rl_transport._base import operations
from rl_transport._base.errors import Overdue, Timeout
from rl_transport._base.fork import reset_in_children
from rl_transport._base.interrupts import Wakeup
from rl_transport._base.operations import on_failure
from rl_transport._base.text import duration, log
from rl_transport._server.listener import Listener

POLL_SECONDS = 1.0
"""A waiter tries again after this long even if nothing wakes it, since wake-ups can be lost."""
REPORT_SECONDS = 30.0
GRACE_SECONDS = 2.0
"""How long a call lets others use the server first, even if its own timeout is shorter."""


def crowd_factor(waiters: int, of_members: float = 1) -> float:
    """In a crowd each waiter polls less often, or the server would do little else.

    For the handles of one member, `of_members` is the factor that the run's members give.
    """
    return min(max(1, waiters / 30) * of_members, 15)


class Waiter(Protocol):
    """What a wait sleeps on. A `Wakeup` is one."""

    def wake(self) -> object: ...
    def sleep(self, timeout: float) -> object: ...


class Signal:
    """Rings when one of some channels does. It subscribes when it is first waited on."""

    def __init__(self, listener: Listener | None = None, channels: Sequence[bytes] = ()) -> None:
        self.rings = 0
        self.waited = 0.0
        self.pages = 1
        """How many scripts one try of the latest waiter takes. It polls that much less often."""
        self._listener = listener
        self._channels = channels
        self._subscribed = False
        self._counter = itertools.count(1)
        self._waiters: set[Waiter] = set()

    @property
    def poll_seconds(self) -> float:
        if self._listener is None or not self._channels:
            return POLL_SECONDS
        alike = self._listener.count(self._channels[0])
        return POLL_SECONDS * crowd_factor(alike, self._listener.crowd_factor * self.pages)

    def ring(self) -> None:
        self.rings = next(self._counter)
        for waiter in list(self._waiters) if self._waiters else ():
            waiter.wake()

    def subscribe(self) -> None:
        if not self._subscribed and self._listener is not None:
            self._listener.add(self._channels, self.ring)
        self._subscribed = True

    def wait(self, seen: int, timeout: float, waiter: Waiter | None = None) -> None:
        """Return as soon as it has rung since `rings` was `seen`."""
        self.subscribe()
        started = time.monotonic()
        waiter = waiter or Wakeup()
        try:
            self._waiters.add(waiter)
            if self.rings == seen:
                waiter.sleep(timeout)
        finally:
            self._waiters.discard(waiter)
        self.waited += time.monotonic() - started

    def close(self) -> None:
        self._subscribed = True
        if self._listener is not None:
            self._listener.remove(self._channels, self.ring)
        self.ring()


class Cancelled(BaseException):
    """Ends the wait of a call that its caller has given up."""


class Cancellation:
    """Lets one thread end the waits of another."""

    is_awaited = False

    def __init__(self, task: Any = None) -> None:
        self.task = task
        self.calling_thread = threading.get_ident()
        self.requested = False
        self.signal: Signal | None = None
        self.holds: list[Callable[[], bool]] = []
        """For an awaited call: whether it still holds each of the locks that it has taken."""

    def wait(self, signal: Signal, seen: int, deadline: float, line: Hashable) -> None:
        signal.wait(seen, max(0, min(signal.poll_seconds, deadline - time.monotonic())))

    def is_first_in_line(self) -> bool:
        return True

    def request(self) -> None:
        self.requested = True
        if self.signal is not None:
            self.signal.ring()


cancellation: contextvars.ContextVar[Cancellation | None] = contextvars.ContextVar(
    "cancellation", default=None
)


class _Uncancelled(Cancellation):
    """For callers whom nobody can cancel. A forked child's thread becomes one."""

    def _after_fork(self) -> None:
        cancellation.set(None)


_UNCANCELLED = _Uncancelled()
reset_in_children(_UNCANCELLED)


def stop_if_cancelled() -> None:
    """If the caller has given the call up, undo it here, before any lock passes to the next."""
    if (cancel := cancellation.get()) is not None and cancel.requested:
        operations.this_operation().undo()
        raise Cancelled


def _note_lock(is_held: Callable[[], bool]) -> None:
    """An awaited call must keep its thread while it holds a lock that blocks other threads.

    Otherwise the next call on that thread could wait for the lock, and neither could go on.
    """
    if (cancel := cancellation.get()) is not None and cancel.is_awaited:
        cancel.holds = [*(held for held in cancel.holds if held()), is_held]


def sleep_on(signal: Signal, seen: int, until: float, line: Hashable = None) -> None:
    """Until the signal rings, or that time, or the next poll. An awaited call frees its thread."""
    (cancellation.get() or _UNCANCELLED).wait(signal, seen, until, line)


def caller() -> Any:
    """The thread that is calling or, for an awaited call, its task."""
    cancel = cancellation.get()
    return threading.current_thread() if cancel is None or cancel.task is None else cancel.task


class LockHold:
    """One thread's hold on a lock. Giving it up twice, or before it is held, does nothing."""

    __slots__ = ("_free", "_owner", "thread")

    def __init__(self, owner: dict[str, "LockHold"], free: Signal) -> None:
        self._owner = owner
        self._free = free
        self.thread = threading.get_ident()
        on_failure(id(owner), self.__exit__)

    def try_to_take(self) -> bool:
        return self._owner.setdefault("turn", self) is self

    def is_held(self) -> bool:
        return self._owner.get("turn") is self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *outcome: object) -> None:
        if self._owner.get("turn") is self:
            del self._owner["turn"]
        self._free.ring()


class WaitingLock:
    """A lock that is held while waiting for data. Threads queued for it keep their own timeouts."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._owner: dict[str, LockHold] = {}
        self._free = Signal()

    def take(self, meanwhile: Callable[[], object] = lambda: None) -> LockHold:
        """Use the result in `with`, whose end passes the turn on."""
        turn = LockHold(self._owner, self._free)
        if not turn.try_to_take():
            for _ in rounds(self._free, self._describe, line=()):
                if turn.try_to_take():
                    break
                meanwhile()
        return turn

    def _describe(self, elapsed: str) -> str:
        return f"another thread has been {self._what} on this handle for {elapsed}"


class Mutex:
    """A re-entrant lock that is held while talking to the server, and never while waiting for data.

    It is held for long only if the server is away, so a timeout in waiting for it says that.
    """

    def __init__(self) -> None:
        self._owner: dict[str, LockHold] = {}
        self._free = Signal()

    def take(self) -> AbstractContextManager[None]:
        held = self._owner.get("turn")
        if held is not None and held.thread == threading.get_ident():
            return nullcontext()
        turn, limit = LockHold(self._owner, self._free), None
        while True:
            seen = self._free.rings
            if turn.try_to_take():
                _note_lock(turn.is_held)
                return turn
            now = time.monotonic()
            limit = limit or max(operations.deadline(), now + GRACE_SECONDS)
            if now >= limit:
                raise Overdue("another thread of this process is still waiting for Redis to answer")
            self._free.wait(seen, min(POLL_SECONDS, limit - now))


def rounds(signal: Signal, describe: Callable[[str], str], line: Hashable = None) -> Iterator[None]:
    """Yield once for each attempt, and sleep in between. Raises `Timeout` when the time is up.

    `describe` gets the time so far, and says what is awaited. Waits with the same `line` ask for
    the same thing, so if one fails, all would. Of awaited calls, which may be thousands, only the
    first of a line tries again when the signal rings.
    """
    cancel, this = cancellation.get(), operations.this_operation()
    reported = time.monotonic()
    started = this.started if this.wait_deadline < math.inf else reported
    while True:
        seen = signal.rings
        if cancel is not None:
            cancel.signal = signal
            if cancel.requested:
                raise Cancelled
        yield
        now = time.monotonic()
        if now >= this.wait_deadline:
            raise Timeout(describe(duration(now - started)))
        is_first = cancel is None or cancel.is_first_in_line()
        if now - reported >= REPORT_SECONDS and is_first:
            reported = now
            log.warning("still waiting: %s", describe(duration(now - started)))
        sleep_on(signal, seen, this.wait_deadline, line)
