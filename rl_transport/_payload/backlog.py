"""Writes with confirm=False: a bounded local backlog, and a thread that sends it in batches."""

import threading
import time
from collections.abc import Callable
from typing import TypeAlias

from rl_transport._base import operations
from rl_transport._base.errors import Closed, Timeout
from rl_transport._base.interrupts import Wakeup, start_thread
from rl_transport._base.operations import limit_time
from rl_transport._base.text import amount
from rl_transport._payload.entry import Entry, front
from rl_transport._payload.losses import Losses
from rl_transport._run.waiting import Cancellation, Cancelled, Signal, caller, cancellation, rounds

MAX_ENTRIES = 4096
MAX_BYTES = 32 * 2**20
_IDLE_SECONDS = 2.0
_STOPPING_SECONDS = 2.0

Send: TypeAlias = Callable[[list[Entry]], None]


class Backlog:
    def __init__(self, noun: str, losses: Losses) -> None:
        self._noun = noun
        self.losses = losses
        self._lock = threading.Lock()
        self._work = Wakeup()
        self._progress = Signal()
        self._stop = Cancellation()
        self._waiting: list[Entry] = []
        self._sending: list[Entry] = []
        self._added = 0
        self._finished = 0
        """How many of those have been confirmed or given up."""
        self._bytes = 0
        self._sender: object | None = None

    def add(self, entry: Entry, timeout: float | None, send: Send) -> None:
        entry.author = caller()
        if self._try_add(entry, send):
            return
        limit_time(timeout)
        for _ in rounds(self._progress, self._describe, line=()):
            if self._try_add(entry, send):
                return

    def _try_add(self, entry: Entry, send: Send) -> bool:
        with self._lock:
            if self.losses.untold or self._stop.requested:
                self.check()
            count = self._added - self._finished
            if count and (count >= MAX_ENTRIES or self._bytes + entry.frame.size > MAX_BYTES):
                return False
            # The sender is called first, and waits for the lock. An interrupt then either leaves
            # the entry out or finds it added, since the last three lines call no Python function.
            if self._sender is None:
                sender = object()
                start_thread("sender", lambda: self._run(sender, send))
                self._sender = sender
            elif not count:
                self._work.wake()
            self._added += 1
            self._bytes += entry.frame.size
            self._waiting.append(entry)
            return True

    @property
    def is_clear(self) -> bool:
        return self._finished == self._added and not (self.losses.untold or self._stop.requested)

    def drain(self) -> None:
        """Wait for all that was added before the call. Raises if the caller has lost writes."""
        self.await_sender()
        self.check()

    def flush(self) -> None:
        """Like `drain`, but raises for anybody's lost writes."""
        self.await_sender()
        self.losses.report(of_all=True)
        self.check()

    def await_sender(self) -> None:
        target = self._added
        if self._finished < target:
            for _ in rounds(self._progress, self._describe):
                if self._finished >= target or self._stop.requested:
                    break

    def check(self) -> None:
        if self.losses.untold:
            self.losses.report(of_all=False)
        if self._stop.requested:
            raise Closed("the handle is closed")

    def close(self) -> None:
        """What is not confirmed in time, or before an interrupt, counts as lost."""
        try:
            self.await_sender()
        except BaseException as error:
            self.stop(error)
            if isinstance(error, Timeout):
                self.losses.report(of_all=True)
            raise
        self.stop()
        self.losses.report(of_all=True)

    def stop(self, cause: BaseException | None = None) -> None:
        with self._lock:
            was_running = not self._stop.requested
            self._stop.request()
            self._work.wake()
            self._give_up(cause or Closed("the handle was closed"))
        self._progress.ring()
        # A write that is under way is given a moment to clean up after itself.
        limit = min(time.monotonic() + _STOPPING_SECONDS, operations.deadline() + 0.25)
        while was_running and (left := limit - time.monotonic()) > 0:
            seen = self._progress.rings
            if self._sender is None:
                break
            self._progress.wait(seen, left)

    def _describe(self, elapsed: str) -> str:
        return (
            f"{self._added - self._finished} {self._noun} ({amount(self._bytes)}) are still "
            f"unconfirmed after {elapsed}: there is no room for them, or the server is away"
        )

    def _give_up(self, cause: BaseException) -> None:
        """All that is left is given up together, so that no entry overtakes a missing one."""
        if lost := [entry for entry in self._sending + self._waiting if not entry.confirmed]:
            self.losses.note(cause, lost)
        self._sending, self._waiting, self._finished, self._bytes = [], [], self._added, 0

    def _run(self, sender: object, send: Send) -> None:
        with self._lock:
            if self._sender is not sender:  # the call that started this thread was interrupted
                return
        cancellation.set(self._stop)
        while batch := self._next_batch():
            size = sum([entry.frame.size for entry in batch])  # before any is compressed
            try:
                send(batch)
            except (Exception, Cancelled) as error:
                with self._lock:
                    self._give_up(error)
            else:
                with self._lock:
                    if self._sending:  # unless `stop` has given it up
                        self._finished, self._bytes = (
                            self._finished + len(batch),
                            self._bytes - size,
                        )
                    self._sending = []
            del batch
            self._progress.ring()
        self._progress.ring()

    def _next_batch(self) -> list[Entry]:
        """Empty when the thread should end. An idle thread would keep its handle alive."""
        limit = time.monotonic() + _IDLE_SECONDS
        while True:
            # One commit's worth, so that the caller can refill while the server works. It is
            # counted outside the lock, for which the caller would wait meanwhile.
            count = max(1, len(front(self._waiting, joins_large=True)))
            with self._lock:
                self._sending = self._waiting[:count]
                del self._waiting[:count]
                if self._sending:
                    return self._sending
                if self._stop.requested or (left := limit - time.monotonic()) <= 0:
                    self._sender = None
                    return []
            self._work.sleep(left)
