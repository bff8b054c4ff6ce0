"""Trinity-RFT 0.6's own queue storage, readers, writers and sample strategy."""

import asyncio
import copy
import json

import pytest
import ray
import torch
from trinity.algorithm.sample_strategy.sample_strategy import StalenessControlSampleStrategy
from trinity.buffer import get_buffer_reader, get_buffer_writer
from trinity.buffer.storage import PRIORITY_FUNC, PriorityFunction, queue
from trinity.common.config import BufferConfig, ExperienceBufferConfig, ReplayBufferConfig
from trinity.common.experience import CustomField, Experience
from trinity.utils.plugin_loader import load_plugins

from rl_transport.compat import trinity as adapter
from tests.hosts.trinity_support import contents, group, random_calls, tasks

REAL_STORAGE = queue.QueueStorage


@pytest.fixture(autouse=True)
def installed(server, run_name):
    adapter.install(server.url, run_name)


def buffer(**fields):
    defaults = {"name": "experiences", "batch_size": 4, "schema_type": "experience"}
    return ExperienceBufferConfig(**{**defaults, "max_read_timeout": 30, **fields})


@PRIORITY_FUNC.register_module("oldest_first")
class OldestFirst(PriorityFunction):
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, item):
        return -self.scale * item[0].info["model_version"], item[0].eid.task % 7 != 0

    @classmethod
    def default_config(cls):
        return {"scale": 0.5}


@pytest.mark.parametrize(
    "replay",
    [
        ReplayBufferConfig(),
        ReplayBufferConfig(enable=True),
        ReplayBufferConfig(enable=True, priority_fn="oldest_first", priority_fn_args={}),
        ReplayBufferConfig(enable=True, reuse_cooldown_time=0),
        ReplayBufferConfig(True, "decay_limit_randomization", reuse_cooldown_time=0),
    ],
    ids=["fifo", "priority", "own function", "reuse", "limited reuse"],
)
def test_random_calls_have_the_results_that_the_real_storage_gives(replay):
    config = buffer(capacity=5, replay_buffer=replay, path="no mirror").to_storage_config()

    async def scenario():
        real, ours = REAL_STORAGE(config), adapter.QueueStorage(config)
        assert await ours.acquire() == await real.acquire()
        reads = 0
        for name, *arguments in random_calls(seed=1):
            if name == "put" and (replay.enable or real.length() < config.capacity):
                for storage in (real, ours):
                    await storage.put_batch(Experience.serialize_many(group(*arguments)))
            # The host's reuse changes groups that lie in its pool, so those are read whole.
            elif name == "get" and (size := readable(real, arguments[0])):
                expected = Experience.deserialize_many(await real.get_batch(size, 30))
                found = Experience.deserialize_many(await ours.get_batch(size, 30))
                assert contents(found) == contents(expected)
                reads += 1
                await asyncio.sleep(0.005)  # the host brings a group back in a task
            assert ours.length() == real.length()
        assert reads > 30
        assert await ours.release() == await real.release()
        for storage in (real, ours):
            with pytest.raises(StopAsyncIteration):
                await storage.get_batch(100, 30)

    def readable(real, size):
        if replay.reuse_cooldown_time is None:
            return size if real.length() + len(real.exp_pool) >= size else 0
        return real.length() and len(real.queue.priority_groups.peekitem(-1)[1][0])

    asyncio.run(scenario())


def test_every_field_arrives_without_pickle():
    sent = group(1)
    sent[0].custom_fields = [CustomField("is_expert", "expert_mask", torch.bool)]
    sent[0].multi_modal_inputs = {"pixel_values": torch.rand(3, 64, 64).bfloat16()}
    sent[0].messages = [{"role": "user", "content": "héllo"}]
    expected = Experience.deserialize_many(Experience.serialize_many(sent))

    async def scenario():
        await get_buffer_writer(buffer()).write(sent)
        return await get_buffer_reader(buffer()).read(1)

    assert contents(asyncio.run(scenario())) == contents(expected)


@pytest.mark.parametrize("replay", [False, True])
def test_the_real_staleness_control_samples_from_it(replay):
    config = BufferConfig()
    config.trainer_input.experience_buffer = own = buffer(replay_buffer=ReplayBufferConfig(replay))

    async def scenario():
        strategy = StalenessControlSampleStrategy(config, max_staleness=1)
        writer = get_buffer_writer(own)
        assert await writer.acquire() == 1
        sampling = asyncio.create_task(strategy.sample(step=5))
        for task, version in enumerate([2, 3, 0, 3, 1]):
            await writer.write(group(task, 2, version))
        experiences, metrics, _ = await sampling
        assert tasks(experiences) == [1, 1, 3, 3]
        assert metrics["sample/model_version/min"] == 3
        assert await writer.release() == 0
        with pytest.raises(StopAsyncIteration):
            await strategy.sample(step=6)

    asyncio.run(scenario())


def test_a_time_out_is_the_hosts_error_and_loses_nothing():
    async def scenario():
        reader = get_buffer_reader(buffer(max_read_timeout=0.2))
        await get_buffer_writer(buffer()).write(group(1, 3))
        with pytest.raises(TimeoutError):
            await reader.read()
        assert tasks(await reader.read(3)) == [1, 1, 1]

    asyncio.run(scenario())


def test_the_host_reads_the_sql_mirror(tmp_path):
    config = buffer(path=f"sqlite:///{tmp_path}/mirror.db").to_storage_config()
    table = copy.copy(config)
    table.storage_type, table.wrap_in_ray = "sql", False

    async def scenario():
        await get_buffer_writer(config).write(group(3, 2))
        return await get_buffer_reader(table).read(2)

    assert [each.prompt_text for each in asyncio.run(scenario())] == ["tâche 3"] * 2


def test_the_json_mirror_has_the_hosts_lines(tmp_path):
    path = tmp_path / "mirror.jsonl"

    async def scenario():
        await get_buffer_writer(buffer(path=str(path))).write(group(3, 2))

    asyncio.run(scenario())
    assert list(map(json.loads, path.read_text().splitlines())) == [
        each.to_dict()
        for each in Experience.deserialize_many(Experience.serialize_many(group(3, 2)))
    ]


@ray.remote(num_cpus=0)
class TrainerActor:
    def __init__(self):
        load_plugins()  # as the host's trainer does

    async def read(self):
        return tasks(await get_buffer_reader(buffer()).read())

    async def is_alive(self):
        return True


def test_a_plugin_switches_an_actor_whose_last_batch_outlives_it(
    ray_cluster, server, run_name, tmp_path
):
    (tmp_path / "switch.py").write_text(
        "from rl_transport.compat import trinity\n"
        f"trinity.install({server.url!r}, {run_name!r}, heartbeat_timeout=5)"
    )
    plugins = {"env_vars": {"TRINITY_PLUGIN_DIRS": str(tmp_path)}}
    actor = TrainerActor.options(runtime_env=plugins).remote()
    reading = actor.read.remote()
    assert ray.get(actor.is_alive.remote(), timeout=90)  # the read leaves its loop running

    async def scenario():
        writer, reader = get_buffer_writer(buffer()), get_buffer_reader(buffer())
        for task in range(4):
            await writer.write(group(task, 2))
        assert [await reading, await actor.read.remote()] == [[0, 0, 1, 1], [2, 2, 3, 3]]
        ray.kill(actor)
        assert tasks(await reader.read()) == [2, 2, 3, 3]

    asyncio.run(scenario())
