"""Callers and servers of one service, on two hosts. A reply repeats its request."""

import asyncio
import contextlib
import os
import re
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import rl_transport as rt
from rl_transport import aio
from scripts.chaos_run.client import (
    DRAINING,
    EXPECTED,
    TRAFFIC,
    Client,
    checksum,
    patiently,
    verdict,
)
from scripts.chaos_run.history import DROPPED, OK, REFUSED, SERVICE

PATIENCE_SECONDS = 45
"""Far longer than any fault lasts, so a call that takes this long would never have ended."""
_FAILED_ONE_IN = 50


def _in_child(client: Client, action: Callable[[], object]) -> None:
    """The parent waits, so the child has the journal to itself."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        action()
    except Exception:
        client.journal.note("CRASH", traceback.format_exc())
    finally:
        os._exit(0)


def _answer(requests: rt.Requests) -> None:
    for request in requests:
        if request.value[0] % _FAILED_ONE_IN == 0:
            request.fail(f"refused {request.value[0]}")
    requests.reply(requests.values)


def server(client: Client, run: rt.Run, index: int) -> None:
    service = patiently(partial(rt.Service, run, SERVICE))
    while client.phase != DRAINING:
        try:
            requests = client.call(next, client.call(service.batches, 8, **client.how()))
        except EXPECTED:
            if client.phase != TRAFFIC:  # the callers may have ended long before the other writers
                client.succeeded()
            continue
        if client.random.random() < 0.01:  # whatever a child answers must reach nobody
            _in_child(client, partial(requests.reply, [[0, b""]] * len(requests)))
        with client.holding():
            client.work(0.01)
        patiently(partial(client.call, _answer, requests))
        client.succeeded()


def _attempt(client: Client, op: str) -> tuple[Any, dict[str, Any]]:
    """A request and its options. Some are too large for a socket, and some are given up early."""
    size = client.random.choices([24, 9000, 100_000], [90, 5, 5])[0]
    value = [client.new_id(), np.frombuffer(client.random.randbytes(size), np.uint8)]
    patience = PATIENCE_SECONDS if client.random.random() < 0.9 else 0
    client.journal.attempt(op, SERVICE, ids=value[:1], sums=[checksum(value)], asked=patience)
    key = client.random.choice([None, client.random.randrange(20)])
    return value, {**client.how(), "key": key, "timeout": patience or client.random.random() / 100}


def _note(client: Client, outcome: Any, back: int = 0) -> None:
    note = partial(client.journal.outcome, back=back)
    if isinstance(outcome, rt.Item):
        note(OK, parts=[outcome.value[0], checksum(outcome.value)], vias={outcome.via: 1})
        client.succeeded()
    elif isinstance(outcome, asyncio.CancelledError):
        note(REFUSED)
    elif not isinstance(outcome, EXPECTED):
        raise outcome
    elif refusal := re.search(r"refused (\d+)", str(outcome)):
        note(REFUSED, parts=[int(refusal[1])])
    elif "without an answer" in str(outcome):
        note(REFUSED, error=DROPPED)
    else:
        note(**verdict(outcome))


def _call(client: Client, service: rt.Service, op: str = "call") -> None:
    value, options = _attempt(client, op)
    try:
        _note(client, client.call(service.call, value, **options))
    except EXPECTED as error:
        _note(client, error)


def caller(client: Client, run: rt.Run, index: int) -> None:
    def call_and_maybe_close(closes: bool) -> None:
        for _ in range(3):
            _call(client, service, "forked call")
        with contextlib.suppress(*EXPECTED):
            if closes:
                run.close()

    service = patiently(partial(rt.Service, run, SERVICE))
    for turn, _ in enumerate(client.rounds(0.02)):
        _call(client, service)
        if turn % 100 == 5:
            _in_child(client, partial(call_and_maybe_close, client.random.random() < 0.5))
            for _ in range(3):  # so that a reply meant for the child is not taken for its own
                client.new_id()


def awaiting_caller(client: Client, run: rt.Run, index: int) -> None:
    async def call_all(attempts: list[tuple[Any, dict[str, Any]]]) -> list[Any]:
        calls = [asyncio.ensure_future(service.call(value, **how)) for value, how in attempts]
        await asyncio.sleep(client.random.random() / 100)
        calls[0].cancel()
        return await asyncio.gather(*calls, return_exceptions=True)

    service = aio.wrap(patiently(partial(rt.Service, run, SERVICE)))
    for _ in client.rounds(0.1):
        attempts = [_attempt(client, "call") for _ in range(client.random.randint(2, 12))]
        for back, outcome in enumerate(reversed(asyncio.run(call_all(attempts)))):
            _note(client, outcome, back)
