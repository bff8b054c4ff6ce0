"""Actors append episodes of frames, and learners draw windows from copies of their own.

Every other actor has a vector writer. Each step is an item of the journal. The buffer is small, so
it evicts all the time.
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
ENVIRONMENTS = 5


def open_buffer(run: rt.Run) -> rt.TrajectoryBuffer:
    return rt.TrajectoryBuffer(run, NAME, max_steps=5000, sampler="prioritized")


def _new_step(client: Client) -> Piece:
    frame = np.frombuffer(client.random.randbytes(8) * 128, np.uint8)
    identity = client.new_id()
    return Piece(identity, checksum((identity, frame)), {"id": identity, "obs": frame})


def _write_episode(client: Client, buffer: rt.TrajectoryBuffer, steps: list[Piece]) -> None:
    with client.call(buffer.writer) as writer:
        for step in steps:
            client.call(writer.append, step.value, timeout=2)
        client.call(writer.end, terminated=True)


def _write_vector(client: Client, buffer: rt.TrajectoryBuffer, steps: list[Piece]) -> None:
    """Each environment has consecutive ids, through all its episodes."""
    length = len(steps) // ENVIRONMENTS
    with client.call(buffer.vector_writer, ENVIRONMENTS, autoreset="same_step") as writer:
        for moment in range(length):
            values = [step.value for step in steps[moment::length]]
            rows = {name: np.array([value[name] for value in values]) for name in values[0]}
            ends = [client.random.random() < 0.1 for _ in values]
            client.call(writer.append, rows, terminated=ends, truncated=ends, timeout=2)


def actor(client: Client, run: rt.Run, index: int) -> None:
    buffer = patiently(partial(open_buffer, run))
    write, size = (_write_vector, ENVIRONMENTS) if index % 2 else (_write_episode, 1)
    for _ in client.rounds(0.1):
        steps = [_new_step(client) for _ in range(size * client.random.randint(1, 200 // size))]
        client.offer(NAME, steps)
        try:
            write(client, buffer, steps)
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
        crosses = client.random.random() < 0.5
        sample: Any = client.call(buffer.sample, 16, WINDOW, across_episodes=crosses, timeout=2)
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
