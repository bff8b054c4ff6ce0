"""An environment that shows what has been done to it."""

import contextlib
import os
from pathlib import Path

import rl_transport as rt
from tests.support import eventually


class Counter:
    """Observes the actions since its reset, and ends after five. Some texts are commands."""

    def __init__(self, number):
        self.number = number
        self.actions = None
        self.steps_ever = 0

    def reset(self, seed=None, options=None):
        self.actions = []
        return [], {"id": self.number, "seed": seed, "options": options}

    def step(self, action):
        self.steps_ever += 1
        if action == "raise":
            raise ZeroDivisionError("the simulator broke \x1b[2J")
        if action == "unsendable":
            return object(), 0.0, False, False, {}
        if isinstance(action, str) and action.startswith("/"):
            Path(f"{action}.reached").touch()
            eventually(Path(action).exists, 100)
        self.actions.append(action)
        return list(self.actions), len(self.actions) * 1.5, len(self.actions) == 5, False, {}

    def pid(self):
        return os.getpid()

    def add(self, first, second=0):
        return self.number + first + second


class Echo:
    def reset(self, seed=None):
        return None, {}

    def step(self, action):
        return action, action, False, False, {}


def await_arrival(gate):
    eventually(Path(f"{gate}.reached").exists)


def by_id(steps):
    return {step.id: step.observation for step in steps}


def play(pool, actions):
    pool.send(actions)
    return by_id(pool.receive(at_least=None, timeout=30))


def restart(pool, ids=None):
    pool.reset(ids, timeout=30)
    return by_id(pool.receive(at_least=None, timeout=30))


def serve(pipe, url, name, ids, make_env=Counter, heartbeat_timeout=30.0):
    with rt.connect(url, name, heartbeat_timeout=heartbeat_timeout) as run:
        rt.serve_env(run, make_env, ids)


def is_running(pid):
    """A zombie counts until its last thread has gone, as its parent cannot reap it before."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        status = Path(f"/proc/{pid}/status").read_text()
        return not ("State:\tZ" in status and "Threads:\t1\n" in status)
    return False
