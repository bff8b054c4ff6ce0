"""Pacing, counted in groups."""

import asyncio
import random

import pytest

import rl_transport as rt
from rl_transport import aio
from tests.support import eventually
from tests.table.support import consume, counters, ready

STAGES = {"rollout": ["prompt"], "train": ["response"]}


@pytest.fixture
def paced(open_table):
    """Groups of two rows. The trainer takes two at each version, and they may be one behind."""

    def opened(groups=20, **options):
        defaults = {"stages": STAGES, "group_size": 2, "max_lag": 1, "per_version": 2}
        table = open_table(**defaults | options)
        table.add_groups(range(groups), shared={"prompt": list(range(groups))})
        return table

    return opened


def complete(table, batch, column="response", **options):
    table.write(batch.keys, {column: batch.keys}, completes=batch, **options)


def groups_of(batch):
    return sorted({key // 2 for key in batch.keys})


@pytest.mark.core
def test_only_what_can_be_trained_on_in_time_is_admitted(paced):
    table = paced()
    batch = table.take("rollout", 40, version=0, timeout=20)
    assert groups_of(batch) == [0, 1, 2, 3] and {item.version for item in batch} == {0}
    assert counters(table, "reserved") == (4,)
    complete(table, batch)
    assert consume(table, "train", 4, version=0) == [0, 1, 2, 3]

    with pytest.raises(rt.Timeout, match="Newer weights"):
        table.take("rollout", 2, version=0, timeout=0.01)
    assert groups_of(ready(table, "rollout", version=1)) == [4, 5]


def test_a_finished_table_holds_workers_back_until_the_trainer_moves_on(
    paced, open_table, background, join
):
    table, newest = paced(groups=5), [0]
    table.finish()
    complete(table, ready(table, "rollout", version=0))
    taking = background(open_table().take, "rollout", 2, version=lambda: newest[0], timeout=20)
    run = join()
    eventually(lambda: "held back by the pacing" in run.status()["diagnosis"])

    consume(table, "train", 4, version=0)
    newest[0] = 1
    consume(table, "train", 4, version=1)
    assert [(item.key, item.version) for item in taking.result()] == [(8, 1), (9, 1)]


def test_a_plain_version_that_is_outdated_does_not_wait(paced):
    table = paced()
    complete(table, ready(table, "rollout", version=0))
    consume(table, "train", 4, version=0)
    consume(table, "train", 4, version=1)
    with pytest.raises(rt.Timeout, match=r"no rollout of v0 .* trainer is at v1"):
        table.take("rollout", 2, version=0)


def test_the_trainer_waits_for_a_slow_group_and_takes_it_first(paced):
    table = paced()
    slow = table.take("rollout", 2, version=0)
    complete(table, ready(table, "rollout", version=0))
    assert consume(table, "train", 4, version=0) == [2, 3, 4, 5]
    complete(table, ready(table, "rollout", version=1))

    assert not ready(table, "train", 4, version=1)
    complete(table, slow)
    assert groups_of(ready(table, "train", 4, version=1)) == [0, 3]
    assert counters(table, "dropped") == (0,)


def test_a_dropped_or_released_group_gives_its_place_up(paced):
    table = paced()
    first, second, _ = (table.take("rollout", count, version=0) for count in (2, 2, 4))
    table.drop(first.keys)
    second.release()
    assert counters(table, "reserved") == (2,)
    again = ready(table, "rollout", version=0)
    assert groups_of(again) == [1, 4]

    again.release()
    assert {item.version for item in ready(table, "rollout", version=1)} == {1}


def test_a_begun_group_keeps_its_place_ahead_of_fresh_ones(paced):
    table = paced()
    first, begun = (table.take("rollout", count, version=0) for count in (2, 6))
    table.write(begun.keys, {"notes": begun.keys})
    first.release()
    begun.release()
    assert groups_of(table.take("rollout", 6, version=1)) == [1, 2, 3]
    assert counters(table, "reserved") == (3,)


def test_a_middle_stage_gets_a_short_batch_when_no_more_is_admitted(paced):
    table = paced(stages={"rollout": ["prompt"], "reward": ["response"], "train": ["reward"]})
    complete(table, ready(table, "rollout", version=0))
    assert len(table.take("reward", 32, timeout=20)) == 8


def test_a_token_budget_that_pacing_cannot_fill_does_not_wait(paced):
    table = paced()
    batch = ready(table, "rollout", version=0)
    table.write(batch.keys, {"response": [[1, 2]] * 8}, completes=batch)
    options = {"max_tokens": 1000, "token_columns": ["response"], "timeout": 20}
    assert len(table.take("train", 100, version=0, **options)) == 8


def test_a_trainer_that_goes_back_has_the_newer_groups_redone(paced, open_table):
    worker, trainer = paced(), open_table()
    assert not ready(trainer, "train", version=5)
    complete(worker, worker.take("rollout", 2, version=5))
    under_way = worker.take("rollout", 2, version=5)
    ready(trainer, "train", 2, version=5).put_back()

    assert not ready(trainer, "train", version=3, redo="rollout")
    with pytest.raises(rt.LeaseLost):
        complete(worker, under_way)
    assert not ready(worker, "rollout", version=5)
    assert groups_of(ready(worker, "rollout", version=3)) == [0, 1, 2, 3]


def test_ranks_share_the_groups_of_one_version(paced, open_table):
    worker = paced()
    ranks = [open_table(reader="trainer", rank=rank, world_size=2) for rank in (0, 1)]
    for version in range(3):
        complete(worker, ready(worker, "rollout", version=version))
        shares = [consume(rank, "train", 2, version=version) for rank in ranks]
        assert sorted(shares[0] + shares[1]) == list(range(4 * version, 4 * version + 4))
        assert counters(worker, "waiting:train", "dropped") == (4, 0)


def test_groups_that_the_trainer_has_left_too_long_are_dropped(paced):
    table = paced()
    complete(table, ready(table, "rollout", version=0))
    assert not ready(table, "train", version=2)
    assert {drop["reason"] for drop in table.recent_drops()} == {"stale"}
    assert len(ready(table, "rollout", version=2)) == 8


def test_mistakes(paced, open_table):
    with pytest.raises(ValueError, match="both max_lag and per_version"):
        open_table(max_lag=1)
    table = paced(stages={**STAGES, "log": ["response"]})
    with pytest.raises(ValueError, match="whole_groups"):
        table.take("rollout", 2, version=0, whole_groups=False)
    with pytest.raises(TypeError, match="version"):
        table.take("rollout", 2, version=lambda: "new")
    complete(table, ready(table, "rollout", version=0))
    with pytest.raises(ValueError, match="will not admit"):
        table.take("train", 10, version=0)
    with pytest.raises(ValueError, match=r"'train' .* already takes with the trainer's version"):
        table.take("log", 2, version=0)
    assert counters(table, "waiting:train", "waiting:log") == (8, 8)


@pytest.mark.parametrize(("size", "seed"), [(1, 0), (3, 1)])
def test_under_any_order_of_events_nothing_is_late_or_made_in_vain(paced, size, seed):
    table, rng = paced(groups=40, group_size=size, max_lag=2), random.Random(seed)
    table.finish()
    version, playing, trained = 0, [], []
    for _ in range(3000):
        event = rng.choice(["take", "take", "end", "end", "train"])
        if event == "take" and table.stats()["waiting:rollout"]:
            batch = ready(table, "rollout", size, version=max(0, version - rng.choice([0, 0, 1])))
            playing += [batch] * bool(batch)
        elif event == "end" and playing:
            batch, fate = playing.pop(rng.randrange(len(playing))), rng.random()
            rows = batch.keys[: rng.randint(1, size)]
            if fate < 0.15:
                batch.release()
            else:
                columns = {"response": rows}
                table.write(rows, columns, partial=fate < 0.3, completes=batch, trim=True)
        elif event == "train":
            try:
                batch = table.take("train", 2 * size, version=version, timeout=0)
            except rt.Timeout:
                continue
            except rt.Finished:
                break
            assert all(0 <= version - item.version <= 2 for item in batch)
            trained += {key // size for key in batch.keys}
            batch.ack()
            version += 1
    assert sorted(trained) == list(range(40))
    assert counters(table, "dropped_stale", "reserved", "items") == (0, 0, 0)


def test_awaited_twins(server, run_name):
    async def main():
        async with aio.connect(server.url, run=run_name) as run:
            options = {"group_size": 2, "max_lag": 0, "per_version": 1, "lease_timeout": 60}
            table = aio.Table(run, "samples", stages=STAGES, **options)
            await table.add_groups([0, 1], shared={"prompt": ["a", "b"]})
            batch = await table.take("rollout", 4, version=lambda: 7)
            await batch.renew()
            await table.write([0], {"response": [[5, 6]]}, completes=batch, trim=True)
            async with await table.take("train", 2, version=7) as batch:
                return batch[0].version, [list(each.data["response"]) for each in batch.pack(8)]

    assert asyncio.run(main()) == (7, [[5, 6]])
