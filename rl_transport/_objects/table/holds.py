"""Which of a handle's leases a call that names rows is made under.

The handle sends those leases along, and guard.lua refuses the call if one has been lost. It is the
handle that remembers them, since the server forgets a reader that it has taken for dead.
"""

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from rl_transport._base.arguments import integer, several
from rl_transport._base.errors import LeaseLost
from rl_transport._base.text import spans
from rl_transport._delivery.lease import Lease, has_ended
from rl_transport._objects.table import scripts
from rl_transport._objects.table.survey import AllRows
from rl_transport._run.client import ObjectClient
from rl_transport._run.scripts import pages
from rl_transport._server.replies import Reply
from rl_transport._values.items import Batch, Item

_LEAST_TO_SWEEP = 4096
_MOST_EARLIER = 8
"""How many ended leases are remembered for a row that keeps coming back to one handle."""


class Hold:
    """The rows of one lease, from `take` or, without a batch, from `claim`."""

    def __init__(self, lease: Lease, rows: Iterable[int], batch: Batch | None) -> None:
        self.lease = lease
        self.rows = set(rows)
        """Without those that the handle has itself passed to `complete` or `redo`."""
        self._batch = None if batch is None else weakref.ref(batch)

    @property
    def batch(self) -> Batch | None:
        return None if self._batch is None else self._batch()

    @property
    def is_in_use(self) -> bool:
        """Whether some thread or task may still be working on its batch."""
        batch = self.batch
        return batch is not None and not has_ended(batch) and self.lease.outcome is None

    @property
    def kind(self) -> str:
        """As in guard.lua."""
        if self.lease.is_given_back and self.lease.outcome != b"lost":
            return "released"
        return "claim" if self._batch is None else "batch"

    def binds(self, row: int) -> bool:
        is_acknowledged = self.lease.outcome == b"ok" and not self.lease.is_given_back
        return row in self.rows and not is_acknowledged


class Named(NamedTuple):
    """The rows that a call names, and the leases that it must still hold."""

    numbers: list[Any]
    """None for a filler."""
    under: dict[Hold, list[int]]
    is_ambiguous: bool
    """Whether the handle has several batches with one of the rows, and any may be meant."""

    def guard(self, *, changes_cells: bool) -> str:
        """For guard.lua. A reader that has released its rows may still drop them, or the like."""
        return "".join(
            f"{hold.kind} {hold.lease.number.decode()} {hold.lease.holder} {hold.lease.group} "
            f"{first} {last};"
            for hold, rows in self.under.items()
            if changes_cells or hold.kind != "released"
            for first, last in spans(sorted(set(rows)))
        )

    def let_go(self, stage: str, reply: Reply | None) -> None:
        """After `complete` or `redo`, by which the handle has ended its own hold on the rows."""
        for hold, rows in self.under.items():
            if reply and reply.status == b"ok" and hold.lease.group == stage:
                hold.rows.difference_update(rows)

    def explained(self, error: Exception) -> Exception:
        if not self.is_ambiguous:
            return error
        return LeaseLost(
            f"{error}. This handle has taken these rows more than once, and row numbers do not say "
            "which batch is meant: pass the batch's items or batch.keys, or release the old batch"
        )


class Holds:
    """For each row, the leases under which this process has had it through one handle."""

    def __init__(self, client: ObjectClient) -> None:
        self._client = client
        self._by_row: dict[int, tuple[Hold, ...]] = {}
        """Oldest first."""
        self._missing: deque[object] = deque(maxlen=4)
        """The latest results of `missing()`. They stay plain dicts, so that they can be sent."""
        self._sweep_at = _LEAST_TO_SWEEP
        self._lock = threading.Lock()

    def add(self, lease: Lease, rows: list[int], batch: Batch | None) -> None:
        hold = Hold(lease, rows, batch)
        with self._lock:
            holds: dict[int, tuple[Hold, ...]] = dict.fromkeys(rows, (hold,))
            for row in holds.keys() & self._by_row.keys():
                earlier = [each for each in self._by_row[row] if each.binds(row)]
                in_use = [each for each in earlier[:-_MOST_EARLIER] if each.is_in_use]
                holds[row] = (*in_use, *earlier[-_MOST_EARLIER:], hold)
            self._by_row.update(holds)

    def note_missing(self, missing: dict[int, list[str]]) -> None:
        if not self._by_row.keys().isdisjoint(missing):
            self._missing.append(missing)

    def _is_survey(self, rows: object) -> bool:
        """Whether it is a look at the whole table, which has nothing to do with any batch."""
        return isinstance(rows, AllRows) or any(rows is each for each in list(self._missing))

    def named(self, rows: Any, *, fillers: bool = False, completes: Batch | None = None) -> Named:
        is_mapping = isinstance(rows, Mapping) and not fillers
        listed = several("rows", iter(rows) if is_mapping else rows)
        keys = [row.key if isinstance(row, Item) else row for row in listed]
        numbers = [key if fillers and key is None else integer("rows", key) for key in keys]
        under: dict[Hold, list[int]] = defaultdict(list)
        is_ambiguous = False
        if is_mapping and self._is_survey(rows):
            return Named(numbers, under, is_ambiguous)
        item_ids: dict[Hold, set[int]] = {}

        def is_meant(hold: Hold, given: Any) -> bool:
            if completes is not None and hold.batch is completes:
                return True
            if not isinstance(given, Item):
                return any(rows is each for each in list(hold.lease.key_lists))
            if hold not in item_ids:
                item_ids[hold] = set(map(id, hold.batch or ()))
            return id(given) in item_ids[hold]

        for given, row in zip(listed, numbers, strict=True):
            holds = () if row is None else self._by_row.get(row, ())
            if len(holds) > 1:
                # A number alone may come from any batch that is in use, so all must be held.
                meant = [hold for hold in holds if is_meant(hold, given)]
                holds = (*meant[-1:],) or (*(h for h in holds[:-1] if h.is_in_use), holds[-1])
                is_ambiguous = is_ambiguous or len(holds) > 1
            for hold in holds:
                if row is not None and hold.binds(row):
                    under[hold].append(row)
        return Named(numbers, under, is_ambiguous)

    def sweep(self) -> None:
        """Now and then, forget the rows that have been acknowledged or freed."""
        if len(self._by_row) < self._sweep_at:
            return
        with self._lock:
            self._by_row = {
                row: holds
                for row, holds in self._by_row.items()
                if any(hold.binds(row) for hold in holds)
            }
            rows = list(self._by_row)
        for page in pages(rows) if len(rows) > _LEAST_TO_SWEEP // 2 else ():
            freed = self._client.call(scripts.FREED, page).rows
            with self._lock:
                for row in freed:
                    self._by_row.pop(int(row), None)
        self._sweep_at = max(_LEAST_TO_SWEEP, 2 * len(self._by_row))
