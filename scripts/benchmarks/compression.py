"""Whole episodes through a queue over 1 Gbit/s, with `compress=True` and without.

The writer and the reader each reach Redis over the link. Random floats show what trying costs on
data that does not shrink; they go over loopback, where the link would not hide that cost.
"""

import argparse
import functools
import itertools
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import rl_transport as rt
from scripts.benchmarks import gigabit
from scripts.benchmarks.atari import played
from scripts.benchmarks.harness import child, clean_slate, in_turn, redis_server, report


def produce(parent: Connection, url: str, episodes: list[Any], compress: bool) -> None:
    queue = rt.Queue(rt.connect(url), "episodes", via="redis", compress=compress)
    for number, episode in enumerate(itertools.cycle(episodes)):
        queue.put({**episode, "number": number}, confirm=False)


def megabytes_a_second(url: str, episodes: list[Any], compress: bool, seconds: float) -> float:
    with clean_slate(url), rt.connect(url) as run:
        queue, received, started = rt.Queue(run, "episodes", max_items=8), 0, 0.0
        with child(produce, url, episodes, compress):
            while not started or (elapsed := time.perf_counter() - started) < seconds:
                with queue.get() as batch:
                    (episode,) = batch.values
                    sent = episodes[episode["number"] % len(episodes)]["obs"]
                    if not np.array_equal(episode["obs"][-1], sent[-1]):
                        raise AssertionError("an episode came back changed")
                received += sent.nbytes if started else 0
                started = started or time.perf_counter()
    return received / elapsed / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=["Pong", "MsPacman"])
    parser.add_argument("--steps", type=int, default=8000, help="that are played of each game")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0)
    options = parser.parse_args()
    gigabit.set_up()
    random = np.random.default_rng(0)
    with redis_server(gigabit.FAR) as near:
        far = near.replace("127.0.0.1", gigabit.FAR)
        cases = {
            game: (far, [episode for episode, *_ in played(game, options.steps)])
            for game in options.games
        }
        noise = [
            {"obs": random.standard_normal((n, 2048), np.float32)} for n in range(400, 999, 99)
        ]
        for title, (url, episodes) in {**cases, "random floats": (near, noise)}.items():
            turns = {
                name: functools.partial(megabytes_a_second, url, episodes, flag, options.seconds)
                for name, flag in [("plain", False), ("compress=True", True)]
            }
            report(title, "MB/s", in_turn(turns, options.rounds), ["plain"])


if __name__ == "__main__":
    main()
