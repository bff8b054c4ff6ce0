"""Work on several cores, for tasks that spend their time outside the GIL."""

import contextvars
import functools
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from queue import Empty, SimpleQueue
from typing import TypeVar

from rl_transport._codec import gpu
from rl_transport._interrupts import is_interrupt, start_thread

T = TypeVar("T")

_THREADS = max(2, min(4, os.cpu_count() or 2))
_IDLE_SECONDS = 0.2


def in_parallel(
    work: Callable[[T], object], tasks: Iterable[T], meanwhile: Callable[[], object] = lambda: None
) -> None:
    """Run `work` on threads. The caller's thread makes the tasks, only as fast as they are done.

    It also calls `meanwhile` several times a second. The first error is raised once all running
    tasks have ended. An interrupt does not wait for them, so each must clean up after itself.
    The pools of the standard library are not used, since an interrupt can leave them locked.
    """
    ended: SimpleQueue[BaseException | None] = SimpleQueue()
    errors: list[BaseException] = []
    running = 0

    def run(task: T, like_the_caller: AbstractContextManager[None]) -> None:
        try:
            with like_the_caller:
                work(task)
        except BaseException as error:
            ended.put(error)
        else:
            ended.put(None)

    def wait_until(most_running: int) -> None:
        nonlocal running
        while running > most_running:
            meanwhile()
            try:
                error = ended.get(timeout=_IDLE_SECONDS)
            except Empty:
                continue
            running -= 1
            errors.extend([error] if error else [])

    try:
        for task in tasks:
            wait_until(_THREADS - 1)
            if errors:
                break
            job = functools.partial(run, task, gpu.like_this_thread())
            start_thread("pieces", functools.partial(contextvars.copy_context().run, job))
            running += 1
    except Exception as error:
        if is_interrupt(error):
            raise
        errors.insert(0, error)
    wait_until(0)
    if errors:
        del errors[1:]
        raise errors.pop()  # A list that kept the error would be part of a cycle with its frames.
