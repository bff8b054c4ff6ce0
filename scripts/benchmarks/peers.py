"""The systems to compare with that need no installation of their own."""

import contextlib
import itertools
import os
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import redis

from scripts.benchmarks.harness import PROCESSES
from scripts.benchmarks.pipeline import System
from scripts.benchmarks.workloads import ARRAYS, Episode, Workload


@dataclass
class PubSub(System):
    """One pickled episode in reply to each request."""

    url: str
    workload: Workload

    def produce(self) -> None:
        client = redis.from_url(self.url, socket_timeout=None)
        requests = client.pubsub(ignore_subscribe_messages=True)
        requests.subscribe("requests")
        for _, episode in zip(requests.listen(), self.workload.episodes(), strict=False):
            client.publish("replies", pickle.dumps(episode, protocol=5))

    def consume(self) -> Iterator[list[Episode]]:
        client = redis.from_url(self.url, socket_timeout=None)
        replies = client.pubsub(ignore_subscribe_messages=True)
        replies.subscribe("replies")
        while not client.publish("requests", 0):
            time.sleep(0.01)
        for reply in replies.listen():
            yield [pickle.loads(reply["data"])]
            client.publish("requests", 0)


@dataclass
class RedisList(System):
    """Pickles in a list, popped in batches and never acknowledged."""

    url: str
    workload: Workload

    def produce(self) -> None:
        client = redis.from_url(self.url, socket_timeout=None)
        for episode in self.workload.episodes():
            length = client.rpush("episodes", pickle.dumps(episode, protocol=5))
            while length >= self.workload.depth:
                time.sleep(0.001)
                length = client.llen("episodes")

    def consume(self) -> Iterator[list[Episode]]:
        client = redis.from_url(self.url, socket_timeout=None)
        while True:
            _, popped = client.blmpop(0, 1, "episodes", direction="LEFT", count=self.workload.batch)
            yield [pickle.loads(data) for data in popped]


class ProcessQueue(System):
    def __init__(self, url: str, workload: Workload) -> None:
        self.workload = workload
        self.queue: Any = PROCESSES.Queue(workload.depth)

    def produce(self) -> None:
        for episode in self.workload.episodes():
            self.queue.put(episode)

    def consume(self) -> Iterator[list[Episode]]:
        while True:
            yield [self.queue.get()]


class FasterFifo(System):
    """Sample Factory's queue: pickles in a ring of shared memory, taken in batches."""

    def __init__(self, url: str, workload: Workload) -> None:
        import faster_fifo

        self.workload = workload
        self.queue = faster_fifo.Queue(workload.budget)

    def produce(self) -> None:
        for episode in self.workload.episodes():
            self.queue.put(episode, timeout=600)

    def consume(self) -> Iterator[list[Episode]]:
        while True:
            yield self.queue.get_many(timeout=600, max_messages_to_get=self.workload.batch)


class ZeroMQ(System):
    """Pickles from a PUSH socket to a PULL socket, over a Unix socket."""

    def __init__(self, url: str, workload: Workload) -> None:
        self.workload = workload
        self.address = f"ipc://@rl-transport-benchmark-{os.getpid()}-{time.monotonic_ns()}"

    def produce(self) -> None:
        import zmq

        socket = zmq.Context().socket(zmq.PUSH)
        socket.sndhwm = self.workload.depth // 2
        socket.connect(self.address)
        for episode in self.workload.episodes():
            socket.send(pickle.dumps(episode, protocol=5))

    def consume(self) -> Iterator[list[Episode]]:
        import zmq

        socket = zmq.Context().socket(zmq.PULL)
        socket.rcvhwm = self.workload.depth // 2
        socket.bind(self.address)
        while True:
            yield [pickle.loads(socket.recv())]


class TorchQueue(ProcessQueue):
    """Tensors, which importing torch.multiprocessing makes a queue move into shared memory."""

    def __init__(self, url: str, workload: Workload) -> None:
        self.workload = workload
        self.queue = PROCESSES.Queue(min(workload.depth, 64))  # each tensor takes a descriptor
        self.producer = PROCESSES.Value("i", lock=False)

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        yield
        for leftover in Path("/dev/shm").glob(f"torch_{self.producer.value}_*"):
            leftover.unlink()  # the producer was killed between making and unlinking it

    def produce(self) -> None:
        import torch.multiprocessing

        self.producer.value = os.getpid()
        torch.set_num_threads(1)
        for episode in self.workload.episodes():
            self.queue.put(episode | {name: torch.from_numpy(episode[name]) for name in ARRAYS})

    def consume(self) -> Iterator[list[Episode]]:
        import torch.multiprocessing

        torch.set_num_threads(1)
        return super().consume()


@dataclass
class MemoryCopy(System):
    """The limit: one process copies the arrays of each episode into memory that it reuses."""

    url: str
    workload: Workload

    def produce(self) -> None:
        pass

    def consume(self) -> Iterator[list[Episode]]:
        episodes = self.workload.variants()
        longest = max(episodes, key=lambda episode: len(episode["obs"]))
        memory = {name: longest[name].copy() for name in ARRAYS}
        targets = [
            episode | {name: memory[name][: len(episode[name])] for name in ARRAYS}
            for episode in episodes
        ]
        for episode, target in itertools.cycle(zip(episodes, targets, strict=True)):
            for name in ARRAYS:
                np.copyto(target[name], episode[name])
            yield [target]
