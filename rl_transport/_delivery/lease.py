"""A reader's hold on a batch of items."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeGuard

from rl_transport._base.interrupts import WithTarget, forget_watch, is_interrupt
from rl_transport._base.operations import operation, waits_until
from rl_transport._run.upkeep import Upkeep
from rl_transport._run.waiting import LockHold, WaitingLock
from rl_transport._values.items import Batch, Item

NO_LEASE = b"-"


@dataclass(eq=False)
class Lease:
    """What this process knows of one lease: the server's grant, and how it has ended."""

    number: bytes
    holder: str
    """A seat, or a place in a team."""
    group: str
    _: KW_ONLY
    is_borrowed: bool = False
    """Whether the items are another rank's, and serve this one only as padding."""
    widest: int = 0
    """The size of the largest rank's share."""
    pages: int = 1
    remaining: int = 0
    """How many more items were waiting for the group."""
    common_note: bytes = b"-"
    own_note: bytes = b"-"
    """What the object's choose.lua has said about the whole step, and about this rank's share."""
    lengths_by_rank: list[bytes] | None = None
    """The tokens of each rank's rows, joined by dots. Empty for one rank, and None if unknown."""
    outcome: bytes | None = None
    """Once this reader has tried to end it: "ok", or "lost" if it no longer held it."""
    on_end: Callable[[], None] = lambda: None
    is_given_back: bool = False
    """Whether this reader has tried to end it without acknowledging it."""
    key_lists: deque[list[Any]] = field(default_factory=lambda: deque(maxlen=8))
    """The latest lists that `batch.keys` has returned. They say which batch a caller means."""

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
    """The items of a lease on the object called `title`.

    `abandon` releases it without blaming its items. `has_peers` says that other ranks have shares
    of the same read.
    """

    def __init__(
        self,
        items: list[Item],
        lease: Lease,
        *,
        title: str,
        has_peers: bool,
        ack: Callable[[], object],
        release: Callable[[], object],
        abandon: Callable[[], object],
        put_back: Callable[[], object],
        renew: Callable[[], object],
        upkeep: Upkeep,
    ) -> None:
        super().__init__(items, ack, release, put_back, upkeep)
        self.remaining = lease.remaining
        self._lease = lease
        self._title = title
        self._has_peers = has_peers
        self._abandon = abandon
        self._renew = renew
        self._turns = WaitingLock("ending a batch")

    @operation
    def _give_up(self, error: BaseException | None) -> None:
        # When one rank is pre-empted, the others fail in their next collective call.
        is_cut_short = error is None or is_interrupt(error) or self._has_peers
        self._end_once(self._abandon if is_cut_short else self._release)

    def _lengths_by_rank(self) -> list[list[int]]:
        if self._lease.lengths_by_rank is None:
            raise ValueError(
                "ranks can agree on a number of micro-batches only for a table's batch that was "
                "taken with token_columns, and has at most 32,768 rows on all ranks together. "
                "rt.pack(batch.values) packs this rank's share by itself"
            )
        return [
            list(map(int, filter(None, each.split(b".")))) for each in self._lease.lengths_by_rank
        ]

    @property
    def keys(self) -> list[Any]:
        self._lease.key_lists.append(keys := super().keys)
        return keys

    def _ending(self) -> LockHold:
        """A write that completes it may wait for room, so this lock must not block a thread."""
        with waits_until(math.inf):
            return self._turns.take()


def is_from(batch: object, title: str) -> TypeGuard[LeasedBatch]:
    return isinstance(batch, LeasedBatch) and batch._title == title


def has_ended(batch: Batch) -> bool:
    return batch._ack is None


def end_with(batch: LeasedBatch, action: Callable[[Lease], object]) -> bool:
    """End a batch by another action than its own. False if it has already ended."""
    return batch._end_once(lambda: action(batch._lease))
