"""A thousand asyncio tasks that put, get and reserve: threads, the loop's delay, and CPU."""

import argparse
import asyncio
import contextlib
import gc
import itertools
import statistics
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import rl_transport as rt
from rl_transport import aio
from scripts.benchmarks.harness import clean_slate, in_turn, ratio, redis_server
from scripts.benchmarks.workloads import prompts

_TICK_SECONDS = 0.001


@contextlib.asynccontextmanager
async def watched() -> AsyncIterator[dict[str, float]]:
    """The most threads at once, and the longest time for which a timer could not run."""
    worst = {"threads": 0.0, "held": 0.0}

    async def tick() -> None:
        while True:
            before = time.perf_counter()
            await asyncio.sleep(_TICK_SECONDS)
            worst["held"] = max(worst["held"], time.perf_counter() - before - _TICK_SECONDS)
            worst["threads"] = max(worst["threads"], threading.active_count())

    ticker = asyncio.create_task(tick())
    await asyncio.sleep(0)
    yield worst
    ticker.cancel()


async def put(run: rt.Run, values: list[list[Any]]) -> None:
    queue = await aio.Queue(run, "put")

    async def write(own: list[Any]) -> None:
        for value in own:
            await queue.put(value)

    await asyncio.gather(*map(write, values))
    assert (await queue.stats())["produced"] == sum(map(len, values))


async def get(run: rt.Run, values: list[list[Any]]) -> None:
    """All tasks wait, and items arrive a few at a time."""
    queue = await aio.Queue(run, "get")

    async def read(own: list[Any]) -> None:
        for _ in own:
            await (await queue.get()).ack()

    async def write() -> None:
        for own in values:
            await queue.put_many(own)

    await asyncio.gather(*map(read, values), write())
    assert (await queue.stats())["consumed"] == sum(map(len, values))


async def reserve(run: rt.Run, values: list[list[Any]]) -> None:
    """Pacing admits 100 at each version, so most tasks wait most of the time."""
    queue, version = await aio.Queue(run, "reserve", max_lag=1, per_version=100), 0

    async def roll_out(own: list[Any]) -> None:
        for value in own:
            async with queue.reserve(version=lambda: version) as slot:
                await slot.put(value)

    async def train() -> None:
        nonlocal version
        while version < sum(map(len, values)) // 100:
            await (await queue.get(100, version=version)).ack()
            version += 1

    await asyncio.gather(*map(roll_out, values), train())


Load = Callable[[rt.Run, list[list[Any]]], Awaitable[None]]


def measure(url: str, load: Load | None, values: list[list[Any]]) -> dict[str, float]:
    """Without a load, one thread makes plain puts."""

    async def awaited() -> dict[str, float]:
        async with watched() as worst:
            assert load is not None
            await load(run, values)
        return worst

    with clean_slate(url), rt.connect(url) as run:
        cpu, started, count = time.process_time(), time.perf_counter(), sum(map(len, values))
        if load is None:
            queue, worst = (
                rt.Queue(run, "plain"),
                {"threads": threading.active_count(), "held": 0.0},
            )
            for value in itertools.chain(*values):
                queue.put(value)
        else:
            worst = asyncio.run(awaited())
        rate = count / (time.perf_counter() - started)
        return {**worst, "cpu": (time.process_time() - cpu) / count * 1e6, "rate": rate}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=1000, help="a multiple of 100")
    parser.add_argument("--each", type=int, default=5, help="items for each task")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-freeze", action="store_true", help="leave out gc.freeze()")
    options, items = parser.parse_args(), prompts()
    values = [list(itertools.islice(items, options.each)) for _ in range(options.tasks)]
    loads = {"plain put": None, "awaited put": put, "put, get, ack": get, "reserve, put": reserve}
    if not options.no_freeze:  # or each full collection goes through all that has been imported
        gc.freeze()
    with redis_server() as url:
        turns = {name: lambda load=load: measure(url, load, values) for name, load in loads.items()}
        found = in_turn(turns, options.rounds)
    plain = [each["cpu"] for each in found["plain put"]]
    print(f"\n{'':<16}items/s  CPU us/item  x plain put  most threads  loop held at most, ms")
    for name, rounds in found.items():
        rate, cpu, threads, held = (
            [r[key] for r in rounds] for key in ("rate", "cpu", "threads", "held")
        )
        print(
            f"{name:<16}{statistics.median(rate):>7,.0f}{statistics.median(cpu):>13.0f}"
            f"{ratio(cpu, plain):>13.2f}{max(threads):>14.0f}{max(held) * 1000:>23.1f}"
        )


if __name__ == "__main__":
    main()
