"""4,096 environments of 61 floats from an actor process into a sampling learner, beside a Redis
list of pickled vector steps that are copied into a NumPy ring, and TorchRL's StoreStorage."""

import argparse
import functools
from collections.abc import Callable
from multiprocessing.connection import Connection

import numpy as np

import rl_transport as rt
from scripts.benchmarks import vector_peers as peers
from scripts.benchmarks.elsewhere import Environment
from scripts.benchmarks.harness import child, clean_slate, in_turn, redis_server, report


def actor(parent: Connection, url: str, autoreset: str) -> None:
    buffer = rt.TrajectoryBuffer(rt.connect(url), "steps")
    writer = buffer.vector_writer(peers.ENVIRONMENTS, autoreset=autoreset)
    never = np.zeros(peers.ENVIRONMENTS, bool)

    def write(fields: dict[str, np.ndarray], has_ended: np.ndarray) -> None:
        last = {"obs": fields["obs"]} if autoreset == "same_step" else None
        writer.append(fields, terminated=has_ended, truncated=never, last=last)

    peers.act(parent, write, buffer.flush)


def vector_writer(autoreset: str, url: str, seconds: float) -> float:
    with rt.connect(url) as run, child(actor, url, autoreset) as pipe:
        buffer = rt.TrajectoryBuffer(run, "steps", max_steps=peers.CAPACITY)

        def learn(_: None) -> None:
            buffer.sync()
            for _draw in range(peers.BURST):
                buffer.transitions(peers.BATCH)

        return peers.rate(pipe, learn, seconds, peers.BURSTS_TO_FILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0, help="of each rate")
    options = parser.parse_args()
    # TorchRL comes from the environment of `scripts/test --libraries`.
    with redis_server() as url, Environment("../libraries", ["torchrl.data"]) as torchrl:

        def measured(system: Callable[[str, float], float]) -> float:
            with clean_slate(url):
                return system(url, options.seconds)

        systems = {"Redis list": peers.redis_list}
        if torchrl.installed:
            systems["StoreStorage"] = functools.partial(torchrl.call, peers.store_storage)
        else:
            print("Not measured: TorchRL's StoreStorage. Run scripts/test --libraries first.")
        others = list(systems)
        for autoreset in ("next_step", "same_step"):
            systems[f"VectorWriter, {autoreset}"] = functools.partial(vector_writer, autoreset)
        turns = {name: functools.partial(measured, system) for name, system in systems.items()}
        report("4,096 environments", "steps/s", in_turn(turns, options.rounds), others)


if __name__ == "__main__":
    main()
