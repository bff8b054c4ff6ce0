"""The peers of the trajectory benchmark: Reverb, and the buffers that live in the learner.

Each is filled at its first turn, and kept for the next. The imports are inside the functions so
that any environment can name them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from scripts.benchmarks import replay_peers
from scripts.benchmarks.replay_peers import BATCH, EXPONENT, FIELDS, check, priorities, rate
from scripts.benchmarks.reverb_peers import reverb_server

ATARI_BATCH, STACK, N_STEP, GAMMA = 512, 4, 3, 0.99

_servers = contextlib.ExitStack()


def columns(count: int) -> dict[str, Any]:
    """That many transitions, field by field."""
    random = np.random.default_rng(0)
    return {
        name: random.standard_normal((count, *shape), np.float32).astype(dtype)
        for name, (shape, dtype) in FIELDS.items()
    }


def atari_rate(draw: Callable[[], dict[str, Any]], seconds: float) -> float:
    def step() -> None:
        batch = draw()
        if not batch["obs"].shape == batch["next_obs"].shape == (ATARI_BATCH, STACK, 84, 84):
            raise AssertionError("a batch does not hold stacks of frames")

    return rate(step, seconds) * ATARI_BATCH / BATCH


@functools.cache
def _cpprb(items: int) -> Any:
    import cpprb

    fields = {
        name: {"shape": shape or 1, "dtype": dtype} for name, (shape, dtype) in FIELDS.items()
    }
    buffer = cpprb.PrioritizedReplayBuffer(items, fields, alpha=EXPONENT)
    buffer.add(**columns(items), priorities=priorities(items))
    return buffer


def cpprb_samples(items: int, seconds: float) -> float:
    buffer = _cpprb(items)

    def step() -> None:
        buffer.update_priorities(buffer.sample(BATCH, beta=0.4)["indexes"], priorities())

    return rate(step, seconds)


@functools.cache
def _torchrl(items: int) -> Any:
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

    torch.set_num_threads(1)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(items), batch_size=BATCH)
    buffer.extend(TensorDict(columns(items), [items]))
    return buffer


def torchrl_samples(items: int, seconds: float) -> float:
    buffer = _torchrl(items)
    return rate(lambda: check(buffer.sample()), seconds)


def _atari_table() -> Any:
    import reverb

    selectors, limiter = reverb.selectors, reverb.rate_limiters.MinSize(1)
    return reverb.Table("atari", selectors.Uniform(), selectors.Fifo(), 10**6, limiter)


@functools.cache
def _reverb_atari(path: str) -> Iterator[Any]:
    """An item is the 7 frames that its two stacks share: the least that Reverb can send."""
    import reverb
    import tensorflow as tf

    address, span = _servers.enter_context(reverb_server(_atari_table)), STACK + N_STEP
    with reverb.Client(address).trajectory_writer(span) as writer:
        for episode in np.load(path, allow_pickle=True):
            for at in range(len(episode["obs"])):
                writer.append({name: column[at] for name, column in episode.items()})
                if at + 1 >= span:
                    past = writer.history
                    item = {"obs": past["obs"][-span:], "action": past["action"][-N_STEP - 1]}
                    item["reward"] = past["reward"][-N_STEP - 1 : -1]
                    writer.create_item("atari", 1.0, item)
                    writer.flush(block_until_num_items=replay_peers.MOST_PENDING)
            writer.end_episode()
    shapes = {"obs": (span, 84, 84), "action": (), "reward": (N_STEP,)}
    dataset = reverb.TrajectoryDataset(
        address,
        "atari",
        dtypes={"obs": tf.uint8, "action": tf.int64, "reward": tf.float32},
        shapes={name: tf.TensorShape(shape) for name, shape in shapes.items()},
        max_in_flight_samples_per_worker=2 * ATARI_BATCH,
    )
    return dataset.batch(ATARI_BATCH).as_numpy_iterator()


def reverb_atari(path: str, seconds: float) -> float:
    batches, discounts = _reverb_atari(path), GAMMA ** np.arange(N_STEP)

    def draw() -> dict[str, Any]:
        data = next(batches).data
        frames, reward = data["obs"], data["reward"] @ discounts
        return {"obs": frames[:, :STACK], "next_obs": frames[:, N_STEP:], "reward": reward}

    return atari_rate(draw, seconds)
