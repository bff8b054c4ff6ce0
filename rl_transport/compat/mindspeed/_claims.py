"""What one handle has claimed, which its puts complete.

The host never says that it is done with a batch. A claim therefore ends when the handle has put to
all its rows, or comes back for the same consumer. Rollout has many batches under way at once, so
its claims end row by row, and only with their responses.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import rl_transport as rt
from rl_transport._base.fork import reset_in_children
from rl_transport.compat.mindspeed._batches import Cells
from rl_transport.compat.mindspeed._board import Board
from rl_transport.compat.mindspeed._layout import View, index_list
from rl_transport.compat.mindspeed._names import RESPONSES, ROLLOUT

PATIENCE = 0.02
"""How long a claim waits before it returns nothing, as the host asks again without a pause."""

_log = logging.getLogger(__name__)


def put_indexes(indexes: Any) -> list[int]:
    if not (listed := index_list(indexes)):
        raise ValueError("indexes is empty; a put needs at least one row")
    return listed


class _Claim(NamedTuple):
    """One claimed row, and how often its consumer had given it back before."""

    row: int
    returns: int
    answered: bool = False

    def is_lost(self, view: View, consumer: str) -> bool:
        state = view.rows.get(self.row)
        return state is None or state.returns.get(consumer, 0) > self.returns


class Claims:
    """Takes rows for consumers, and completes them as the puts arrive."""

    def __init__(self, board: Board) -> None:
        self.board = board
        self._held: dict[str, dict[int, _Claim]] = {}
        """For each consumer, by index."""
        reset_in_children(self)

    def _after_fork(self) -> None:
        self._held = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Claims, (self.board,)  # a copy holds nothing

    def take(
        self,
        consumer: str,
        columns: list[str],
        pick: Callable[[View, set[int]], list[int]],
        *,
        partial: bool,
        quota: int,
        timeout: float,
    ) -> tuple[Cells, list[int]] | None:
        """Claim what `pick` chooses of the eligible indexes, until `quota` are taken, if not 0."""
        self.move_on(consumer)
        for view in self.board.views(timeout):
            while True:
                taken = view.taken(consumer)
                if quota and len(taken) >= quota:
                    break
                try:
                    indexes = pick(view, view.ready(columns, partial=partial) - taken)
                    if not indexes:
                        break
                    if self._claim(view, consumer, indexes, quota and quota - len(taken)):
                        return self._deliver(view, consumer, columns, indexes), indexes
                except rt.Gone:  # cleared just now
                    pass
                view = self.board.view()
        return None

    def take_these(
        self, view: View, consumer: str, columns: list[str], indexes: list[int]
    ) -> Cells:
        """Read rows that are ready, and claim those that the consumer has not had."""
        self.move_on(consumer)
        cells = self.board.read(view.layout, columns, indexes)
        while view.rows.keys() >= {view.layout.rows[index] for index in indexes}:
            untaken = sorted(set(indexes) - view.taken(consumer))
            if not untaken or self._claim(view, consumer, untaken, 0):
                break
            view = View(view.layout, self.board.table.rows())
        return cells

    def put(
        self, cells: Cells, indexes: list[int], partial: Sequence[bool] | None = None
    ) -> list[int | None]:
        """Store the cells, and return their rows: None for a negative index or a lost claim."""
        answered = {
            consumer: held
            for consumer, held in list(self._held.items())
            if (consumer != ROLLOUT or RESPONSES in cells) and not held.keys().isdisjoint(indexes)
        }
        view = self.board.view() if answered else View(self.board.layout(), {})
        view.layout.known_columns(cells)
        view.layout.known_indexes(index for index in indexes if index >= 0)
        rows = [view.layout.rows[index] if index >= 0 else None for index in indexes]
        late = []
        for position, index in enumerate(indexes):
            claims = {name: claim for name, held in answered.items() if (claim := held.get(index))}
            if living := [c.row for name, c in claims.items() if not c.is_lost(view, name)]:
                rows[position] = living[0]  # its index may have changed since
            elif claims:
                rows[position] = None
                late.append(index)
        flags = [False] * len(rows) if partial is None else partial
        for position in sorted(self.board.write(rows, _one_per_index(cells, indexes), flags)):
            rows[position] = None
            late.append(indexes[position])
        for consumer, held in answered.items():
            for index in indexes:
                if (claim := held.pop(index, None)) and consumer != ROLLOUT:
                    held[index] = claim._replace(answered=True)
            if all(claim.answered for claim in list(held.values())):
                self.move_on(consumer)
        if late:
            _log.warning("a late put is dropped: indexes %s were cleared or given to another", late)
        return rows

    def move_on(self, consumer: str) -> None:
        """The caller has come back, so it is done with what it had."""
        if consumer != ROLLOUT and (held := self._held.pop(consumer, None)):
            view = self.board.view()
            rows = [c.row for c in list(held.values()) if not c.is_lost(view, consumer)]
            leased = [row for row in rows if consumer in view.rows[row].leased]
            self.board.change(functools.partial(self.board.table.complete, consumer), leased)

    def forget(self) -> None:
        """For the handle that starts an iteration: its next puts are meant for the new rows."""
        self._held.clear()

    def _claim(self, view: View, consumer: str, indexes: list[int], room: int) -> bool:
        rows = {index: view.layout.rows[index] for index in indexes}
        below = None
        if room:  # the table counts in its own way, so say how much its count may have grown
            counted = (consumer in row.leased or consumer in row.done for row in view.rows.values())
            below = sum(counted) + room
        if not self.board.table.claim(consumer, rows.values(), below=below):
            return False
        held = self._held.setdefault(consumer, {})
        for index, row in rows.items():
            held[index] = _Claim(row, view.rows[row].returns.get(consumer, 0))
        return True

    def _deliver(self, view: View, consumer: str, columns: list[str], indexes: list[int]) -> Cells:
        try:
            return self.board.read(view.layout, columns, indexes)
        except BaseException:
            for index in indexes:
                self._held.get(consumer, {}).pop(index, None)
            self.board.redo(consumer, [view.layout.rows[index] for index in indexes])
            raise


def _one_per_index(cells: Cells, indexes: list[int]) -> Cells:
    """Workers lengthen their index lists with -1, for which there need be no cells."""
    for name, column in cells.items():
        if len(column) > len(indexes) or any(index >= 0 for index in indexes[len(column) :]):
            raise ValueError(f"column {name!r} has {len(column)} rows for {len(indexes)} indexes")
    return {
        name: [*column, *[None] * (len(indexes) - len(column))] for name, column in cells.items()
    }
