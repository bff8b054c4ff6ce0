"""Everything that one dock or topic keeps on the server."""

import contextlib
import dataclasses
import functools
import logging
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import rl_transport as rt
from rl_transport.compat._site import Installation, Site
from rl_transport.compat.mindspeed._batches import Cells, numbers_as_cells
from rl_transport.compat.mindspeed._layout import Layout, View, whole_number

_CELLS_PER_WRITE = 50_000
_DELETED = "this dock or topic has been deleted"
_KEEPER = ""  # a stage that nobody takes, so that rows stay until they are dropped
_NO_LIMIT = 10**15 - 1  # the rows bound a dock; a full byte budget could only make it hang

_log = logging.getLogger(__name__)
installation = Installation()


def _except_lost(action: Callable[[slice], object], start: int, stop: int) -> set[int]:
    """Act on a stretch of rows, and return the positions at which the table has refused that.

    The table refuses a whole call for one lost claim, while the host's rows are independent.
    """
    try:
        action(slice(start, stop))
    except rt.LeaseLost:
        if stop - start <= 1:
            return {start}
        middle = (start + stop) // 2
        return _except_lost(action, start, middle) | _except_lost(action, middle, stop)
    return set()


def open_table(run: rt.Run, name: str, consumers: Iterable[str] = ()) -> rt.Table:
    stages = dict.fromkeys([_KEEPER, *consumers])
    return rt.Table(run, f"mindspeed/{name}", stages=stages, max_bytes=_NO_LIMIT)


def _open_layouts(run: rt.Run, name: str) -> rt.Weights:
    return rt.Weights(run, f"mindspeed/{name}/layout", keep=1, via="redis")


class _Handles:
    """One process's handles. They outlive any unpickled dock, and so do its claims."""

    def __init__(self, run: rt.Run, name: str) -> None:
        self.layouts = _open_layouts(run, name)
        if (first := self.layouts.poll()) is None or first.value is None:
            self.layouts.delete()  # opening it has made it anew
            raise ValueError(_DELETED)
        self._layout: Layout | None = Layout(**first.value)
        self.cells = rt.Table(run, f"mindspeed/{name}/cells")
        self.overseer = rt.Table(run, f"mindspeed/{name}/cells")
        """Claims nothing, and so can free rows on which this process has lost a claim."""
        self.metrics = open_table(run, f"{name}/metrics")
        self.cursor = open_table(run, f"{name}/cursor")
        self._lock = threading.Lock()

    def layout(self) -> Layout | None:
        with self._lock:
            if (news := self.layouts.poll()) is not None:
                self._layout = news.value and Layout(**news.value)
            return self._layout


@dataclasses.dataclass(frozen=True)
class Board:
    """Only an address, so it pickles. One process at a time may change its layout."""

    site: Site
    name: str

    @classmethod
    def create(cls, site: Site, layout: Layout) -> "Board":
        board = cls(site, uuid.uuid4().hex)
        with open_table(site.connect(), f"{board.name}/cells", layout.consumers) as cells:
            rows = list(cells.allocate(layout.size))
        with _open_layouts(site.connect(), board.name) as layouts:
            layouts.publish(vars(dataclasses.replace(layout, rows=rows, ages=[0] * layout.size)))
        return board

    @property
    def table(self) -> rt.Table:
        return self._open().cells

    @property
    def metrics(self) -> rt.Table:
        return self._open().metrics

    def layout(self) -> Layout:
        with self._unless_deleted():
            if (layout := self._open().layout()) is None:
                raise ValueError(_DELETED)
        return layout

    @contextlib.contextmanager
    def _unless_deleted(self) -> Iterator[None]:
        try:
            yield
        except rt.Gone:
            self.site.forget(_Handles, self.name)
            raise ValueError(_DELETED) from None

    def publish(self, layout: Layout, **changes: Any) -> None:
        self._open().layouts.publish(vars(dataclasses.replace(layout, **changes)))

    def view(self) -> View:
        with self._unless_deleted():
            rows = self.table.rows()
        return View(self.layout(), rows)

    def views(self, timeout: float) -> Iterator[View]:
        """A view now, and another after each change until the time is up."""
        with contextlib.suppress(rt.Timeout), self._unless_deleted():
            for rows in self.table.watch(timeout=timeout):
                yield View(self.layout(), rows)

    def wait_for(
        self, columns: list[str], indexes: list[int], timeout: float, *, partial: bool
    ) -> tuple[View, list[int]]:
        """The last view, and those of the indexes that have the columns by then."""
        for view in self.views(timeout):
            ready = view.ready(columns, partial=partial)
            if ready.issuperset(indexes):
                break
        return view, [index for index in indexes if index in ready]

    def read(self, layout: Layout, columns: list[str], indexes: Sequence[int]) -> Cells:
        """Cells that a view has shown to be there."""
        rows, stored = [layout.rows[index] for index in indexes], layout.stored(columns)
        values = self.table.read(rows, stored, partial=True, timeout=layout.timeout).values
        return {
            column: [value[column] for value in values]
            if column in stored
            else numbers_as_cells(layout.ages[index] for index in indexes)
            for column in columns
        }

    def write(self, rows: Sequence[int | None], cells: Cells, partial: Sequence[bool]) -> set[int]:
        """Returns the positions of the rows that were left out because their claim is lost."""

        def store(part: slice) -> None:
            columns = {name: column[part] for name, column in cells.items()}
            self.table.write(rows[part], columns, partial=partial[part])

        step, lost = _CELLS_PER_WRITE // max(1, len(cells)), set()
        for start in range(0, len(rows), step):
            lost |= _except_lost(store, start, min(start + step, len(rows)))
        return lost

    def change(self, action: Callable[[list[int]], object], rows: Sequence[int]) -> None:
        """Call a method of the table for those of the rows on which no claim has been lost."""
        if lost := _except_lost(lambda part: action(list(rows[part])), 0, len(rows)):
            _log.warning("%d rows are left as they are: they were given to another", len(lost))

    def reserve(self, count: int) -> list[int] | None:
        count, layout = whole_number("experience_num", count, 0), self.layout()
        first = self._open().cursor.allocate(count).start - layout.cursor_start
        return list(range(first, min(first + count, layout.size))) if first < layout.size else None

    def cursor(self) -> int:
        start = self.layout().cursor_start
        return self._open().cursor.allocate(0).start - start

    def clear(self, **shape: int) -> None:
        before = self.layout()
        after = dataclasses.replace(before, **shape)  # type: ignore[arg-type]
        self.renumber(before, [None] * after.size, [0] * after.size, **shape)

    def renumber(
        self, layout: Layout, order: Sequence[int | None], ages: list[int], **shape: int
    ) -> None:
        """Start the next iteration. `order` has each index's former one, or None for a new row."""
        fresh = iter(self.table.allocate(order.count(None)))
        rows = [next(fresh) if index is None else layout.rows[index] for index in order]
        start = self._open().cursor.allocate(0).start
        self.publish(layout, rows=rows, ages=ages, cursor_start=start, **shape)
        self.metrics.clear()
        freed = sorted(set(layout.rows) - set(rows))
        overseer = self._open().overseer
        stats = overseer.stats()
        for consumer in layout.consumers:  # or a living worker would keep its leases for good
            if stats[f"leased:{consumer}"]:
                overseer.complete(consumer, freed)
        overseer.drop(freed)

    def redo(self, consumer: str, rows: Sequence[int]) -> None:
        """Offer the rows to the consumer again."""
        self.change(functools.partial(self.table.redo, consumer), rows)

    def delete(self) -> None:
        with contextlib.suppress(ValueError):  # it has been deleted already
            handles = self._open()
            for handle in (handles.layouts, handles.cells, handles.metrics, handles.cursor):
                handle.delete()
        self.site.forget(_Handles, self.name)

    def _open(self) -> _Handles:
        return self.site.shared(_Handles, self.name)


def timed_out(view: View, columns: list[str], indexes: list[int], *, partial: bool) -> rt.Timeout:
    lacking = []
    for column in columns:
        if rows := sorted(set(indexes) - view.ready([column], partial=partial)):
            more = f" and {len(rows) - 8} more" if len(rows) > 8 else ""
            lacking.append(f"{column!r} is not ready at indexes {rows[:8]}{more}")
    return rt.Timeout(f"the wait for rows has run out: {'; '.join(lacking)}")
