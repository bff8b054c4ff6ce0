"""verl's own queue, rollouter and trainer. Only the generator is a stand-in."""

import asyncio
import collections
import os
import random
import subprocess
import sys
import time

import numpy as np
import pytest
import ray
import torch
from omegaconf import OmegaConf
from verl import DataProto
from verl.experimental.fully_async_policy import (
    detach_utils,
    fully_async_main,
    fully_async_rollouter,
    fully_async_trainer,
    message_queue,
)

from rl_transport.compat import verl as adapter
from tests.support import eventually

REAL_QUEUE, REAL_CLIENT = message_queue.MessageQueue, message_queue.MessageQueueClient
RESPONSES = 2
CONFIG = OmegaConf.create(
    {
        "actor_rollout_ref": {"actor": {"ppo_mini_batch_size": 2}},
        "async_training": {"require_batches": 1},
        "trainer": {"balance_batch": False},
    }
)


@pytest.fixture
def client(ray_cluster, server, run_name):
    """Built as the host's task runner builds it."""
    adapter.install(server.url, run_name, heartbeat_timeout=5)
    return fully_async_main.MessageQueueClient(fully_async_main.MessageQueue.remote(CONFIG, 4))


def test_the_client_has_every_method_of_the_real_one():
    for name, method in vars(REAL_CLIENT).items():
        if not name.startswith("_"):
            ours = getattr(adapter.MessageQueueClient, name)
            assert asyncio.iscoroutinefunction(ours) == asyncio.iscoroutinefunction(method), name


def test_random_calls_have_the_results_that_the_real_actor_gives(client):
    assert isinstance(client, adapter.MessageQueueClient)
    # These calls keep to no steps, so nothing may be fetched ahead.
    client = adapter.MessageQueueClient(adapter.MessageQueue.remote(None, 4))
    real = REAL_CLIENT(REAL_QUEUE.remote(CONFIG, 4))
    weights = {
        "put_sample": 12,
        "get_sample": 4,
        "get_sample_sync": 3,
        "put_validate": 1,
        "get_validate_sync": 1,
        "clear_queue": 0.3,
        "get_queue_size": 1,
        "get_queue_size_sync": 1,
        "get_statistics": 3,
        "get_statistics_sync": 1,
    }

    async def call(target, name, *arguments):
        result = getattr(target, name)(*arguments)
        return await result if asyncio.iscoroutine(result) else result

    async def scenario(chance):
        for name in chance.choices(list(weights), list(weights.values()), k=600):
            if name.startswith("get_sample") and not await real.get_queue_size():
                continue
            size = chance.choice([1, 70_000])
            arguments = [chance.randbytes(size)] if name.startswith("put") else []
            assert await call(client, name, *arguments) == await call(real, name, *arguments), name
        for target in (client, real):
            await target.clear_queue()
            await target.put_sample(sample=None)
            assert await target.get_sample() == (None, 0)

    asyncio.run(scenario(random.Random(7)))
    assert client.get_statistics_sync()["dropped_samples"] > 0


def unconstructed(actor_class, **attributes):
    instance = object.__new__(actor_class.__ray_actor_class__)
    vars(instance).update(attributes)
    return instance


class StandInGenerator:
    async def generate_sequences_single(self, prompts):
        ones = torch.ones(RESPONSES, 2048, dtype=torch.int64)
        responses = ones * prompts.batch["prompts"]
        return DataProto.from_dict(
            {"responses": responses, "response_mask": ones, "attention_mask": ones.clone()},
            {name: np.zeros(RESPONSES) for name in ("min_global_steps", "max_global_steps")},
            {"metrics": [{"generate_sequences": 0.1, "tool_calls": 0.0}] * RESPONSES},
        )


def make_rollouter(client):
    counters = ["total_generated_samples", "dropped_stale_samples", "processed_sample_count"]
    counters += ["staleness_samples", "_step_generated_samples", "_completed_steps"]
    return unconstructed(
        fully_async_rollouter.FullyAsyncRollouter,
        **dict.fromkeys(counters, 0),
        message_queue_client=client,
        async_rollout_manager=StandInGenerator(),
        lock=asyncio.Lock(),
        _resume_event=asyncio.Event(),
        pending_queue=asyncio.Queue(),
        active_tasks=set(),
        paused=False,
        required_samples=2,
        max_required_samples=4,
        max_queue_size=4,
        max_concurrent_samples=4,
        staleness_threshold=0.1,
        step_start_time=time.time(),
        idle_start_time=0,
        _active_count_history=[(time.time(), 0, 4)],
        _STEP_HISTORY_SIZE=10,
        _step_samples_history=collections.deque(),
    )


def make_trainer(client):
    return unconstructed(
        fully_async_trainer.FullyAsyncTrainer,
        message_queue_client=client,
        config=CONFIG,
        tokenizer=None,
        required_samples=2,
        dynamic_schedule_enabled=True,
        _step_wait_times=[],
        _step_wait_samples=[],
    )


async def roll_out(rollouter, numbers):
    for number in numbers:
        prompts = DataProto.from_dict({"prompts": torch.full((RESPONSES, 1), number)})
        sample = detach_utils.RolloutSample(prompts, f"sample_{number}", 0, {})
        await rollouter._process_single_sample_streaming(sample)


async def next_step(trainer):
    _, batch = await trainer._get_samples_from_queue()
    return None if batch is None else batch.batch["responses"][::RESPONSES, -1].tolist()


def test_the_real_rollouter_feeds_the_real_trainer(client):
    async def scenario():
        rollouter, trainer = make_rollouter(client), make_trainer(client)
        await roll_out(rollouter, range(3))
        assert not await rollouter._should_pause_generation()
        await roll_out(rollouter, range(3, 5))
        assert await rollouter._should_pause_generation()
        assert (rollouter.total_generated_samples, rollouter.dropped_stale_samples) == (4, 1)
        assert await next_step(trainer) == [1, 2]
        await rollouter.reset_staleness()
        assert rollouter.staleness_samples == 2
        assert not await rollouter._should_pause_generation()
        assert await next_step(trainer) == [3, 4]
        waiting = asyncio.create_task(next_step(trainer))
        await roll_out(rollouter, range(5, 8))
        await client.put_sample(sample=None)
        assert await waiting == [5, 6]
        assert await next_step(trainer) is None

    asyncio.run(scenario())
    asyncio.run(client.clear_queue())


@ray.remote(num_cpus=0)
class TrainerActor:
    async def step(self, client):
        return await next_step(make_trainer(client))


def test_the_step_of_a_killed_trainer_actor_goes_to_the_next(client):
    asyncio.run(roll_out(make_rollouter(client), range(4)))
    actor = TrainerActor.remote()
    assert [ray.get(actor.step.remote(client)) for _ in range(2)] == [[0, 1], [2, 3]]
    ray.kill(actor)
    eventually(lambda: client.get_queue_size_sync() == 2)
    assert asyncio.run(next_step(make_trainer(client))) == [2, 3]


def test_an_external_module_switches_an_unchanged_host(server, run_name, tmp_path):
    (tmp_path / "switch.py").write_text(
        f"from rl_transport.compat import verl\nverl.install({server.url!r}, {run_name!r})"
    )
    program = (
        "from verl.experimental.fully_async_policy import fully_async_main as main\n"
        "main.MessageQueueClient(main.MessageQueue.remote(None, 4)).put_sample_sync(b'switched')"
    )
    environment = {**os.environ, "VERL_USE_EXTERNAL_MODULES": "switch"}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
    client = adapter.MessageQueueClient.connect(server.url, run_name, 4)
    assert client.get_sample_sync() == (b"switched", 0)
