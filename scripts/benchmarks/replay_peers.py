"""The transitions of the replay benchmark, and Reverb's prioritized table.

The imports are inside the functions so that any environment can name them.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from scripts.benchmarks.reverb_peers import reverb_server

BATCH = 256
CAPACITY = 100_000
EXPONENT = 0.6
FIELDS = {
    "obs": ((17,), "float32"),
    "action": ((6,), "float32"),
    "reward": ((), "float64"),
    "next_obs": ((17,), "float32"),
    "done": ((), "bool"),
}

_TABLE = "replay"
MOST_PENDING = 48  # beyond 50, the trajectory writer logs warnings
_DISTINCT = 100 * BATCH
_random = np.random.default_rng(0)


@functools.cache
def _stream() -> Iterator[dict[str, Any]]:
    """Consecutive steps. Reward and `done` are NumPy scalars, as environments give them."""
    obs = _random.standard_normal((_DISTINCT + 1, 17), np.float32)
    actions = _random.uniform(-1, 1, (_DISTINCT, 6)).astype(np.float32)
    rewards, done = _random.normal(size=_DISTINCT), _random.random(_DISTINCT) < 0.01
    steps = zip(obs[:-1], actions, rewards, obs[1:], done, strict=True)
    return itertools.cycle([dict(zip(FIELDS, step, strict=True)) for step in steps])


def transitions(count: int = BATCH) -> list[dict[str, Any]]:
    """The next ones. The first call makes them all, so that later calls take no time."""
    return list(itertools.islice(_stream(), count))


def priorities(count: int = BATCH) -> np.ndarray:
    """Spread over several powers of two, as errors in a value estimate are."""
    return _random.exponential(size=count) + 1e-3


def rate(step: Callable[[], object], seconds: float, end: Callable[[], object] = tuple) -> float:
    """Items per second, if `step` handles one batch. `end` confirms what is still under way."""
    step()
    end()
    started = time.perf_counter()
    for steps in itertools.count(1):
        step()
        if time.perf_counter() - started >= seconds:
            end()
            return steps * BATCH / (time.perf_counter() - started)
    raise AssertionError


def check(batch: dict[str, Any]) -> None:
    if any(batch[name].shape != (BATCH, *shape) for name, (shape, _) in FIELDS.items()):
        raise AssertionError("a batch does not have the shape of the transitions")


def _table() -> Any:
    import reverb

    selectors, limiter = reverb.selectors, reverb.rate_limiters.MinSize(1)
    return reverb.Table(
        _TABLE, selectors.Prioritized(EXPONENT), selectors.Fifo(), CAPACITY, limiter
    )


@contextlib.contextmanager
def _client() -> Iterator[Any]:
    import reverb

    with reverb_server(_table) as address:
        yield reverb.Client(address)


def _write(writer: Any) -> None:
    for transition, priority in zip(transitions(), priorities().tolist(), strict=True):
        writer.append(list(transition.values()))
        writer.create_item(_TABLE, 1, priority)


def _write_trajectories(writer: Any) -> None:
    for transition, priority in zip(transitions(), priorities().tolist(), strict=True):
        writer.append(transition)
        writer.create_item(_TABLE, priority, {n: c[-1] for n, c in writer.history.items()})
        writer.flush(block_until_num_items=MOST_PENDING)


def reverb_inserts(kind: str, seconds: float) -> float:
    """Either streaming writer, with many items in flight."""
    with _client() as client:
        if kind == "writer":
            writer, write = client.writer(1, max_in_flight_items=BATCH), _write
        else:
            writer, write = client.trajectory_writer(1), _write_trajectories
        with writer:
            return rate(functools.partial(write, writer), seconds, writer.flush)


def _from_client(client: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    while True:
        samples = list(client.sample(_TABLE, BATCH, emit_timesteps=False))
        columns = zip(*(sample.data for sample in samples), strict=True)
        stacked = dict(zip(FIELDS, map(np.concatenate, columns), strict=True))
        yield [sample.info.key for sample in samples], stacked


def _from_dataset(client: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Reads ahead on threads of its own, so its draws are a batch or two behind the updates."""
    import reverb
    import tensorflow as tf

    dataset = reverb.TimestepDataset(
        client.server_address,
        _TABLE,
        dtypes=tuple(tf.as_dtype(dtype) for _, dtype in FIELDS.values()),
        shapes=tuple(tf.TensorShape(shape) for shape, _ in FIELDS.values()),
        max_in_flight_samples_per_worker=2 * BATCH,
    )
    for sample in dataset.batch(BATCH).as_numpy_iterator():
        yield sample.info.key.tolist(), dict(zip(FIELDS, sample.data, strict=True))


def reverb_samples(kind: str, items: int, seconds: float) -> float:
    with _client() as client:
        with client.writer(1, max_in_flight_items=BATCH) as writer:
            for _ in range(items // BATCH):
                _write(writer)
        batches = _from_client(client) if kind == "client" else _from_dataset(client)

        def step() -> None:
            keys, batch = next(batches)
            check(batch)
            client.mutate_priorities(_TABLE, dict(zip(keys, priorities().tolist(), strict=True)))

        with contextlib.closing(batches):
            return rate(step, seconds)
