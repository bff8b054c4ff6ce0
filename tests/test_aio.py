import asyncio
import contextlib
import gc
import inspect
import pickle
import threading
import typing
from collections.abc import Iterator

import numpy as np
import pytest

import rl_transport as rt
from rl_transport import aio
from rl_transport._awaiting import calls as awaiting
from rl_transport._objects.episodes.scripts import AGREE
from rl_transport._objects.queue.scripts import LEASES
from tests.proxy import Proxy, calls
from tests.support import eventually

PATIENCE = 20.0
OBJECTS = [name for name in rt.__all__ if hasattr(getattr(rt, name), "stats")]


class Gate:
    """Holds up the first matching command in a proxy, until the event loop lets it go."""

    def __init__(self, proxy, matches):
        self.reached, self.opened, self._matches = threading.Event(), threading.Event(), matches
        self.was_opened_in_time = True
        proxy.rule = self._hold

    def _hold(self, command):
        if not self.reached.is_set() and self._matches(command):
            self.reached.set()
            self.was_opened_in_time = self.opened.wait(PATIENCE)

    async def arrival(self):
        assert await asyncio.to_thread(self.reached.wait, PATIENCE)


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


def run_on_a_loop(main):
    asyncio.run(asyncio.wait_for(main(), 3 * PATIENCE))


def calls_in_progress():
    """Those that are queued, running or parked."""
    calls = [each for each in gc.get_objects() if type(each) is awaiting.AwaitedCall]
    return sum(bool(call._to_run or call.stack) for call in calls)


async def cancel(task, gate=None):
    task.cancel()
    await asyncio.sleep(0)
    if gate:
        gate.opened.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    await asyncio.to_thread(eventually, lambda: not calls_in_progress())


async def cancel_once_it_has_its_result(call):
    task = asyncio.ensure_future(call)
    await asyncio.sleep(0)
    eventually(lambda: not calls_in_progress())  # blocks the loop, so the task cannot resume
    await cancel(task)


@pytest.mark.parametrize("name", [*OBJECTS, "Run", "Batch"])
def test_every_method_is_there_and_awaited(name):
    plain = {"stack", "pack", "count", "index"} if name == "Batch" else set()
    assert name in aio.__all__ and len(OBJECTS) >= 7
    for method, function in inspect.getmembers(getattr(rt, name), inspect.isfunction):
        if not method.startswith("_") and method not in plain:
            twin = getattr(getattr(aio, name), method)
            assert inspect.signature(twin) == inspect.signature(function)
            is_iterated = typing.get_origin(function.__annotations__["return"]) is Iterator
            is_entered = method in ("reserve", "producer", "writer", "vector_writer", "open")
            assert inspect.iscoroutinefunction(twin) or is_iterated or is_entered, method


@pytest.mark.core
def test_a_queue_from_end_to_end(server, run_name):
    async def main():
        async with aio.connect(server.url, run_name) as run, aio.Queue(run, "q") as queue:
            async with queue.producer():
                async with queue.reserve(version=3) as slot:
                    await slot.put(np.zeros(2))
                await queue.put_many([np.ones(2)] * 2)
            with pytest.raises(RuntimeError):
                async with await queue.get(2) as batch:
                    assert batch.stack().shape == (2, 2) and batch[0].version == 3
                    raise RuntimeError
            attempts = []
            async for batch in queue.batches(2):
                attempts.append([item.attempt for item in batch])
                await batch.ack()
            assert (attempts, (await queue.stats())["consumed"]) == ([[2, 2], [1]], 3)

    run_on_a_loop(main)


def test_episodes_and_weights_from_end_to_end(join):
    async def work(run):
        weights = aio.Weights(run)
        async with aio.RolloutPublisher(run, 0, 1) as publisher:
            async for number in publisher.requests():
                policy = await weights.latest()
                await publisher.store(policy.value + number, number=number, version=weights.version)

    async def main():
        worker = asyncio.create_task(work(aio.wrap(join())))
        run = aio.wrap(join())
        assert await aio.Weights(run).publish(10) == 1
        async with aio.TrainerFetcher(run) as fetcher:
            async with await fetcher.fetch(range(3)) as batch:
                assert (batch.values, batch[0].version) == ([10, 11, 12], 1)
            await fetcher.finish()
        await worker

    run_on_a_loop(main)


class Counter:
    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return action + 1, 1.0, False, False, {}

    def close(self):
        pass


def test_an_environment_pool_keeps_the_steps_of_a_cancelled_receive(join, background):
    serving = background(rt.serve_env, join(), Counter, [0])

    async def main():
        async with aio.EnvPool(join(), 1) as pool:
            await pool.reset()
            await pool.receive(timeout=PATIENCE)
            await pool.send({0: 4})
            await cancel_once_it_has_its_result(pool.receive())
            assert [step.observation for step in await pool.receive(timeout=PATIENCE)] == [5]

    run_on_a_loop(main)
    serving.result(PATIENCE)


def test_serving_environments_can_be_cancelled(join):
    async def main():
        serving = asyncio.create_task(aio.serve_env(join(), Counter, [0]))
        async with aio.EnvPool(join(), 1) as pool:
            await pool.reset()
            await pool.receive(timeout=PATIENCE)
            await cancel(serving)

    run_on_a_loop(main)


def test_errors_are_the_synchronous_ones(join):
    async def main():
        with pytest.raises(ValueError, match="max_items"):
            await aio.Queue(join(), "q", max_items=0)
        with pytest.raises(ValueError, match="max_items"):
            await aio.Queue(join(), "q", max_items=0).stats()
        with pytest.raises(rt.Timeout, match="0 of 1 items"):
            await aio.Queue(join(), "q").get(timeout=0)
        with pytest.raises(TypeError):
            aio.wrap("no handle")

    run_on_a_loop(main)


def test_a_run_pickles_as_its_address(join, run_name):
    async def main():
        async with pickle.loads(pickle.dumps(aio.wrap(join()))) as run:
            assert (await run.status())["run"] == run_name

    run_on_a_loop(main)


def test_one_handle_serves_several_loops(join, background):
    queue = aio.Queue(join(), "q", max_items=4)

    async def write(loop):
        for number in range(20):
            await queue.put((loop, number))

    async def read():
        values = []
        for _ in range(20):
            async with await queue.get(timeout=PATIENCE) as batch:
                values += batch.values
        return values

    writes = [background(asyncio.run, write(loop)) for loop in range(2)]
    reads = [background(asyncio.run, read()) for _ in range(2)]
    values = sorted(value for each in reads for value in each.result())
    assert values == [(loop, number) for loop in range(2) for number in range(20)]
    assert [each.result() for each in writes] == [None, None]


def test_the_loop_runs_while_the_server_is_silent(proxy, run_name):
    async def stalled(start):
        gate = Gate(proxy, lambda command: True)
        task = asyncio.ensure_future(start())
        await gate.arrival()
        gate.opened.set()
        result = await task
        assert gate.was_opened_in_time
        return result

    async def main():
        run = await stalled(lambda: aio.connect(proxy.url, run_name))
        queue = await stalled(lambda: aio.Queue(run, "q"))
        producer = await stalled(queue.producer)
        await stalled(lambda: queue.put(np.zeros(100_000)))
        batch = await stalled(lambda: anext(queue.batches(1)))
        for call in (batch.ack, queue.stats, producer.close, queue.close, run.status, run.close):
            await stalled(call)

    run_on_a_loop(main)


@pytest.mark.parametrize("options", [{}, {"reader": "t"}, {"rank": 0, "world_size": 2}], ids=str)
@pytest.mark.parametrize("phase", ["waiting", "claiming", "loading", "returning"])
@pytest.mark.parametrize("iterating", [False, True])
def test_a_cancelled_read_loses_nothing(proxy, join, phase, options, iterating):
    writer = rt.Queue(join(), "q")
    values = [bytes([number]) * 100_000 for number in range(4)]
    gates = {"loading": lambda command: command[0] in (b"GETRANGE", b"MGET")}

    async def main():
        queue = await aio.Queue(join(proxy.url), "q", **options)
        batches = queue.batches(2)
        read = (lambda: anext(batches)) if iterating else (lambda: queue.get(2))
        if phase != "waiting":
            writer.put_many(values)
        if phase == "returning":
            await cancel_once_it_has_its_result(read())
        else:
            gate = Gate(proxy, gates.get(phase, calls(LEASES.take)))
            task = asyncio.ensure_future(read())
            await gate.arrival()
            await cancel(task, gate)
        if phase == "waiting":
            writer.put_many(values)
        assert [(item.value, item.attempt) for item in await read()] == [(v, 1) for v in values[:2]]

    run_on_a_loop(main)


@pytest.mark.parametrize("kind", ["queue", "episodes"])
@pytest.mark.parametrize("phase", ["claiming", "loading"])
def test_a_rank_that_reads_on_before_its_cancelled_read_has_ended_skips_no_step(
    proxy, join, monkeypatch, kind, phase
):
    monkeypatch.setattr(awaiting, "GIVING_BACK_SECONDS", 0)
    values = [bytes([number]) * 100_000 for number in range(8)]
    rt.Queue(join(), "q").put_many(values)
    with rt.RolloutPublisher(join(), 0, 1) as publisher:
        for value in values:
            publisher.store(value)
    claims = calls(LEASES.take if kind == "queue" else AGREE)

    async def main():
        def reader(run, rank, library):
            if kind == "queue":
                return library.Queue(run, "q", rank=rank, world_size=2)
            return library.TrainerFetcher(run, rank=rank, world_size=2)

        other = reader(join(), 1, rt).batches(2)
        shares = [next(other).values for _ in range(2)]
        own = (await reader(join(proxy.url), 0, aio)).batches(2)
        gate = Gate(proxy, claims if phase == "claiming" else lambda sent: b"GET" in sent[0])
        task = asyncio.ensure_future(anext(own))
        await gate.arrival()
        task.cancel()
        await asyncio.wait([task])
        task = asyncio.ensure_future(anext(own))
        await asyncio.sleep(0)
        gate.opened.set()
        shares += [(await task).values, (await anext(own)).values]
        assert sorted(value for share in shares for value in share) == values
        assert shares[2] < shares[3]

    run_on_a_loop(main)


def test_a_cancelled_claim_holds_no_rows(join):
    async def main():
        table = aio.Table(join(), "t", stages={"train": ["x"]})
        await table.write([0], {"x": ["cell"]})
        await cancel_once_it_has_its_result(table.claim("train", [0]))
        assert [(item.key, item.attempt) for item in await table.take("train", 1, at_least=0)] == [
            (0, 1)
        ]

    run_on_a_loop(main)


def test_a_task_cancelled_as_it_enters_a_batch_holds_nothing(join):
    async def main():
        queue = await aio.Queue(join(), "q")
        await queue.put(0)

        async def train():
            batch = await queue.get()
            asyncio.current_task().cancel()
            async with batch:
                await asyncio.sleep(PATIENCE)

        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.create_task(train())
        assert (await queue.get(at_least=0)).values == [0]

    run_on_a_loop(main)


def test_every_kind_of_cancelled_read_comes_again(join):
    async def main():
        run = join()
        weights, replay = aio.Weights(run), aio.ReplayBuffer(run, "r")
        table = aio.Table(run, "t", stages={"train": ["x"]})
        publisher, fetcher = aio.RolloutPublisher(run, 0, 1), aio.TrainerFetcher(run)
        await aio.Weights(run).publish("weights")
        await replay.add("transition")
        await table.write(await table.allocate(1), {"x": ["cell"]})
        await publisher.store("episode")
        await fetcher.request([7])
        numbers = publisher.requests(timeout=PATIENCE)
        results = []
        for read in (
            weights.poll,
            lambda: anext(numbers),
            lambda: replay.sample(1),
            lambda: table.take("train", 1, timeout=PATIENCE),
            lambda: fetcher.fetch([0]),
        ):
            await cancel_once_it_has_its_result(read())
            results.append(await read())
        assert (results[0].value, results[1], list(results[2].uses)) == ("weights", 7, [1])
        assert [batch.values for batch in results[3:]] == [[{"x": "cell"}], ["episode"]]

    run_on_a_loop(main)


def test_a_cancelled_reservation_or_blocked_put_leaves_nothing(join):
    async def main():
        queue = await aio.Queue(join(), "q", max_items=1, max_lag=0, per_version=1)
        await cancel_once_it_has_its_result(queue.reserve(version=0))
        await queue.put("stored")
        put = asyncio.create_task(queue.put("cancelled"))
        while not (await queue.stats())["blocked_writers"]:
            pass
        await cancel(put)
        await (await queue.get()).ack()
        stats = await queue.stats()
        assert (stats["reserved"], stats["produced"]) == (0, 1)

    run_on_a_loop(main)


def test_a_hundred_waiting_reads_do_not_starve_a_write(join):
    async def main():
        queue = await aio.Queue(join(), "q")
        reads = [asyncio.create_task(queue.get()) for _ in range(100)]
        await asyncio.to_thread(eventually, lambda: calls_in_progress() >= 16)
        await queue.put_many(range(100))
        assert sorted(batch[0].value for batch in await asyncio.gather(*reads)) == list(range(100))

    run_on_a_loop(main)
