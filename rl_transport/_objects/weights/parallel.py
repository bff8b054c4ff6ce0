"""Work on several cores, for tasks that spend their time outside the GIL."""

import contextvars
import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import Any, TypeVar

from rl_transport._base.cores import usable_cores
from rl_transport._base.interrupts import (
    Wakeup,
    start_thread,
    unless_interrupt,
    when_collected,
)
from rl_transport._base.operations import in_time_of_this_call
from rl_transport._values.codec import gpu

T = TypeVar("T")

_THREADS = max(2, min(4, usable_cores()))
_IDLE_SECONDS = 0.2
_STOP = object()


def in_parallel(
    work: Callable[[T], object], tasks: Iterable[T], meanwhile: Callable[[], object] = lambda: None
) -> None:
    """Run `work` on threads. The caller's thread makes the tasks, only as fast as they are done.

    It also calls `meanwhile` several times a second. The first error is raised once all running
    tasks have ended. An interrupt does not wait for them, so each must clean up after itself.
    The pools of the standard library are not used, since an interrupt can leave them locked.
    """
    pool = _ThreadPool(work)
    errors: list[BaseException] = []
    try:
        try:
            for task in tasks:
                if errors := pool.wait_until(_THREADS, meanwhile):
                    break
                pool.submit(task)
        except unless_interrupt(Exception) as error:
            errors = [error]
        errors += pool.wait_until(0, meanwhile)
    finally:
        pool.shut_down()
    if errors:
        del errors[1:]
        raise errors.pop()  # A list that kept the error would be part of a cycle with its frames.


class _ThreadPool:
    """The threads of one `in_parallel`. They last for all its tasks, since a short-lived thread
    stays on the core of the one that started it."""

    def __init__(self, work: Callable[[Any], object]) -> None:
        self._tasks: SimpleQueue[Any] = SimpleQueue()
        self._ended: SimpleQueue[BaseException | None] = SimpleQueue()
        self._wakeup = Wakeup()
        self._serve = functools.partial(
            _serve, in_time_of_this_call(work), self._tasks, self._ended, self._wakeup
        )
        self._threads = self._unfinished = 0
        # An interrupt may come just before `shut_down`.
        when_collected(self, functools.partial(self._tasks.put, _STOP))

    def submit(self, task: Any) -> None:
        self._tasks.put(task)
        self._unfinished += 1
        if self._threads < min(_THREADS, self._unfinished):
            self._threads += 1
            context = contextvars.copy_context()
            start_thread(
                "pieces", functools.partial(context.run, self._serve, gpu.like_this_thread())
            )

    def wait_until(self, most: int, meanwhile: Callable[[], object]) -> list[BaseException]:
        """Returns the errors of the tasks that have ended, once at most so many have not."""
        errors = []
        while self._unfinished > most:
            meanwhile()
            if self._ended.empty():
                self._wakeup.sleep(_IDLE_SECONDS)
            else:
                error = self._ended.get()
                self._unfinished -= 1
                errors += [error] if error else []
        return errors

    def shut_down(self) -> None:
        self._tasks.put(_STOP)


def _serve(
    work: Callable[[Any], object],
    tasks: SimpleQueue[Any],
    ended: SimpleQueue[BaseException | None],
    caller: Wakeup,
    like_the_caller: AbstractContextManager[None],
) -> None:
    with like_the_caller:
        while (task := tasks.get()) is not _STOP:
            try:
                work(task)
            except BaseException as error:
                ended.put(error)
            else:
                ended.put(None)
            del task
            caller.wake()
    tasks.put(_STOP)  # for the next thread
