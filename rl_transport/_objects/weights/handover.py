"""Having the event loop of an awaited read fill the target itself.

Tasks take turns on their loop, so they use a model without a lock. Were it filled from another
thread, a forward pass could run through layers of two versions.
"""

import contextlib
import contextvars
import math
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from rl_transport._base.operations import operation
from rl_transport._run.waiting import Cancellation, Cancelled, Signal, cancellation, sleep_on

T = TypeVar("T")


class _Job:
    """Work that waits to be run on the thread of the caller's event loop."""

    def __init__(self, work: Callable[[], Any], call: Cancellation) -> None:
        self.thread = call.calling_thread
        self.ended = Signal()
        self.outcome: list[tuple[Any, BaseException | None]] = []
        self.work: Callable[[], Any] | None = work
        self._call = call

    def run(self) -> None:
        """Only on `thread`. Ctrl-C is left to the loop, after which this may be run again."""
        if (work := self.work) is None:
            return
        try:
            if self._call.requested:
                raise Cancelled
            self.outcome.append((operation(work)(), None))
        except (Exception, Cancelled) as error:
            self.outcome.append((None, error))
        self.work = None
        self.ended.ring()


class Handover:
    """Passes a handle's fills to the caller's thread. Reads take turns, so at most one waits."""

    def __init__(self) -> None:
        self._job: _Job | None = None

    def in_callers_thread(self, work: Callable[[], T]) -> T:
        """The result of `work`. For an awaited call, it runs on the loop, between its tasks."""
        call = cancellation.get()
        if call is None or not call.is_awaited or call.task is None:
            return work()
        loop, job = call.task.get_loop(), _Job(work, call)
        self._job = job
        try:
            # This wait has no timeout, since the caller could not be told of one without its loop.
            is_first = True
            while not job.outcome:
                if loop.is_closed():
                    raise Cancelled
                if is_first or loop.is_running():
                    with contextlib.suppress(RuntimeError):  # the loop has just been closed
                        loop.call_soon_threadsafe(job.run, context=contextvars.Context())
                is_first = False
                sleep_on(job.ended, 0, math.inf)
        finally:
            self._job = job.work = None
        result, error = job.outcome.pop()
        try:
            if error is not None:
                raise error
            return result  # type: ignore[no-any-return]
        finally:
            del error  # or this frame and the error would keep each other, and the weights, alive

    def stand_in_for_loop(self) -> None:
        """A synchronous read on the loop's thread keeps the loop from running, so it must help."""
        if (job := self._job) is not None and job.thread == threading.get_ident():
            job.run()
