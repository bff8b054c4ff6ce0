"""Weights in pieces: two ranks publish deltas, and readers fill, stream and prefetch them.

The ranks are threads of one process, each with a member of its own, so a kill ends a whole launch,
often with one rank's share sent. Its successor then publishes with the same counts of calls.
"""

import contextlib
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import rl_transport as rt
from rl_transport._base.errors import Damaged
from rl_transport._objects.weights.reading import Read
from scripts.chaos_run.client import (
    EXPECTED,
    TRAFFIC,
    Client,
    Piece,
    checksum,
    patiently,
    verdict,
)
from scripts.chaos_run.history import DAMAGED, OK, REFUSED, UNKNOWN

NAME = "deltas"
LAYERS = ("a", "b", "c", "d")
WIDTH = 25_000
MARK = b"in-layer"
"""Every layer holds it, so that a proxy can recognise a piece that is sent whole."""


def trainer(client: Client, run: rt.Run, index: int) -> None:
    random = np.random.default_rng(client.random.getrandbits(32))
    model = {name: random.integers(2**62, size=WIDTH) for name in LAYERS}
    second_run = patiently(partial(pickle.loads, pickle.dumps(run)))
    with second_run, ThreadPoolExecutor(1) as second_rank:
        while client.phase == TRAFFIC:
            via = client.random.choice(["redis", "redis", "auto"])
            first, second = (
                patiently(partial(rt.Weights, each, NAME, via=via, rank=rank, world_size=2))
                for rank, each in enumerate((run, second_run))
            )
            for _ in client.rounds(0.1):
                identity = client.new_id()
                for layer in model.values():  # each starts with the identity of the whole
                    layer[random.integers(WIDTH, size=WIDTH // 50)] += 1
                    layer[:2] = identity, int.from_bytes(MARK, sys.byteorder)
                client.offer(NAME, [Piece(identity, checksum(*model.items()), model)])
                own, others = ({n: model[n].copy() for n in names} for names in ("abc", "cd"))
                pending = second_rank.submit(second.publish, others, timeout=4)
                try:
                    label = client.call(first.publish, own, timeout=4)
                except EXPECTED as error:
                    client.journal.outcome(**verdict(error))
                    with contextlib.suppress(*EXPECTED):
                        pending.result()
                    break  # as a trainer would be launched again
                with contextlib.suppress(rt.Unavailable):
                    if pending.result() != label:
                        raise AssertionError("the ranks were given different labels")
                client.journal.outcome(OK, keys=[label])
                client.succeeded()
                if client.random.random() < 0.02:
                    break
            for handle in (first, second):
                with contextlib.suppress(*EXPECTED):
                    handle.close()


def _streamed(weights: rt.Weights) -> tuple[int, dict[str, Any]]:
    with weights.open(timeout=2) as version:
        return version.version, dict(version.tensors(timeout=2))


def read(client: Client, weights: rt.Weights, model: dict[str, Any]) -> None:
    client.journal.attempt("read", NAME)
    before = checksum(*model.items())
    try:
        if client.random.random() < 0.2:
            client.call(weights.prefetch, timeout=2)
        if (luck := client.random.random()) < 0.3:
            label, value = client.call(_streamed, weights)
        else:
            item = client.call(weights.latest, into=model if luck < 0.8 else None, **client.how())
            label, value = item.version, item.value
    except rt.CodecError as error:
        if checksum(*model.items()) != before:
            raise AssertionError("a damaged version has changed the target") from error
        client.journal.outcome(REFUSED, error=type(error).__name__)
        return
    except (*EXPECTED, rt.Gone) as error:  # a silent reader's open version may be freed
        client.journal.outcome(UNKNOWN, error=type(error).__name__)
        time.sleep(0.05)
        return
    client.work(0.1)  # a view must outlast its version
    parts = [int(layer[0]) for layer in value.values()]
    found = {"ids": parts[:1], "sums": [checksum(*value.items())], "keys": [label]}
    client.journal.outcome(OK, **found, parts=parts)
    client.succeeded()
    model["b"][1:] += 1  # no patch may build on what a reader has


def new_model() -> dict[str, Any]:
    return {name: np.zeros(WIDTH, np.int64) for name in LAYERS}


def _journal_damage(client: Client) -> None:
    """Notes a damaged version before the library drops it. The reader may be killed right after."""
    note_failure = Read.note_failure

    def noted(read: Read, error: rt.TransportError) -> None:
        if isinstance(error, Damaged):
            client.journal.note(DAMAGED, str(read.label))
        note_failure(read, error)

    Read.note_failure = noted  # type: ignore[assignment, method-assign]


def reader(client: Client, run: rt.Run, index: int) -> None:
    _journal_damage(client)
    weights, model = patiently(partial(rt.Weights, run, NAME)), new_model()
    while client.phase == TRAFFIC:
        read(client, weights, model)
