"""Work that outlives the call which has caused it."""

import contextlib
import functools
import math
import time
from collections import deque
from collections.abc import Callable

from rl_transport._base import operations
from rl_transport._base.errors import Closed, Fenced, TransportError, Unavailable
from rl_transport._base.interrupts import Wakeup, pop_first, unless_interrupt, when_collected
from rl_transport._base.operations import Operation, Step, operation
from rl_transport._base.text import log
from rl_transport._run.waiting import Mutex


class Upkeep:
    """What one process still has to do in one run. It is tried until the server has answered.

    Some of it is *urgent*: the undo steps of failed calls, and the like. No handle reads or writes
    before that is done, so a read cannot overtake the release of an earlier batch, and any
    thread may do it. The rest is left to the membership's upkeep thread.
    """

    def __init__(self, is_run_lost: Callable[[], bool]) -> None:
        self.urgent: deque[Operation] = deque()
        """Oldest first. Each has the steps that are left of it."""
        self.wakeup = Wakeup()
        """The upkeep thread sleeps on this."""
        self._chores: deque[Step] = deque()
        self._is_run_lost = is_run_lost
        self._lock = Mutex()

    def defer(self, step: Step, *, is_urgent: bool = False) -> None:
        """Run `step` soon, however the present operation ends."""
        self._enqueuer(step, is_urgent)()
        self.wakeup.wake()

    def defer_until_collected(
        self, owner: object, step: Step, *, is_urgent: bool = False
    ) -> object:
        """The same, once `owner` has been collected. Returns a key for `forget_watch`.

        A forked child has an upkeep of its own, so nothing is done there.
        """
        return when_collected(owner, self._enqueuer(step, is_urgent), self.wakeup.wake)

    def do_or_defer(self, step: Step) -> None:
        """Run `step` now or, if the server is away, urgently. Closing makes it needless."""
        with contextlib.suppress(Closed):
            try:
                step()
            except TransportError:
                self.defer(step, is_urgent=True)

    def _enqueuer(self, step: Step, is_urgent: bool) -> Step:
        if not is_urgent:
            return functools.partial(self._chores.append, step)
        holder = Operation()
        holder.server_steps[step] = step
        return functools.partial(self.urgent.append, holder)

    def take_over(self, failed: Operation) -> None:
        self.urgent.append(failed)
        try:
            self.finish_urgent(time.monotonic())  # one try, since the caller waits for its error
        except Unavailable:
            self.wakeup.wake()

    def finish_urgent(self, until: float = math.inf) -> None:
        """Raises `Unavailable`, and keeps what is left, if the server is away."""
        if self.urgent and not operations.is_undoing():
            self._finish_urgent(until)

    @operation
    def _finish_urgent(self, until: float) -> None:
        this = operations.this_operation()
        this.deadline = min(this.deadline, until)
        with self._lock.take():
            try:
                while self.urgent:
                    # A step may itself fail half way. So it runs as a part of its own operation,
                    # which then keeps the undo steps that it adds.
                    failed = operations.current.operation = self.urgent[0]
                    failed.is_undoing, failed.local_steps = True, this.local_steps
                    failed.deadline, failed.wait_deadline = this.deadline, math.inf
                    failed.passes_result_on = False
                    while failed.server_steps:
                        key = next(reversed(failed.server_steps))
                        self._run(failed.server_steps[key])
                        failed.server_steps.pop(key, None)
                    self.urgent.popleft()
            finally:
                operations.current.operation = this

    def do_chores(self) -> None:
        """Stops at the first for which the server is away."""
        for _ in range(len(self._chores)):
            if (chore := pop_first(self._chores)) is None:  # another thread is closing the run
                return
            try:
                self._run(functools.partial(_as_operation, chore))
            except Unavailable:
                self._chores.append(chore)
                return

    def _run(self, step: Step) -> None:
        try:
            step()
        except Unavailable:
            if not self._is_run_lost():
                raise
        except (TransportError, Fenced, Closed):
            pass  # what the step was about has ended in the meantime
        except unless_interrupt(Exception):
            log.exception("the upkeep of a run has failed")


@operation
def _as_operation(step: Step) -> None:
    step()
