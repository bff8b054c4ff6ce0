"""Episodes per second from one producer process to one consumer process."""

import argparse
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

import rl_transport as rt
from scripts.benchmarks.harness import PROCESSES, clean_slate, in_turn, redis_server, report
from scripts.benchmarks.peers import PEERS, System
from scripts.benchmarks.workloads import WORKLOADS, Episode, Workload, checksum

WARM_UP_SECONDS = 0.7


@dataclass
class Episodes:
    url: str
    workload: Workload
    via: str = "auto"
    confirm: bool = True
    copy: bool = True

    def produce(self) -> None:
        with rt.connect(self.url) as run, rt.RolloutPublisher(run, 0, 1, via=self.via) as publisher:
            for episode in self.workload.episodes():
                publisher.store(episode, confirm=self.confirm)

    def consume(self) -> Iterator[list[Episode]]:
        fetcher = rt.TrainerFetcher(rt.connect(self.url), max_bytes=self.workload.budget)
        for batch in fetcher.batches(self.workload.batch, copy=self.copy):
            with batch:
                yield batch.values


VARIANTS = {
    "control": [{"confirm": False}, {}],
    "tokens": [{}, {"confirm": False}, {"via": "redis"}, {"via": "redis", "confirm": False}],
    "pixels": [{}, {"copy": False}, {"via": "redis"}],
}
OURS = {"episodes": Episodes}


def consume(system: System, workload: Workload, seconds: float, result: Connection) -> None:
    expected = workload.checksums()
    first = started = None
    count = 0
    result.send("ready")
    for batch in system.consume():
        for episode in batch:
            if checksum(episode) != next(expected):
                raise AssertionError("an episode arrived changed or out of order")
        now = time.perf_counter()
        first = first or now
        if started is None:
            started = now if now - first >= WARM_UP_SECONDS else None
            continue
        count += len(batch)
        if now - started >= seconds:
            result.send(count / (now - started))
            result.recv()


def measure(
    make: Callable[[str, Workload], System], url: str, workload: Workload, seconds: float
) -> float:
    with clean_slate(url):
        system = make(url, workload)
        ours, theirs = PROCESSES.Pipe()
        consumer = PROCESSES.Process(target=consume, args=(system, workload, seconds, theirs))
        producer = PROCESSES.Process(target=system.produce)
        consumer.start()
        theirs.close()
        ours.recv()
        producer.start()
        try:
            if not ours.poll(seconds + 120):
                raise RuntimeError(f"{system} has stalled")
            return float(ours.recv())
        finally:
            for process in (consumer, producer):
                process.kill()
                process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--objects", nargs="*", choices=OURS, default=list(OURS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each measurement")
    options = parser.parse_args()
    with redis_server() as url:
        for title in options.workloads:
            makers = {peer: PEERS[peer] for peer in options.peers}
            for kind in options.objects:
                for variant in VARIANTS[title]:
                    name = " ".join([kind, *(f"{key}={value}" for key, value in variant.items())])
                    makers[name] = functools.partial(OURS[kind], **variant)
            systems = {
                name: functools.partial(measure, make, url, WORKLOADS[title], options.seconds)
                for name, make in makers.items()
            }
            report(title, "episodes/s", in_turn(systems, options.rounds), options.peers)


if __name__ == "__main__":
    main()
