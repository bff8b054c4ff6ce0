"""A pool steps environments in other processes. Each observation sums the episode's actions, so a
step that is lost, repeated or answered from an earlier episode shows at once.
"""

import contextlib
import os
import signal
import threading
import time
from functools import partial
from typing import Any

import numpy as np

import rl_transport as rt
from scripts.chaos_run.client import EXPECTED, TRAFFIC, Client, patiently

SERVERS, EACH = 2, 2


class Summing:
    def __init__(self, client: Client, number: int) -> None:
        self._client, self._width = client, 1 if number % 2 else 2000

    def reset(self, seed: int) -> tuple[Any, ...]:
        self._sum = seed
        return self.step(0)[0], {}

    def step(self, action: int) -> tuple[Any, ...]:
        self._sum += action
        self._client.succeeded()
        return np.full(self._width, self._sum), 0.0, False, False, {}


def server(client: Client, run: rt.Run, index: int) -> None:
    def interrupt_at_the_end() -> None:
        while True:
            time.sleep(0.2)
            if client.phase != TRAFFIC:
                os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt_at_the_end, daemon=True).start()
    ids = range(index * EACH, (index + 1) * EACH)
    while client.phase == TRAFFIC:
        with contextlib.suppress(*EXPECTED):
            client.call(rt.serve_env, run, lambda number: Summing(client, number), ids)


def pool(client: Client, run: rt.Run, index: int) -> None:
    environments = patiently(partial(rt.EnvPool, run, SERVERS * EACH))
    expected: dict[int, int] = {}
    to_reset = set(range(SERVERS * EACH))
    for _ in client.rounds(0.03):
        asked: list[int] = []
        try:
            if asked := sorted(to_reset):
                expected.update((number, client.new_id()) for number in asked)
                client.call(
                    environments.reset, asked, seeds=[expected[n] for n in asked], timeout=2
                )
                to_reset, asked = set(), []
            steps = client.call(environments.receive, timeout=2)
            for step in steps:
                assert (step.observation == expected[step.id]).all(), (step, expected)
            actions = {step.id: client.random.randint(1, 1000) for step in steps}
            expected.update((number, expected[number] + each) for number, each in actions.items())
            asked = list(actions)
            client.call(environments.send, actions, timeout=2)
            client.succeeded()
        except EXPECTED as error:
            to_reset.update(asked, getattr(error, "ids", ()))
