"""Two trainers compete to launch a run, and workers make rollouts with each launch's weights.

The run is one of their own, since a launch would undo the state of the other roles' objects.
"""

import contextlib
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import rl_transport as rt
from scripts.chaos_run.client import EXPECTED, TRAFFIC, VIAS, Client, patiently, verdict
from scripts.chaos_run.history import LAUNCHES, OK
from tests.signals import Interrupted

_SUPERSEDED = "has been launched again"


def _another_connection(run: rt.Run) -> rt.Run:
    other: rt.Run = patiently(partial(pickle.loads, pickle.dumps(run)))
    return other


def _open(client: Client, run: rt.Run) -> tuple[rt.Weights, rt.Queue]:
    limits: dict[str, Any] = {"max_items": 1000, "when_full": "drop_oldest", "max_attempts": None}
    return (
        patiently(partial(rt.Weights, run, via=client.random.choice(VIAS))),
        patiently(partial(rt.Queue, run, "rollouts", **limits)),
    )


def _has_begun(client: Client, run: rt.Run, launch: int) -> bool:
    """All tries are journalled as one call, since any of them may be the one that takes effect."""
    client.journal.attempt("begin", LAUNCHES, launch=launch)
    while client.phase == TRAFFIC:
        try:
            client.call(run.begin, timeout=2)
        except rt.ConfigMismatch as error:
            client.journal.outcome(**verdict(error))
            client.succeeded()  # a refusal is the right answer while the other trainer lives
            break
        except EXPECTED:
            client.work(0.05)
        else:
            client.journal.outcome(OK)
            return True
    return False


def _publish(client: Client, weights: rt.Weights, launch: int) -> None:
    identity = client.new_id()
    client.journal.attempt("publish", LAUNCHES, launch=launch, ids=[identity])
    client.call(weights.publish, [launch, identity, bytes(9000)], timeout=2)
    client.journal.outcome(OK)


def _take(client: Client, queue: rt.Queue, launch: int) -> None:
    client.journal.attempt("take", LAUNCHES, launch=launch)
    batch = client.call(queue.get, 100, at_least=0, timeout=2)
    rollouts = batch.values
    client.journal.outcome(OK, ids=[r[0] for r in rollouts], parts=[r[1] for r in rollouts])
    with contextlib.suppress(*EXPECTED):  # closing the launch gives back what is still held
        client.call(batch.ack)


def _train(client: Client, weights: rt.Weights, queue: rt.Queue, launch: int) -> None:
    """The first turns publish nothing, as if the model were still being loaded."""
    take, publish = partial(_take, client, queue), partial(_publish, client, weights)
    turns: list[Callable[[int], None]] = [take] * client.random.randint(1, 3)
    turns += [publish, take] * client.random.choice([0, 3, 3, 6, 6, 12])
    for turn, _ in zip(turns, client.rounds(0.08), strict=False):
        try:
            turn(launch)
        except EXPECTED as error:
            client.journal.outcome(**verdict(error))
            if _SUPERSEDED in str(error):
                return
        else:
            client.succeeded()


def trainer(client: Client, run: rt.Run, index: int) -> None:
    while client.phase == TRAFFIC:
        with contextlib.suppress(rt.Unavailable), _another_connection(run) as own:
            handles = _open(client, own)
            for _ in client.rounds(0.15):
                if _has_begun(client, own, launch := client.new_id()):
                    with client.holding():
                        _train(client, *handles, launch)
                    break
        client.work(0.1)


def _play(client: Client, run: rt.Run, turns: int, share_of_polls: float) -> None:
    weights, queue = _open(client, run)
    held = None
    for _ in zip(range(turns), client.rounds(0.08), strict=False):
        read = weights.poll if held and client.random.random() < share_of_polls else weights.latest
        client.journal.attempt("load", LAUNCHES, ids=[load := client.new_id()])
        try:
            item = client.call(read, timeout=2)
        except EXPECTED as error:
            client.journal.outcome(**verdict(error))
            if isinstance(error, Interrupted):  # which may have come just after a read had returned
                held = None
            elif "earlier launch" in str(error):  # trainers may be struck before each publication
                client.succeeded()
            continue
        held = item.value if item is not None else held
        assert held is not None
        client.journal.outcome(OK, launch=held[0], parts=[held[1]])
        client.succeeded()
        with contextlib.suppress(*EXPECTED):
            client.call(queue.put, [load, held[0]], timeout=2)


def worker(client: Client, run: rt.Run, index: int) -> None:
    """The first two outlive launches. The third joins anew after every few rollouts."""
    if index < 2:
        _play(client, run, 10**9, share_of_polls=(1, 0.5)[index])
    while client.phase == TRAFFIC:
        with contextlib.suppress(rt.Unavailable), _another_connection(run) as own:
            _play(client, own, client.random.randint(1, 10), share_of_polls=0.5)
