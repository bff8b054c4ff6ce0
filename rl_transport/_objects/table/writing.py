"""The writing side of a table: cells."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from numbers import Number
from typing import Any

import numpy as np

from rl_transport._base.arguments import (
    MAX_BATCH,
    MAX_INTEGER,
    integer,
    integers,
    several,
    version_label,
)
from rl_transport._base.errors import LeaseLost
from rl_transport._base.operations import on_failure
from rl_transport._delivery.consumer import Consumer
from rl_transport._delivery.lease import Lease, end_with, is_from
from rl_transport._delivery.limits import Limits
from rl_transport._objects.table import scripts
from rl_transport._objects.table.bundles import (
    BUNDLE_CELLS,
    CELL_OVERHEAD,
    NUMBER_BYTES,
    Cells,
    bundled,
    is_number,
)
from rl_transport._objects.table.holds import Named
from rl_transport._objects.table.replies import CellsWritten
from rl_transport._payload.destination import Destination
from rl_transport._payload.entry import Entry
from rl_transport._payload.record import NO_LABELS
from rl_transport._payload.writer import Writer
from rl_transport._run.client import ObjectClient, Seat
from rl_transport._run.scripts import PAGE
from rl_transport._server.names import unescape, word
from rl_transport._values.codec import encode_joined
from rl_transport._values.containers import is_tensor
from rl_transport._values.items import Batch

MAX_CELLS = 50_000
_MOST_WRAPPINGS = 4
"""A pickled cell may contain itself."""


def _cells(name: str, columns: Any, count: int, unit: str) -> dict[str, list[Any]]:
    if not hasattr(columns, "items"):
        raise TypeError(f"{name} must map column names to cells, not be a {type(columns).__name__}")
    listed = {}
    for column, values in columns.items():
        cells = listed[word("a column's name", column)] = several(f"{name}[{column!r}]", values)
        if len(cells) != count:
            raise ValueError(f"{name}[{column!r}] has {len(cells)} cells for {count} {unit}")
    return listed


@dataclass(slots=True, eq=False)
class CellsEntry(Entry):
    """Cells of one column on their way. A write's first entry has what holds for all of it."""

    column: str
    cells: str
    """As write.lua lists them."""
    context: str = ""
    """The write's version, and the lease that it completes."""
    guard: str = ""
    added: bytes = b""
    """The groups that the server has added."""

    def arguments(self) -> tuple[bytes, ...]:
        return self.column.encode(), self.cells.encode(), self.context.encode()


def table_destination(client: ObjectClient, limits: Limits) -> Destination:
    def note_added(reply: CellsWritten, taken: list[CellsEntry]) -> None:
        if taken:
            taken[0].added = reply.added

    def arguments(seat: Seat, first: CellsEntry) -> dict[str, Any]:
        return {"token": client.token, "guard": first.guard}

    destination = limits.destination(scripts.WRITE, note_added, numbered_by="allocate")
    return destination._replace(arguments=arguments, is_atomic=True)


def _set_context(first: CellsEntry, version: int | None, lease: str, guard: str = "") -> None:
    first.context, first.guard = f"{'-' if version is None else version} {lease}", guard


class CellWriter:
    """Checks the cells of a write, bundles them into entries, and sends those."""

    def __init__(self, client: ObjectClient, writer: Writer, consumer: Consumer[Any]) -> None:
        self._client = client
        self._writer = writer
        self._consumer = consumer
        self._frozen_size: int | None = None

    def write(
        self,
        rows: Named,
        columns: Mapping[str, Iterable[Any]] | None,
        shared: Mapping[str, Iterable[Any]] | None,
        partial: bool | Iterable[bool],
        completes: Batch | None,
        trim: bool,
        version: int | None,
    ) -> None:
        numbers = rows.numbers
        flags = several("partial", partial) if isinstance(partial, Iterable) else None
        if flags is not None and len(flags) != len(numbers):
            raise ValueError(f"partial has {len(flags)} flags for {len(numbers)} rows")
        kinds = ["partial" if flag else "whole" for flag in flags or [partial] * len(numbers)]
        size = self._group_size() if shared else 1
        entries = self._entries(numbers, kinds, columns, shared, size)
        store = functools.partial(self._store, rows, entries, version_label(version), trim)
        if completes is None:
            store(None)
        elif not is_from(completes, self._client.title):
            raise ValueError(f"completes must be a batch from take() on {self._client.title}")
        elif not end_with(completes, store):
            raise LeaseLost("this batch has been acknowledged or released, so nothing was stored")

    def add_groups(
        self,
        indices: Iterable[int],
        columns: Mapping[str, Iterable[Any]] | None,
        shared: Mapping[str, Iterable[Any]] | None,
        version: int | None,
    ) -> list[int]:
        groups = integers("indices", indices)
        if repeated := [index for index, times in Counter(groups).items() if times > 1]:
            raise ValueError(f"indices has {repeated[0]} more than once")
        size = self._group_size()
        integer("indices", max(groups, default=0), 0, MAX_INTEGER // size - 1)
        if len(groups) * size > MAX_BATCH:
            raise ValueError(
                f"one call adds at most {MAX_BATCH:,} rows, not {len(groups) * size:,}"
            )
        rows = [index * size + offset for index in groups for offset in range(size)]
        entries = self._entries(rows, ["whole"] * len(rows), columns, shared, size)
        entries = entries or [
            self._entry("-", Cells([index * size], ["none"], [None])) for index in groups
        ]
        if not entries:
            return []
        _set_context(entries[0], version_label(version), "new -")
        self._writer.write(entries)
        added = set(entries[0].added.split(b"g"))
        return [index for index in groups if b"%d" % index in added]

    def _group_size(self) -> int:
        """It freezes at the first write, and need not be asked for again after that."""
        if self._frozen_size is not None:
            return self._frozen_size
        found = self._client.inspect()
        size = int(found.settings["group_size"])
        self._frozen_size = size if found.stats["produced"] else None
        return size

    def _entries(
        self,
        numbers: Sequence[int | None],
        kinds: list[str],
        columns: Mapping[str, Iterable[Any]] | None,
        shared: Mapping[str, Iterable[Any]] | None,
        size: int,
    ) -> list[CellsEntry]:
        listed, given = [], {} if columns is None else columns
        is_real = [row is not None for row in numbers]
        rows, kinds = [row for row in numbers if row is not None], list(compress(kinds, is_real))
        for column, values in _cells("columns", given, len(numbers), "rows").items():
            listed.append((column, Cells(rows, kinds, list(compress(values, is_real)))))
        if shared:
            firsts = list({row // size: row for row in rows}.values())
            for column, values in _cells("shared", shared, len(firsts), "groups").items():
                listed.append((column, Cells(firsts, ["shared"] * len(firsts), values)))
        if (count := sum(len(cells.rows) for _, cells in listed)) > MAX_CELLS:
            raise ValueError(f"one write takes at most {MAX_CELLS:,} cells, not {count:,}")
        return self._bundles(listed, count, size)

    def _bundles(
        self, columns: list[tuple[str, Cells]], count: int, group_size: int
    ) -> list[CellsEntry]:
        """A write that needs several scripts is ordered by row, so that each loads few rows."""
        is_paged = count > PAGE
        most = max(8, min(BUNDLE_CELLS, 8 * PAGE // len(columns))) if is_paged else BUNDLE_CELLS
        bundles = []
        for name, cells in columns:
            position, rows_per_cell = 0, group_size if "shared" in cells.kinds[:1] else 1
            for bundle in bundled(cells, most // rows_per_cell):
                bundles.append((position, name, bundle))
                position += len(bundle.rows) * rows_per_cell
        if is_paged:
            bundles.sort(key=lambda each: each[0])
        return [self._entry(name, bundle) for _, name, bundle in bundles]

    def _entry(self, column: str, cells: Cells) -> CellsEntry:
        rows, _, values = cells
        if len(values) == 1:
            frame = self._writer.encode(values[0], f"column {unescape(column)!r} of row {rows[0]}")
            words = [f"{frame.size}:@:-:{_length_word(values[0])} "]
        elif is_number(values[0]):
            frame = self._writer.encode(values, f"column {unescape(column)!r}")
            words = [f"{NUMBER_BYTES}:@:#{index}:1? " for index in range(len(values))]
        else:
            frame, start, words = encode_joined(list(values)), 0, []
            for value in values:
                words.append(f"{value.nbytes + CELL_OVERHEAD}:@:{start}:{_length_word(value)} ")
                start += len(value)
        return CellsEntry(frame, NO_LABELS, column, _in_runs(cells, words))

    def _store(
        self,
        rows: Named,
        entries: list[CellsEntry],
        version: int | None,
        trim: bool,
        lease: Lease | None,
    ) -> None:
        # A rank that has only fillers holds another rank's rows, which are not its own to trim.
        action = "trim" if trim and lease is not None and not lease.is_borrowed else "ack"
        if entries:
            held = "- -" if lease is None else f"{lease.number.decode()} {lease.holder} {action}"
            _set_context(first := entries[0], version, held, rows.guard(changes_cells=True))

            def note_end() -> None:
                if lease is not None and first.confirmed:
                    lease.note_end(b"ok")

            on_failure(first, note_end, self._client.upkeep)
            try:
                self._writer.write(entries)
            except LeaseLost as error:
                raise rows.explained(error) from None
            note_end()
        elif lease is not None:
            self._consumer.acknowledge(lease, action)


def _in_runs(cells: Cells, words: list[str]) -> str:
    rows, kinds, _ = cells
    starts = [
        at
        for at in range(1, len(rows))
        if rows[at] != rows[at - 1] + 1 or kinds[at] != kinds[at - 1] or kinds[at] == "shared"
    ]
    return "".join(
        f"{rows[first]} {after - first} {kinds[first]} {''.join(words[first:after])};"
        for first, after in zip([0, *starts], [*starts, len(rows)], strict=True)
    )


def _length_word(cell: Any) -> str:
    """The length of its first axis, followed by ":tokens" if those differ, or "?" if unknown.

    The server keeps both numbers, since it cannot read values.
    """
    shape = getattr(cell, "shape", None)
    if type(cell) is np.ndarray and cell.ndim == 1 and cell.dtype.kind in "biuf":
        return str(len(cell))  # the usual cell, of which a write has thousands
    if shape is not None:
        length = int(shape[0]) if len(shape) else 1
    else:
        length = len(cell) if isinstance(cell, Sequence) else 1
    tokens = _tokens(cell, _MOST_WRAPPINGS)
    if tokens is None:
        return f"{length}?"
    return str(length) if tokens == length else f"{length}:{tokens}"


def _tokens(cell: Any, wrappings: int) -> int | None:
    """None unless the cell is one sequence of numbers.

    Several sequences may be turns, which add up, or views of the same tokens, which do not.
    """
    if cell is None:
        return 0
    if isinstance(cell, str | bytes | bytearray):
        return None if cell else 0
    if hasattr(cell, "keys"):  # a TensorDict has a shape too, so this comes first
        has_ids = isinstance(cell, Mapping) and "input_ids" in cell and wrappings
        return _tokens(cell["input_ids"], wrappings - 1) if has_ids else None
    if (shape := getattr(cell, "shape", None)) is not None:
        size = math.prod(shape)
        is_numeric = not isinstance(cell, np.ndarray) or cell.dtype.kind not in "OSU"
        return int(size) if size == 0 or (is_numeric and size in shape) else None
    if not isinstance(cell, Sequence):
        return None
    if set(map(type, cell)) <= {int, float, bool} or all(map(_is_number, cell)):
        return len(cell)
    return _tokens(cell[0], wrappings - 1) if len(cell) == 1 and wrappings else None


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray) or is_tensor(value):
        return not value.ndim
    # Engines give None as the log-probability of a prompt's first token.
    return value is None or isinstance(value, Number | np.bool_)
