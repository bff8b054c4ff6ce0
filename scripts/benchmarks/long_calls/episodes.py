"""Workloads of episodes. An episode is `value(number)` unless a workload says otherwise."""

from collections.abc import Iterable
from typing import Any

import rl_transport as rt
from scripts.benchmarks.long_calls.site import (
    PATIENCE,
    Site,
    bulky_values,
    check,
    check_stats,
    raises,
    scatter,
    value,
    without_warnings,
    workload,
)


def steps_of(number: int) -> int:
    return 1 + scatter(number, 200)


def store(publisher: rt.RolloutPublisher, numbers: Iterable[int]) -> None:
    for number in numbers:
        publisher.store(value(number), number=number, steps=steps_of(number), confirm=False)
    publisher.flush()


def stored_episodes(site: Site) -> tuple[rt.TrainerFetcher, rt.RolloutPublisher, range]:
    """The large object, filled up again, and its numbers. Workloads free only the lowest."""
    fetcher = rt.TrainerFetcher(site.stored_run)
    publisher = rt.RolloutPublisher(site.stored_run, 0, 1)
    stats = fetcher.stats()
    first = stats["produced"] - stats["items"]
    store(publisher, range(stats["produced"], first + site.stored))
    return fetcher, publisher, range(first, first + site.stored)


def fetch(fetcher: rt.TrainerFetcher, numbers: Iterable[int], **options: Any) -> rt.Batch:
    return fetcher.fetch(numbers, timeout=PATIENCE, **options)


@workload
def episodes_fetch_shuffled(site: Site) -> None:
    fetcher, _, numbers = stored_episodes(site)
    with rt.Observer(site.url) as observer:
        assert observer.peek(site.stored_run.name, "episodes")["key"] in numbers
    asked = sorted(numbers[: site.size], key=lambda number: scatter(number, 2**20))
    with fetch(fetcher, asked) as batch:
        check(batch, asked)
    check_stats(fetcher, items=site.stored - site.size)


@workload
def episodes_fetch_max_steps(site: Site) -> None:
    fetcher, _, numbers = stored_episodes(site)
    within = numbers[: site.size // 2]
    with fetch(fetcher, numbers[: site.size], max_steps=sum(map(steps_of, within))) as batch:
        check(batch, within)
    check_stats(fetcher, items=site.stored - site.size)


@workload
def episodes_fetch_with_gaps(site: Site) -> None:
    fetcher, publisher = rt.TrainerFetcher(site.run), rt.RolloutPublisher(site.run, 0, 1)
    numbers = range(site.size)
    there = [number for number in numbers if scatter(number, 2)]
    store(publisher, there)
    with raises(rt.Timeout):
        fetcher.fetch(numbers, timeout=0.05)
    with fetch(fetcher, numbers, at_least=len(there)) as batch:
        check(batch, there)
    assert publisher.wanted() == sorted(set(numbers) - set(there))
    check_stats(fetcher, items=0, awaited=0)


@workload
def episodes_fetch_by_ranks(site: Site) -> None:
    publisher = rt.RolloutPublisher(site.run, 0, 1)
    store(publisher, range(site.size))
    ranks = [rt.TrainerFetcher(site.run, rank=rank, world_size=2) for rank in range(2)]
    for rank, fetcher in enumerate(ranks):
        with fetch(fetcher, range(site.size)) as batch:
            check(batch, range(rank, site.size, 2))
    check_stats(publisher, consumed=site.size)


@workload
def episodes_request_and_discard(site: Site) -> None:
    fetcher, numbers = rt.TrainerFetcher(site.run), range(site.size)
    fetcher.request(numbers)
    even, odd = (rt.RolloutPublisher(site.run, worker, 2) for worker in range(2))
    assert odd.wanted() == list(numbers[1::2])
    fetcher.request(numbers, again=True)
    assert odd.wanted() == list(numbers)
    fetcher.discard(numbers[::2])
    assert next(even.requests(timeout=PATIENCE)) == 1
    fetcher.discard(numbers)
    check_stats(fetcher, wanted=0)


@workload
def episodes_other_num_workers(site: Site) -> None:
    fetcher, publisher = rt.TrainerFetcher(site.run), rt.RolloutPublisher(site.run, 1, 3)
    fetcher.request(range(site.size))
    fetcher.configure(num_workers=2)
    assert publisher.wanted() == list(range(1, site.size, 2))


@workload
def episodes_worker_leaves(site: Site) -> None:
    fetcher = rt.TrainerFetcher(site.run)
    staying, leaving = (rt.RolloutPublisher(site.run, worker, 2) for worker in range(2))
    fetcher.request(range(site.size))
    leaving.close()
    assert staying.wanted() == list(range(site.size))


@workload
def episodes_first_unnumbered_store(site: Site) -> None:
    fetcher, publisher, numbers = stored_episodes(site)
    following = numbers.stop
    assert publisher.store(value(following), steps=steps_of(following)) == following
    check(fetch(fetcher, [following]), [following])


@workload
def episodes_batches_among_freed_numbers(site: Site) -> None:
    fetcher, publisher = rt.TrainerFetcher(site.run), rt.RolloutPublisher(site.run, 0, 1)
    left = range(1, 2 * site.size, 2)
    fetcher.discard(range(0, 2 * site.size, 2))
    store(publisher, left[: site.size // 2])
    with next(fetcher.batches(site.size // 2, ahead=1, timeout=PATIENCE)) as batch:
        check(batch, left[: site.size // 2])
    assert publisher.wanted() == list(left[site.size // 2 : site.size // 2 * 2])


@workload
def episodes_draining_batches(site: Site) -> None:
    """Episode 0 never comes, so after `finish` the batches go through what is stored instead."""
    fetcher, publisher = rt.TrainerFetcher(site.run), rt.RolloutPublisher(site.run, 0, 1)
    store(publisher, range(1, site.stored + 1))
    fetcher.finish()
    with next(fetcher.batches(site.size, timeout=PATIENCE)) as batch:
        check(batch, range(1, site.size + 1))


@workload
def episodes_two_agents(site: Site) -> None:
    """The worker is launched again when the second agent has stored only half of its parts."""
    fetcher = rt.TrainerFetcher(site.run, agents=["cat", "mouse"])
    cat, mouse = (rt.RolloutPublisher(site.run, 0, 1, agent=name) for name in ("cat", "mouse"))
    whole = range(0, site.size, 2)
    store(cat, range(site.size))
    store(mouse, whole)
    rt.RolloutPublisher(site.run, 0, 1, agent="cat").close()
    check_stats(fetcher, items=2 * len(whole), dropped_discarded=site.size - len(whole))
    with fetch(fetcher, whole) as batch:
        assert batch.values == [{"cat": value(n), "mouse": value(n)} for n in whole]
    check_stats(fetcher, items=0, bytes=0)


@workload
def episodes_many_workers(site: Site) -> None:
    fetcher, workers = rt.TrainerFetcher(site.run), range(site.many)
    publishers = [rt.RolloutPublisher(site.run, worker, len(workers)) for worker in workers]
    for worker, publisher in enumerate(publishers):
        assert publisher.store(value(worker)) == worker
    check(fetch(fetcher, workers), workers)
    assert [entry["last"] for entry in site.run.status()["workers"]] == list(workers)
    fetcher.restart()
    check_stats(fetcher, items=0, dropped_discarded=len(workers))
    assert publishers[-1].store("again") == workers[-1]


def store_in_shared_memory(run: rt.Run, count: int) -> None:
    with run:
        store(rt.RolloutPublisher(run, 0, 1, via="shm"), range(count))


@workload
def episodes_lost_payloads(site: Site) -> None:
    with site.process(store_in_shared_memory, site.many, remote=True):
        pass
    fetcher = rt.TrainerFetcher(site.run)
    with without_warnings():
        assert not fetch(fetcher, range(site.many), at_least=0)
    check_stats(fetcher, dropped_lost=site.many, wanted=site.many)


@workload
def episodes_large_inline_values(site: Site) -> None:
    fetcher, sent = rt.TrainerFetcher(site.run), bulky_values(site.size)
    publisher = rt.RolloutPublisher(site.run, 0, 1, via="inline")
    for episode in sent:
        publisher.store(episode, confirm=False)
    publisher.flush()
    with fetch(fetcher, range(len(sent))) as batch:
        assert batch.values == sent


@workload
def episodes_second_agent_and_restart(site: Site) -> None:
    """A second agent turns every stored episode into one that lacks a part."""
    fetcher, _, numbers = stored_episodes(site)
    with rt.RolloutPublisher(site.stored_run, 0, 1, agent="other"):
        both = rt.TrainerFetcher(site.stored_run, agents=["agent", "other"])
        assert not fetch(both, numbers[:10], at_least=0)
    fetcher.restart(at=numbers.stop)
    check_stats(fetcher, items=0, bytes=0, wanted=0)
