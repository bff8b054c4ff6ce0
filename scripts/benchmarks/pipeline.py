"""The rate of a system from one producer process to one consumer process."""

import abc
import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import redis

from scripts.benchmarks.harness import STALLED_SECONDS, answer, child, clean_slate
from scripts.benchmarks.workloads import Episode, Workload, checksum

WARM_UP_SECONDS = 0.5


class System(abc.ABC):
    """Made from a Redis URL and a workload, then pickled to the two processes."""

    keeps_order = True

    @abc.abstractmethod
    def produce(self) -> None:
        """Hand over one episode per call, for ever."""

    @abc.abstractmethod
    def consume(self) -> Iterator[list[Episode]]:
        """A batch is acknowledged, where the system has that, when the next is asked for."""

    def serving(self) -> contextlib.AbstractContextManager[object]:
        """Whatever must run, beside Redis, while the two processes do."""
        return contextlib.nullcontext()


class Measured(NamedTuple):
    rate: float
    """Episodes a second."""
    producer: float
    """This and the next two are microseconds of CPU time for an episode."""
    server: float
    consumer: float


def measure(
    make: Callable[[str, Workload], System], url: str, workload: Workload, seconds: float
) -> float:
    """Episodes a second."""
    with _warmed_up(make(url, workload), url, workload, seconds) as (consumer, _):
        count, elapsed = answer(consumer, seconds + STALLED_SECONDS)
    return float(count / elapsed)


def measure_with_cpu(
    make: Callable[[str, Workload], System], url: str, workload: Workload, seconds: float
) -> Measured:
    """For a system that does all its work in the two processes and in Redis."""
    with redis.Redis.from_url(url, protocol=2) as client:
        info: Any = client.info()
    with _warmed_up(make(url, workload), url, workload, seconds) as (consumer, pids):
        pids.insert(1, info["process_id"])
        before = list(map(_microseconds, pids))
        count, elapsed = answer(consumer, seconds + STALLED_SECONDS)
        spent = [_microseconds(pid) - then for pid, then in zip(pids, before, strict=True)]
    return Measured(count / elapsed, *(each / count for each in spent))


@contextlib.contextmanager
def _warmed_up(
    system: System, url: str, workload: Workload, seconds: float
) -> Iterator[tuple[Connection, list[int]]]:
    """Yields the consumer, which has just begun to count, and the two processes' ids."""
    with clean_slate(url), system.serving(), child(_consume, system, workload, seconds) as consumer:
        consumer_pid = answer(consumer)
        with child(_produce, system) as producer:
            pids = [answer(producer), consumer_pid]
            answer(consumer)
            yield consumer, pids


def _microseconds(pid: int) -> float:
    """The CPU time of all a process's threads. Linux derives its clock's id from the pid."""
    return time.clock_gettime(~pid << 3 | 2) * 1e6


def _produce(parent: Connection, system: System) -> None:
    parent.send(os.getpid())
    system.produce()


def _consume(parent: Connection, system: System, workload: Workload, seconds: float) -> None:
    checksums = workload.checksums()
    expected, known = itertools.cycle(checksums), set(checksums)
    first = started = None
    count = 0
    batches = system.consume()
    parent.send(os.getpid())
    for batch in batches:
        for episode in batch:
            found = checksum(episode)
            if found != next(expected) and (system.keeps_order or found not in known):
                raise AssertionError("an episode arrived changed or out of order")
        now = time.perf_counter()
        first = first or now
        if started is None:
            if now - first >= WARM_UP_SECONDS:
                parent.send("warm")
                started = now
            continue
        count += len(batch)
        if now - started >= seconds:
            parent.send((count, now - started))
            parent.recv()
