"""The demo's trainer and worker: all that it does with the transport."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean

import click

import rl_transport as rt
from rl_transport._tools.cli.demo import learning

GOAL = 475
WINDOW = 100
_BATCH = 20
_NAME = "cartpole"
"""Not the default names, so that a demo in somebody's run cannot drop their episodes."""
_PATIENCE_SECONDS = 5.0


@dataclass
class Record:
    """What the trainer has seen so far."""

    returns: list[float] = field(default_factory=list)
    episodes_by_worker: Counter[int | None] = field(default_factory=Counter)
    taken_over: int = 0
    steps: int = 0
    updates: int = 0

    @property
    def mean_return(self) -> float:
        return fmean(self.returns[-WINDOW:] or [0.0])

    @property
    def solved(self) -> bool:
        return len(self.returns) >= WINDOW and self.mean_return >= GOAL

    def add(self, batch: rt.Batch, num_workers: int) -> None:
        self.updates += 1
        for item in batch:
            self.returns.append(float(item.value["rewards"].sum()))
            self.episodes_by_worker[item.worker] += 1
            self.taken_over += item.worker != item.key % num_workers
            self.steps += item.steps or 0


def train(
    run: rt.Run,
    num_workers: int,
    *,
    seed: int,
    max_episodes: int,
    on_update: Callable[[Record], None],
    on_stall: Callable[[Record, rt.TransportError], None],
) -> Record:
    """Learn until CartPole is solved. `on_stall` hears of missing episodes, and may raise."""
    record, policy = Record(), learning.untrained_policy()
    with rt.TrainerFetcher(run, name=_NAME) as fetcher, rt.Weights(run, _NAME) as weights:
        fetcher.restart()  # an earlier demo may have used this run
        fetcher.configure(num_workers=num_workers)
        while not record.solved and (start := len(record.returns)) < max_episodes:
            numbers = range(start, min(start + _BATCH, max_episodes))
            weights.publish({"policy": policy, "seed": seed}, version=record.updates)
            with _fetch(fetcher, numbers, lambda error: on_stall(record, error)) as batch:
                policy = learning.improved(policy, batch.values)
                record.add(batch, num_workers)
            on_update(record)
        fetcher.finish()
    return record


def _fetch(
    fetcher: rt.TrainerFetcher, numbers: range, on_stall: Callable[[rt.TransportError], None]
) -> rt.Batch:
    while True:
        try:
            return fetcher.fetch(numbers, timeout=_PATIENCE_SECONDS)
        except rt.Unavailable:
            raise
        except rt.Timeout as error:
            on_stall(error)
            fetcher.request(numbers, again=True)  # their worker may never have started
        except rt.WorkerFailed as error:
            on_stall(error)
            time.sleep(1)


def work(run: rt.Run, worker: int, num_workers: int) -> None:
    """Play what the trainer asks for, until it finishes."""
    import gymnasium

    with (
        gymnasium.make(learning.ENVIRONMENT) as env,
        _publisher(run, worker, num_workers) as publisher,
        rt.Weights(run, _NAME) as weights,
    ):
        latest = None
        for number in publisher.requests():
            latest = weights.poll() or latest or weights.latest()
            episode = learning.play(env, latest.value["policy"], (latest.value["seed"], number))
            steps = len(episode["actions"])
            publisher.store(episode, number=number, steps=steps, version=latest.version)


def _publisher(run: rt.Run, worker: int, num_workers: int) -> rt.RolloutPublisher:
    """The run may still have an earlier demo's number of workers, which the trainer changes."""
    told = False
    while True:
        try:
            return rt.RolloutPublisher(run, worker, num_workers, name=_NAME)
        except rt.ConfigMismatch:
            if not told:
                click.echo(
                    f"Worker {worker} waits for a trainer with --workers {num_workers}.", err=True
                )
            told = True
            time.sleep(0.2)
