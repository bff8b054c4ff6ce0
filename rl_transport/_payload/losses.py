"""Unconfirmed writes that have failed, and who has yet to be told."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rl_transport._base.errors import TransportError
from rl_transport._base.fork import reset_in_children
from rl_transport._base.operations import on_failure
from rl_transport._base.text import listing, log
from rl_transport._run.waiting import caller


@dataclass(eq=False)
class _Loss:
    """Writes that have failed together."""

    cause: BaseException
    numbers: list[int]
    authors: set[Any]
    """The threads or tasks that made these writes."""
    told: set[Any] = field(default_factory=set)

    @property
    def has_author_to_tell(self) -> bool:
        return any(
            author.is_alive() if isinstance(author, threading.Thread) else not author.done()
            for author in self.authors - self.told
        )


class Losses:
    """The failures of a handle's unconfirmed writes, kept until they have been raised.

    Each author of a lost write is told once, by its next write, `flush` or `close`.
    Until all of them have been, any other caller's `flush` or `close` raises too, once. Another
    caller's write raises only if no author is left to tell.
    """

    def __init__(self, noun: str, title: str, keep_alive: Callable[[bool], None]) -> None:
        self.untold: list[_Loss] = []
        self.noun = noun
        self._title = title
        self._keep_alive = keep_alive
        self._lock = threading.RLock()
        reset_in_children(self)

    def _after_fork(self) -> None:
        self.untold, self._lock = [], threading.RLock()

    def note(self, cause: BaseException, numbers: list[int], authors: set[Any]) -> None:
        loss = _Loss(cause, numbers, authors)
        with self._lock:
            self._keep_alive(True)
            self.untold = [*self.untold, loss]
        # The program may not call this handle again for days.
        text = str(self._error([loss]))
        log.warning("%s", text if self._title in text else f"{self._title}: {text}")

    def report(self, *, of_all: bool) -> None:
        """Raise for what the caller must hear of."""
        me = caller()
        with self._lock:
            due = [
                loss
                for loss in self.untold
                if me not in loss.told
                and (of_all or me in loss.authors or not loss.has_author_to_tell)
            ]
            on_failure(object(), functools.partial(self._untell, due, me), unless=TransportError)
            for loss in due:
                loss.told.add(me)
            self.untold = [loss for loss in self.untold if not loss.told or loss.has_author_to_tell]
            self._keep_alive(bool(self.untold))
        if due:
            raise self._error(due) from due[0].cause

    def _untell(self, losses: list[_Loss], me: Any) -> None:
        with self._lock:
            for loss in losses:
                loss.told.discard(me)
            self.untold = list(dict.fromkeys([*losses, *self.untold]))
            self._keep_alive(bool(self.untold))

    def _error(self, losses: list[_Loss]) -> TransportError:
        cause, numbers = losses[0].cause, [number for loss in losses for number in loss.numbers]
        kind = type(cause) if isinstance(cause, TransportError) else TransportError
        which = f". Unconfirmed {self.noun}, by number: {listing(numbers)}" if numbers else ""
        error = kind(f"{str(cause) or repr(cause)}{which}")
        error.unconfirmed = numbers
        return error
