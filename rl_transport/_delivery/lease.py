"""A reader's hold on a batch of a queue or a table."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rl_transport._base.interrupts import WithTarget, forget_watch, is_interrupt
from rl_transport._base.operations import operation, waits_until
from rl_transport._run.upkeep import Upkeep
from rl_transport._run.waiting import LockHold, WaitingLock
from rl_transport._values.items import Batch, Item

NO_LEASE = b"-"


@dataclass(eq=False)
class Lease:
    number: bytes
    holder: str
    group: str
    borrowed: bool = False
    """Whether the items are another rank's, and serve this one only as padding."""
    widest: int = 0
    """The size of the largest rank's share."""
    pages: int = 1
    common_note: bytes = b"-"
    own_note: bytes = b"-"
    """What the object's choose.lua has said about the whole step, and about this rank's share."""
    outcome: bytes | None = None
    """Once this reader has tried to end it: "ok", or "lost" if it no longer held it."""
    on_end: Callable[[], None] = lambda: None
    is_given_back: bool = False
    """Whether this reader has tried to end it without acknowledging it."""
    key_lists: deque[list[Any]] = field(default_factory=lambda: deque(maxlen=8))
    """The latest lists that `batch.keys` has returned. A table tells by them whose call it is."""

    def page_names(self) -> list[bytes]:
        return [self.number, *(b"%b.%d" % (self.number, page) for page in range(1, self.pages))]

    def note_end(self, outcome: bytes) -> None:
        self.outcome = self.outcome or outcome
        self.on_end()


class GuardedBatch(WithTarget, Batch):
    """An interrupt can cut off the end of a `with` block before any of our code has run.

    A batch to which that has happened is released when it is collected.
    """

    def __init__(
        self,
        items: list[Item],
        ack: Callable[[], object],
        release: Callable[[], object],
        put_back: Callable[[], object] | None,
        upkeep: Upkeep,
    ) -> None:
        super().__init__(items, ack, release, put_back)
        was_entered = self.watch_entry()
        self._watch = upkeep.defer_until_collected(
            self, lambda: was_entered() and release(), is_urgent=True
        )

    def _end_once(self, action: Callable[[], object] | None) -> bool:
        decides = super()._end_once(action)
        forget_watch(self._watch)
        return decides


class LeasedBatch(GuardedBatch):
    _lease: Lease
    _title: str
    """Of the object that it has come from."""
    _turns: WaitingLock
    _abandon: Callable[[], object]
    """Releases it without blaming its items."""
    _has_peers: bool

    @operation
    def _give_up(self, error: BaseException | None) -> None:
        # When one rank is pre-empted, the others fail in their next collective call.
        is_cut_short = error is None or is_interrupt(error) or self._has_peers
        self._end_once(self._abandon if is_cut_short else self._release)

    @property
    def keys(self) -> list[Any]:
        self._lease.key_lists.append(keys := super().keys)
        return keys

    def _ending(self) -> LockHold:
        """A write that completes it may wait for room, so this lock must not block a thread."""
        with waits_until(math.inf):
            return self._turns.take()


def with_lease(batch: LeasedBatch, lease: Lease, title: str) -> LeasedBatch:
    batch._lease, batch._title, batch._turns = lease, title, WaitingLock("ending a batch")
    return batch


def is_from(batch: object, title: str) -> bool:
    return isinstance(batch, LeasedBatch) and batch._title == title


def has_ended(batch: Batch) -> bool:
    return batch._ack is None


def end_with(batch: Any, action: Callable[[Lease], object]) -> bool:
    """End a batch by another action than its own. False if it has already ended."""
    return bool(batch._end_once(lambda: action(batch._lease)))
