"""The server's work with few and with many publishers, and per item, byte and idle member."""

import argparse
import contextlib
import functools
import itertools
import os
import resource
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import redis

import rl_transport as rt
from scripts.benchmarks.harness import answer, child, clean_slate, in_turn, ratio, redis_server
from scripts.benchmarks.workloads import noise

SMALL, LARGE = 1000, 4_000_000
"""The mean sizes of items, in bytes."""
ITERATION = 1000
PROCESSES = 10
MOST_MEMBERS = 5000
"""In a larger crowd, two publishers share a member, or the machine would run out of threads."""
# Each thread that waits for the GIL wakes this often. At the usual 5 ms, a crowd does little else.
SWITCH_SECONDS = 0.5


class Work(NamedTuple):
    microseconds: float
    """Of the server's CPU, user and system."""
    commands: float
    """Those that scripts run are counted too."""
    scripts: float

    def per(self, count: float) -> "Work":
        return Work(*(amount / count for amount in self))


def work_of(client: redis.Redis, action: Callable[[], object]) -> Work:
    def so_far() -> np.ndarray:
        info: Any = client.info("all")
        scripts = info.get("cmdstat_evalsha", {}).get("calls", 0)
        seconds = info["used_cpu_user"] + info["used_cpu_sys"]
        return np.array([seconds * 1e6, info["total_commands_processed"], scripts])

    before = so_far()
    action()
    return Work(*(so_far() - before))


def wake_ups_of(client: redis.Redis, action: Callable[[], object]) -> int:
    """How many messages reach those who listen now, counted by listening along with them."""
    channels: Any = client.pubsub_shardchannels()
    listeners = dict(client.pubsub_shardnumsub(*channels))  # type: ignore[arg-type]
    with contextlib.closing(client.pubsub()) as tap:
        tap.execute_command("SSUBSCRIBE", *channels)
        for _ in channels:
            tap.parse_response()
        action()
        tap.ping()
        count = 0
        while (message := tap.parse_response())[0] == b"smessage":
            count += listeners[message[1]]
    return count


def item(size: int, number: int) -> dict[str, Any]:
    return {"obs": noise(size, number), "seed": number}


def play(publisher: rt.RolloutPublisher, size: int) -> None:
    for number in publisher.requests():
        publisher.store(item(size, number), number=number)


def members_for(publishers: int) -> int:
    return publishers if publishers <= MOST_MEMBERS else -(-publishers // 2)


def publish(pipe: Connection, url: str, first: int, count: int, size: int) -> None:
    """Each member has connections and threads of its own, as a process would have."""
    sys.setswitchinterval(SWITCH_SECONDS)
    # Among thousands of threads, the server would get a thousandth of a core. It gets its own.
    os.nice(19)
    os.sched_setaffinity(0, sorted(cores := os.sched_getaffinity(0))[1:] or cores)
    for number, worker in enumerate(range(first, count, PROCESSES)):
        if members_for(count) == count or number % 2 == 0:
            run = rt.connect(url)
        publisher = rt.RolloutPublisher(run, worker, count, via="redis")
        threading.Thread(target=play, args=(publisher, size), daemon=True).start()
    pipe.send("ready")
    pipe.recv()


@contextlib.contextmanager
def crowd(url: str, count: int, size: int, iteration: int) -> Iterator[Callable[[], None]]:
    """Yields a function that requests, fetches and frees one iteration's episodes."""
    with clean_slate(url), rt.connect(url) as run, contextlib.ExitStack() as stack:
        children = (child(publish, url, first, count, size) for first in range(PROCESSES))
        for pipe in [stack.enter_context(each) for each in children]:
            answer(pipe, 900)
        batches = rt.TrainerFetcher(run).batches(iteration, timeout=600)

        def iterate() -> None:
            next(batches).ack()

        iterate()  # opens connections and loads scripts
        yield iterate


def repeated(action: Callable[[], None], times: int) -> Callable[[], object]:
    return lambda: [action() for _ in range(times)]


def episodes(url: str, count: int, iterations: int, idle_seconds: float) -> dict[str, float]:
    members, size = members_for(count), ITERATION
    iterations = max(iterations, 2 * count // size)  # every publisher plays at least twice
    with redis.Redis.from_url(url, protocol=2) as client, crowd(url, count, SMALL, size) as go:
        started = time.perf_counter()
        busy = work_of(client, repeated(go, iterations)).per(iterations * size)
        rate = iterations * size / (time.perf_counter() - started)
        busy_clients = client.info("clients")["connected_clients"]
        wake_ups = wake_ups_of(client, go) / size
        time.sleep(min(10, 1.5 + count / 100))  # until all have settled into their idle rhythm
        idle = work_of(client, lambda: time.sleep(idle_seconds)).per(idle_seconds * members)
        clients, memory = client.info("clients"), client.info("memory")
        with rt.Observer(url, timeout=60) as observer:
            started = time.perf_counter()
            states = [member["state"] for member in observer.status()["members"]]
            status_seconds = time.perf_counter() - started
        assert states == ["alive"] * (members + 1), "a member was taken for dead"
    return {
        "server us per episode": busy.microseconds,
        "commands per episode": busy.commands,
        "scripts per episode": busy.scripts,
        "wake-ups per episode": wake_ups,
        "episodes per second": rate,
        "idle: server us per member and second": idle.microseconds,
        "idle: scripts per member and second": idle.scripts,
        "members": members,
        "connections per member, just after work": (busy_clients - 1) / (members + 1),
        "connections per member, idle": (clients["connected_clients"] - 1) / (members + 1),
        "server KB per member": memory["used_memory"] / members / 1000,
        "seconds for status": status_seconds,
    }


def large_episode(url: str) -> float:
    with redis.Redis.from_url(url) as client, crowd(url, 10, LARGE, 20) as iterate:
        return work_of(client, repeated(iterate, 5)).microseconds / 100


def queue_item(url: str, batch: int) -> float:
    with clean_slate(url), redis.Redis.from_url(url) as client, rt.connect(url) as run:
        queue, numbers = rt.Queue(run, "queue"), itertools.count()

        def cycle() -> None:
            queue.put_many([item(SMALL, next(numbers)) for _ in range(batch)])
            queue.get(batch).ack()

        cycle()
        times = max(20, 500 // batch)
        return work_of(client, repeated(cycle, times)).microseconds / (times * batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--publishers", nargs=2, type=int, default=[10, 1000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--iterations",
        type=int,
        default=4,
        help=f"of {ITERATION} episodes",
    )
    parser.add_argument("--idle-seconds", type=float, default=15.0)
    options = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with redis_server(most_clients=most_files - 100) as url:
        measure = functools.partial(
            episodes, url, iterations=options.iterations, idle_seconds=options.idle_seconds
        )
        crowds = {f"{count:,}": functools.partial(measure, count) for count in options.publishers}
        few, many = in_turn(crowds, options.rounds).values()
        print(f"\n{'publishers':<40}" + "".join(f"{name:>10}" for name in [*crowds, "ratio"]))
        for figure in few[0]:
            base, own = ([row[figure] for row in rows] for rows in (few, many))
            cells = (statistics.median(base), statistics.median(own), ratio(own, base))
            print(f"{figure:<40}" + "".join(f"{cell:>10,.2f}" for cell in cells), flush=True)
        costs = {
            f"episode of {LARGE:,} bytes through Redis": functools.partial(large_episode, url),
            "queue item, one to a call": functools.partial(queue_item, url, 1),
            "queue item, 100 to a call": functools.partial(queue_item, url, 100),
        }
        print(f"\n{'written, read and freed':<40}{'server us':>10}")
        for name, microseconds in in_turn(costs, options.rounds).items():
            print(f"{name:<40}{statistics.median(microseconds):>10,.1f}")


if __name__ == "__main__":
    main()
