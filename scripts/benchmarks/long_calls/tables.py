"""Workloads of tables. A row's prompt is `value(row)` unless a workload says otherwise."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import rl_transport as rt
from scripts.benchmarks.long_calls.site import (
    MAX_CELLS,
    PATIENCE,
    PER_VERSION,
    Site,
    bulky_values,
    by_version,
    check_stats,
    pieces,
    raises,
    scatter,
    value,
    values,
    version_of,
    workload,
)

ONE_STAGE = {"train": ["prompt"]}
TWO_STAGES = {"score": ["prompt"], "train": ["prompt", "reward"]}


def stored_table(site: Site) -> tuple[rt.Table, range]:
    """The large table, filled up again, and its rows. Workloads free only its oldest rows.

    Its one stage needs whatever its latest reader has asked for.
    """
    table = rt.Table(site.stored_run, "table", stages={"train": None})
    stats = table.stats()
    first = stats["produced"] - stats["items"]
    for version, rows in by_version(range(stats["produced"], first + site.stored)):
        table.write(rows, {"prompt": values(rows)}, version=version)
    return table, range(first, first + site.stored)


def own_table(
    site: Site, count: int, stages: dict[str, list[str]], **options: Any
) -> tuple[rt.Table, range]:
    table = rt.Table(site.run, "table", stages=stages, **options)
    rows = table.allocate(count)
    for piece in pieces(rows, MAX_CELLS):
        table.write(piece, {"prompt": values(piece)})
    return table, rows


def take(table: rt.Table, stage: str, count: int, **options: Any) -> rt.Batch:
    return table.take(stage, count, timeout=PATIENCE, **options)


def check(batch: rt.Batch, rows: Iterable[int], attempt: int | None = None) -> None:
    assert batch.keys == list(rows), f"{len(batch)} other rows came, from {batch.keys[:1]} on"
    for item in batch:
        assert item.value["prompt"] == value(item.key), item
        assert attempt in (None, item.attempt), f"{item} is not at attempt {attempt}"


def tokens(row: int) -> np.ndarray:
    return np.arange(row, row + 1 + scatter(row, 40), dtype=np.int32)


@contextlib.contextmanager
def in_one_step(table: rt.Table, stage: str, count: int) -> Iterator[None]:
    """Checks from another thread that a stage sees either none of a write's rows or all of them."""
    ended = threading.Event()

    def watch() -> set[int]:
        seen = set()
        while not ended.wait(0.002):
            seen.add(table.stats()[f"waiting:{stage}"])
        return seen

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield
        finally:
            ended.set()
    assert watching.result() <= {0, count}, f"part of a write was visible: {watching.result()}"
    check_stats(table, {f"waiting:{stage}": count})


@workload
def table_write_scalars(site: Site) -> None:
    table = rt.Table(site.run, "table", stages={"train": ["reward"]}, max_rows=site.cells)
    rows, blocker = table.allocate(site.cells), table.allocate(1)
    rewards = [scatter(row, 1000) / 8 for row in rows]
    table.write(blocker, {"other": [0]})
    with raises(rt.Timeout):
        table.write(rows, {"reward": rewards}, timeout=0.05)
    check_stats(table, items=1)
    table.drop(blocker)
    with in_one_step(table, "train", len(rows)):
        table.write(rows, {"reward": rewards}, timeout=PATIENCE)
    with take(table, "train", len(rows)) as batch:
        assert batch.values == [{"reward": reward} for reward in rewards]
    check_stats(table, items=0, bytes=0, consumed=len(rows))


@workload
def table_write_and_replace_arrays(site: Site) -> None:
    table = rt.Table(site.run, "table", stages={"train": ["tokens", "prompt"]}, group_size=4)
    groups = range(site.cells // 5)
    rows = table.allocate(4 * len(groups))
    with in_one_step(table, "train", len(rows)):
        columns = {"tokens": [tokens(row + 1) for row in rows]}
        table.write(rows, columns, shared={"prompt": values(groups)})
    table.write(rows, {"tokens": [tokens(row) for row in rows]})
    with take(table, "train", len(rows)) as batch:
        assert batch.keys == list(rows)
        for item in batch:
            assert item.value["tokens"].tobytes() == tokens(item.key).tobytes(), item
            assert item.value["prompt"] == value(item.key // 4), item
    check_stats(table, items=0, bytes=0)


@workload
def table_wide_rows(site: Site) -> None:
    names = [f"column {number}" for number in range(250)]
    table = rt.Table(site.run, "table", stages={"train": names})
    rows = table.allocate(site.cells // len(names))
    columns = {name: values(range(at, at + len(rows))) for at, name in enumerate(names)}
    with in_one_step(table, "train", len(rows)):
        table.write(rows, columns)
    assert [row.whole for row in table.rows().values()] == [set(names)] * len(rows)
    with take(table, "train", len(rows)) as batch:
        assert batch.values == [{name: columns[name][row] for name in names} for row in rows]
    check_stats(table, items=0, bytes=0)


@workload
def table_large_groups(site: Site) -> None:
    """One shared cell creates a whole group, so a small write makes very many rows."""
    width, groups = 4096, range(max(1, site.size // 4096))
    table = rt.Table(site.run, "table", stages=TWO_STAGES, group_size=width)
    rows = table.allocate(width * len(groups))
    with in_one_step(table, "score", len(rows)):
        table.write(rows[::width], shared={"prompt": values(groups)})
    with take(table, "score", len(rows)) as batch:
        assert batch.values == [{"prompt": value(row // width)} for row in rows]
    table.drop(rows[::width])
    check_stats(table, items=0, bytes=0, dropped_discarded=len(rows))


@workload
def table_one_row_of_each_group(site: Site) -> None:
    """Each row that is named has to be cut out of a span that is as wide as any can be."""
    table, rows = own_table(site, site.size // 64 * 64, TWO_STAGES, group_size=64)
    assert len(table.rows()) == len(rows)
    named = rows[7::64]
    table.write(named, {"reward": list(named)})
    check(take(table, "train", len(named), whole_groups=False), named)
    table.complete("score", rows[9::64])
    table.erase(rows[11::64], ["prompt"])
    assert len(table.missing("train")) == len(rows) - len(named)
    assert len(table.rows()) == len(rows)
    table.drop(named)
    check_stats(table, items=0, bytes=0)


@workload
def table_many_stages(site: Site) -> None:
    """The number of rows stays the same here, because each of them costs work in every stage."""
    stages = {f"stage {number}": ["prompt"] for number in range(min(site.size // 400, 64))}
    table, rows = own_table(site, 1000, stages)
    check_stats(table, {f"waiting:{stage}": len(rows) for stage in stages})
    with take(table, "stage 0", len(rows)) as batch:
        check(batch, rows)
    table.drop(rows)
    check_stats(table, {f"waiting:{stage}": 0 for stage in stages}, items=0, bytes=0)


@workload
def table_write_completes(site: Site) -> None:
    table, rows = own_table(site, site.cells, TWO_STAGES)
    rewards = [row / 3 for row in rows]
    unfinished = [scatter(row, 2) == 0 for row in rows]
    again = [row for row in rows if unfinished[row]]
    batch = take(table, "score", len(rows))
    with in_one_step(table, "train", len(rows) - len(again)):
        table.write(rows, {"reward": rewards}, partial=unfinished, completes=batch)
    with take(table, "score", len(again)) as batch:
        check(batch, again)
        assert [(item.age, item.value["reward"]) for item in batch] == [(1, r / 3) for r in again]


@workload
def table_reissue(site: Site) -> None:
    table, rows = own_table(site, site.cells, TWO_STAGES)
    batch = take(table, "score", len(rows))
    table.reissue(rows[-1:])
    with raises(rt.LeaseLost):
        table.write(rows, {"reward": list(rows)}, completes=batch)
    check_stats(table, {"waiting:train": 0, "waiting:score": len(rows)}, in_flight=0)
    take(table, "score", len(rows)).release()
    check(take(table, "score", len(rows)), rows, attempt=3)


@workload
def table_many_leases(site: Site) -> None:
    table, rows = own_table(site, site.many, ONE_STAGE)
    with rt.Table(site.run, "table") as reader:
        for row in rows:
            assert reader.claim("train", [row])
        table.reissue(rows[-1:])
        table.complete("train", rows[:1])
        check_stats(table, {"waiting:train": 1, "leased:train": len(rows) - 2}, consumed=1)
    check(take(table, "train", len(rows) - 1), rows[1:], attempt=2)


@workload
def table_take_other_columns(site: Site) -> None:
    table, rows = stored_table(site)
    with take(table, "train", 1, columns=["prompt"]) as batch:
        check(batch, rows[:1])
    assert not table.take("train", 1, at_least=0, columns=["reward"])
    check_stats(table, {"unready:train": site.stored - 1, "waiting:train": 0})
    assert table.missing("train") == {row: ["reward"] for row in rows[1:]}
    with take(table, "train", site.size - 1, columns=["prompt"]) as batch:
        check(batch, rows[1 : site.size])


@workload
def table_min_version(site: Site) -> None:
    table, rows = stored_table(site)
    oldest_kept = version_of(rows[site.size * 3 // 4])
    first, before = oldest_kept * PER_VERSION, table.stats()["dropped_stale"]
    count = min(site.size, rows.stop - first)
    batch = take(table, "train", site.size, at_least=1, columns=["prompt"], min_version=oldest_kept)
    with batch:
        check(batch, range(first, first + count))
    check_stats(table, dropped_stale=before + first - rows[0])


@workload
def table_read(site: Site) -> None:
    table, rows = stored_table(site)
    asked = sorted(rows[-site.size :], key=lambda row: scatter(row, 2**20))
    check(table.read(asked, ["prompt"], timeout=PATIENCE), asked)
    with raises(rt.Timeout):
        table.read([*asked[1:], rows.stop], ["prompt"], timeout=0.05)
    with rt.Observer(site.url) as observer:
        assert observer.peek(site.stored_run.name, "table")["key"] in rows


@workload
def table_rows(site: Site) -> None:
    table, rows = stored_table(site)
    assert sorted(table.rows()) == list(rows)
    claimed = rows[: site.size]
    assert table.claim("train", claimed)
    assert sorted(key for key, row in table.rows().items() if row.leased) == list(claimed)
    table.drop(rows[:1])
    assert sorted(table.rows()) == list(rows[1:])
    table.complete("train", claimed)
    check_stats(table, items=site.stored - site.size, in_flight=0)


@workload
def table_claim_redo_erase(site: Site) -> None:
    table, rows = own_table(site, site.size, TWO_STAGES)
    assert not table.claim("score", [*rows[1:], rows.stop])
    check_stats(table, {"leased:score": 0, "waiting:score": len(rows)})
    table.complete("score", rows)
    check_stats(table, {"waiting:score": 0})
    table.redo("score", rows)
    check_stats(table, {"waiting:score": len(rows)})
    table.erase(rows, ["prompt"])
    check_stats(table, {"unready:score": len(rows)}, bytes=0)


@workload
def table_scattered_drops(site: Site) -> None:
    """Every other number is freed, so that `clear` has as many ranges to join as there can be."""
    table, rows = own_table(site, site.size, ONE_STAGE)
    table.drop(rows[::2])
    check(table.read(rows[1::2], ["prompt"], timeout=PATIENCE), rows[1::2])
    table.clear()
    check_stats(table, items=0, bytes=0, dropped_discarded=len(rows))
    with raises(rt.Gone):
        table.write(rows[: site.cells], {"prompt": values(rows[: site.cells])})


@workload
def table_balanced_ranks(site: Site) -> None:
    """Two of very many ranks read a step, and are then launched again as a team of four."""
    table = rt.Table(site.run, "table", stages={"train": ["tokens"]})
    rows = table.allocate(site.size // 4 * 4)
    for piece in pieces(rows, MAX_CELLS):
        table.write(piece, {"tokens": [tokens(row) for row in piece]})
    for world_size, ranks in ((site.ranks, (0, site.ranks - 1)), (4, range(4))):
        each = len(rows) // world_size
        readers = [rt.Table(site.run, "table", rank=r, world_size=world_size) for r in ranks]
        shares = [take(reader, "train", each, balance=["tokens"]) for reader in readers]
        assert len({row for share in shares for row in share.keys}) == each * len(shares)
        loads = [sum(len(row["tokens"]) for row in share.values) for share in shares]
        # Rows are evened out one page at a time, which does little among thousands of ranks.
        assert world_size > 4 or max(loads) - min(loads) <= 40, loads
        check_stats(table, in_flight=each * world_size)


@workload
def table_resume(site: Site) -> None:
    table, rows = own_table(site, site.size, ONE_STAGE)
    covered, beyond = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    trainer = rt.Table(site.run, "table", reader="trainer")
    take(trainer, "train", len(covered)).ack()
    state = trainer.state_dict()
    take(trainer, "train", len(beyond)).ack()
    trainer = rt.Table(site.run, "table", reader="trainer")
    trainer.load_state_dict(state)
    check_stats(table, items=len(beyond), consumed=len(covered), kept_bytes=0)
    check(take(trainer, "train", len(beyond)), beyond, attempt=1)


@workload
def table_metrics(site: Site) -> None:
    table = rt.Table(site.run, "table", stages=ONE_STAGE)
    numbers = range(site.many)
    for number in numbers:
        table.log("loss", value(number), append=True)
        table.log(f"rewards of task {number}", number / 3, append=True)
        table.log(f"best of task {number}", number)
    lists = {f"rewards of task {number}": [number / 3] for number in numbers}
    single = {f"best of task {number}": number for number in numbers}
    assert table.metrics(reset=True) == {"loss": values(numbers), **lists, **single}
    assert table.metrics() == single
    table.clear()
    assert table.metrics() == {}


@workload
def table_large_inline_values(site: Site) -> None:
    table = rt.Table(site.run, "table", stages={"train": ["image"]}, via="inline")
    sent = bulky_values(site.size)
    with in_one_step(table, "train", len(sent)):
        table.write(table.allocate(len(sent)), {"image": sent})
    assert [row["image"] for row in take(table, "train", len(sent)).values] == sent


@workload
def table_clear(site: Site) -> None:
    table, rows = stored_table(site)
    table.clear()
    check_stats(table, items=0, bytes=0)
    with raises(rt.Gone):
        table.read(rows[-1:], ["prompt"], timeout=PATIENCE)


@workload
def table_token_budget(site: Site) -> None:
    stages, rows = ONE_STAGE, range(site.size)
    tables = [rt.Table(site.run, "table", stages=stages, rank=n, world_size=2) for n in range(2)]
    for piece in pieces(rows, MAX_CELLS):
        assert tables[0].add_groups(piece, {"prompt": list(map(tokens, piece))}) == list(piece)
    options = {"max_tokens": 9 * site.size, "token_columns": ["prompt"]}
    batches = [take(table, "train", site.size, **options) for table in tables]
    taken = sorted(key for batch in batches for key in batch.keys)
    assert taken == list(range(len(taken)))
    assert all(0 <= 9 * site.size - batch.tokens["prompt"] <= 40 for batch in batches)
    tables[0].configure(lease_timeout=0.001)
    check_stats(tables[0], in_flight=0)
    tables[0].clear()
    assert tables[0].add_groups(rows[-5:], {"prompt": [0] * 5}) == []


@workload
def table_redo(site: Site) -> None:
    stages = {"log": ["reward"], **TWO_STAGES}
    table, rows = own_table(site, site.cells // 8 * 8, stages, group_size=8)
    scorer = rt.Table(site.run, "table")
    batch = take(scorer, "score", len(rows))
    scorer.write(rows, {"reward": values(rows)}, completes=batch, version=9)
    logged = take(table, "log", len(rows))
    assert not take(table, "train", 8, at_least=0, max_version=5, redo="score")
    check_stats(table, redone=len(rows), in_flight=0)
    with raises(rt.LeaseLost):
        logged.ack()
    table.finish()
    scorer.close()
    with raises(rt.Finished):
        take(table, "train", 8, redo="score")
    assert table.recent_drops()[-1]["reason"] == "stale"
    check_stats(table, dropped_stale=len(rows))


@workload
def table_lost_rows(site: Site) -> None:
    """A handle asks which of its rows have been freed only once it remembers 4,096."""
    table, rows = own_table(site, max(site.size, 4096), TWO_STAGES)
    batch, overseer = take(table, "score", len(rows)), rt.Table(site.run, "table")
    overseer.complete("score", rows[-1:])
    table.erase(rows[:-1], ["reward"])
    with raises(rt.LeaseLost):
        table.drop(batch.keys)
    check_stats(table, {"waiting:score": len(rows) - 1})
    overseer.drop(rows)
    assert not take(table, "score", 1, at_least=0)
