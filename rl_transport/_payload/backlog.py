"""A writer's unconfirmed entries. Values that come while the sender is busy join in bundles."""

import functools
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from rl_transport._base import operations
from rl_transport._base.operations import on_failure
from rl_transport._base.text import amount
from rl_transport._payload.entry import BUNDLE_ITEMS, PADDING, Bundled, Entry, front
from rl_transport._payload.record import Labels
from rl_transport._payload.sender import Losses, Sender
from rl_transport._run.waiting import caller, cancellation, rounds
from rl_transport._values.codec import Frame

MAX_ITEMS = 4096
MAX_BYTES = 32 * 2**20
_STOPPING_SECONDS = 2.0


@dataclass(slots=True, eq=False)
class Opening:
    """On what terms further values may join an entry."""

    key: Hashable
    """They must have the same."""
    most_bytes: int
    """Of the whole bundle."""
    largest: int
    """A value over this size had better start a bundle in shared memory."""
    stride: int | None
    """Between their numbers. None if the second may set it, and 0 if they may be any."""
    place: memoryview | None = None
    """The entry's home, if it has one. Otherwise the frames are kept in `parts`."""
    parts: list[bytes] | None = None
    items: list[Bundled] | None = None
    most_items: int = 0


class Backlog(Sender[Entry]):
    """Entries are sent as soon as possible. Sizes are in bytes, without a bundle's padding."""

    def __init__(self, losses: Losses) -> None:
        super().__init__(losses)
        self._open: Opening | None = None
        """That of the last entry, until the sender takes it or another follows."""
        self._openings: dict[Entry, Opening] = {}

    def join(self, frame: Frame, labels: Labels, number: int | None, key: Hashable) -> int | None:
        """Copy a value into the open bundle, and return its number. None if that cannot take it.

        Without `number`, it gets the next by the bundle's stride. This runs for every value, so it
        calls as little as it can.
        """
        cancel, size = cancellation.get(), frame.size
        author = (
            threading.current_thread() if cancel is None or cancel.task is None else cancel.task
        )
        with self._lock:
            if (bundle := self._open) is None or bundle.key != key or self._losses.untold:
                return None
            items: Any = bundle.items
            start, _, _, before, _ = items[-1]
            end = start + (gap := -start & 63) + size
            if end > bundle.most_bytes or size > bundle.largest or frame.gpu_parts:
                return None
            if len(items) >= bundle.most_items:
                return None
            if number is None:
                number = before + bundle.stride
            elif bundle.stride is None and number > before:
                bundle.stride = number - before
            elif bundle.stride != 0 and number - before != bundle.stride:
                return None
            if (place := bundle.place) is None:
                # An interrupt may have left a part without its item.
                bundle.parts[len(items) :] = (b"".join((PADDING[gap], *frame.parts)),)  # type: ignore[index]
            else:
                for part in PADDING[gap], *frame.parts:
                    place[start : (start := start + len(part))] = part
            # No call comes between these two, so an interrupt finds the value added or not at all.
            self._added_size += size
            items += ((end, size, labels, number, author),)
        return number

    def close_bundle(self) -> None:
        with self._lock:
            self._open = None

    def add(
        self, entry: Entry, opening: Opening | None, send: Callable[[list[Entry]], None]
    ) -> None:
        """Waits while the backlog is full."""
        entry.author = caller()
        if opening is not None:
            opening.items = entry.items = [entry.as_item()]
            opening.parts = None if opening.place else entry.frame.parts
        if self._try_add(entry, opening, send):
            return
        for _ in rounds(self._progress, self._describe, line=()):
            if self._try_add(entry, opening, send):
                return

    def guard_home(self, entry: Entry) -> None:
        """Have an entry's slot given back if this operation fails before it has added the entry."""
        on_failure(entry, functools.partial(self._drop_unless_added, entry))

    def _drop_unless_added(self, entry: Entry) -> None:
        with self._lock:
            if not (entry in self._waiting or entry in self._sending):
                entry.leave_home()

    def _try_add(
        self, entry: Entry, opening: Opening | None, send: Callable[[list[Entry]], None]
    ) -> bool:
        size = entry.frame.size
        with self._lock:
            if self._losses.untold or self._stop.requested:
                self.check()
            self._open = None
            count, held = self._count(), self._added_size - self._finished_size
            if count and (count >= MAX_ITEMS or held + size > MAX_BYTES):
                return False
            if opening is not None:
                opening.most_items = min(BUNDLE_ITEMS, MAX_ITEMS - count)
                opening.most_bytes = min(opening.most_bytes, MAX_BYTES - held)
                self._openings[entry] = opening
            newest = (self._waiting or self._sending or [entry])[-1]
            entry.values_before = newest.values_before + newest.count
            self._enqueue(entry, size, send)
            self._open = opening
            return True

    def _count(self) -> int:
        """How many values are unconfirmed. Needs the lock."""
        if not (unfinished := self._sending or self._waiting):
            return 0
        newest = (self._waiting or self._sending)[-1]
        return newest.values_before + newest.count - unfinished[0].values_before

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
        with self._lock:
            if len(self._waiting) == 1:
                self._open = None
            closed = self._waiting[:-1] if self._open else self._waiting[:]
        batch, size = [], 0
        for entry in front(map(self._sealed, closed), joins_large=True):
            batch.append(entry)
            size += sum([item[1] for item in entry.items]) if entry.items else entry.frame.size
        return batch, size

    def _sealed(self, entry: Entry) -> Entry:
        """Give an entry that takes no more values the frame of all that it has."""
        if (opening := self._openings.pop(entry, None)) is not None:
            items: Any = opening.items
            if len(items) == 1:
                entry.items = None
            elif opening.place is not None:
                entry.frame = Frame.of(opening.place[: items[-1][0]])
            else:
                entry.frame = Frame.of(b"".join(opening.parts[: len(items)]))  # type: ignore[index]
        return entry

    def _note_lost(self, cause: BaseException, writes: list[Entry]) -> None:
        self._open = None
        self._openings.clear()
        for entry in self._waiting:  # the sender sees to those that it has taken
            entry.leave_home()
        if lost := [each for entry in writes for each in entry.unconfirmed()]:
            self._losses.note(cause, [number for number, _ in lost], {author for _, author in lost})

    def _describe(self, elapsed: str) -> str:
        with self._lock:
            count, held = self._count(), self._added_size - self._finished_size
        return (
            f"{count} {self._losses.noun} ({amount(held)}) are still unconfirmed after {elapsed}: "
            "there is no room for them, or the server is away"
        )
