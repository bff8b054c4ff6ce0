"""Many tasks at once: few threads, writes sent together, and each call's own outcome."""

import asyncio
import threading

import numpy as np
import pytest

import rl_transport as rt
from rl_transport import aio
from tests.proxy import Proxy
from tests.support import eventually
from tests.test_aio import calls_in_progress, run_on_a_loop


def pool_threads():
    return sum(thread.name == "rl_transport-aio" for thread in threading.enumerate())


def scripts_run(server):
    return server.client.info("commandstats")["cmdstat_evalsha"]["calls"]


def parked():
    return sum(thread.parked for thread in list(aio._COMMON.idle))


async def until(condition):
    await asyncio.to_thread(eventually, condition)


async def outcomes(calls):
    return await asyncio.gather(*calls, return_exceptions=True)


def test_reads_that_wait_on_many_objects_hold_no_threads(join):
    async def main():
        run = join()
        queues = [await aio.Queue(run, f"queue {number}") for number in range(200)]
        reads = [asyncio.create_task(queue.get()) for queue in queues]
        await until(lambda: parked() == 200)
        assert pool_threads() <= 12
        await asyncio.gather(*(queue.put(number) for number, queue in enumerate(queues)))
        assert [batch.values for batch in await asyncio.gather(*reads)] == [[n] for n in range(200)]

    run_on_a_loop(main)


def test_an_arrival_does_not_make_every_waiting_read_ask_again(start_redis, join):
    server = start_redis()

    async def main():
        queue = await aio.Queue(join(server.url), "queue")
        reads = {asyncio.create_task(queue.get()) for _ in range(500)}
        pair = asyncio.create_task(queue.get(2, group="other"))
        await until(lambda: parked() > 16)
        before = scripts_run(server)
        for number in range(5):
            await queue.put(number)
            done, reads = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
            assert [task.result().values for task in done] == [[number]]
        assert (await pair).values == [0, 1]
        assert scripts_run(server) - before < 5 * 500 / 2
        await queue.finish()
        for task in list(reads)[::2]:
            task.cancel()
        kinds = {type(each) for each in await outcomes(reads)}
        assert kinds <= {rt.Finished, asyncio.CancelledError} and rt.Finished in kinds

    run_on_a_loop(main)


def test_a_call_in_line_keeps_its_own_timeout(join):
    async def main():
        queue = await aio.Queue(join(), "queue")
        first = asyncio.create_task(queue.get())
        await until(lambda: parked() == 1)
        with pytest.raises(rt.Timeout, match="Nobody has ever put"):
            await queue.get(timeout=0.05)
        await queue.put("late")
        assert (await first).values == ["late"]

    run_on_a_loop(main)


def test_concurrent_writes_share_commits_and_get_their_own_results(start_redis, join):
    server = start_redis()

    async def main():
        run = join(server.url)
        buffer = await aio.ReplayBuffer(run, "replay")
        before = scripts_run(server)
        keys = await asyncio.gather(*(buffer.add(n, version=n) for n in range(500)))
        assert scripts_run(server) - before < 250
        stored = {item.key: item async for batch in buffer.scan() for item in batch}
        assert [(stored[key].value, stored[key].version) for key in keys] == [
            (n, n) for n in range(500)
        ]

        queue = await aio.Queue(run, "newest", max_items=100, when_full="drop_oldest")
        pushed = await asyncio.gather(*(queue.put(n) for n in range(500)))
        assert sorted(pushed) == [0] * 100 + [1] * 400

        fetcher, publisher = rt.TrainerFetcher(run), await aio.RolloutPublisher(run, 0, 1)
        numbers = await asyncio.gather(*(publisher.store(-n, number=n) for n in range(300)))
        assert numbers == list(range(300))
        assert fetcher.fetch(numbers).values == [-n for n in numbers]

    run_on_a_loop(main)


def test_one_bad_write_fails_alone(join):
    async def main():
        queue = await aio.Queue(join(), "queue", max_bytes="200KB")
        values = [n if n % 50 else np.zeros(10**5) if n % 100 else object() for n in range(400)]
        found = await outcomes(map(queue.put, values))
        for value, outcome in zip(values, found, strict=True):
            expected = {int: int, np.ndarray: rt.Full, object: rt.CodecError}[type(value)]
            assert type(outcome) is expected
        good = [value for value in values if type(value) is int]
        assert sorted((await queue.get(400, at_least=0)).values) == good

    run_on_a_loop(main)


@pytest.mark.parametrize("size", [10, 20_000])
def test_writes_that_wait_for_room_are_each_stored_once_or_time_out(join, size):
    async def main():
        queue = await aio.Queue(join(), "queue", max_items=10)
        patient = [asyncio.create_task(queue.put((n, bytes(size)))) for n in range(200)]
        await until(lambda: parked() == 190 and calls_in_progress() == 190)
        hasty = await outcomes(queue.put("hasty", timeout=0.05) for _ in range(20))
        assert {type(error) for error in hasty} == {rt.Timeout}
        seen = []
        while len(seen) < 200:
            async with await queue.get(10, at_least=1) as batch:
                seen += [number for number, _ in batch.values]
        await asyncio.gather(*patient)
        assert sorted(seen) == list(range(200)) and (await queue.stats())["produced"] == 200

    run_on_a_loop(main)


def test_reservations_of_many_tasks_follow_the_trainer(join):
    async def main():
        queue = await aio.Queue(join(), "queue", max_lag=1, per_version=10)
        latest = 0

        async def roll_out():
            async with queue.reserve(version=lambda: latest) as slot:
                await slot.put("rollout")

        tasks = [asyncio.create_task(roll_out()) for _ in range(300)]
        for version in range(30):
            latest = version
            async with await queue.get(10, version=version) as batch:
                assert min(item.version for item in batch) >= version - 1
        await asyncio.gather(*tasks)

    run_on_a_loop(main)


def test_timeouts_hold_while_every_thread_waits_for_a_silent_server(start_redis, join):
    proxy = Proxy(start_redis().port)

    async def main():
        queue = await aio.Queue(join(proxy.url, reconnect_timeout=4), "queue")
        waiting = asyncio.create_task(queue.get(timeout=1.5))
        await until(lambda: parked() == 1)
        proxy.go_silent()
        stuck = [asyncio.create_task(queue.stats()) for _ in range(16)]
        await asyncio.sleep(0)
        with pytest.raises(rt.Timeout, match="has not begun"):
            await queue.put("never", timeout=0)
        with pytest.raises(rt.TransportError):
            await waiting
        proxy.close()
        assert {type(error) for error in await outcomes(stuck)} == {rt.Unavailable}

    run_on_a_loop(main)


def test_writes_that_complete_a_batch_hold_no_thread_while_they_wait_for_room(join):
    async def main():
        table = await aio.Table(join(), "table", stages={"a": ["x"]}, max_rows=24)
        await table.write(await table.allocate(24), {"x": [1] * 24})

        async def fan_out():
            batch = await table.take("a", 1)
            await table.write(await table.allocate(1), {"x": [2]}, completes=batch)

        tasks = [asyncio.create_task(fan_out()) for _ in range(12)]
        await until(lambda: parked() == 12)
        await (await table.take("a", 12)).ack()
        await asyncio.gather(*tasks)

    run_on_a_loop(main)


def test_a_slot_takes_one_of_several_concurrent_puts(join):
    async def main():
        queue = await aio.Queue(join(), "queue", max_lag=0, per_version=1)
        async with queue.reserve(version=0) as slot:
            found = await outcomes(map(slot.put, range(4)))
        assert [type(each) for each in found] == [int, *[ValueError] * 3]
        assert (await queue.stats())["items"] == 1

    run_on_a_loop(main)


def test_a_scan_goes_on_after_a_cancelled_step(join):
    async def main():
        buffer = await aio.ReplayBuffer(join(), "replay")
        await buffer.add_many(range(5))
        scan = buffer.scan(2)
        seen = (await anext(scan)).values
        step = asyncio.ensure_future(anext(scan))
        await asyncio.sleep(0)
        step.cancel()
        assert seen + [item.value async for batch in scan for item in batch] == list(range(5))

    run_on_a_loop(main)
