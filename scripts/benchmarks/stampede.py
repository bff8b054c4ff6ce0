"""Thousands of awaited publishers, which are all asked for an episode at the same moment."""

import argparse
import asyncio
import contextlib
import gc
import resource
import statistics
import time
from multiprocessing.connection import Connection
from typing import Any

import redis

import rl_transport as rt
from rl_transport import aio
from rl_transport._server.server import Server
from scripts.benchmarks.crowd import SMALL, item, work_of
from scripts.benchmarks.harness import answer, child, clean_slate, redis_server


async def play(publisher: Any) -> None:
    async for number in publisher.requests():
        await publisher.store(item(SMALL, number), number=number)


def publish(pipe: Connection, url: str, workers: range, count: int) -> None:
    """The publishers of a process share its `Run`."""

    broken: list[BaseException] = []

    def note(server: Server, connection: Any, error: BaseException) -> None:
        broken.append(error)
        abandon(server, connection, error)

    abandon, Server.abandon = Server.abandon, note  # type: ignore[method-assign]

    async def play_all() -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(pipe.fileno(), lambda: pipe.send(pipe.recv() and len(broken)))
        run = await aio.connect(url)
        publishers = [await aio.RolloutPublisher(run, worker, count) for worker in workers]
        gc.freeze()
        pipe.send("ready")
        await asyncio.gather(*map(play, publishers))

    asyncio.run(play_all())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--publishers", type=int, default=10_000)
    parser.add_argument("--processes", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--idle-seconds", type=float, default=15.0)
    options = parser.parse_args()
    count, processes = options.publishers, options.processes
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(redis_server())
        stack.enter_context(clean_slate(url))
        client, run = stack.enter_context(redis.Redis.from_url(url)), rt.connect(url)
        fetcher = stack.enter_context(rt.TrainerFetcher(stack.enter_context(run)))
        shares = (range(first, count, processes) for first in range(processes))
        pipes = [stack.enter_context(child(publish, url, each, count)) for each in shares]
        for pipe in pipes:
            answer(pipe, 900)
        batches = fetcher.batches(count, timeout=300)
        next(batches).ack()  # opens connections and loads scripts
        idle = work_of(client, lambda: time.sleep(options.idle_seconds))
        seconds, busy = [], []
        for _ in range(options.rounds):
            started = time.perf_counter()
            busy.append(work_of(client, lambda: next(batches).ack()).per(count))
            seconds.append(time.perf_counter() - started)
        for pipe in pipes:
            pipe.send("how many calls have broken off?")
        broken = sum(map(answer, pipes))
        states = [member["state"] for member in run.status()["members"]]
        assert states == ["alive"] * (processes + 1), "a member was taken for dead"
    figures = {
        "seconds until all episodes are fetched": statistics.median(seconds),
        "server us per episode": statistics.median(work.microseconds for work in busy),
        "scripts per episode": statistics.median(work.scripts for work in busy),
        "idle: server us per publisher and second": idle.microseconds
        / (count * options.idle_seconds),
        "reconnections": broken,
    }
    print(f"\n{count:,} publishers in {processes} processes")
    for name, figure in figures.items():
        print(f"{name:<44}{figure:>10,.2f}")


if __name__ == "__main__":
    main()
