"""Weights across launches, and the waits for new versions and for readers."""

import asyncio
import contextlib

import pytest

import rl_transport as rt
from rl_transport import aio
from tests.episodes.support import crash
from tests.queue.support import MOMENT, PATIENCE
from tests.support import eventually


@pytest.fixture
def trainer(join):
    def begin():
        (run := join()).begin()
        return run

    return begin


@pytest.fixture
def relaunched(trainer):
    with trainer() as run:
        rt.Weights(run).publish("old", version=7)
    return trainer


@pytest.mark.core
def test_workers_wait_for_this_launchs_first_version(join, relaunched, background):
    survivor = rt.Weights(join())
    assert survivor.latest().value == "old"  # no new launch has begun
    run, worker = relaunched(), rt.Weights(join())
    first_reads = worker.poll, worker.latest, worker.open, worker.prefetch
    for read in (*first_reads, survivor.latest, survivor.poll):
        with pytest.raises(rt.Timeout, match="v7 of an earlier launch"):
            read(timeout=MOMENT)
    assert "waits for this launch's first weights" in run.status()["diagnosis"]
    assert rt.Weights(run).latest().value == worker.get(7).value == "old"
    polling = background(survivor.poll, timeout=PATIENCE)
    rt.Weights(run).publish("new", version=1)
    assert polling.result(PATIENCE).value == worker.latest().value == "new"


def test_a_launch_that_publishes_nothing_brings_no_old_weights_back(join, relaunched):
    relaunched().close()
    relaunched()
    with pytest.raises(rt.Timeout, match="earlier launch"):
        rt.Weights(join()).latest(timeout=MOMENT)


@pytest.mark.parametrize("publisher", ["the trainer, before begin", "another process"])
def test_weights_from_between_two_launches_stand(join, relaunched, publisher):
    run = join()
    with join() if publisher == "another process" else contextlib.nullcontext(run) as other:
        rt.Weights(other).publish("new")
    run.begin()
    assert rt.Weights(join()).latest(timeout=PATIENCE).value == "new"


def test_a_waiting_rank_of_the_earlier_launch_joins_no_new_one(join, trainer, background):
    with trainer():
        old = rt.Weights(join(), rank=1, world_size=2)
        waiting = background(old.publish, {1: "old"}, timeout=PATIENCE)
        eventually(lambda: old._publisher._rank.here.has_met)
    run = trainer()
    with pytest.raises(rt.Timeout, match="rank 1"):
        rt.Weights(run, rank=0, world_size=2).publish({0: "new"}, timeout=0.3)
    with pytest.raises(rt.LeaseLost):
        waiting.result(PATIENCE)


@pytest.mark.core
def test_follow_gives_newer_versions_up_to_the_last_and_then_ends(join, trainer):
    reader, run = rt.Weights(join()), trainer()
    weights, versions = rt.Weights(run), reader.follow(timeout=PATIENCE)
    weights.publish("first")
    assert next(versions).value == "first"
    weights.publish("skipped")
    weights.publish("last")
    run.close()
    assert [item.value for item in versions] == ["last"]

    with pytest.raises(rt.Timeout, match="No launch is under way"):
        next(reader.follow(timeout=MOMENT))


def test_follow_ends_rather_than_go_on_into_the_next_launch(join, trainer):
    with trainer() as run:
        rt.Weights(run).publish("old")
        versions = rt.Weights(join()).follow(timeout=PATIENCE)
        assert next(versions).value == "old"
    rt.Weights(trainer()).publish("new")
    assert list(versions) == []


def test_follow_that_starts_between_launches_waits_for_the_next(join, relaunched):
    versions = rt.Weights(join()).follow(timeout=PATIENCE)
    assert next(versions).value == "old"
    with relaunched() as run:
        rt.Weights(run).publish("new")
    assert [item.value for item in versions] == ["new"]


def test_the_awaited_twins(join, trainer):
    async def main():
        run, reader = aio.wrap(trainer()), aio.Weights(aio.wrap(join()))
        await run.begin()
        weights, seen = aio.Weights(run), []
        await weights.publish("only")
        async for item in reader.follow(timeout=PATIENCE):
            seen.append(item.value)
            await weights.wait_loaded(1, timeout=PATIENCE)
            await run.close()
        return seen

    assert asyncio.run(main()) == ["only"]


@pytest.mark.core
def test_wait_loaded_counts_each_other_reader_of_the_last_publication_once(join, background):
    weights, first, second = (rt.Weights(join()) for _ in range(3))
    with pytest.raises(ValueError, match="publish first"):
        weights.wait_loaded(1)
    weights.publish("old")
    second.latest()
    weights.publish("new")
    for reader in (weights, first, first):
        reader.latest()
    with pytest.raises(rt.Timeout, match="1 of 2 readers have v2"):
        weights.wait_loaded(2, timeout=MOMENT)
    first.close()
    waiting = background(weights.wait_loaded, 2, timeout=PATIENCE)
    second.poll()
    assert waiting.result(PATIENCE) is None


def test_wait_loaded_raises_if_a_reader_has_failed_and_too_few_are_left(join):
    weights, first, second = (rt.Weights(join()) for _ in range(3))
    weights.publish("new")
    first.latest()
    crash(first, "out of memory")
    with pytest.raises(rt.Timeout):
        weights.wait_loaded(1, timeout=MOMENT)
    second.latest()
    with pytest.raises(rt.WorkerFailed, match="out of memory"):
        weights.wait_loaded(2, timeout=PATIENCE)
