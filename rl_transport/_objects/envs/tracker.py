"""What a pool has asked of its environments, and what has come of it."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rl_transport._base.errors import TransportError, WorkerFailed
from rl_transport._base.operations import on_failure
from rl_transport._base.text import listing, printable
from rl_transport._objects.envs.messages import CALL, RESET, STEP, Request

_NOTHING: tuple[str, list[Request]] = "", []


@dataclass(slots=True, eq=False)
class Step:
    """What environment `id` returned. After a reset, the reward is 0 and `is_reset` is true."""

    id: int
    observation: Any
    reward: Any
    terminated: bool
    truncated: bool
    info: Any
    is_reset: bool = False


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


class RequestTracker:
    """Matches replies to requests, and keeps the outcomes until the pool hands them out.

    An interrupt may end any method midway, so each of them is safe to repeat.
    """

    def __init__(self) -> None:
        self.running: set[int] = set()
        """Environments that have been reset, and have not been reported as failed since."""
        self.due: dict[int, Request] = {}
        """For each environment, the one step or reset whose reply is still wanted."""
        self.steps: dict[int, Step] = {}
        self.failures: dict[int, Failure] = {}
        self.calls: dict[Request, tuple[Any, ...] | Failure | None] = {}
        """The calls that somebody waits for, and their outcomes."""
        self._posted: dict[bytes, tuple[str, list[Request]]] = {}

    def posted(self, ticket: bytes, server: str, requests: list[Request]) -> None:
        """These are about to be posted. Replies to earlier requests are no longer wanted."""
        self._posted[ticket] = server, requests
        for request in requests:
            if request.kind != CALL:
                self.steps.pop(request.id, None)
                self.failures.pop(request.id, None)
                self.running.add(request.id)
                self.due[request.id] = request

    def withdraw(self, ticket: bytes, *, is_unsent: bool) -> None:
        """Posting has failed. Unless nothing can have been sent, the environments need a reset."""
        for request in self._posted.get(ticket, _NOTHING)[1]:
            if self.due.get(request.id) is request:
                if request.kind != STEP or not is_unsent:
                    self.running.discard(request.id)
                del self.due[request.id]
        self._posted.pop(ticket, None)

    def answered(
        self, ticket: bytes, results: Sequence[tuple[Any, ...]], failures: Mapping[int, str]
    ) -> None:
        rows = iter(results)
        for request in self._posted.get(ticket, _NOTHING)[1]:
            note = failures.get(request.id)
            self._note_outcome(request, next(rows) if note is None else Failure(note))
        self._posted.pop(ticket, None)

    def unreadable(self, ticket: bytes, note: str) -> None:
        for request in self._posted.get(ticket, _NOTHING)[1]:
            self._note_outcome(request, Failure(note))
        self._posted.pop(ticket, None)

    def departed(
        self,
        notes: Mapping[int, str],
        seats: Mapping[int, str],
        ask_again: Callable[[Request], None],
    ) -> None:
        """These environments have lost their servers. Resets and calls go to any new server."""
        for number, note in notes.items():
            if number in self.running or number not in seats:
                self.failures.setdefault(number, Failure(note, lost=True))
        for ticket, (server, requests) in list(self._posted.items()):
            if requests[0].id in notes and seats.get(requests[0].id) != server:
                for request in filter(self._is_wanted, requests):
                    if request.kind != STEP and request.id in seats:
                        ask_again(request)
                    else:
                        note = notes.get(request.id, notes[requests[0].id])
                        self._note_outcome(request, Failure(note, lost=True))
                del self._posted[ticket]

    def take_failures(self, ids: Iterable[int]) -> dict[int, Failure]:
        taken = {n: self.failures[n] for n in list(ids) if n in self.failures}
        on_failure(self, functools.partial(self.failures.update, taken), unless=TransportError)
        self.running.difference_update(taken)
        for number in taken:
            del self.failures[number]
        return taken

    def _is_wanted(self, request: Request) -> bool:
        return self.due.get(request.id) is request or request in self.calls

    def _note_outcome(self, request: Request, outcome: tuple[Any, ...] | Failure) -> None:
        number = request.id
        if self.due.get(number) is request:
            if isinstance(outcome, Failure):
                self.failures[number] = outcome
            else:
                self.steps[number] = Step(number, *outcome, request.kind == RESET)  # type: ignore[call-arg]
            del self.due[number]
        elif request in self.calls:
            self.calls[request] = outcome
