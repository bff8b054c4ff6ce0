"""Concurrent asyncio tasks whose puts share commits, and a process that deletes objects."""

import asyncio
import contextlib
from functools import partial
from typing import Any

import rl_transport as rt
from rl_transport import aio
from scripts.chaos_run.client import EXPECTED, Client, patiently, verdict


def writer(client: Client, run: rt.Run, index: int) -> None:
    async def put_all(values: list[Any]) -> list[Any]:
        puts = (queue.put(value, timeout=2) for value in values)
        return await asyncio.gather(*puts, return_exceptions=True)

    queue = aio.wrap(patiently(partial(rt.Queue, run, "queue", compress=True)))
    for _ in client.rounds(0.2):
        pieces = client.pieces(client.random.randint(1, 100), "redis")
        for piece in pieces:
            client.offer("queue", [piece])
        for back, outcome in enumerate(reversed(asyncio.run(put_all([p.value for p in pieces])))):
            if isinstance(outcome, EXPECTED):
                client.journal.outcome(**verdict(outcome), back=back)
            elif isinstance(outcome, BaseException):
                raise outcome
            else:
                client.confirmed(1, [], back=back)


def deleter(client: Client, run: rt.Run, index: int) -> None:
    """What an object has held must be gone with it, which the audit checks in the end."""

    def delete() -> None:
        client.call(rt.Queue(run, "scratch").delete)

    for _ in client.rounds(0.5):
        patiently(delete)
        with contextlib.suppress(*EXPECTED), rt.Queue(run, "scratch", via="auto") as queue:
            assert queue.stats()["produced"] == 0
            client.call(queue.put_many, [bytes(20_000)] * 5, timeout=2)
            client.succeeded()
    patiently(delete)
