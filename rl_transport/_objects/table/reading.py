"""Turning a table's cells into rows, and saying why a read has got none."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rl_transport._base.errors import Gone
from rl_transport._base.fork import PerProcess
from rl_transport._base.text import listing, log
from rl_transport._delivery.consumer import Order, Rejects
from rl_transport._delivery.lease import Lease
from rl_transport._delivery.limits import Limits
from rl_transport._delivery.pacing import held_back, label_now
from rl_transport._objects.table import scripts
from rl_transport._objects.table.bundles import part_of
from rl_transport._objects.table.holds import Holds
from rl_transport._objects.table.options import TakeOptions
from rl_transport._objects.table.replies import CellsRead, RowsTaken
from rl_transport._payload.reader import Reader, Reading, drop_reason, unreadable
from rl_transport._run.client import ObjectClient
from rl_transport._run.scripts import PAGE
from rl_transport._run.waiting import rounds
from rl_transport._server.names import unescape
from rl_transport._values.items import Batch, Item


class Listing(NamedTuple):
    """The result of `cells_for` in reading.lua, which describes each field."""

    columns: bytes
    rows: bytes
    sources: bytes
    records: list[bytes | None]

    def numbers(self) -> list[int]:
        heads = (stretch.split(b" ", 2) for stretch in self.rows.split(b";")[1:])
        return [row for first, rows, _ in heads for row in _range(first, rows)]


def _range(first: bytes, rows: bytes) -> range:
    return range(int(first), int(first) + int(rows))


def _in_tuples(words: list[bytes], width: int) -> Iterator[tuple[bytes, ...]]:
    return zip(*(words[offset::width] for offset in range(width)), strict=True)


def _lacking(listed: list[bytes]) -> dict[int, list[str]]:
    found = defaultdict(list)
    for first, rows, column in _in_tuples(listed, 3):
        name = unescape(column)
        for row in _range(first, rows):
            found[row].append(name)
    return dict(sorted(found.items()))


def _in_words(missing: Mapping[int, list[str]]) -> str:
    by_column = defaultdict(list)
    for row, columns in missing.items():
        for column in columns:
            by_column[column].append(row)
    return "; ".join(
        f"{name!r} is missing in rows {listing(rows)}" for name, rows in by_column.items()
    )


class _Unpacking:
    """Makes rows from their cells' words, and from the values or errors of their sources."""

    def __init__(self, title: str, sources: dict[bytes, Any], copy: bool) -> None:
        self._title = title
        self._sources = sources
        self._copy = copy
        self._shared: dict[bytes, Any] = {}
        """By word, so that the rows of a group get one object."""
        self.items: list[Item] = []
        self.rejects: Rejects = []

    def add(self, stretch: bytes, columns: dict[bytes, str]) -> None:
        head, *parts = stretch.split(b",")
        first, count, version, age, attempt, waited = head.split()
        keys = _range(first, count)
        listed = {words[0]: words[1:] for words in map(bytes.split, parts)}
        values: list[dict[str, Any]] = [{} for _ in keys]
        vias, faults = ["inline"] * len(keys), {}
        for column in columns | {each.lstrip(b"="): "" for each in listed}:
            name = columns.get(column) or unescape(column)
            shared = listed.get(b"=" + column, [])
            for at, word in enumerate(listed.get(column) or shared * len(keys)):
                _, source, start, length, *_ = word.split(b":")
                if not isinstance(found := self._sources[source], Item):
                    if not (reason := drop_reason(found)):
                        raise unreadable(f"column {name!r} of {self._title}", found)
                    faults[at] = reason, found
                    continue
                cell = found.value
                if start != b"-" and not (shared and word in self._shared):
                    cell = part_of(cell, start, length, self._copy)
                values[at][name] = self._shared.setdefault(word, cell) if shared else cell
                if found.via != "inline" and not (shared and vias[at] != "inline"):
                    vias[at] = found.via
        label = None if version == b"-" else int(version)
        tries, turns = int(attempt), int(age)
        seconds = None if waited == b"-" else int(waited) / 1000
        for at, key in enumerate(keys):
            if at in faults:
                reason, cause = faults[at]
                self.rejects.append((key, reason))
                log.warning("row %d of %s is dropped with its group: %s", key, self._title, cause)
            else:
                item = Item(values[at], key, None, label, None, tries, vias[at], turns, seconds)
                self.items.append(item)


class TableSource:
    """What a `Consumer` needs to know of a table, and the reads that take no lease."""

    def __init__(self, client: ObjectClient, limits: Limits, holds: PerProcess[Holds]) -> None:
        self._client = client
        self._holds = holds
        self._title = client.title
        self._reader = Reader(client)
        self._limits = limits

    def read(self, numbers: list[int], words: str, partial: bool, how: Reading) -> list[Item]:
        self._client.as_reader()
        reply = CellsRead()

        def describe(elapsed: str) -> str:
            return f"after {elapsed}, in {self._title}, {_in_words(_lacking(reply.missing))}"

        items: list[Item] = []
        signal = self._client.signal("data", "cells", counter="reader_wait_us")
        for _ in rounds(signal, describe):
            while True:
                page = numbers[len(items) : len(items) + PAGE]
                if (reply := self._read_cells(page, words, "", partial)).status != b"ok":
                    break
                if (found := self.rows_in(Listing(*reply.cells), how)) is None:
                    continue
                rows, rejects = found
                for row, outcome in rejects:
                    self._client.call(scripts.DROP, [row], outcome=outcome, guard="")
                if not rejects:
                    items += rows
                    if len(items) == len(numbers):
                        return items
            if reply.status != b"waiting":
                break
        facts = self._limits.facts_of_read(len(numbers), lambda: reply.notes)
        raise self._client.error(
            reply.status, reply=reply, so=" without some of these rows", **facts
        )

    def missing(self, stage: str, pages: int | None) -> dict[int, list[str]]:
        found: dict[int, list[str]] = {}
        cursor = b"0"
        for _ in itertools.islice(itertools.count(), pages):
            reply = self._client.call(scripts.MISSING, stage=stage, cursor=cursor)
            self._client.check(reply, **self.facts_of_stage(stage))
            found.update(_lacking(reply.missing))
            if (cursor := reply.cursor) == b"0":
                break
        return dict(sorted(found.items()))

    def facts_of_stage(self, stage: str) -> dict[str, Any]:
        def stages() -> list[str]:
            return list(map(unescape, self._client.inspect().settings["stages"]))

        return {"stage": unescape(stage), "stages": stages}

    def _read_cells(
        self, rows: list[Any], columns: str | bytes, stage: str, partial: bool
    ) -> CellsRead:
        opened = self._client.seat().fields["opened"]
        named = {"columns": columns, "stage": stage, "partial": partial, "opened": opened}
        return self._client.call(scripts.READ, rows, **named)

    def rows_in(self, listed: Listing, how: Reading) -> tuple[list[Item], Rejects] | None:
        """The rows in a script's list. None if a cell was replaced or freed while being read."""
        records, names = listed.records, listed.sources.split()
        unread = names[len(records) :]
        while unread:
            reply = self._client.call(scripts.RECORDS, unread[: 2 * PAGE])
            if reply.status == b"freed":
                return None
            records, unread = records + reply.records, unread[len(reply.records) :]
        sources = self._reader.try_to_load(range(len(records)), records, how)
        if any(isinstance(source, Gone) for source in sources):
            return None
        unpacking = _Unpacking(self._title, dict(zip(names, sources, strict=True)), how.copy)
        columns = {column: unescape(column) for column in listed.columns.split()}
        for stretch in listed.rows.split(b";")[1:]:
            unpacking.add(stretch, columns)
        return unpacking.items, unpacking.rejects

    def unpack(
        self, order: Order[TakeOptions], lease: Lease, pages: list[list[Any]]
    ) -> tuple[list[Item], Rejects]:
        items: list[Item] = []
        rejects: Rejects = []
        for page in pages:
            listed = Listing(*page)
            rows, columns = listed.numbers(), listed.columns
            covered = len(rows)
            while rows:
                if (found := self.rows_in(listed, order.how)) is not None:
                    items, rejects, rows = items + found[0], rejects + found[1], rows[covered:]
                if rows:
                    reply = self._read_cells(rows, columns, order.group, True)
                    listed, covered = Listing(*reply.cells), reply.covered
        if items and order.options.pad:
            filler = dataclasses.replace(items[-1], key=None)
            items = [] if lease.is_borrowed else items
            items += [filler] * (lease.widest - len(items))
        return items, rejects

    def annotate(self, order: Order[TakeOptions], lease: Lease, batch: Batch) -> None:
        self._holds.here.add(lease, [item.key for item in batch if not item.is_filler], batch)
        names = list(map(unescape, order.options.token_columns))

        def sums(note: bytes) -> dict[str, int]:
            numbers = itertools.repeat(0) if note == b"-" else map(int, note.split(b":"))
            return dict(zip(names, numbers, strict=False))

        batch.tokens = sums(lease.own_note if len(batch) else b"-")
        totals, *lengths = lease.common_note.split(b"/")
        batch.total_tokens = sums(totals)
        lease.lengths_by_rank = lengths or lease.lengths_by_rank

    def report_spent(self, count: int) -> None:
        """A table drops such groups by name, and tells no reader."""

    def recent_drops(self) -> list[dict[str, Any]]:
        reply, drops = self._client.call(scripts.DROPS), []
        for outcome, *words in map(bytes.split, reversed(reply.drops)):
            drops += [
                {
                    "key": int(row),
                    "group": int(row) // reply.group_size,
                    "version": None if version == b"-" else int(version),
                    "reason": outcome.decode().removeprefix("dropped_"),
                }
                for row, version in _in_tuples(words, 2)
            ]
        return drops

    def facts_of(self, order: Order[TakeOptions], reply: RowsTaken) -> dict[str, Any]:
        def cell() -> str:
            row, column = reply.cell.split(b":", 1)
            return f"column {unescape(column)!r} of row {int(row)}"

        return {
            **self.facts_of_stage(order.group),
            "redo": lambda: unescape(order.options.redo or ""),
            "column": lambda: unescape(reply.column),
            "cell": cell,
            "count": order.most,
            "least": order.least,
            "other": lambda: unescape(reply.other),
            "held_back": lambda: held_back(
                self._title, label_now(order.version) or 0, reply.version, "now"
            ),
        }

    def describe_wait(self, order: Order[TakeOptions], need: int, elapsed: str) -> str:
        stats = self._client.inspect().stats
        stage = unescape(order.group)
        if f"waiting:{stage}" not in stats:
            return f"nobody has declared the stages of {self._title} after {elapsed}"
        ready, budget = stats[f"waiting:{stage}"], order.options.max_tokens
        has = f"{ready} rows ready, too few for max_tokens={budget}," if budget else ""
        if ready >= need > 0 and order.options.whole and order.version is None and not budget:
            has = f"{ready} rows ready, but fewer than {need} of them in whole groups,"
        is_held = stats["finished"] and not ready + stats[f"unready:{stage}"]
        parts = [
            f"stage {stage!r} of {self._title} has {has or f'{ready} of {need} rows ready'} "
            f"after {elapsed}",
            "The table has finished, but rows may still come back to this stage" * is_held,
            _in_words(self.missing(order.group, pages=10)),
            f"Pacing has admitted {stats['reserved']} groups that have yet to reach the trainer, "
            f"which is at v{stats['version']}. Newer weights make room for more"
            if order.version is not None and "version" in stats
            else "",
            "" if stats["produced"] else "Nobody has ever written a row",
            f"All its {stats['produced']} rows so far are done with. add_groups skips a group that "
            "the table has had, also in an earlier launch, unless that run was emptied with --fresh"
            if stats["produced"] and not stats["items"]
            else "",
            f"{stats['dropped_stale']} rows were dropped as stale"
            if stats["dropped_stale"]
            else "",
            f"{stats['redone']} rows were sent back as stale" if stats["redone"] else "",
            *(
                f"Stage {name.removeprefix('leased:')!r} is working on {rows} rows"
                for name, rows in stats.items()
                if name.startswith("leased:") and rows
            ),
            *(
                f"Stage {other!r} has {rows} rows ready, and nobody is working on any"
                for name, rows in stats.items()
                if (other := name.removeprefix("waiting:")) not in (name, stage)
                and rows
                and not stats[f"leased:{other}"]
            ),
            self._limits.usage(),
        ]
        return ". ".join(filter(None, parts))
