"""A table as asynchronous GRPO uses it: indexed groups, lease timeouts, redo, and ranks that take
by token budget. Each row is an item of the journal.
"""

import contextlib
import time
from functools import partial
from typing import Any

import rl_transport as rt
from scripts.chaos_run.client import EXPECTED, TRAFFIC, Client, patiently, verdict
from scripts.chaos_run.history import OK

NAME = "groups"
GROUP_SIZE, RANKS = 4, 2
_LEASE_SECONDS = 3.0
_MOST_TOKENS = 2000


def open_table(run: rt.Run, **options: Any) -> rt.Table:
    stages = {"rollout": ["prompt"], "train": ["prompt", "response"]}
    shape = {"stages": stages, "group_size": GROUP_SIZE, "max_rows": 800}
    return rt.Table(run, NAME, lease_timeout=_LEASE_SECONDS, **shape, **options)


def feeder(client: Client, run: rt.Run, index: int) -> None:
    def store(values: list[Any]) -> list[int]:
        indices = [identity for identity, _ in values[::GROUP_SIZE]]
        try:
            assert table.add_groups(indices, {"prompt": values}, timeout=2) == indices
        except rt.TransportError as error:
            error.unconfirmed = ()  # all or none
            raise
        with contextlib.suppress(rt.TransportError):
            assert table.add_groups(indices, {"prompt": values}, timeout=2) == []
        return [index * GROUP_SIZE + row for index in indices for row in range(GROUP_SIZE)]

    table = patiently(partial(open_table, run, compress=True))
    for _ in client.rounds(0.2):
        client.write(NAME, client.pieces(GROUP_SIZE * client.random.randint(1, 30), "redis"), store)


def _write_late(client: Client, table: rt.Table, overseer: rt.Table, batch: rt.Batch) -> None:
    """The rows may be waiting, with another worker or finished by the time that it writes."""
    patiently(partial(overseer.reissue, batch.keys, stage="rollout"))
    client.work(0.3)
    columns, is_partial = {"response": [[-1]] * len(batch)}, client.random.random() < 0.5
    client.journal.attempt("late write", NAME, keys=batch.keys)
    try:
        client.call(table.write, batch.keys, columns, partial=is_partial)
    except (*EXPECTED, rt.Gone) as error:
        client.journal.outcome(**verdict(error))
    else:
        client.journal.outcome(OK)
    client.has_written_late()
    client.release(batch)


def rollout(client: Client, run: rt.Run, index: int) -> None:
    """Some of its responses are too old or too new, and now and then it overruns its lease."""
    table, overseer = (patiently(partial(open_table, run)) for _ in range(2))
    for _ in client.until_empty(table):
        try:
            batch = client.call(table.take, "rollout", 80, at_least=GROUP_SIZE, timeout=2)
        except EXPECTED:
            client.work(0.05)
            continue
        if client.is_to_write_late:
            _write_late(client, table, overseer, batch)
            continue
        time.sleep(_LEASE_SECONDS * (client.random.random() < 0.01))
        version = client.random.choices([0, 1, 2], [1, 12, 1])[0]
        responses = [[version] * client.random.randint(1, 50) for _ in batch]
        try:
            client.call(
                table.write, batch.keys, {"response": responses}, completes=batch, version=version
            )
            client.succeeded()
        except EXPECTED:
            client.release(batch)


def _train(client: Client, table: rt.Table) -> None:
    def cells(row: dict[str, Any]) -> list[Any]:
        assert set(row["response"]) == {1}, "a response from outside the bounds"
        return [row["prompt"]]

    bounds = {"min_version": 1, "max_version": 1, "redo": "rollout"}
    budget = {"max_tokens": _MOST_TOKENS, "token_columns": ["response"], "at_least": 5 * GROUP_SIZE}
    budget["at_least"] = budget["at_least"] if client.phase == TRAFFIC else GROUP_SIZE
    take = partial(table.take, "train", 400, **bounds, **budget, **client.how())
    if got := client.read(NAME, take, cells):
        assert sum(len(row["response"]) for row in got[0].values) <= _MOST_TOKENS
        client.settle(NAME, *got)


def rank(client: Client, run: rt.Run, index: int) -> None:
    """In the end each reads alone, since ranks leave what they cannot share evenly."""
    table = patiently(partial(open_table, run, rank=index, world_size=RANKS))
    with contextlib.suppress(rt.Finished):  # the other rank has moved on already
        while client.phase == TRAFFIC:
            _train(client, table)
    patiently(table.close)
    table = patiently(partial(open_table, run))
    for _ in client.until_empty(table):
        _train(client, table)
