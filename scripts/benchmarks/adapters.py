"""Episodes through the DeepRacer and Trinity-RFT adapters, with the calls that their hosts make."""

import asyncio
import contextlib
import itertools
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace

import rl_transport as rt
from rl_transport.compat import deepracer, trinity
from scripts.benchmarks.harness import STALLED_SECONDS
from scripts.benchmarks.pipeline import System
from scripts.benchmarks.workloads import Episode, Workload

GROUP = 8
ITERATION = SimpleNamespace(num_steps=100_000)
"""It has more episodes than a measurement takes."""


@dataclass
class CoachEpisode:
    """Stands in for the host's class. Its one transition is a whole episode of the workload."""

    transitions: list[Episode]

    def length(self) -> int:
        return len(self.transitions)


@dataclass
class DeepRacer(System):
    url: str
    workload: Workload

    def _install(self) -> deepracer.DeepRacerRedisPubSubMemoryBackendParameters:
        os.environ["MAX_MEMORY_STEPS"] = str(ITERATION.num_steps)
        rt.register_type(CoachEpisode, "benchmark.Episode")
        deepracer.install(self.url, max_bytes=self.workload.budget)
        return deepracer.DeepRacerRedisPubSubMemoryBackendParameters(channel="job")

    def produce(self) -> None:
        worker = deepracer.DeepRacerRolloutBackEnd(self._install(), ITERATION, "agent")
        for episode in self.workload.episodes():
            worker.store(CoachEpisode([episode]))

    def consume(self) -> Iterator[list[Episode]]:
        agents = [SimpleNamespace(name="agent")]
        for step in deepracer.DeepRacerTrainerBackEnd(self._install(), agents).fetch(ITERATION):
            yield [step["agent"]]


@dataclass
class Trinity(System):
    """Each episode stands in for one experience, and they are put in groups."""

    url: str
    workload: Workload

    def _queue(self) -> trinity.QueueWrapper:
        logging.getLogger(trinity.__name__).setLevel(logging.ERROR)  # it says that it has no mirror
        trinity.install(self.url, max_bytes=self.workload.budget)
        storage = SimpleNamespace(
            name="episodes",
            capacity=self.workload.depth // GROUP,
            use_priority_queue=False,
            path="unmirrored",
        )
        return trinity.QueueWrapper(storage, None)

    def produce(self) -> None:
        async def put() -> None:
            queue, episodes = self._queue(), self.workload.episodes()
            while True:
                await queue.put_batch(list(itertools.islice(episodes, GROUP)))

        asyncio.run(put())

    def consume(self) -> Iterator[list[Episode]]:
        queue = self._queue()
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            while True:
                yield loop.run_until_complete(queue.get_batch(self.workload.batch, STALLED_SECONDS))
