"""Awaiting code that makes several calls of the library, or none, as an adapter's methods do."""

import contextvars
from collections.abc import Callable
from typing import TypeVar, cast

from rl_transport._awaiting.calls import awaited
from rl_transport._awaiting.threads import ThreadPool
from rl_transport._base import operations

T = TypeVar("T")

_THREADS = ThreadPool(32)


async def on_thread(work: Callable[[], T], discard: Callable[[T], object] = lambda _: None) -> T:
    """The result of `work`, which runs to its end. If the task is cancelled, `discard` gets it.

    Unlike a single awaited call, `work` is never parked, since it may hold locks of its own. Nor
    is it cut short or undone, since it may have kept what its calls have returned.
    """
    context = contextvars.copy_context()  # the task's, in which there is no awaited call to park

    def run() -> T:
        operations.current.operation = None  # or that would keep the undo steps of each call
        return context.run(work)

    return cast(T, await awaited(_THREADS.submit, run, discard=discard))
