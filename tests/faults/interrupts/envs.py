"""Stepping remote environments."""

import contextlib
import itertools
import time

import gymnasium
import numpy as np

import rl_transport as rt
from rl_transport._run.waiting import POLL_SECONDS
from rl_transport.gym import RemoteVectorEnv
from tests.faults.interrupts.harness import PATIENCE, Workload
from tests.faults.interrupts.ledger import either_way
from tests.payload.tools import number_in
from tests.signals import Interrupted

SIZE = 4


class Adder(gymnasium.Env):
    """Observes its seed plus all its actions, so a stale reply or a repeated step shows."""

    observation_space = gymnasium.spaces.Box(0, 2**62, (1500,), np.int64)
    action_space = gymnasium.spaces.Discrete(10)

    def reset(self, *, seed=None, options=None):
        self.total = seed
        return np.full(1500, self.total), {}

    def step(self, action):
        self.total += int(action)
        return np.full(1500, self.total), 0.0, False, False, {}


class Stepping(Workload):
    def open(self):
        self.seeds = itertools.count(0, 10**6)
        self.expected = None
        self.slow_in_a_row = 0
        where = {"processes": 2} if self.via == "shm" else {"threads": 2}
        self.open_envs(name=self.via, make_env=Adder, via=self.via, **where)

    def steps(self):
        return (self.play,)

    def play(self):
        # Until the step has returned, the environments count as in need of a reset.
        expected, self.expected = self.expected, None
        if expected is None:
            seed = next(self.seeds)
            expected = seed + np.arange(SIZE)
            self.compare(self.reset(seed), expected)
        actions = np.random.randint(1, 10, SIZE)
        started, raised = time.monotonic(), self.caller.raised
        self.compare(self.step(actions), expected + actions)
        self.expected = expected + actions
        if self.caller.raised > raised:  # an interrupt may cost a reply, which is asked for again
            return
        # A pool that no longer hears of replies finds each one only when it polls.
        is_slow = time.monotonic() - started > 0.9 * POLL_SECONDS
        self.slow_in_a_row = self.slow_in_a_row + 1 if is_slow else 0
        if self.slow_in_a_row == 3:
            raise RuntimeError(f"{self.via}: three steps in a row took a whole poll interval")

    def compare(self, observations, expected):
        found = [number_in(observation) for observation in observations]
        assert found == list(expected), f"{self.via}: observed {found}, not {list(expected)}"

    def heal(self):
        for _ in range(10):
            self.play()
        assert self.pool.receive(at_least=0, timeout=0) == []


class Pool(Stepping):
    def open_envs(self, **options):
        self.envs = self.pool = rt.EnvPool(self.run, SIZE, **options)

    def reset(self, seed):
        self.call(self.envs.reset, seeds=seed, timeout=PATIENCE)
        return self.receive()

    def step(self, actions):
        self.call(self.envs.send, dict(enumerate(actions.tolist())), timeout=PATIENCE)
        return self.receive()

    def receive(self):
        """If an interrupted `receive` has lost a reply, this runs into its timeout."""
        steps = []
        while len(steps) < SIZE:
            with contextlib.suppress(Interrupted):
                steps += self.call(self.envs.receive, **either_way())
        return [step.observation for step in sorted(steps, key=lambda step: step.id)]


class VectorEnv(Stepping):
    def open_envs(self, **options):
        self.envs = RemoteVectorEnv(self.run, SIZE, timeout=PATIENCE, **options)
        self.pool = self.envs._pool

    def reset(self, seed):
        return self.call(self.envs.reset, seed=seed)[0]

    def step(self, actions):
        return self.call(self.envs.step, actions)[0]
