"""Callers in lock-step with one batching server: Service beside pipes, Ray and TorchRL."""

import argparse
import asyncio
import functools
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import rl_transport as rt
from rl_transport import aio
from scripts.benchmarks import call_peers as peers
from scripts.benchmarks.call_peers import KINDS, Rates, check, policy, request_of
from scripts.benchmarks.elsewhere import Environment
from scripts.benchmarks.harness import child, clean_slate, in_turn, preload, redis_server, report

PIPE, RAY, TORCHRL = "Pipe", "Ray", "TorchRL"
BATCH = 64


def serve(parent: Connection, url: str, via: str) -> None:
    for requests in rt.Service(rt.connect(url), "policy", via=via).batches(BATCH):
        requests.reply(policy(requests.values))


def call(parent: Connection, url: str, via: str, callers: range) -> None:
    service = rt.Service(rt.connect(url), "policy", via=via)
    peers.call_when_told(parent, lambda request: service.call(request).value, callers[0])


def serve_awaited(parent: Connection, url: str, via: str) -> None:
    async def main() -> None:
        service: Any = await aio.Service(rt.connect(url), "policy", via=via)
        async for requests in service.batches(BATCH):
            await requests.reply(policy(requests.values))

    asyncio.run(main())


def call_awaited(parent: Connection, url: str, via: str, callers: range) -> None:
    """With a task for each caller."""
    service = aio.wrap(rt.Service(rt.connect(url), "policy", via=via))

    async def count_calls(caller: int, kind: str, start: float, end: float) -> int:
        request, count = request_of(kind, caller), 0
        while True:
            reply = await service.call(request)
            if (now := time.monotonic()) >= end:
                check(reply.value, caller)
                return count
            count += now >= start

    async def main() -> None:
        parent.send(await count_calls(0, "floats", 0, 0))
        while True:
            told = parent.recv()
            parent.send(sum(await asyncio.gather(*(count_calls(n, *told) for n in callers))))

    asyncio.run(main())


def service(
    url: str,
    callers: int,
    kinds: Sequence[str],
    seconds: float,
    *,
    via: str = "auto",
    server: Callable[..., None] = serve,
    caller: Callable[..., None] = call,
    tasks: int = 1,
) -> Rates:
    programs = [(caller, url, via, range(n, n + tasks)) for n in range(0, callers, tasks)]
    with clean_slate(url), child(server, url, via):
        return peers.rates_of(programs, kinds, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--callers", type=int, default=16, choices=range(1, 257), metavar="N")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS[:1], help="of request")
    parser.add_argument("--seconds", type=float, default=0.8, help="of each measurement")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true", help="leave out Ray and TorchRL")
    options = parser.parse_args()
    preload("rl_transport.aio", peers.__name__)
    every = options.callers, options.kinds, options.seconds
    floats = options.callers, ["floats"], options.seconds
    with (
        redis_server() as url,
        Environment("ray") as ray,
        Environment("buffers", ["torchrl.modules.inference_server"]) as torchrl,
    ):
        systems: dict[str, Callable[[], Rates]] = {
            "Service": functools.partial(service, url, *every),
            PIPE: functools.partial(peers.pipes, *every),
            "Service via=redis": functools.partial(service, url, *every, via="redis"),
        }
        if "floats" in options.kinds:
            ours = functools.partial(service, url, *floats)
            awaited = functools.partial(ours, caller=call_awaited)
            systems["awaited server"] = functools.partial(ours, server=serve_awaited)
            systems["awaited callers"] = awaited
            systems["awaited, one process"] = functools.partial(awaited, tasks=options.callers)
            others = (RAY, ray, peers.ray_actor), (TORCHRL, torchrl, peers.torchrl_server)
            for name, environment, measure in others:
                if environment.installed and not options.no_peers:
                    systems[name] = functools.partial(environment.call, measure, *floats)
        found = in_turn(systems, options.rounds)
    for kind in options.kinds:
        rates = {name: [r[kind] for r in each] for name, each in found.items() if kind in each[0]}
        report(f"{options.callers} callers, {kind}", "calls/s", rates, [PIPE, RAY, TORCHRL])


if __name__ == "__main__":
    main()
