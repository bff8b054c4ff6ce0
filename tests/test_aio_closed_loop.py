"""A loop that is closed with tasks still waiting never runs them again, so it must hold nothing."""

import asyncio

import rl_transport as rt
from rl_transport import aio
from tests.support import eventually

PATIENCE = 20.0


def close_a_loop_during(work, condition):
    """Returns the task, so that its being collected is not what cleans up."""

    async def until():
        while not await asyncio.to_thread(condition):
            await asyncio.sleep(0.01)

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    task = loop.create_task(work())
    loop.run_until_complete(asyncio.wait_for(until(), PATIENCE))
    loop.close()
    return task


def test_a_read_that_waits_takes_nothing_later(join, server, run_name):
    queue, other = rt.Queue(join(), "queue"), rt.Queue(join(), "queue")
    task = close_a_loop_during(
        aio.wrap(queue).get, lambda: server.client.pubsub_shardchannels(f"*{run_name}*:data")
    )
    other.put("rollout")
    (item,) = other.get(timeout=PATIENCE)
    assert (item.value, item.attempt, task.done()) == ("rollout", 1, False)


def test_a_batch_in_a_block_is_released(join):
    queue, other = rt.Queue(join(), "queue"), rt.Queue(join(), "queue")
    other.put("rollout")
    entered = []

    async def work():
        async with await aio.wrap(queue).get() as batch:
            entered.append(batch.values)
            await asyncio.Event().wait()

    task = close_a_loop_during(work, lambda: entered)
    assert other.get(timeout=PATIENCE).values == ["rollout"] and not task.done()


def test_a_reserved_slot_is_given_up(join):
    queue = rt.Queue(join(), "queue", max_lag=0, per_version=1)
    entered = []

    async def work():
        async with aio.wrap(queue).reserve(version=0):
            entered.append(True)
            await asyncio.Event().wait()

    task = close_a_loop_during(work, lambda: entered)
    eventually(lambda: queue.stats()["reserved"] == 0)
    assert not task.done()


def test_a_batch_outlives_the_loop_that_has_returned_it(join):
    queue = rt.Queue(join(), "queue")
    queue.put("rollout")
    batch = asyncio.run(aio.wrap(queue).get())
    asyncio.run(batch.ack())
    assert queue.stats()["consumed"] == 1
