"""What a trajectory buffer takes of its server's memory, and of its process's."""

import asyncio
import gc
import weakref

import numpy as np
import pytest

import rl_transport as rt
from rl_transport import aio
from tests.trajectories.steps import step


@pytest.mark.parametrize("buffers", [1, 3])
def test_default_buffers_leave_their_server_room(start_redis, join, caplog, buffers):
    server, random = start_redis("--maxmemory", "24mb"), np.random.default_rng(0)
    run = join(server.url)
    for name in "abc"[:buffers]:
        buffer = rt.TrajectoryBuffer(run, name)
        with buffer.writer() as writer:
            for first in range(0, 1000, 250):
                frames = random.integers(256, size=(250, 30_000), dtype=np.uint8)
                writer.extend({"obs": frames, "n": np.arange(first, first + 250)})
        items = buffer.stats()["items"]
        assert 30 < items == 1000 - buffer.stats()["dropped_overflow"]
        assert set(buffer.sample(1, items).data["n"][0]) == set(range(1000 - items, 1000))
    rt.Weights(run, via="redis").publish({"w": random.random(2**17)})
    assert caplog.text.count("to leave its server room") == buffers


def test_max_bytes_bounds_the_memory_of_tiny_chunks_and_their_priorities(start_redis, join):
    server = start_redis()
    buffer = rt.TrajectoryBuffer(join(server.url), "replay", max_bytes="1MB", sampler="prioritized")
    writers = [buffer.writer() for _ in range(1000)]
    for _ in range(12):
        for writer in writers:
            writer.append({"x": True})
        buffer.flush()
        keys = buffer.sample(1000).keys
        buffer.set_priorities(keys, np.ones(1000))
    buffer.flush()
    keys = server.client.keys("*:trajectories:replay:*")
    assert 0.4e6 < sum(server.client.memory_usage(key, samples=0) for key in keys) < 1e6
    assert buffer.stats()["dropped_overflow"]


def test_awaited_appends_keep_no_task_alive(server, run_name):
    async def main():
        tasks = weakref.WeakSet()
        async with aio.connect(server.url, run_name) as run:
            buffer = await aio.TrajectoryBuffer(run, "replay")
            writers = [await buffer.writer() for _ in range(20)]
            for number in range(50):
                batch = [asyncio.ensure_future(each.append(step(number))) for each in writers]
                tasks.update(batch)
                await asyncio.gather(*batch)
            gc.collect()
            assert len(tasks) <= 3 * len(writers)
            await buffer.flush()
            assert (await buffer.stats())["items"] == 1000

    asyncio.run(main())
