"""Workloads of launches, of lost processes, and of trainers that resume from a checkpoint."""

import contextlib
from typing import Any

import rl_transport as rt
from rl_transport._run.launch import report_loss, take_back_losses
from rl_transport._run.run import membership_of
from scripts.benchmarks.long_calls.others import join_members
from scripts.benchmarks.long_calls.site import (
    PATIENCE,
    Site,
    check,
    check_stats,
    pieces,
    raises,
    value,
    values,
    workload,
)


def launched(site: Site) -> rt.Run:
    run = rt.connect(site.url, site.run.name)
    run.begin(timeout=PATIENCE)
    return run


def fail(handle: Any) -> None:
    with contextlib.suppress(RuntimeError), handle:
        raise RuntimeError("out of memory")


@workload
def launch_after_many_objects_and_trainers(site: Site) -> None:
    names = [f"queue {number}" for number in range(site.many // 2)]
    with launched(site) as earlier:
        join_members(site, site.many, token=membership_of(earlier).standing.token)
        for name in names:
            with rt.Queue(earlier, name) as queue:
                queue.finish()
    with launched(site):
        for name in names[::20]:
            with rt.Queue(site.run, name) as queue:
                queue.put("open again")
        alive = [member for member in site.run.status()["members"] if member["state"] == "alive"]
        assert len(alive) == 2, f"{len(alive) - 2} trainers of the earlier launch are left"


@workload
def launch_after_many_failed_episodes(site: Site) -> None:
    numbers = range(site.many // 3)
    with launched(site) as earlier:
        rt.TrainerFetcher(earlier).request(numbers)
        for _ in range(2 * len(numbers)):  # an episode is given up after its second failure
            requests = (publisher := rt.RolloutPublisher(site.run, 0, 1)).requests(timeout=PATIENCE)
            next(requests)
            fail(publisher)
        publisher = rt.RolloutPublisher(site.run, 0, 1)
        assert publisher.wanted() == []
    with launched(site):
        assert publisher.wanted() == list(numbers)


@workload
def launch_with_many_readers_of_weights(site: Site) -> None:
    readers = [rt.Weights(site.run) for _ in range(site.many // 2)]
    with launched(site) as earlier:
        weights, versions = rt.Weights(earlier), readers[0].follow(timeout=PATIENCE)
        weights.publish("earlier")
        assert next(versions).value == "earlier"
        for reader in readers[1:]:
            reader.latest(timeout=PATIENCE)
        weights.wait_loaded(len(readers), timeout=PATIENCE)
    assert list(versions) == []
    with launched(site) as run:
        with raises(rt.Timeout):
            readers[-1].poll(timeout=0.05)
        for _ in range(3):  # after which the server forgets who has read the first version
            rt.Weights(run).publish("later")
        assert readers[-1].latest(timeout=PATIENCE).value == "later"


@workload
def launch_loses_many_workers(site: Site) -> None:
    """Only the first worker ever connects, and it is left with everybody's numbers."""
    workers = range(site.size)
    with launched(site) as run:
        fetcher, member = rt.TrainerFetcher(run), membership_of(run).member()
        publisher = rt.RolloutPublisher(site.run, 0, len(workers))
        fetcher.request(workers)
        for worker in workers[1:]:
            report_loss(member, "worker", worker, len(workers), "no GPU")
        while len(wanted := publisher.wanted()) < len(workers):
            with raises(rt.Timeout):
                fetcher.fetch(workers[-1:], timeout=0.2)
        assert wanted == list(workers)
        take_back_losses(member, "worker", workers, len(workers))
        assert "failed for good" not in str(run.status()["diagnosis"])
    with launched(site):
        publisher.store(value(workers[-1]), number=workers[-1])
        check(rt.TrainerFetcher(site.run).fetch(workers[-1:], timeout=PATIENCE), workers[-1:])


@workload
def former_writer_of_many_objects_fails(site: Site) -> None:
    """The run remembers only some of the objects that a process wrote to, but always the last."""
    queues = [rt.Queue(site.run, f"queue {number}") for number in range(100)]
    with rt.connect(site.url, site.run.name) as run:
        for queue in queues:
            with rt.Queue(run, queue.name) as writer:
                writer.put(value(1))
        fail(run)
    for queue in queues:
        with queue.get(timeout=PATIENCE) as batch:
            check(batch, [1])
    with raises(rt.WorkerFailed):
        queues[-1].get(timeout=PATIENCE)


@workload
def queue_trainer_goes_back(site: Site) -> None:
    worker = rt.Queue(site.run, "queue", max_lag=1, per_version=site.stored)
    trainer = rt.Queue(site.run, "queue")
    assert not trainer.get(at_least=0, version=20)
    for piece in pieces(range(1, site.stored + 1), site.size):
        worker.put_many(values(piece), version=20)
    with contextlib.ExitStack() as stack:
        reserve = (worker.reserve(version=20, timeout=PATIENCE) for _ in range(site.many))
        slots = list(map(stack.enter_context, reserve))
        assert not trainer.get(at_least=0, version=19, timeout=PATIENCE)
        check_stats(trainer, items=0, dropped_stale=site.stored)
        for slot in slots:
            slot.put("abandoned")
    check_stats(trainer, items=0, reserved=0, dropped_stale=site.stored + site.many)


def fed_table(site: Site, count: int) -> rt.Table:
    table = rt.Table(site.run, "table", stages={"train": ["prompt"]}, reader="trainer")
    for piece in pieces(range(count), site.cells):
        table.add_groups(piece, {"prompt": values(piece)}, timeout=PATIENCE)
    return table


def state_without(site: Site, count: int, used: range) -> dict[str, Any]:
    """The state of a table that has dropped these groups, and that is gone."""
    table = fed_table(site, count)
    table.drop(used)
    state = table.state_dict()
    table.delete()
    return state


@workload
def table_skips_many_ranges(site: Site) -> None:
    groups = range(site.size)
    state = state_without(site, len(groups), groups[::2])
    table = fed_table(site, len(groups))
    table.load_state_dict(state)
    left = groups[1::2]
    check_stats(table, items=len(left), dropped_duplicate=len(groups) - len(left))
    assert table.take("train", len(left), timeout=PATIENCE).keys == list(left)


@workload
def table_skips_one_range_over_many(site: Site) -> None:
    groups = range(site.size)
    state = state_without(site, len(groups), groups[:-1])
    table = fed_table(site, len(groups))
    table.drop(groups[:-1:2])
    table.load_state_dict(state)
    check_stats(table, items=1, dropped_duplicate=len(groups[1:-1:2]))
    assert table.state_dict()["used"] == state["used"]
