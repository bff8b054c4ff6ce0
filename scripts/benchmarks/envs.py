"""Environments stepped in lock-step: RemoteVectorEnv beside Gymnasium's vector environments."""

import argparse
import contextlib
import functools
import time
from multiprocessing.connection import Connection
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

import rl_transport as rt
from rl_transport.gym import RemoteVectorEnv
from scripts.benchmarks.harness import (
    answer,
    child,
    clean_slate,
    in_turn,
    preload,
    redis_server,
    report,
)

WARM_UP = 50
PEER, REMOTE = "AsyncVectorEnv", "RemoteVectorEnv"


def open_system(system: str, url: str, options: argparse.Namespace) -> VectorEnv[Any, Any, Any]:
    make = functools.partial(gymnasium.make, options.env)
    if system == REMOTE:
        return RemoteVectorEnv(
            rt.connect(url), options.size, make_env=make, processes=options.processes
        )
    if system == PEER:
        return AsyncVectorEnv([make] * options.size, context="fork")
    return SyncVectorEnv([make] * options.size)


def play(parent: Connection, system: str, url: str, options: argparse.Namespace) -> None:
    """Sends the rate, and a sum that depends on every observation."""
    with contextlib.closing(open_system(system, url, options)) as envs:
        envs.action_space.seed(0)
        actions = [envs.action_space.sample() for _ in range(WARM_UP + options.steps)]
        envs.reset(seed=0)
        for action in actions[:WARM_UP]:
            envs.step(action)
        total, started = 0.0, time.perf_counter()
        for action in actions[WARM_UP:]:
            total += envs.step(action)[0].sum(dtype=np.float64)
        rate = options.steps * options.size / (time.perf_counter() - started)
    parent.send((rate, total))


def measure(system: str, url: str, options: argparse.Namespace, totals: set[float]) -> float:
    with clean_slate(url), child(play, system, url, options) as pipe:
        rate, total = answer(pipe)
    totals.add(total)
    if len(totals) > 1:
        raise AssertionError(f"{system} gave other observations than the systems before it")
    return float(rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1", help="such as ale_py:ALE/Pong-v5")
    parser.add_argument("--size", type=int, default=16, help="environments")
    parser.add_argument("--processes", type=int, default=2, help=f"of {REMOTE}")
    parser.add_argument("--steps", type=int, default=1000, help="of each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    preload("gymnasium", "rl_transport.gym")
    names = {
        REMOTE: f"{REMOTE}, {options.processes} processes",
        PEER: PEER,
        "SyncVectorEnv": "SyncVectorEnv",
    }
    totals: set[float] = set()
    with redis_server() as url:
        turns = {
            name: functools.partial(measure, system, url, options, totals)
            for system, name in names.items()
        }
        report(f"{options.size} x {options.env}", "steps/s", in_turn(turns, options.rounds), [PEER])


if __name__ == "__main__":
    main()
