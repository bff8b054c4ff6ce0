"""One awaited call: how it waits, how its result reaches its loop, and how it is given up."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from rl_transport._awaiting.loops import state_of
from rl_transport._awaiting.threads import Runnable, Submit, ThreadPool
from rl_transport._base import operations
from rl_transport._base.errors import Closed, Timeout, TransportError, Unavailable
from rl_transport._base.fork import PerProcess
from rl_transport._base.operations import Operation, operation, pass_result_on
from rl_transport._run.waiting import POLL_SECONDS, Cancellation, Signal, cancellation
from rl_transport._values.codec import gpu

T = TypeVar("T")

GIVING_BACK_SECONDS = 2.0
OVERDUE_SECONDS = 3.0
_POLLS_IN_LINE = 5
"""A call that is not the first of its line still tries after so many, in case it does differ."""


_BUSY = (
    "other awaited calls of this process keep its threads busy. They may be waiting for "
    "Redis to answer"
)
_FOR_BLOCKING = ThreadPool(32)


def not_begun() -> Timeout:
    return Timeout(f"this call has not begun within its timeout: {_BUSY}")


class _Shared:
    """The lines of equal calls that wait, and the lock on those and on each call's progress."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.lines: dict[Hashable, dict[AwaitedCall, None]] = {}


_shared = PerProcess(_Shared)


class AwaitedCall(Runnable, Cancellation):
    """Runs `work` on a thread, then `then`. It parks while it waits, and can be cancelled."""

    is_awaited = True

    def __init__(
        self, work: Callable[[], Any], then: Callable[["AwaitedCall"], object], task: Any = None
    ) -> None:
        Runnable.__init__(self)
        Cancellation.__init__(self, task)
        self.result: Any = None
        self.finished: Operation | None = None
        """It has the undo steps of the work, in case nobody takes the result."""
        self.error: BaseException | None = None
        self._to_run: list[Any] = [then, work]
        self._line: Hashable = None
        self._on_gpu = gpu.like_this_thread()
        self._is_blocking = False

    def withdraw(self) -> bool:
        """Returns whether it had not begun, and now never will."""
        with _shared.here.lock:
            if has_not_begun := len(self._to_run) == 2:
                self._to_run.clear()
        return has_not_begun

    def run(self) -> None:
        with _shared.here.lock:
            if not self._to_run:
                return
            work = self._to_run.pop()
        cancellation.set(self)
        try:
            self._on_gpu.__enter__()
            try:
                self.result, self.finished = _with_its_operation(work)
            finally:
                self._on_gpu.__exit__(None, None, None)
        except BaseException as error:
            self.error = error
        cancellation.set(None)
        self._stand_in(None)
        self._to_run.pop()(self)

    def request(self) -> None:
        self.requested = True
        self.wake()
        if self.signal is not None and (self._is_blocking or self.stack is None):
            self.signal.ring()

    def wait(self, signal: Signal, seen: int, deadline: float, line: Hashable) -> None:
        if not self.can_park() or any(is_held() for is_held in self.holds):
            self._is_blocking = True
            return super().wait(signal, seen, deadline, line)
        self._stand_in(None if line is None else (signal, line))
        # The GPU and the stream are the thread's, and other calls will choose their own.
        again = gpu.like_this_thread()
        self._on_gpu.__exit__(None, None, None)
        left = max(0, deadline - time.monotonic())
        if self.is_first_in_line():
            signal.wait(seen, min(signal.poll_seconds, left), self)
        else:
            self.sleep(min(_POLLS_IN_LINE * signal.poll_seconds, left))
        self._on_gpu = again
        again.__enter__()

    def is_first_in_line(self) -> bool:
        if self._line is None:
            return True
        with _shared.here.lock:
            return next(iter(_shared.here.lines[self._line])) is self

    def _stand_in(self, line: Hashable) -> None:
        if line == self._line:
            return
        with _shared.here.lock:
            if self._line is not None:
                was_first, others = self.is_first_in_line(), _shared.here.lines[self._line]
                del others[self]
                if not others:
                    del _shared.here.lines[self._line]
                elif was_first:
                    next(iter(others)).wake()
            self._line = line
            if line is not None:
                _shared.here.lines.setdefault(line, {})[self] = None

    def take_outcome(self) -> Any:
        """The call may be referred to for a while yet, and must not keep these alive."""
        result, error = self.result, self.error
        self.result = self.error = self.task = self.signal = self.finished = None
        self.holds = []
        try:
            if error is not None:
                raise error
            return result
        finally:
            del error


@operation
def _with_its_operation(work: Callable[[], Any]) -> tuple[Any, Operation]:
    this = pass_result_on()
    return work(), this


def in_background(submit: Submit, work: Callable[[], Any]) -> "concurrent.futures.Future[Any]":
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def then(call: AwaitedCall) -> None:
        try:
            future.set_result(call.take_outcome())
        except BaseException as error:
            future.set_exception(error)

    submit(AwaitedCall(work, then))
    return future


class _Awaited:
    """What a task and its call share, once the task may want to give the call up."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.ended: asyncio.Future[None] = loop.create_future()
        self.timer: asyncio.TimerHandle | None = None
        self.loop_state = state_of(loop)
        self._has_ended = False
        self._afterwards: Callable[[], object] | None = None

    def note_end(self, call: AwaitedCall) -> None:
        with _shared.here.lock:
            self._has_ended = True
        if self._afterwards is None:
            self.loop_state.tell(self.ended)
        else:
            self._afterwards()

    def after_the_end(self, action: Callable[[], object]) -> None:
        with _shared.here.lock:
            if not self._has_ended:
                self._afterwards = action
                return
        action()

    def check_overdue(self, call: AwaitedCall) -> None:
        """A call watches its own timeout, but not while other calls keep it from running."""
        now = time.monotonic()
        error: TransportError | None = None
        busy_since = call.thread and call.parked_until and call.thread.busy_since
        if self.ended.done():
            return
        if call.withdraw():
            error = not_begun()
        elif busy_since and now - busy_since > OVERDUE_SECONDS - POLL_SECONDS:
            error = Unavailable(
                f"this call cannot go on, and a write may have been stored: {_BUSY}"
            )
        if error is None:
            loop = self.ended.get_loop()
            self.timer = loop.call_later(POLL_SECONDS, self.check_overdue, call)
        else:
            self.ended.set_exception(error)


def is_time(timeout: Any) -> bool:
    """Anything else is for the call itself to judge."""
    return type(timeout) in (int, float) and 0 <= timeout < 1e8


async def awaited(
    submit: Submit,
    work: Callable[[], Any],
    timeout: Any = None,
    discard: Callable[[Any], object] = lambda result: None,
) -> Any:
    """The result of `work`. If its task or loop ends first, the work is undone, as by an
    interrupt just before it returns. `discard` then gets the result."""
    loop = asyncio.get_running_loop()
    state = _Awaited(loop)
    call = AwaitedCall(work, state.note_end, asyncio.current_task())
    if is_time(timeout):
        delay = timeout + OVERDUE_SECONDS
        state.timer = loop.call_later(delay, state.check_overdue, call)

    def give_up(then: Callable[[AwaitedCall], object] = lambda _: None) -> None:
        def undo() -> None:
            if call.finished is not None:
                with contextlib.suppress(TransportError, Closed):  # its lease ends anyway
                    call.finished.undo()
                    discard(call.take_outcome())

        call.request()
        state.after_the_end(lambda: submit(AwaitedCall(undo, then)))

    state.loop_state.on_close(loop, state, give_up)
    state.loop_state.start(loop, functools.partial(submit, call))
    try:
        await state.ended
    except (asyncio.CancelledError, Unavailable) as error:
        state.loop_state.dismiss(state)
        given_back = loop.create_future()
        give_up(lambda _: state.loop_state.tell(given_back))
        if isinstance(error, asyncio.CancelledError):
            await asyncio.wait([given_back], timeout=GIVING_BACK_SECONDS)
        raise
    except GeneratorExit:  # its coroutine has been closed or collected
        if state.loop_state.dismiss(state):
            give_up()
        raise
    finally:
        state.loop_state.dismiss(state)
        if state.timer is not None:
            state.timer.cancel()
    return call.take_outcome()


async def on_thread(work: Callable[[], T], discard: Callable[[T], object] = lambda _: None) -> T:
    """The result of `work`, which runs to its end. If the task is cancelled, `discard` gets it.

    It is for code that makes several calls of the library, or none, as an adapter's methods do.
    Unlike a single awaited call, `work` is never parked, since it may hold locks of its own. Nor
    is it cut short or undone, since it may have kept what its calls have returned.
    """
    context = contextvars.copy_context()  # the task's, in which there is no awaited call to park

    def run() -> T:
        operations.current.operation = None  # or that would keep the undo steps of each call
        return context.run(work)

    return cast(T, await awaited(_FOR_BLOCKING.submit, run, discard=discard))
