"""The handle on one table."""

import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from rl_transport._base.arguments import STORED, flag, integer, integers, seconds
from rl_transport._base.fork import PerProcess
from rl_transport._base.operations import limit_time, operation, server_calls_until, waits_until
from rl_transport._delivery.consumer import (
    Consumer,
    Order,
    amounts,
    seat_fields,
    until_finished,
)
from rl_transport._delivery.handle import LeasingHandle
from rl_transport._delivery.lease import Lease
from rl_transport._delivery.limits import Limits
from rl_transport._delivery.team import Ranks
from rl_transport._objects.table import scripts
from rl_transport._objects.table.holds import Holds, Named
from rl_transport._objects.table.metrics import log_metric, read_metrics
from rl_transport._objects.table.options import take_options
from rl_transport._objects.table.reading import TableSource
from rl_transport._objects.table.replies import Claimed
from rl_transport._objects.table.resume import TableCheckpoints
from rl_transport._objects.table.scripts import column_words
from rl_transport._objects.table.survey import Row, Survey
from rl_transport._objects.table.writing import CellWriter, table_destination
from rl_transport._payload.carriers import checked_via
from rl_transport._payload.reader import reading
from rl_transport._payload.writer import Writer
from rl_transport._run.client import ObjectClient, Seat
from rl_transport._run.run import Run
from rl_transport._run.waiting import rounds
from rl_transport._server.names import word
from rl_transport._server.replies import R, Reply
from rl_transport._server.script import Script
from rl_transport._values.items import Batch, Item


def _distinct(rows: Iterable[int]) -> list[int]:
    return list(dict.fromkeys(integers("rows", rows)))


class Table(LeasingHandle):
    """Rows whose columns are filled in by stages. Each stage gets each row once.

    `stages` maps each stage to the columns that it needs, or to None if its readers will say. Rows
    `g * group_size` onwards form group `g`. A row is freed when every stage is done with it. A
    batch that is held for `lease_timeout` seconds, which may differ by stage, is offered again.
    A handle that has lost its lease on rows gets `LeaseLost` from any call that would change them.
    A group that has failed `max_attempts` times at one stage is dropped. `max_lag` and
    `per_version` turn on pacing as on `Queue`, counted in groups.

    `reader`, `rank` and `world_size` work as on `Queue`. The `replica_size` processes of one rank,
    numbered by `replica_rank`, get the same rows, which are done when all have acknowledged them.
    """

    @operation
    def __init__(
        self,
        run: Run,
        name: str,
        *,
        stages: Mapping[str, Iterable[str] | None] = STORED,
        group_size: int = STORED,
        max_rows: int | None = STORED,
        max_bytes: int | str = STORED,
        lease_timeout: float | Mapping[str, float | None] | None = STORED,
        max_attempts: int | None = STORED,
        max_lag: int | None = STORED,
        per_version: int | None = STORED,
        reader: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        replica_rank: int = 0,
        replica_size: int = 1,
        via: str = "redis",
        compress: bool = False,
    ) -> None:
        settings = {
            "stages": stages,
            "group_size": group_size,
            "max_rows": max_rows,
            "max_bytes": max_bytes,
            "lease_timeout": lease_timeout,
            "max_attempts": max_attempts,
            "max_lag": max_lag,
            "per_version": per_version,
        }
        ranks = Ranks.checked(rank, world_size, replica_rank, replica_size)
        fields = seat_fields("table", reader, ranks)
        checked_via(via)
        flag("compress", compress)
        self._client = client = ObjectClient(run, name, scripts.TABLE, settings, fields)
        limits = Limits(client, "max_rows")
        self._holds = PerProcess(functools.partial(Holds, client))
        self._source = TableSource(client, limits, self._holds)
        self._consumer = Consumer(client, limits, scripts.LEASES, self._source, ranks)
        self._checkpoints = TableCheckpoints(client, self._consumer)
        self._writer = Writer(client, table_destination(client, limits), via, compress)
        self._cells = CellWriter(client, self._writer, self._consumer)
        self._survey = PerProcess(functools.partial(Survey, client))

    @operation
    def allocate(self, count: int) -> range:
        """Row numbers that nobody has had before, also across `clear`."""
        count = integer("count", count, 0, 10**9)
        reply = self._client.call(scripts.ALLOCATE, amount=count)
        self._client.check(reply, so=", and takes no new rows", numbered_by="add_groups")
        return range(reply.first, reply.first + count)

    @operation
    def add_groups(
        self,
        indices: Iterable[int],
        columns: Mapping[str, Iterable[Any]] | None = None,
        *,
        shared: Mapping[str, Iterable[Any]] | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> list[int]:
        """Store group `g` for each index `g` that has never been used, and return those indices.

        A prompt feeder may therefore start again from any earlier point. `columns` has a cell for
        each row of these groups, and `shared` one for each index.
        """
        limit_time(timeout)
        return self._cells.add_groups(indices, columns, shared, version)

    @operation
    def write(
        self,
        rows: Iterable[int | Item | None],
        columns: Mapping[str, Iterable[Any]] | None = None,
        *,
        shared: Mapping[str, Iterable[Any]] | None = None,
        partial: bool | Iterable[bool] = False,
        completes: Batch | None = None,
        trim: bool = False,
        version: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Store one cell per row in each of `columns`: all of them, or none.

        `shared` has one cell per group, in the order in which `rows` come to the groups. The
        rows of a batch share one copy of it.
        `completes` is acknowledged in the same step. With or without it, nothing is stored if this
        handle has lost its lease on one of the rows, and otherwise that lease is renewed.
        With `trim`, the rows of `completes` that it has not written leave their groups.
        `partial`, for all rows or for each, offers the rows again to the stage that wrote them.
        A filler, whose key is None, is passed over, and so is a freed row among living ones.
        """
        limit_time(timeout)
        if flag("trim", trim) and completes is None:
            raise ValueError("trim needs completes, the batch whose unwritten rows are to go")
        named = self._holds.here.named(rows, fillers=True, completes=completes)
        self._cells.write(named, columns, shared, partial, completes, trim, version)

    @operation
    def take(
        self,
        stage: str,
        count: int,
        *,
        at_least: int | None = None,
        version: int | Callable[[], int | None] | None = None,
        min_version: int | None = None,
        max_version: int | None = None,
        redo: str | None = None,
        columns: Iterable[str] | None = None,
        whole_groups: bool = True,
        balance: Iterable[str] = (),
        pad: bool = False,
        max_tokens: int | None = None,
        token_columns: Iterable[str] = (),
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> Batch:
        """Lease `count` rows that have the stage's columns, oldest first, in whole groups.

        Each value is `{column: cell}`: the stage's columns or just `columns`, and any partial cell
        that the stage has left. A group with a row outside `min_version..max_version` is dropped
        and counted or, with `redo`, goes back to that stage.

        With pacing, the trainer and the stage that generates both pass their `version`. The latter
        gets only groups that can be trained on in time, so maybe fewer than `count` rows. It may
        pass a function that loads the newest weights and returns their version.

        With `max_tokens`, each rank gets the groups that fit that budget, counted over
        `token_columns`, and `count` is only an upper limit. Each such cell must be one sequence.

        With ranks, shares are balanced by the lengths of the `balance` columns. With `pad`, rows
        that do not divide evenly are taken too, and short shares are filled up with fillers.
        """
        options = take_options(
            version=version,
            min_version=min_version,
            max_version=max_version,
            redo=redo,
            columns=columns,
            whole_groups=whole_groups,
            balance=balance,
            pad=pad,
            max_tokens=max_tokens,
            token_columns=token_columns,
        )
        limit_time(timeout)
        how = reading(copy, device)
        self._holds.here.sweep()
        name = word("stage", stage)
        most, least = amounts(count, at_least)
        order = Order(group=name, most=most, least=least, options=options, how=how, version=version)
        return self._consumer.take(order)

    def batches(self, stage: str, size: int, **options: Any) -> Iterator[Batch]:
        """`take(stage, size, **options)` until the table has finished. Complete each batch."""
        return until_finished(lambda: self.take(stage, size, **options))

    @operation
    def read(
        self,
        rows: Iterable[int],
        columns: Iterable[str],
        *,
        partial: bool = False,
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> Batch:
        """Wait for cells and return their rows in the order asked. Takes and frees nothing.

        With `partial`, a partial cell will do.
        """
        numbers, words = integers("rows", rows), " ".join(column_words("columns", columns))
        limit_time(timeout)
        return Batch(self._source.read(numbers, words, bool(partial), reading(copy, device)))

    @operation
    def drop(self, rows: Iterable[int | Item]) -> None:
        """Free the whole groups of these rows, wherever they have got to."""
        self._change(scripts.DROP, self._holds.here.named(rows), outcome="dropped_discarded")

    @operation
    def recent_drops(self) -> list[dict[str, Any]]:
        """The `key`, `group`, `version` and `reason` of the rows dropped last, oldest first."""
        return self._source.recent_drops()

    @operation
    def reissue(self, rows: Iterable[int | Item], *, stage: str | None = None) -> int:
        """Take the batches that hold these rows away from their readers, and offer them again.

        Returns how many rows that is. Without `stage`, does so for every stage.
        """
        name = None if stage is None else word("stage", stage)
        return self._change(scripts.REISSUE, self._holds.here.named(rows), stage=name).rows

    @operation
    def missing(self, stage: str) -> dict[int, list[str]]:
        """The rows that a stage cannot take yet, each with the columns that it lacks."""
        missing = self._source.missing(word("stage", stage), pages=None)
        self._holds.here.note_missing(missing)
        return missing

    @operation
    def done(self, stage: str) -> bool:
        """Whether there have been rows, or a `finish`, and the stage has completed them all."""
        stats = self.stats()
        if f"waiting:{stage}" not in stats:
            raise self._client.error(
                b"no_stage", **self._source.facts_of_stage(word("stage", stage))
            )
        left = sum(stats[f"{status}:{stage}"] for status in ("unready", "waiting", "leased"))
        return not left and bool(stats["has_rows"] or stats["finished"])

    @operation
    def clear(self) -> None:
        """Drop every row, lease and metric, and undo `finish`. Writes to earlier rows then fail."""
        self._client.call(scripts.CLEAR)

    @operation
    def log(self, key: str, value: Any, *, append: bool = False) -> None:
        """Set a metric to a small value or, with `append`, add the value to the metric's list."""
        log_metric(self._client, key, value, append)

    @operation
    def metrics(self, *, reset: bool = False) -> dict[str, Any]:
        """Each metric's value, or its list. With `reset`, the lists start again after these."""
        return read_metrics(self._client, reset)

    @operation
    def rows(self) -> dict[int, Row]:
        """Every stored row, without its values. Fetches only what has changed since the last call.

        The first call goes through the whole table, and so does the first after `clear`.
        """
        return self._survey.here.update(watching=False)

    def watch(self, *, timeout: float | None = None) -> Iterator[dict[int, Row]]:
        """`rows()` now, after each change and at least once a second, and in the end `Timeout`."""
        return self._watch(
            math.inf if timeout is None else time.monotonic() + seconds("timeout", timeout)
        )

    @operation
    def _watch(self, ends: float) -> Iterator[dict[int, Row]]:
        def describe(elapsed: str) -> str:
            return f"the rows of {self._client.title} have been watched for {elapsed}"

        with waits_until(ends):
            for _ in rounds(self._client.signal("revised", counter="reader_wait_us"), describe):
                with server_calls_until(ends):
                    rows = self._survey.here.update(watching=True)
                yield rows

    @operation
    def claim(self, stage: str, rows: Iterable[int], *, below: int | None = None) -> bool:
        """Lease these rows to this handle for a stage, all or none, until `complete` or `redo`.

        False if one is not stored, is leased or done, or lacks a column of the stage; or if the
        stage has already leased or done `below` of the stored rows. If the handle ends first, the
        stage gets them again.
        """
        name, numbers = word("stage", stage), _distinct(rows)
        below = None if below is None else integer("below", below)
        if not numbers:
            raise ValueError("rows is empty; claim at least one")
        self._holds.here.sweep()

        def claim_from(seat: Seat) -> Claimed:
            def undo(reply: Claimed | None) -> None:
                if reply and reply.status == b"ok":
                    self._consumer.end(Lease(reply.number, seat.id, name), "undo")

            named: dict[str, Any] = {"undo": undo, "stage": name, "below": below}
            reply = self._client.call_from(seat, scripts.CLAIM, numbers, **named)
            if reply.status == b"ok":
                lease = Lease(reply.number, seat.id, name)
                self._holds.here.add(lease, numbers, None)
            return reply

        reply = self._client.with_seat(claim_from)
        return self._for_stage(name, reply)

    @operation
    def complete(self, stage: str, rows: Iterable[int | Item]) -> None:
        """Say that a stage is done with these rows, whoever holds them."""
        self._restage(stage, rows, done=True)

    @operation
    def redo(self, stage: str, rows: Iterable[int | Item]) -> None:
        """Offer stored rows to a stage as if it had never had them, whoever holds them."""
        self._restage(stage, rows, done=False)

    @operation
    def erase(self, rows: Iterable[int | Item], columns: Iterable[str]) -> None:
        """Free these cells. Stages that need them wait again. Shared cells stay."""
        named = self._holds.here.named(rows)
        self._change(scripts.ERASE, named, columns=" ".join(column_words("columns", columns)))

    def _restage(self, stage: str, rows: Iterable[int | Item], *, done: bool) -> None:
        name, named = word("stage", stage), self._holds.here.named(rows)
        let_go = functools.partial(named.let_go, name)  # also if the call fails after it has run
        reply = self._change(scripts.RESTAGE, named, undo=let_go, stage=name, done=done)
        let_go(reply)
        self._for_stage(name, reply)

    def _change(self, script: Script[R], rows: Named, **arguments: Any) -> R:
        """Run a script that changes rows, unless this handle has lost its lease on one."""
        guard = rows.guard(changes_cells=script is scripts.ERASE)
        reply = self._client.call(script, _distinct(rows.numbers), guard=guard, **arguments)
        if reply.status == b"lost":
            raise rows.explained(self._client.error(reply.status))
        return reply

    def _for_stage(self, stage: str, reply: Reply) -> bool:
        self._client.check(reply, **self._source.facts_of_stage(stage))
        return reply.status == b"ok"
