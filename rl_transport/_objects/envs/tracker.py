"""What a pool has asked of its environments, and what has come of it."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from operator import countOf
from typing import Any, NamedTuple

from rl_transport._base.errors import TransportError, WorkerFailed
from rl_transport._base.operations import on_failure
from rl_transport._base.text import listing, printable
from rl_transport._objects.envs.calling import Order
from rl_transport._objects.envs.messages import Ids


class Failure(NamedTuple):
    """Why an environment has given no result."""

    note: str
    lost: bool = False
    """Whether the server has gone."""


def worker_failed(title: str, failures: Mapping[int, Failure]) -> WorkerFailed:
    by_note = defaultdict(list)
    for number in sorted(failures):
        by_note[failures[number].note].append(number)
    error = WorkerFailed(
        "\n".join(
            f"environment {listing(numbers)} of {title} failed: {printable(note)}"
            for note, numbers in itertools.islice(by_note.items(), 8)
        )
    )
    error.ids = sorted(failures)
    error.lost = [number for number in error.ids if failures[number].lost]
    return error


class Tracker:
    """The state of each environment. The results stay with their orders until they are handed out.

    An interrupt may end any method midway, so each of them is safe to repeat.
    """

    def __init__(self) -> None:
        self.running: set[int] = set()
        """Environments that have been reset, and have not been reported as failed since."""
        self.latest: dict[int, Order] = {}
        """For each environment, the order with its last step or reset. No other result counts."""
        self.due: set[int] = set()
        self.ready: dict[int, Order] = {}
        """Those whose results have arrived, in the order of their arrival."""
        self.failures: dict[int, Failure] = {}
        self.unplaced: dict[int, Any] = {}
        """The keywords of the resets that wait for a server. They count as due."""

    def check_steps(self, ids: Ids) -> None:
        if not self.running.issuperset(ids):
            number = min(set(ids) - self.running)
            raise ValueError(f"environment {number} is new or has failed; reset() it first")
        for unread in self.due, self.ready.keys():
            if unread and not unread.isdisjoint(ids):
                number = next(number for number in ids if number in unread)
                raise ValueError(f"receive() the last reply of environment {number} first")

    def posted(self, order: Order) -> None:
        """It is about to be posted. The results of earlier orders are no longer wanted."""
        self.latest.update(dict.fromkeys(order.ids, order))
        self.due.update(order.ids)
        for number in order.resets:
            self._start_afresh(number)
            self.unplaced.pop(number, None)

    def hold(self, resets: Mapping[int, Any]) -> None:
        """These wait for a server."""
        for number, keywords in resets.items():
            self.unplaced[number] = keywords
            self.due.add(number)
            self._start_afresh(number)
            self.latest.pop(number, None)

    def _start_afresh(self, number: int) -> None:
        self.ready.pop(number, None)
        self.failures.pop(number, None)
        self.running.add(number)

    def answered(self, order: Order) -> None:
        ids, latest = order.answered, self.latest
        if countOf(map(latest.get, ids), order) < len(ids):
            ids = [number for number in ids if latest.get(number) is order]
        self.ready.update(dict.fromkeys(ids, order))
        self.due.difference_update(ids)

    def is_wanted(self, order: Order, number: int) -> bool:
        if (question := order.question) is not None:
            return question.is_wanted and number not in question.outcomes
        return number in self.due and self.latest.get(number) is order

    def failed(self, order: Order, number: int, failure: Failure) -> None:
        if not self.is_wanted(order, number):
            return
        if order.question is not None:
            order.question.outcomes[number] = failure
        else:
            self.failures[number] = failure
            self.due.discard(number)

    def departed(self, notes: Mapping[int, str], served: Mapping[int, str]) -> None:
        """These environments have lost their servers. `served` has those that have one now."""
        for number, note in notes.items():
            if number in self.running or number not in served:
                self.failures.setdefault(number, Failure(note, lost=True))
            if number in self.unplaced and number not in served:
                self.due.discard(number)
                del self.unplaced[number]

    def take_failures(self, ids: Iterable[int]) -> dict[int, Failure]:
        taken = {n: self.failures[n] for n in list(ids) if n in self.failures}
        on_failure(self, functools.partial(self.failures.update, taken), unless=TransportError)
        self.running.difference_update(taken)
        for number in taken:
            del self.failures[number]
        return taken

    def take_back(self, taken: Mapping[int, Order]) -> None:
        """For results that have not reached the caller."""
        current = {n: order for n, order in taken.items() if self.latest.get(n) is order}
        self.ready = current | self.ready
