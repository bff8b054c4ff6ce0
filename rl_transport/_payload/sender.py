"""Writes that return before the server has them: their background sender, and their failures."""

import contextlib
import functools
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from rl_transport._base.errors import Closed, Finished, Timeout, TransportError
from rl_transport._base.fork import reset_in_children
from rl_transport._base.interrupts import Wakeup, start_thread
from rl_transport._base.operations import on_failure
from rl_transport._base.text import listing, log
from rl_transport._run.client import Part
from rl_transport._run.waiting import Cancellation, Cancelled, Signal, caller, cancellation, rounds

T = TypeVar("T")

_IDLE_SECONDS = 2.0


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
        # Writes that come after the end are no fault, and their authors hear of them anyway.
        say = log.info if isinstance(cause, Finished) else log.warning
        say("%s", text if self._title in text else f"{self._title}: {text}")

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


class Sender(Part, ABC, Generic[T]):
    """Keeps one process's unconfirmed writes in order, while a thread sends them in batches.

    A write waits, is taken into a batch, and is finished once it is confirmed or given up. A
    subclass says how many may be unconfirmed, what makes a batch, and how a batch is sent.
    """

    _handle_name = "the handle"
    _linger_seconds = 0.0
    """How long writes wait for others to share their batch, unless somebody calls `hurry`."""

    def __init__(self, losses: Losses) -> None:
        self._losses = losses
        self._lock = threading.Lock()
        self._waiting: list[T] = []
        self._sending: list[T] = []
        self._added = self._hurried = self._finished = 0
        """Running counts of writes."""
        self._added_size = self._taken_size = self._finished_size = 0
        """Running totals of their sizes, in the subclass's unit."""
        self._work, self._progress = Wakeup(), Signal()
        self._stop = Cancellation()
        self._thread: object | None = None

    @abstractmethod
    def _choose_batch(self) -> tuple[list[T], int]:
        """The writes at the front of `_waiting` that are to be sent together, and their size."""

    @abstractmethod
    def _note_lost(self, cause: BaseException, writes: list[T]) -> None:
        """Tell `_losses` that all the unfinished writes, which are these, are given up."""

    @abstractmethod
    def _describe(self, elapsed: str) -> str:
        """What is still unconfirmed, for a caller that has waited so long."""

    def _enqueue(self, write: T, size: int, send: Callable[[list[T]], None]) -> None:
        """Needs the lock. Only the thread keeps `send`, and so the handle, alive.

        If `send` raises, all that waits is given up too, so that no write overtakes a missing one.
        """
        # The thread is started or woken first, and waits for the lock. An interrupt then either
        # leaves the write out or finds it added, since the last three lines call no Python code.
        if self._thread is None:
            token = object()
            start_thread("sender", lambda: self._run(token, send))
            self._thread = token
        elif self._finished == self._added and not self._linger_seconds:
            self._work.wake()
        self._added += 1
        self._added_size += size
        self._waiting.append(write)

    @property
    def waiting_size(self) -> int:
        """Of the writes that are in no batch yet."""
        return self._added_size - self._taken_size

    def hurry(self) -> None:
        """Have what is waiting sent without lingering."""
        self._hurried = self._added
        self._work.wake()

    def await_sender(self) -> None:
        """Wait until all that was added before the call is finished."""
        target = self._added
        if self._finished < target:
            self.hurry()
            for _ in rounds(self._progress, self._describe):
                if self._finished >= target or self._stop.requested:
                    break

    def check(self) -> None:
        """Raises if the caller has lost writes, or if the sender has been stopped."""
        if self._losses.untold:
            self._losses.report(of_all=False)
        if self._stop.requested:
            raise Closed(f"{self._handle_name} is closed")

    def await_writes(self) -> None:
        with contextlib.suppress(Timeout):  # `wind_down` says what is still unconfirmed
            self.await_sender()

    def wind_down(self, has_failed: bool) -> None:
        """What is not confirmed in time, or before an interrupt, counts as lost."""
        try:
            self.await_sender()
        except BaseException as error:
            self.abandon(error)
            if not isinstance(error, Timeout):
                raise
        self.abandon()
        self._losses.report(of_all=True)

    def abandon(self, cause: BaseException | None = None) -> None:
        with self._lock:
            self._stop.request()
            self._work.wake()
            self._give_up(cause or Closed("the handle was closed"))
        self._progress.ring()

    def _give_up(self, cause: BaseException) -> None:
        """Needs the lock."""
        self._note_lost(cause, self._sending + self._waiting)
        self._sending, self._waiting, self._finished = [], [], self._added
        self._finished_size = self._taken_size = self._added_size

    def _run(self, token: object, send: Callable[[list[T]], None]) -> None:
        with self._lock:
            if self._thread is not token:  # the call that started this thread was interrupted
                return
        cancellation.set(self._stop)
        while self._await_work():
            self._send_batch(send)
            self._progress.ring()
        self._progress.ring()

    def _await_work(self) -> bool:
        """False when the thread should end. An idle thread would keep its handle alive."""
        started = time.monotonic()
        while True:
            waited = time.monotonic() - started
            with self._lock:
                if self._stop.requested or (waited >= _IDLE_SECONDS and not self._waiting):
                    self._thread = None
                    return False
                is_due = waited >= self._linger_seconds or self._hurried > self._finished
                if self._waiting and is_due:
                    return True
            self._work.sleep(self._linger_seconds or _IDLE_SECONDS - waited)

    def _send_batch(self, send: Callable[[list[T]], None]) -> None:
        batch, size = self._choose_batch()  # outside the lock, so that callers can go on adding
        with self._lock:
            if self._stop.requested:
                return
            del self._waiting[: len(batch)]
            self._sending = batch
            self._taken_size += size
        try:
            send(batch)
        except (Exception, Cancelled) as error:
            with self._lock:
                self._give_up(error)
        with self._lock:
            self._finished += len(self._sending)  # none if they have been given up
            self._sending, self._finished_size = [], self._taken_size
