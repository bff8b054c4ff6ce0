"""Episodes per second from one producer process to one consumer process."""

import argparse
import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import rl_transport as rt
from scripts.benchmarks import peers, ray_peers, reverb_peers
from scripts.benchmarks.elsewhere import Environment
from scripts.benchmarks.harness import in_turn, label, ratio, redis_server, report
from scripts.benchmarks.pipeline import System, measure
from scripts.benchmarks.workloads import WORKLOADS, Episode, Workload

Rates = Mapping[str, list[float]]


@dataclass
class Episodes(System):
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
        for batch in self.reader().batches(self.workload.batch, copy=self.copy):
            with batch:
                yield batch.values

    def reader(self) -> Any:
        return rt.TrainerFetcher(rt.connect(self.url), max_bytes=self.workload.budget)


class Queue(Episodes):
    def produce(self) -> None:
        with self.reader() as queue:
            for episode in self.workload.episodes():
                queue.put(episode, confirm=self.confirm)

    def reader(self) -> Any:
        run = rt.connect(self.url)
        return rt.Queue(run, "episodes", max_bytes=self.workload.budget, via=self.via)


@dataclass(frozen=True)
class Peer:
    make: Callable[[str, Workload], System]
    environment: Environment | None = None
    workloads: tuple[str, ...] = tuple(WORKLOADS)


@dataclass(frozen=True)
class Goal:
    workload: str
    options: dict[str, Any]
    times: float
    against: tuple[str, ...]
    """The names of peers, of which the one with the lowest ratio counts."""


OURS = {"episodes": Episodes, "queue": Queue}
LIMIT = "memory copy"
_RAY = Environment("ray", ["ray"])
PEERS = {
    "pub/sub": Peer(peers.PubSub),
    "Redis list": Peer(peers.RedisList),
    "mp.Queue": Peer(peers.ProcessQueue),
    "ZeroMQ": Peer(peers.ZeroMQ, Environment("fifos", ["zmq"])),
    "faster-fifo": Peer(peers.FasterFifo, Environment("fifos", ["faster_fifo"])),
    "torch.mp.Queue": Peer(peers.TorchQueue, Environment(None, ["torch"])),
    "Ray": Peer(ray_peers.RayQueue, _RAY),
    "Ray pipelined": Peer(ray_peers.RayPipelined, _RAY),
    # Its rate here is that of shared memory. Ray passes smaller values inside the call.
    "Ray references": Peer(ray_peers.RayReferences, _RAY, ("pixels",)),
    "TransferQueue": Peer(ray_peers.TransferQueue, Environment("ray", ["transfer_queue"])),
    "Reverb": Peer(
        reverb_peers.ReverbQueue, Environment("reverb", [reverb_peers.__name__, "reverb"])
    ),
}
VARIANTS: dict[str, list[dict[str, Any]]] = {
    "control": [{"via": "auto"}, {"via": "auto", "confirm": False}],
    "tokens": [
        {"via": "auto"},
        {"via": "auto", "confirm": False},
        {"via": "redis"},
        {"via": "redis", "confirm": False},
    ],
    "pixels": [{"via": "auto"}, {"via": "auto", "copy": False}, {"via": "redis"}],
}
_FIFOS = "ZeroMQ", "faster-fifo"
GOALS = [
    Goal("control", {"via": "auto", "confirm": False}, 1.8, _FIFOS),
    Goal("tokens", {"via": "auto", "confirm": False}, 1, _FIFOS),
    Goal("tokens", {"via": "redis", "confirm": False}, 1.3, ("Redis list",)),
    Goal("control", {"via": "auto"}, 1.8, ("pub/sub",)),
    Goal("tokens", {"via": "auto"}, 1.5, ("pub/sub",)),
    Goal("pixels", {"via": "auto"}, 3.5, ("Ray references",)),
]


def systems(title: str, url: str, options: argparse.Namespace) -> dict[str, Callable[[], float]]:
    def turn(make: Any, environment: Environment | None = None) -> Callable[[], float]:
        once = functools.partial(measure, make, url, WORKLOADS[title], options.seconds)
        return once if environment is None else functools.partial(environment.call, once)

    turns = {
        name: turn(peer.make, peer.environment)
        for name, peer in PEERS.items()
        if name in options.peers and title in peer.workloads
    }
    for kind in options.objects:
        for variant in VARIANTS[title]:
            turns[label(kind, variant)] = turn(functools.partial(OURS[kind], **variant))
    return {**turns, LIMIT: turn(peers.MemoryCopy)}


def report_goals(results: Mapping[str, Rates], objects: list[str]) -> None:
    print(f"\n{'':<32}{'goal':>6}" + "".join(f"{kind:>15}" for kind in objects) + "  times")
    for goal in GOALS:
        rates = results.get(goal.workload, {})
        if not rates.keys() >= set(goal.against):
            continue
        line = f"{label(goal.workload, goal.options):<32}{goal.times:>6}"
        for kind in objects:
            own = rates[label(kind, goal.options)]
            times = min(ratio(own, rates[peer]) for peer in goal.against)
            line += f"{times:>8.2f} {'met' if times >= goal.times else 'missed':<6}"
        print(f"{line}  {' and '.join(goal.against)}")


def main() -> None:
    installed = [n for n, p in PEERS.items() if p.environment is None or p.environment.installed]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--objects", nargs="*", choices=OURS, default=list(OURS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=installed)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each measurement")
    parser.add_argument("--json", type=Path, help="a file for the rates of every round")
    options = parser.parse_args()
    if missing := [name for name in options.peers if name not in installed]:
        parser.error(f"for {', '.join(missing)}, run scripts/benchmark --install-peers")
    results = {}
    with redis_server() as url, contextlib.ExitStack() as environments:
        for environment in {peer.environment for peer in PEERS.values()} - {None}:
            environments.enter_context(environment)
        for title in options.workloads:
            results[title] = in_turn(systems(title, url, options), options.rounds)
            report(title, "episodes/s", results[title], [*options.peers, LIMIT])
    if options.objects:
        report_goals(results, options.objects)
    if left_out := [name for name in PEERS if name not in options.peers]:
        print(f"Not measured: {', '.join(left_out)}.")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
