"""Environments stepped in lock-step: RemoteVectorEnv beside Gymnasium's vector environments."""

import argparse
import asyncio
import contextlib
import functools
import time
import zlib
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import rl_transport as rt
from rl_transport import aio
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

WARM_UP = 20
REMOTE, POOL, AWAITED = "RemoteVectorEnv", "EnvPool, stacked", "EnvPool, stacked and awaited"
ASYNC, SYNC = "AsyncVectorEnv", "SyncVectorEnv"
MOST_FOR_ASYNC = 32  # it starts a process for each environment


class Dressed(gymnasium.Wrapper[Any, Any, Any, Any]):
    """CartPole with an "image" or a "dict" for its observation, or with "infos"."""

    def __init__(self, extra: str) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self._extra = extra
        if extra == "image":
            self.observation_space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
        elif extra == "dict":
            half = spaces.Box(-np.inf, np.inf, (2,))
            self.observation_space = spaces.Dict(cart=half, pole=half)

    def _dress(self, state: Any) -> tuple[Any, dict[str, Any]]:
        if self._extra == "image":
            return np.full((4, 84, 84), state[2] > 0, np.uint8), {}
        if self._extra == "dict":
            return {"cart": state[:2], "pole": state[2:]}, {}
        return state, {"lives": 3, "angle": float(state[2]), "speeds": state[1::2]}

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        return self._dress(self.env.reset(**options)[0])

    def step(self, action: Any) -> Any:
        state, reward, terminated, truncated, _ = self.env.step(action)
        observation, info = self._dress(state)
        return observation, reward, terminated, truncated, info


class Case(NamedTuple):
    make: Callable[[], Any]
    size: int
    steps: int


CARTPOLE = functools.partial(gymnasium.make, "CartPole-v1")
CASES = {
    "cartpole": Case(CARTPOLE, 16, 1500),
    "many": Case(CARTPOLE, 128, 300),
    "pong": Case(functools.partial(gymnasium.make, "ale_py:ALE/Pong-v5"), 16, 150),
    "images": Case(functools.partial(Dressed, "image"), 16, 600),
    "dicts": Case(functools.partial(Dressed, "dict"), 16, 600),
    "infos": Case(functools.partial(Dressed, "infos"), 16, 600),
}


class Meter:
    """Times the steps after the warm-up, and sums up the observations outside that time."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.checksum = 0

    def note(self, started: float, observations: Any, order: Any = slice(None)) -> None:
        self.seconds.append(time.perf_counter() - started)
        if len(self.seconds) % 16 == 0:
            for leaf in observations.values() if type(observations) is dict else [observations]:
                self.checksum = zlib.crc32(leaf[order].tobytes(), self.checksum)


def step_vector(envs: Any, actions: Any, meter: Meter) -> None:
    with contextlib.closing(envs):
        envs.reset(seed=0)
        for action in actions:
            started = time.perf_counter()
            meter.note(started, envs.step(action)[0])


async def step_pool(pool: rt.EnvPool, is_awaited: bool, actions: Any, meter: Meter) -> None:
    twin = aio.wrap(pool)
    with pool:
        pool.reset(seeds=0)
        steps = pool.receive(at_least=None, stack=True)
        for action in actions:
            started = time.perf_counter()
            ended = steps.terminated | steps.truncated
            ids, reset = steps.ids[~ended], steps.ids[ended]
            if is_awaited:
                await twin.send(action[ids], ids=ids, reset=reset)
                steps = await twin.receive(at_least=None, stack=True)
            else:
                pool.send(action[ids], ids=ids, reset=reset)
                steps = pool.receive(at_least=None, stack=True)
            meter.note(started, steps.observation, steps.ids.argsort())


def play(parent: Connection, system: str, url: str, name: str, processes: int) -> None:
    """Sends the rate, and the observations' checksum."""
    make, size, steps = CASES[name]
    actions, meter = np.random.default_rng(0).integers(0, 2, (WARM_UP + steps, size)), Meter()
    if system == ASYNC:
        step_vector(AsyncVectorEnv([make] * size, context="fork"), actions, meter)
    elif system == SYNC:
        step_vector(SyncVectorEnv([make] * size), actions, meter)
    elif system == REMOTE:
        envs = RemoteVectorEnv(rt.connect(url), size, make_env=make, processes=processes)
        step_vector(envs, actions, meter)
    else:
        pool = rt.EnvPool(rt.connect(url), size, make_env=make, processes=processes)
        asyncio.run(step_pool(pool, system == AWAITED, actions, meter))
    parent.send((steps * size / sum(meter.seconds[WARM_UP:]), meter.checksum))


def measure(system: str, url: str, name: str, processes: int, checksums: set[int]) -> float:
    with clean_slate(url), child(play, system, url, name, processes) as pipe:
        rate, checksum = answer(pipe)
    checksums.add(checksum)
    if len(checksums) > 1:
        raise AssertionError(f"{system} gave other observations than the systems before it")
    return float(rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--processes", type=int, default=2, help="of this library's systems")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    preload("gymnasium", "rl_transport.gym")
    with redis_server() as url:
        for name in options.cases:
            size, checksums = CASES[name].size, set[int]()
            peers = [ASYNC, SYNC] if size <= MOST_FOR_ASYNC else [SYNC]
            turns = {
                system: functools.partial(measure, system, url, name, options.processes, checksums)
                for system in (REMOTE, POOL, AWAITED, *peers)
            }
            results = in_turn(turns, options.rounds)
            report(f"{name}, {size} environments", "steps/s", results, peers[:1])


if __name__ == "__main__":
    main()
