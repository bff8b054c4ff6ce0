"""How format-2-mail was written, by version 0.2.0. It must never be made again.

The process is ended while a pool has a reply in its mailbox, and its server has two requests. Each
has a payload outside its record. It ran on Redis 7.0, so that every server loads the dump, as
`python -m tests.release.stored_2_mail FOLDER`.
"""

import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np

import rl_transport as rt
from tests.support import RedisProcess, eventually

RUN = "mail"


class Stuck:
    """Answers an action of zeros, and never another."""

    def reset(self, seed=None):
        return seed, {}

    def step(self, action):
        if action.any():
            threading.Event().wait()
        return action, 0.0, False, False, {}


def write(server):
    run = rt.connect(server.url, RUN, heartbeat_timeout=2)
    pool = rt.EnvPool(run, 3, make_env=Stuck, threads=1, via="redis")
    pool.reset()
    pool.receive(at_least=None)
    for number in range(3):
        pool.send({number: np.full(2000, number)})
    eventually(
        lambda: sorted(map(server.client.llen, server.client.keys("*:envs:mail:*"))) == [1, 2]
    )
    server.client.save()
    return pool


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir()
    with tempfile.TemporaryDirectory() as directory:
        redis = RedisProcess(Path(directory))
        try:
            kept = write(redis)
            shutil.copy(Path(directory, "dump.rdb"), target)
        finally:
            redis.kill()
    os._exit(0)
