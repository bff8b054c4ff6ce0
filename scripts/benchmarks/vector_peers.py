"""The workload of the vector benchmark, and its peers: a Redis list, and TorchRL's StoreStorage.

The imports are inside the functions so that any environment can name them.
"""

import itertools
import pickle
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import redis

from scripts.benchmarks.harness import answer, child

ENVIRONMENTS, CAPACITY, BATCH = 4096, 2**20, 256
BURST = 32
"""Vector steps. The actor is at most two bursts ahead, so the learner gets every step."""
FIELDS = {"obs": (48,), "action": (12,), "reward": ()}


def vector_steps() -> Iterator[tuple[dict[str, Any], Any]]:
    """Each step's fields, and where it ends an episode. Episodes have 200 steps on average."""
    random = np.random.default_rng(0)

    def step() -> tuple[dict[str, Any], Any]:
        shapes = {name: (ENVIRONMENTS, *shape) for name, shape in FIELDS.items()}
        fields = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        return fields, random.random(ENVIRONMENTS) < 1 / 200

    return itertools.cycle([step() for _ in range(BURST)])


def act(parent: Connection, write: Callable[..., object], confirm: Callable[[], object]) -> None:
    steps = vector_steps()
    while parent.recv():
        for fields, has_ended in itertools.islice(steps, BURST):
            write(fields, has_ended)
        parent.send(confirm())


def rate(actor: Connection, learn: Callable[[Any], object], seconds: float, warm_up: int) -> float:
    """Steps a second. `learn` takes in a burst and draws a batch for each of its vector steps,
    while the actor writes the next."""

    def bursts(go_on: Callable[[int], bool]) -> int:
        actor.send(True)
        for count in itertools.count(1):
            confirmation = answer(actor)
            if is_going_on := go_on(count):
                actor.send(True)
            learn(confirmation)
            if not is_going_on:
                return count
        raise AssertionError("counting has no end")

    bursts(lambda count: count < warm_up)
    started = time.perf_counter()
    count = bursts(lambda _: time.perf_counter() < started + seconds)
    return count * BURST * ENVIRONMENTS / (time.perf_counter() - started)


BURSTS_TO_FILL = CAPACITY // (BURST * ENVIRONMENTS) + 1


def _list_actor(parent: Connection, url: str) -> None:
    client = redis.from_url(url)
    act(parent, lambda *step: client.rpush("steps", pickle.dumps(step, 5)), lambda: None)


def redis_list(url: str, seconds: float) -> float:
    client, random = redis.from_url(url), np.random.default_rng(0)
    rings = {name: np.zeros((CAPACITY, *shape), np.float32) for name, shape in FIELDS.items()}
    rings["ended"] = np.zeros(CAPACITY, bool)
    counts = itertools.count(0, ENVIRONMENTS)

    def learn(_: None) -> None:
        for count in itertools.islice(counts, BURST):
            fields, has_ended = pickle.loads(client.lpop("steps"))
            for name, rows in {**fields, "ended": has_ended}.items():
                rings[name][count % CAPACITY :][:ENVIRONMENTS] = rows
            at = random.integers(min(CAPACITY, count + ENVIRONMENTS), size=BATCH)
            batch = {name: ring[at] for name, ring in rings.items()}
            batch["next_obs"] = rings["obs"][(at + ENVIRONMENTS) % CAPACITY]

    with child(_list_actor, url) as actor:
        return rate(actor, learn, seconds, BURSTS_TO_FILL)


def _store(url: str) -> Any:
    import torch
    from torchrl.data import ReplayBuffer
    from torchrl.data.replay_buffers import StoreStorage

    torch.set_num_threads(1)
    storage = StoreStorage(CAPACITY, host="127.0.0.1", port=urlsplit(url).port)
    return ReplayBuffer(storage=storage, batch_size=BATCH)


def _store_actor(parent: Connection, url: str) -> None:
    from tensordict import TensorDict

    buffer = _store(url)

    def write(fields: dict[str, Any], has_ended: Any) -> None:
        buffer.extend(TensorDict({**fields, "ended": has_ended}, [ENVIRONMENTS]))

    act(parent, write, buffer.storage.state_dict)


def store_storage(url: str, seconds: float) -> float:
    """Its learner keeps no copy, so it has nothing to fill first. It draws no next observation."""
    buffer = _store(url)

    def learn(state: dict[str, Any]) -> None:
        buffer.storage.load_state_dict(state)
        for _ in range(BURST):
            buffer.sample()

    with child(_store_actor, url) as actor:
        return rate(actor, learn, seconds, 1)
