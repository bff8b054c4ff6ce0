"""Episodes through each way of writing and reading, beside the plain calls."""

import argparse
import asyncio
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import rl_transport as rt
from rl_transport import aio
from scripts.benchmarks.adapters import DeepRacer, Trinity
from scripts.benchmarks.harness import child, in_turn, redis_server, report
from scripts.benchmarks.pipeline import System, measure
from scripts.benchmarks.throughput import Episodes, Queue
from scripts.benchmarks.workloads import ARRAYS, Episode, Workload

# No other benchmark has these sizes: 4 KB, 20 KB and 400 KB on average.
SIZES = {
    "locomotion": Workload((50, 18), "float32", batch=64, depth=2048, distinct=1024),
    "chat": Workload((1200,), "int64", batch=48, depth=768, distinct=512),
    "grid": Workload((100, 64, 64), "uint8", batch=8, depth=64, distinct=64),
}


class Tensors(Queue):
    def produce(self) -> None:
        import torch

        torch.set_num_threads(1)
        variants = [
            episode | {name: torch.from_numpy(episode[name]) for name in ARRAYS}
            for episode in self.workload.variants()
        ]
        with self.reader() as queue:
            while True:
                for episode in variants:
                    queue.put(episode, confirm=False)

    def consume(self) -> Iterator[list[Episode]]:
        import torch

        torch.set_num_threads(1)
        return super().consume()


class Awaited(Queue):
    def produce(self) -> None:
        async def put() -> None:
            queue = aio.wrap(self.reader())
            for episode in self.workload.episodes():
                await queue.put(episode, confirm=False)

        asyncio.run(put())

    def consume(self) -> Iterator[list[Episode]]:
        queue = aio.wrap(self.reader())
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            while True:
                batch = loop.run_until_complete(queue.get(self.workload.batch))
                yield batch.values
                loop.run_until_complete(batch.ack())


class Dataset(Queue):
    def consume(self) -> Iterator[list[Episode]]:
        from rl_transport.torch import RolloutDataset

        dataset = RolloutDataset(self.reader(), self.workload.batch, collate=len)
        for _ in dataset:
            yield dataset.batch.values


class Ranks(Queue):
    """Two ranks, which take turns in one thread."""

    def consume(self) -> Iterator[list[Episode]]:
        ranks = [
            rt.Queue(rt.connect(self.url), "episodes", rank=rank, world_size=2) for rank in range(2)
        ]
        while True:
            for queue in ranks:
                with queue.get(self.workload.batch) as batch:
                    yield batch.values


class EightWriters(Episodes):
    def produce(self, worker: int = 0) -> None:
        own = self.workload.variants()[worker::8]
        with rt.connect(self.url) as run, rt.RolloutPublisher(run, worker, 8) as publisher:
            for episode in itertools.cycle(own):
                publisher.store(episode, confirm=False)

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        with contextlib.ExitStack() as others:
            for worker in range(1, 8):
                others.enter_context(child(_produce_as, self, worker))
            yield


def _produce_as(_: Connection, system: EightWriters, worker: int) -> None:
    system.reader().close()  # that sets the budget
    system.produce(worker)


UNCONFIRMED = {
    "queue": Queue,
    "episodes": Episodes,
    "tensors": Tensors,
    "awaited": Awaited,
    "RolloutDataset": Dataset,
    "2 ranks": Ranks,
    "episodes, 8 writers": EightWriters,
}
SYSTEMS: dict[str, Callable[[str, Workload], System]] = {
    **{name: functools.partial(each, confirm=False) for name, each in UNCONFIRMED.items()},
    "queue, confirmed": Queue,
    "DeepRacer": DeepRacer,
    "Trinity-RFT": Trinity,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each measurement")
    options = parser.parse_args()
    with redis_server() as url:
        for size in options.sizes:
            turns = {
                name: functools.partial(measure, SYSTEMS[name], url, SIZES[size], options.seconds)
                for name in options.systems
            }
            report(size, "episodes/s", in_turn(turns, options.rounds), ["queue"])


if __name__ == "__main__":
    main()
