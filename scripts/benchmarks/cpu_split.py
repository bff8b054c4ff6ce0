"""The CPU time of each process for an unconfirmed episode, beside a floor without any promise."""

import argparse
import array
import functools
import itertools
import mmap
import os
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import redis

from rl_transport._values.codec import buffers, decode, encode
from scripts.benchmarks.harness import in_turn, ratio, redis_server
from scripts.benchmarks.pipeline import System, measure_with_cpu
from scripts.benchmarks.throughput import Episodes, Queue
from scripts.benchmarks.workloads import WORKLOADS, Episode, Workload

PLACES = 8


@dataclass
class Floor(System):
    """Our codec, writing each batch into one of a few places in shared memory, in turn.

    One list says where a batch's frames end, and another that a place is free again.
    """

    url: str
    workload: Workload

    def _places(self) -> Iterator[memoryview]:
        size = 3 * self.workload.budget * self.workload.batch // self.workload.depth
        with Path(os.environ["RL_TRANSPORT_SHM_DIR"], "floor").open("a+b") as file:
            file.truncate(PLACES * size)
            memory = memoryview(mmap.mmap(file.fileno(), 0))
        return itertools.cycle([memory[at * size : (at + 1) * size] for at in range(PLACES)])

    def produce(self) -> None:
        client, episodes = redis.Redis.from_url(self.url), self.workload.episodes()
        client.rpush("free", *range(PLACES))
        for place in self._places():
            client.blpop(["free"])
            end, ends = 0, array.array("q", [0])
            for episode in itertools.islice(episodes, self.workload.batch):
                for part in encode(episode).parts:
                    place[end : (end := end + len(part))] = part
                ends.append(end)
            client.rpush("ends", ends.tobytes())

    def consume(self) -> Iterator[list[Episode]]:
        client: Any = redis.Redis.from_url(self.url)
        is_small = self.workload.budget // self.workload.depth < buffers.SMALLEST_POOLED
        copy: Any = bytearray if is_small else buffers.copy_of  # fresh large memory is slow
        for place in self._places():
            ends = array.array("q", client.blpop(["ends"])[1])
            yield [decode(copy(place[start:end])) for start, end in itertools.pairwise(ends)]
            client.rpush("free", 0)


SYSTEMS: dict[str, Callable[[str, Workload], System]] = {
    "floor": Floor,
    "queue": functools.partial(Queue, confirm=False),
    "episodes": functools.partial(Episodes, confirm=False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=0.8, help="of each measurement")
    options = parser.parse_args()
    with redis_server() as url:
        for title in "control", "tokens":
            turns = {
                name: functools.partial(
                    measure_with_cpu, make, url, WORKLOADS[title], options.seconds
                )
                for name, make in SYSTEMS.items()
            }
            found = in_turn(turns, options.rounds)
            floor = [each.rate for each in found["floor"]]
            columns = "episodes/s", "producer us", "Redis us", "consumer us", "x floor"
            print(f"\n{title:<10}" + "".join(f"{column:>13}" for column in columns))
            for name, rounds in found.items():
                rates, *spent = zip(*rounds, strict=True)
                times = "".join(f"{statistics.median(each):>13.1f}" for each in spent)
                print(
                    f"{name:<10}{statistics.median(rates):>13,.0f}{times}"
                    f"{ratio(rates, floor):>13.2f}"
                )


if __name__ == "__main__":
    main()
