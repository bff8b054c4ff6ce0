"""Small steps whose numbers can be read from them."""

import numpy as np

from rl_transport._values.collate import stack
from tests.episodes.support import PATIENCE


def step(number):
    return {"obs": np.full(3, number, np.float32), "action": number, "reward": 1.0}


def fill(buffer, count, first=0, terminated=True):
    writer = buffer.writer()
    writer.extend(stack([step(number) for number in range(first, first + count)]))
    writer.end(terminated=terminated)
    buffer.flush()


def keys_of(learner):
    learner.sync()
    return sorted(set(learner.sample(5000, timeout=PATIENCE).keys.tolist()))
