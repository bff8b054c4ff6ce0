"""Actors append episodes of frames, and learners draw windows from copies of their own.

Each step is an item of the journal. The buffer is small, so it evicts all the time.
"""

import contextlib
from functools import partial
from typing import Any

import numpy as np

import rl_transport as rt
from scripts.chaos_run.client import EXPECTED, TRAFFIC, Client, Piece, checksum, patiently
from scripts.chaos_run.history import OK, UNKNOWN

NAME = "trajectories"
WINDOW = 4


def open_buffer(run: rt.Run) -> rt.TrajectoryBuffer:
    return rt.TrajectoryBuffer(run, NAME, max_steps=5000, sampler="prioritized")


def _new_step(client: Client) -> Piece:
    frame = np.frombuffer(client.random.randbytes(8) * 128, np.uint8)
    identity = client.new_id()
    return Piece(identity, checksum((identity, frame)), {"id": identity, "obs": frame})


def actor(client: Client, run: rt.Run, index: int) -> None:
    buffer = patiently(partial(open_buffer, run))
    for _ in client.rounds(0.1):
        steps = [_new_step(client) for _ in range(client.random.randint(1, 200))]
        client.offer(NAME, steps)
        try:
            with client.call(buffer.writer) as writer:
                for step in steps:
                    client.call(writer.append, step.value, timeout=2)
                client.call(writer.end, terminated=True)
            client.call(buffer.flush, 2)
        except EXPECTED as error:  # what was appended may still be sent
            client.journal.outcome(UNKNOWN, error=type(error).__name__)
        else:
            client.confirmed(len(steps), [])
    with contextlib.suppress(*EXPECTED):
        buffer.close()


def read(client: Client, buffer: rt.TrajectoryBuffer) -> None:
    client.journal.attempt("read", NAME)
    try:
        sample: Any = client.call(buffer.sample, 16, WINDOW, timeout=2)
        priorities = [client.random.random() for _ in sample.keys]
        client.call(buffer.set_priorities, sample.keys, priorities)
    except EXPECTED as error:
        client.journal.outcome(UNKNOWN, error=type(error).__name__)
        return
    ids, frames = sample.data["id"], sample.data["obs"]
    if (np.diff(ids) != 1).any():
        raise AssertionError(f"windows hold steps that did not follow each other: {ids}")
    sums = [checksum((0, frame)) for frame in frames[:, 0]]
    client.journal.outcome(OK, ids=ids[:, 0].tolist(), sums=sums, keys=sample.keys.tolist())
    client.succeeded()


def learner(client: Client, run: rt.Run, index: int) -> None:
    buffer = patiently(partial(open_buffer, run))
    while client.phase == TRAFFIC:
        read(client, buffer)
        client.work(0.05)
