"""What failed operations still have to tell the server."""

import functools
import time
from collections import deque
from collections.abc import Callable

from rl_transport._base import operations
from rl_transport._base.errors import Closed, Fenced, TransportError, Unavailable
from rl_transport._base.interrupts import is_interrupt, when_collected
from rl_transport._base.operations import Operation, Step, current
from rl_transport._base.text import log
from rl_transport._run.waiting import Mutex


class Cleanup:
    """One process's failed operations in one run, oldest first.

    The thread that failed tries their steps at once. If the server is away, the upkeep thread tries
    again, and no handle starts anything new until they are done.
    """

    def __init__(self, wake_upkeep: Step, is_run_lost: Callable[[], bool]) -> None:
        self.pending: deque[Operation] = deque()
        self._wake_upkeep = wake_upkeep
        self._is_run_lost = is_run_lost
        self._lock = Mutex()

    def on_failure(self, key: object, step: Step) -> None:
        """Run `step` if the present operation ends with any exception.

        The latest step runs first. A step replaces an earlier one with the same key.
        """
        if (this := current.operation) is not None:
            this.cleaner = self
            this.steps.pop(key, None)
            this.steps[key] = step

    def withdraw(self, key: object) -> None:
        if (this := current.operation) is not None:
            this.steps.pop(key, None)

    def add(self, step: Step) -> None:
        """Run `step` soon, however the present operation ends."""
        self.pending.append(_operation_of(step))
        self._wake_upkeep()

    def when_collected(self, owner: object, step: Step) -> object:
        """Run `step` once `owner` has been collected. Returns a key for `forget_watch`."""
        queue_it = functools.partial(self.pending.append, _operation_of(step))
        return when_collected(owner, queue_it, self._wake_upkeep)

    def take_over(self, failed: Operation) -> None:
        self.pending.append(failed)
        try:
            self.finish(time.monotonic())  # one try, since the caller is waiting for its error
        except Unavailable:
            self._wake_upkeep()

    def finish(self, deadline: float) -> None:
        """Run all pending steps. Raises `Unavailable`, and keeps them, if the server is away."""
        if self.pending and not operations.is_cleaning_up():
            self._finish(min(deadline, operations.deadline()))

    @operations.operation
    def _finish(self, deadline: float) -> None:
        this = current.operation
        assert this is not None
        with self._lock.take(deadline):
            try:
                while self.pending:
                    failed = current.operation = self.pending[0]
                    failed.has_failed, failed.deadline = True, deadline
                    failed.local_steps = this.local_steps
                    while failed.steps:
                        key = next(reversed(failed.steps))
                        self._run(failed.steps[key])
                        failed.steps.pop(key, None)
                    self.pending.popleft()
            finally:
                current.operation = this

    def _run(self, step: Step) -> None:
        try:
            step()
        except Unavailable:
            if not self._is_run_lost():
                raise
        except (TransportError, Fenced, Closed):
            pass  # what the step was about has ended in the meantime
        except Exception as error:
            if is_interrupt(error):
                raise
            log.exception("cleaning up after a failed call has failed")


def _operation_of(step: Step) -> Operation:
    operation = Operation()
    operation.steps[step] = step
    return operation
