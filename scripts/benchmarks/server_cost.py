"""The server's CPU for small calls, in bare cycles: XADD, XREADGROUP, XACK and XDEL of one item."""

import argparse
import functools
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import redis

import rl_transport as rt
from scripts.benchmarks.crowd import repeated, work_of
from scripts.benchmarks.harness import clean_slate, in_turn, ratio, redis_server
from scripts.benchmarks.workloads import WORKLOADS

REQUESTED = 20
GROUP = 8
Cycle = tuple[Callable[[], None], int]
"""Something to repeat, and for how many items each repeat counts."""


def bare(client: redis.Redis) -> Cycle:
    frames = itertools.cycle(map(rt.dumps, WORKLOADS["control"].variants()))
    client.xgroup_create("bare", "group", mkstream=True)

    def cycle() -> None:
        client.xadd("bare", {"frame": next(frames)})
        streams: Any = client.xreadgroup("group", "reader", {"bare": ">"}, 1)
        key = streams[0][1][0][0]
        client.pipeline(transaction=False).xack("bare", "group", key).xdel("bare", key).execute()

    return cycle, 1


def queue_item(run: rt.Run) -> Cycle:
    queue, episodes = rt.Queue(run, "queue"), WORKLOADS["control"].episodes()

    def cycle() -> None:
        queue.put(next(episodes))
        queue.get().ack()

    return cycle, 1


def requested_episode(run: rt.Run) -> Cycle:
    fetcher, publisher = rt.TrainerFetcher(run), rt.RolloutPublisher(run, 0, 1)
    episodes, numbers = WORKLOADS["control"].episodes(), publisher.requests()
    starts = itertools.count(0, REQUESTED)

    def cycle() -> None:
        wanted = range(start := next(starts), start + REQUESTED)
        fetcher.request(wanted)
        for _ in wanted:
            publisher.store(next(episodes), number=next(numbers))
        fetcher.fetch(wanted).ack()

    return cycle, REQUESTED


def table_group(run: rt.Run) -> Cycle:
    stages = {"score": ["tokens"], "train": ["tokens", "reward"]}
    table = rt.Table(run, "table", stages=stages, group_size=GROUP)
    episodes = WORKLOADS["control"].episodes()

    def cycle() -> None:
        tokens = [next(episodes)["action"] for _ in range(GROUP)]
        table.write(table.allocate(GROUP), {"tokens": tokens})
        batch = table.take("score", GROUP)
        table.write(batch.keys, {"reward": [1.0] * GROUP}, completes=batch)
        table.take("train", GROUP).ack()

    return cycle, 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--items", type=int, default=400, help="in each measurement")
    options = parser.parse_args()
    with (
        redis_server() as url,
        clean_slate(url),
        redis.Redis.from_url(url, protocol=2) as client,
        rt.connect(url) as run,
    ):
        cycles = {
            "bare cycle": bare(client),
            "put, get and ack of one item": queue_item(run),
            "a requested episode": requested_episode(run),
            f"a group of {GROUP} through two stages": table_group(run),
        }

        def measure(action: Callable[[], None], items: int) -> Any:
            action()
            times = -(-options.items // items)
            return work_of(client, repeated(action, times)).per(times * items)

        turns = {name: functools.partial(measure, *cycle) for name, cycle in cycles.items()}
        found = in_turn(turns, options.rounds)
    unit = [work.microseconds for work in found["bare cycle"]]
    print(f"\n{'':<36}{'server us':>10}{'bare cycles':>13}{'commands':>10}")
    for name, rounds in found.items():
        own, commands, _ = zip(*rounds, strict=True)
        print(
            f"{name:<36}{statistics.median(own):>10.0f}{ratio(own, unit):>13.2f}"
            f"{statistics.median(commands):>10.0f}"
        )


if __name__ == "__main__":
    main()
