"""Writes with confirm=False."""

import time
from collections.abc import Callable

from rl_transport._base import operations
from rl_transport._base.text import amount
from rl_transport._payload.entry import Entry, front
from rl_transport._payload.sender import Sender
from rl_transport._run.waiting import caller, rounds

MAX_ENTRIES = 4096
MAX_BYTES = 32 * 2**20
_STOPPING_SECONDS = 2.0


class Backlog(Sender[Entry]):
    """A writer's unconfirmed entries, which are sent as soon as possible. Sizes are in bytes."""

    def add(self, entry: Entry, send: Callable[[list[Entry]], None]) -> None:
        """Waits while the backlog is full."""
        entry.author = caller()
        if self._try_add(entry, send):
            return
        for _ in rounds(self._progress, self._describe, line=()):
            if self._try_add(entry, send):
                return

    def _try_add(self, entry: Entry, send: Callable[[list[Entry]], None]) -> bool:
        size = entry.frame.size
        with self._lock:
            if self._losses.untold or self._stop.requested:
                self.check()
            count, held = self._added - self._finished, self._added_size - self._finished_size
            if count and (count >= MAX_ENTRIES or held + size > MAX_BYTES):
                return False
            self._enqueue(entry, size, send)
            return True

    @property
    def is_clear(self) -> bool:
        return self._finished == self._added and not (self._losses.untold or self._stop.requested)

    def abandon(self, cause: BaseException | None = None) -> None:
        """A write that is under way is given a moment to delete the payloads that it has staged."""
        was_running = not self._stop.requested
        super().abandon(cause)
        limit = min(time.monotonic() + _STOPPING_SECONDS, operations.deadline() + 0.25)
        while was_running and (left := limit - time.monotonic()) > 0:
            seen = self._progress.rings
            if self._thread is None:
                break
            self._progress.wait(seen, left)

    def _choose_batch(self) -> tuple[list[Entry], int]:
        """One commit's worth, so that the caller can refill while the server works."""
        batch = front(self._waiting, joins_large=True)
        return batch, sum([entry.frame.size for entry in batch])

    def _note_lost(self, cause: BaseException, writes: list[Entry]) -> None:
        if lost := [entry for entry in writes if not entry.confirmed]:
            self._losses.note(cause, [each.number for each in lost], {each.author for each in lost})

    def _describe(self, elapsed: str) -> str:
        count, held = self._added - self._finished, self._added_size - self._finished_size
        return (
            f"{count} {self._losses.noun} ({amount(held)}) are still unconfirmed after {elapsed}: "
            "there is no room for them, or the server is away"
        )
