"""Writes with confirm=False: a bounded local backlog, and a thread that sends it in batches."""

import threading
from collections.abc import Callable
from typing import TypeAlias

from rl_transport._errors import Timeout, TransportError
from rl_transport._payload.carriers import Entry, front
from rl_transport._run.waiting import Cancellation, Cancelled, Signal, Wait, cancellation
from rl_transport._text import amount, listing

MAX_ENTRIES = 4096
MAX_BYTES = 32 * 2**20
_IDLE_SECONDS = 2.0

Send: TypeAlias = Callable[[list[Entry], Wait], None]


class Backlog:
    def __init__(self, noun: str) -> None:
        self._noun = noun
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._progress = Signal()
        self._stop = Cancellation()
        self._waiting: list[Entry] = []
        self._sending: list[Entry] = []
        self._added = 0
        self._settled = 0
        self._bytes = 0
        self._failure: BaseException | None = None
        self._thread: threading.Thread | None = None

    def add(self, entry: Entry, timeout: float | None, send: Send) -> None:
        if self._try_add(entry, send):
            return
        for _ in Wait(timeout).rounds(self._progress, self._describe):
            if self._try_add(entry, send):
                return

    def _try_add(self, entry: Entry, send: Send) -> bool:
        with self._lock:
            if self._failure is not None or self._stop.requested:
                self._raise_failure()
            count = self._added - self._settled
            if count and (count >= MAX_ENTRIES or self._bytes + entry.frame.size > MAX_BYTES):
                return False
            self._waiting.append(entry)
            self._added += 1
            self._bytes += entry.frame.size
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, args=(send,), name="rl_transport-sender", daemon=True
                )
                self._thread.start()
            elif not count:
                self._work.notify()
            return True

    def flush(self, wait: Wait) -> None:
        """Return when all that was added before the call has been confirmed."""
        target = self._added
        if self._settled < target:
            for _ in wait.rounds(self._progress, self._describe):
                if self._settled >= target or self._stop.requested:
                    break
        self.check()

    def check(self) -> None:
        """Raise, once, the failure that the sender has met."""
        if self._failure is not None or self._stop.requested:
            with self._lock:
                self._raise_failure()

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure
        if self._stop.requested:
            raise ValueError("the handle is closed")

    def close(self, wait: Wait) -> None:
        try:
            self.flush(wait)
        except Timeout as error:
            raise self._listing(error, self._sending + self._waiting) from None
        finally:
            self.stop()

    def stop(self) -> None:
        self._stop.request()
        self._progress.ring()
        with self._lock:
            self._work.notify()
            thread = self._thread
        if thread is not None:
            thread.join(2.0)

    def _describe(self, elapsed: str) -> str:
        return (
            f"{self._added - self._settled} {self._noun} ({amount(self._bytes)}) are still "
            f"unconfirmed after {elapsed}: there is no room for them, or the server is away"
        )

    def _listing(self, error: BaseException, entries: list[Entry]) -> TransportError:
        keys = [entry.key for entry in entries if not entry.confirmed]
        kind = type(error) if isinstance(error, TransportError) else TransportError
        failure = kind(f"{error}. Unconfirmed {self._noun}: {listing(keys)}")
        failure.unconfirmed = keys
        return failure

    def _run(self, send: Send) -> None:
        cancellation.set(self._stop)
        while batch := self._next_batch():
            count, size = len(batch), sum(entry.frame.size for entry in batch)
            try:
                send(batch, Wait(None))
            except (Exception, Cancelled) as error:
                with self._lock:
                    # Later entries are given up too, so that none overtakes a missing one.
                    self._failure = self._listing(error, batch + self._waiting)
                    self._failure.__cause__ = error
                    self._waiting, self._settled, self._bytes = [], self._added, 0
            else:
                with self._lock:
                    self._settled += count
                    self._bytes -= size
            self._progress.ring()

    def _next_batch(self) -> list[Entry]:
        """Empty when the thread should end. An idle thread would keep its handle alive."""
        with self._lock:
            if not self._waiting and not self._stop.requested:
                self._work.wait(_IDLE_SECONDS)
            # One commit's worth, so that the caller can refill the backlog while the server works.
            self._sending = front(self._waiting)
            del self._waiting[: len(self._sending)]
            if not self._sending:
                self._thread = None
            return self._sending
