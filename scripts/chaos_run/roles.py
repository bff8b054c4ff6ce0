"""The writers and readers of each object. `index` tells apart those that have the same role."""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import rl_transport as rt
from scripts.chaos_run import deltas, environments, groups, launches, others, services, trajectories
from scripts.chaos_run.client import (
    DRAINING,
    EXPECTED,
    TRAFFIC,
    VIAS,
    Client,
    Piece,
    checksum,
    patiently,
    verdict,
)
from scripts.chaos_run.history import OK
from scripts.chaos_run.server import LAUNCHED_RUN, RUN

WORKERS = {"pushed": 3, "requested": 2}
GROUP_SIZE = 2
SAMPLE_SIZE = 32
LAYERS = 4


def open_objects(run: rt.Run) -> dict[str, Any]:
    """A handle for each stream. The limits are small, so that writers often wait."""
    table = rt.Table(
        run,
        "table",
        stages={"score": ["prompt"], "train": ["prompt", "score"]},
        group_size=GROUP_SIZE,
        max_rows=1200,
    )
    return {
        "queue": rt.Queue(run, "queue", max_items=8000, max_attempts=None),
        "prompts": table,
        "scores": table,
        "replay": rt.ReplayBuffer(run, "replay", max_uses=1, samples_per_insert=1, slack=500),
        "weights": rt.Weights(run, keep=2),
        deltas.NAME: rt.Weights(run, deltas.NAME, keep=2, delta=True),
        trajectories.NAME: trajectories.open_buffer(run),
        groups.NAME: groups.open_table(run),
        **{name: rt.TrainerFetcher(run, name=name) for name in WORKERS},
    }


def _writing(
    client: Client, open_handle: Callable[..., Any], pause: float
) -> Iterator[tuple[Any, str]]:
    handles = {via: patiently(partial(open_handle, via=via)) for via in VIAS}
    for _ in client.rounds(pause):
        via = client.random.choice(VIAS)
        yield handles[via], via


def queue_writer(client: Client, run: rt.Run, index: int) -> None:
    for queue, via in _writing(client, partial(rt.Queue, run, "queue"), 0.06):
        pieces = client.pieces(client.random.choice([1, 200, 1000, 2000]), via)
        if client.random.random() < 0.7:
            client.write("queue", pieces, partial(queue.put_many, timeout=2))
        else:
            client.write_later("queue", pieces, partial(queue.put, confirm=False), queue)


def queue_reader(client: Client, run: rt.Run, index: int) -> None:
    queue = patiently(partial(rt.Queue, run, "queue"))
    for _ in client.until_empty(queue):
        if got := client.read("queue", partial(queue.get, 1000, at_least=1, **client.how())):
            client.settle("queue", *got)


def table_writer(client: Client, run: rt.Run, index: int) -> None:
    def store(table: rt.Table, values: list[Any]) -> list[int]:
        rows = table.allocate(len(values))
        try:
            table.write(rows, {"prompt": values}, timeout=2)
        except rt.TransportError as error:
            error.unconfirmed = ()  # all or none
            raise
        return list(rows)

    for table, via in _writing(client, partial(rt.Table, run, "table"), 0.15):
        pieces = client.pieces(GROUP_SIZE * client.random.randint(1, 100), via)
        client.write("prompts", pieces, partial(store, table))


def table_scorer(client: Client, run: rt.Run, index: int) -> None:
    """One call both acknowledges prompts and writes scores, so it is journalled as both."""
    via = ("redis", "shm")[index]
    table = patiently(partial(rt.Table, run, "table", via=via))
    for _ in client.until_empty(table):
        take = partial(table.take, "score", 120, at_least=GROUP_SIZE, **client.how())
        if not (got := client.read("prompts", take, lambda row: [row["prompt"]])):
            continue
        batch, ids = got
        scores = [
            Piece(score.id, checksum(row["prompt"], score.value), score.value)
            for row, score in zip(batch.values, client.pieces(len(batch), via), strict=True)
        ]
        client.journal.attempt("ack", "prompts", ids=ids)
        client.offer("scores", scores)
        columns = {"score": [score.value for score in scores]}
        try:
            client.call(table.write, batch.keys, columns, completes=batch)
        except EXPECTED as error:
            client.journal.outcome(**verdict(error), calls=2)
            client.release(batch)
        else:
            client.journal.outcome(OK, keys=batch.keys, calls=2)


def table_trainer(client: Client, run: rt.Run, index: int) -> None:
    table = patiently(partial(rt.Table, run, "table"))
    for _ in client.until_empty(table):
        take = partial(table.take, "train", 120, at_least=GROUP_SIZE, **client.how())
        if got := client.read("scores", take, lambda row: [row["prompt"], row["score"]]):
            client.settle("scores", *got)


def replay_writer(client: Client, run: rt.Run, index: int) -> None:
    for buffer, via in _writing(client, partial(rt.ReplayBuffer, run, "replay"), 0.15):
        pieces = client.pieces(client.random.randint(1, 100), via)
        if client.random.random() < 0.7:
            client.write("replay", pieces, partial(buffer.add_many, timeout=2))
        else:
            client.write_later("replay", pieces, partial(buffer.add, confirm=False), buffer)


def replay_sampler(client: Client, run: rt.Run, index: int) -> None:
    buffer = patiently(partial(rt.ReplayBuffer, run, "replay"))
    for _ in client.until_empty(buffer):
        size = 1 if client.phase == DRAINING else SAMPLE_SIZE
        client.read("replay", partial(buffer.sample, size, **client.how()), asked=size)


def _publisher(run: rt.Run, name: str, worker: int, via: str) -> rt.RolloutPublisher:
    return patiently(partial(rt.RolloutPublisher, run, worker, WORKERS[name], name=name, via=via))


def pushing_worker(client: Client, run: rt.Run, index: int) -> None:
    publisher = _publisher(run, "pushed", index, VIAS[index])
    for _ in client.rounds(0.1):
        if client.random.random() < 0.3:
            pieces = client.pieces(1, VIAS[index])
            client.write("pushed", pieces, lambda values: [publisher.store(values[0], timeout=2)])
        else:
            pieces = client.pieces(client.random.randint(1, 300), VIAS[index])
            client.write_later("pushed", pieces, partial(publisher.store, confirm=False), publisher)


def requested_worker(client: Client, run: rt.Run, index: int) -> None:
    def store(number: int, values: list[Any]) -> list[int]:
        return [publisher.store(values[0], number=number, timeout=2)]

    via = ("auto", "shm")[index]
    publisher = _publisher(run, "requested", index, via)
    while client.phase == TRAFFIC:
        with contextlib.suppress(*EXPECTED):
            numbers = publisher.requests(timeout=2)
            while (number := client.call(next, numbers, None)) is not None:
                client.work(0.02)
                client.write("requested", client.pieces(1, via), partial(store, number))
                if client.phase != TRAFFIC:
                    numbers.close()


def episode_trainer(name: str, size: int, client: Client, run: rt.Run, index: int) -> None:
    fetcher = patiently(partial(rt.TrainerFetcher, run, name=name))
    while client.phase != DRAINING:
        batches = fetcher.batches(size, ahead=1, **client.how())
        with contextlib.suppress(StopIteration):  # every worker has closed
            while client.phase != DRAINING and (got := client.read(name, partial(next, batches))):
                client.settle(name, *got)
    patiently(fetcher.finish)  # what is stored then comes in spite of gaps in the numbers
    for _ in client.until_empty(fetcher):
        batches = fetcher.batches(size, **client.how())
        with contextlib.suppress(StopIteration):
            while got := client.read(name, partial(next, batches)):
                client.settle(name, *got)


def new_weights(client: Client, width: int) -> Piece:
    """Each layer starts with the identity of the whole."""
    identity = client.new_id()
    layers = [np.frombuffer(client.random.randbytes(8 * width), np.int64) for _ in range(LAYERS)]
    value = [np.concatenate([[identity], layer]) for layer in layers]
    return Piece(identity, checksum(*enumerate(value)), value)


def publish(client: Client, weights: rt.Weights, width: int, stream: str = "weights") -> bool:
    pieces = [new_weights(client, width)]
    return client.write(stream, pieces, lambda values: [weights.publish(values[0], timeout=5)])


def weights_publisher(client: Client, run: rt.Run, index: int) -> None:
    for weights, via in _writing(client, partial(rt.Weights, run), 0.3):
        is_large = via != "inline" and client.random.random() < 0.1
        publish(client, weights, 40_000 if is_large else 1000)


def read_weights(client: Client, weights: rt.Weights) -> None:
    client.journal.attempt("read", "weights")
    try:
        item = client.call(weights.latest, **client.how())
    except EXPECTED as error:
        client.journal.outcome(**verdict(error))
        time.sleep(0.05)
        return
    client.work(0.15)  # a view must outlast its version
    parts = [int(layer[0]) for layer in item.value]
    found = {"ids": parts[:1], "sums": [checksum(*enumerate(item.value))], "keys": [item.version]}
    client.journal.outcome(OK, **found, parts=parts, vias={item.via: 1})
    client.succeeded()


def weights_reader(client: Client, run: rt.Run, index: int) -> None:
    weights = patiently(partial(rt.Weights, run))
    while client.phase == TRAFFIC:
        read_weights(client, weights)


class Role(NamedTuple):
    name: str
    play: Callable[[Client, rt.Run, int], None]
    processes: int
    drains: bool = False
    """Whether it goes on until its object is empty."""
    takes_leases: bool = False
    run: str = RUN
    is_remote: bool = False
    """Whether it has a shared-memory directory of its own, as on another host."""


ROLES = (
    Role("queue-writer", queue_writer, 2),
    Role("queue-reader", queue_reader, 2, drains=True, takes_leases=True),
    Role("table-writer", table_writer, 2),
    Role("table-scorer", table_scorer, 2, drains=True, takes_leases=True),
    Role("table-trainer", table_trainer, 2, drains=True, takes_leases=True),
    Role("replay-writer", replay_writer, 2),
    Role("replay-sampler", replay_sampler, 2, drains=True),
    Role("pushing-worker", pushing_worker, WORKERS["pushed"]),
    Role("pushed-trainer", partial(episode_trainer, "pushed", 400), 1, drains=True),
    Role("requested-worker", requested_worker, WORKERS["requested"]),
    Role("requested-trainer", partial(episode_trainer, "requested", 8), 1, drains=True),
    Role("weights-publisher", weights_publisher, 2),
    Role("weights-reader", weights_reader, 2),
    Role("delta-trainer", deltas.trainer, 1),
    Role("delta-reader", deltas.reader, 2),
    Role("trajectory-actor", trajectories.actor, 2),
    Role("trajectory-learner", trajectories.learner, 1),
    Role("group-feeder", groups.feeder, 1),
    Role("group-rollout", groups.rollout, 2, drains=True),
    Role("group-rank", groups.rank, groups.RANKS, drains=True, takes_leases=True),
    Role("env-server", environments.server, environments.SERVERS),
    Role("env-pool", environments.pool, 1),
    Role("awaited-writer", others.writer, 1),
    Role("deleter", others.deleter, 1),
    Role("server", services.server, 1, drains=True, takes_leases=True),
    Role("remote-server", services.server, 1, drains=True, takes_leases=True, is_remote=True),
    Role("caller", services.caller, 1),
    Role("remote-caller", services.caller, 1, is_remote=True),
    Role("awaiting-caller", services.awaiting_caller, 1),
    Role("launch-trainer", launches.trainer, 2, run=LAUNCHED_RUN),
    Role("launch-worker", launches.worker, 3, run=LAUNCHED_RUN),
)
