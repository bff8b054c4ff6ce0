"""Without verl: its configuration and its module are stand-ins. tests/hosts has the real ones."""

import asyncio
import pickle
import sys
from types import ModuleType, SimpleNamespace

import pytest

import rl_transport as rt
from rl_transport.compat import verl
from rl_transport.compat._site import Site
from rl_transport.compat.verl import MessageQueue, MessageQueueClient
from tests.support import eventually

run = asyncio.run


@pytest.fixture
def installed(server, run_name):
    verl.install(server.url, run_name)
    yield
    Site(server.url, run_name).disconnect()


@pytest.fixture
def make(installed):
    return lambda size=10, config=None: MessageQueueClient(MessageQueue.remote(config, size))


def stand_in_config(mini_batch, batches):
    return SimpleNamespace(
        actor_rollout_ref=SimpleNamespace(actor=SimpleNamespace(ppo_mini_batch_size=mini_batch)),
        async_training={"require_batches": batches, "staleness_threshold": 0.1},
    )


def fill(client, *samples):
    return [run(client.put_sample(sample=sample)) for sample in samples]


def test_samples_come_in_order_with_how_many_are_left(make):
    client = make()
    large = bytes(range(256)) * 300
    assert fill(client, b"a", large, b"") == [True] * 3
    assert run(client.get_queue_size()) == client.get_queue_size_sync() == 3
    assert run(client.get_sample()) == (b"a", 2)
    assert client.get_sample_sync() == (large, 1)
    assert run(client.get_sample()) == (b"", 0)


def test_a_full_queue_drops_its_oldest_and_samples_in_use_take_no_place(make):
    client = make("2")
    assert fill(client, 0, 1, 2) == [True, True, False]
    assert client.get_sample_sync() == (1, 1)
    assert fill(client, 3, 4) == [True, False]
    assert run(client.get_statistics()) == {
        "queue_size": 2,
        "total_produced": 5,
        "total_consumed": 1,
        "dropped_samples": 2,
        "max_queue_size": 2,
    }
    assert client.get_sample_sync() == (3, 1)


def test_concurrent_puts_keep_their_order_and_their_results(make):
    client = make(3)

    async def scenario(*samples):
        return await asyncio.gather(*map(client.put_sample, samples), return_exceptions=True)

    assert run(scenario(b"a", b"b", b"c", b"d", b"e", None)) == [True] * 3 + [False] * 2 + [True]
    assert list(map(type, run(scenario(b"late", b"later")))) == [rt.Finished] * 2
    assert list(iter(lambda: client.get_sample_sync()[0], None)) == [b"c", b"d", b"e"]


def test_a_step_is_fetched_together_and_counted_one_by_one(make, join):
    client = make(10, stand_in_config(2, 2))
    fill(client, *range(6))
    assert client.get_sample_sync() == (0, 5)
    assert rt.Queue(join(), "verl").stats()["in_flight"] == 4
    assert list(client.get_statistics_sync().values()) == [5, 6, 1, 0, 10]
    assert [run(client.get_sample()) for _ in range(5)] == [(n, 5 - n) for n in range(1, 6)]


def test_a_sample_does_not_wait_for_the_rest_of_its_step(make, background):
    client = make(10, stand_in_config(2, 2))
    waiting = background(client.get_sample_sync)
    fill(client, b"alone")
    assert waiting.result(30) == (b"alone", 0)


def test_a_producers_statistics_have_its_own_puts_and_never_a_false_full(make, join, monkeypatch):
    monkeypatch.setattr("rl_transport.compat.verl._COUNTS_LAST_SECONDS", 3600)
    client, elsewhere = make(3), rt.Queue(join(), "verl")
    sizes = []
    for number in range(4):
        sizes.append(client.get_statistics_sync()["queue_size"])
        fill(client, number)
        elsewhere.get().ack()
    assert sizes == [0, 1, 2, 0]
    assert client.get_queue_size_sync() == 0


@pytest.mark.parametrize("end", [lambda c: c.put_sample(sample=None), lambda c: c.shutdown()])
def test_the_end_comes_last_takes_no_place_and_stays(make, end):
    client = make(2)
    fill(client, b"a", b"b")
    run(end(client))
    with pytest.raises(rt.Finished):
        fill(client, b"late")
    assert client.get_statistics_sync()["total_produced"] == 2
    assert [run(client.get_sample()) for _ in range(3)] == [(b"a", 1), (b"b", 0), (None, 0)]
    assert client.get_sample_sync() == (None, 0)


def test_many_waiting_consumers_leave_room_for_a_put_and_all_see_the_end(make):
    client = make()

    async def scenario():
        waiting = [asyncio.create_task(client.get_sample()) for _ in range(30)]
        await asyncio.sleep(0)
        await client.put_sample(b"a")
        await client.put_sample(None)
        return [sample for sample, _ in await asyncio.gather(*waiting)]

    assert sorted(run(scenario()), key=bool) == [None] * 29 + [b"a"]


def test_a_cancelled_get_loses_nothing(make):
    client = make()

    async def scenario(number):
        waiting = asyncio.create_task(client.get_sample())
        await asyncio.sleep(0.002 * number)
        await client.put_sample(number)
        waiting.cancel()
        await asyncio.wait([waiting])
        return await client.get_sample()

    assert [run(scenario(number)) for number in range(5)] == [(n, 0) for n in range(5)]


def test_clearing_keeps_the_counters_and_the_validations(make):
    client = make()
    assert client.get_validate_sync() is None
    fill(client, b"a", b"b", None)
    client.get_sample_sync()
    assert run(client.put_validate(b"first")) is None
    run(client.put_validate(b"second"))
    run(client.clear_queue())
    assert list(client.get_statistics_sync().values()) == [0, 2, 1, 0, 10]
    assert client.get_validate_sync() == b"first"
    assert client.queue_actor.get_validate.remote().result() == b"second"
    assert fill(client, b"again") == [True]


def test_memory_is_counted_for_each_sample(make):
    client = make()
    fill(client, b"small", bytes(2**20))
    usage = run(client.get_memory_usage())
    assert usage["queue_samples"] == 2
    assert 2**20 < usage["estimated_memory_bytes"] < 2**20 + 1000
    assert usage["estimated_memory_mb"] == pytest.approx(1, abs=0.01)


def test_a_step_larger_than_the_byte_budget_still_gets_its_samples(server, run_name, make):
    verl.install(server.url, run_name, max_bytes=25_000)
    client = make(10, stand_in_config(4, 1))

    async def scenario():
        async def produce():
            while True:
                await client.put_sample(bytes(10_000))
                await asyncio.sleep(0.01)

        producer = asyncio.create_task(produce())
        samples = [await client.get_sample() for _ in range(4)]
        producer.cancel()
        return samples

    assert [len(sample) for sample, _ in run(scenario())] == [10_000] * 4


def test_the_older_interface_records_versions(make):
    client = make(config=stand_in_config(1, 1))
    assert client.put_sample_sync(b"a", 0) and run(client.put_sample(b"b", param_version=1))
    assert client.get_statistics_sync()["current_param_version"] == 0
    client.update_param_version_sync(7)
    statistics = client.get_statistics_sync()
    assert (statistics["current_param_version"], statistics["staleness_threshold"]) == (7, 0.1)
    assert client.get_sample_sync() == (b"a", 1)


def test_a_new_launch_keeps_samples_but_not_the_last_ones_end(make):
    fill(make(), b"kept")
    second = make(5)
    assert second.get_sample_sync() == (b"kept", 0)
    fill(second, None)
    assert fill(make(), b"third") == [True]


def test_bad_arguments_are_named(make, server, run_name):
    for size in (None, 0):
        with pytest.raises(ValueError, match="max_queue_size"):
            make(size)
    with pytest.raises(TypeError, match="install"):
        MessageQueueClient(object())
    with pytest.raises(rt.CodecError):
        fill(make(3), SimpleNamespace())
    with pytest.raises(rt.ConfigMismatch):
        MessageQueueClient.connect(server.url, run_name, 4)


def test_install_replaces_what_the_host_has_imported(monkeypatch):
    names = [f"verl.experimental.fully_async_policy.{end}" for end in ("message_queue", "main")]
    for name in names:
        stand_in = ModuleType(name)
        stand_in.MessageQueue, stand_in.MessageQueueClient = int, float
        monkeypatch.setitem(sys.modules, name, stand_in)
    verl.install()
    for name in names:
        assert sys.modules[name].MessageQueue is MessageQueue
        assert sys.modules[name].MessageQueueClient is MessageQueueClient


def consume(pipe, pickled, count, ending):
    client = pickle.loads(pickled)
    pipe.send([run(client.get_sample())[0] for _ in range(count)])
    if ending == "killed":
        pipe.recv()
    elif ending == "raises":
        raise RuntimeError("out of memory")


@pytest.mark.parametrize(("ending", "first"), [("killed", 3), ("raises", 3), ("returns", 6)])
def test_a_trainer_that_crashes_gives_back_its_unfinished_step(
    server, run_name, spawn, ending, first
):
    client = MessageQueueClient.connect(
        server.url, run_name, 10, samples_per_step=3, heartbeat_timeout=2
    )
    fill(client, *range(7))
    trainer = spawn(consume, pickle.dumps(client), 6, ending)
    assert trainer.receive() == list(range(6))
    trainer.kill() if ending == "killed" else trainer.join()
    eventually(lambda: client.get_queue_size_sync() == 7 - first)
    fill(client, None)
    assert list(iter(lambda: client.get_sample_sync()[0], None)) == list(range(first, 7))
    assert client.get_statistics_sync()["total_consumed"] == 7
    Site(server.url, run_name, heartbeat_timeout=2).disconnect()


def produce(pipe, url, run_name):
    fill(MessageQueueClient.connect(url, run_name, 10, heartbeat_timeout=1), bytes(70_000))
    pipe.send(None)
    pipe.recv()


def test_a_killed_rollouter_leaves_its_samples_and_then_an_error(make, server, run_name, spawn):
    client = make()
    rollouter = spawn(produce, server.url, run_name)
    rollouter.receive()
    rollouter.kill()
    assert run(client.get_sample()) == (bytes(70_000), 0)
    with pytest.raises(rt.WorkerFailed):
        run(client.get_sample())
