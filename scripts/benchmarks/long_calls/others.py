"""Workloads of weights, of environments, and of runs with many members and handles."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import redis

import rl_transport as rt
from rl_transport import aio
from rl_transport._run.member import Member
from rl_transport._run.run import membership_of
from rl_transport._run.scripts import JOIN
from rl_transport._run.upgrade import RUN_FORMAT
from rl_transport._tools.cli.launch.leftovers import clear_shared_memory
from scripts.benchmarks.long_calls.site import (
    HELD,
    PATIENCE,
    Site,
    check_stats,
    raises,
    value,
    values,
    workload,
)


@workload
def weights_lowered_keep(site: Site) -> None:
    weights = rt.Weights(site.run, keep=site.many)
    for version in range(1, site.many + 1):
        assert weights.publish(value(version)) == version
    with rt.Observer(site.url) as observer:
        assert observer.peek(site.run.name, "policy", 1)["key"] == 1
    weights.configure(keep=2)
    assert weights.latest(timeout=PATIENCE).value == value(site.many)
    check_stats(weights, items=2, consumed=site.many - 2)


@workload
def weights_in_pieces(site: Site) -> None:
    """Each of many retained versions is a delta of the one before."""
    trainer, reader = rt.Weights(site.run, via="redis", delta=True), rt.Weights(site.run)
    model = {"changing": np.zeros(2**15), "frozen": np.ones(5 * 2**20)}
    for version in range(1, 13):
        model["changing"][version] = version
        trainer.retain(trainer.publish(model))
    assert reader.versions() == list(range(1, 13))
    assert reader.get(6, timeout=PATIENCE).value["changing"].max() == 6
    for version in range(1, 13):
        trainer.release(version)
    with raises(rt.CodecError):
        trainer.publish(iter([*model.items(), ("odd", object())]))
    (small := rt.Weights(site.run, "small", via="redis")).publish(np.ones(10_000))
    with redis.Redis.from_url(site.url) as client:
        client.delete(*client.keys(f"rlt:{site.run.name}:chunk:*"))
    with raises(rt.TransportError):
        rt.Weights(site.run, small.name).latest(timeout=0)


@workload
def weights_of_ranks(site: Site) -> None:
    count = min(site.ranks, 32)
    ranks = [rt.Weights(site.run, rank=n, world_size=count, via="shm") for n in range(count)]

    def publish(rank: int) -> int:
        return ranks[rank].publish({f"layer {rank}": np.full(2**16, rank)}, timeout=PATIENCE)

    with ThreadPoolExecutor(count) as pool:
        assert set(pool.map(publish, range(count))) == {1}
    ranks[0].retain(1)
    assert len(rt.Weights(site.run).latest(timeout=PATIENCE).value) == count
    with raises(rt.Timeout):  # the other ranks do not come
        ranks[0].publish({}, timeout=0.5)


def put_in_shared_memory(run: rt.Run, count: int) -> None:
    HELD.append(queue := rt.Queue(run, "queue", via="shm"))
    queue.put_many(values(range(count)))


@workload
def run_object_is_rescued_and_deleted(site: Site) -> None:
    handles = [rt.Queue(site.run, "queue") for _ in range(min(site.many, 1500))]
    with site.process(put_in_shared_memory, min(site.many, 1500)):
        pass
    clear_shared_memory(site.url, site.run.name)
    assert {item.via for item in handles[0].get(100, timeout=PATIENCE)} == {"redis"}
    handles[0].delete()
    assert site.run.status()["objects"] == []


class Adder:
    def __init__(self, number: int) -> None:
        self.number = number

    def reset(self, seed: int | None = None) -> tuple[Any, ...]:
        return self.number, {}

    def step(self, action: int) -> tuple[Any, ...]:
        return self.number + action, 0.0, False, False, {}


@workload
def envs_many_ids(site: Site) -> None:
    ids = range(site.size)
    with rt.EnvPool(site.run, site.size, make_env=Adder, threads=2) as pool:
        pool.reset(timeout=PATIENCE)
        steps = pool.receive(at_least=None, timeout=PATIENCE)
        assert {step.id: step.observation for step in steps} == {number: number for number in ids}
        pool.send({number: number % 5 for number in ids})
        steps = pool.receive(at_least=None, timeout=PATIENCE)
        assert {step.id: step.observation for step in steps} == {n: n + n % 5 for n in ids}
        assert [entry["kind"] for entry in site.run.status()["objects"]] == ["envs"]
    with rt.Observer(site.url) as observer, raises(rt.Gone):
        observer.peek(site.run.name, "envs")


@workload
def service_many_keys_and_callers(site: Site) -> None:
    def serve(server: rt.Service) -> None:
        for requests in server.batches(site.size):
            requests.reply([request.key for request in requests])

    async def call_with_many_keys() -> None:
        async with aio.Service(site.run, "service") as client:
            calls = [client.call(None, key=key, timeout=PATIENCE) for key in range(site.many)]
            replies = await asyncio.gather(*calls)
        assert [reply.value for reply in replies] == list(range(site.many))

    with rt.Service(site.run, "service") as first, rt.Service(site.run, "service") as second:
        for server in first, second:
            threading.Thread(target=serve, args=(server,), daemon=True).start()
        asyncio.run(call_with_many_keys())
        for idle in [rt.Service(site.run, "service") for _ in range(site.many)]:
            idle.close()
    with rt.Observer(site.url) as observer, raises(rt.Gone):
        observer.peek(site.run.name, "service")


def produce_with_many_handles(run: rt.Run, count: int) -> None:
    stack = contextlib.ExitStack()
    HELD.append(stack)
    for _ in range(count):
        stack.enter_context(stack.enter_context(rt.Queue(run, "queue")).producer())


def produce_many_times(run: rt.Run, count: int) -> None:
    stack, queue = contextlib.ExitStack(), rt.Queue(run, "queue")
    HELD.extend([stack, queue])
    for _ in range(count):
        stack.enter_context(queue.producer())


@workload
def run_member_with_many_handles_dies(site: Site) -> None:
    queue = rt.Queue(site.run, "queue")
    with site.process(produce_with_many_handles, site.many):
        (entry,) = site.run.status()["objects"]
        assert len(entry["handles"]) > site.many
    with raises(rt.WorkerFailed):
        queue.get(timeout=PATIENCE)
    check_stats(queue, producers=0, writers=0)


@workload
def run_handle_with_many_producers_dies(site: Site) -> None:
    queue = rt.Queue(site.run, "queue")
    with site.process(produce_many_times, site.many):
        pass
    with raises(rt.WorkerFailed):
        queue.get(timeout=PATIENCE)
    check_stats(queue, producers=0)


@workload
def run_many_objects(site: Site) -> None:
    handles = [rt.Weights(site.run, f"policy {number}") for number in range(site.many)]
    with rt.Observer(site.url) as observer:
        names = {entry["name"] for entry in observer.status(site.run.name)["objects"]}
    assert names == {handle.name for handle in handles}


def join_members(site: Site, count: int, token: str = "") -> None:
    """They only join, since with their threads so many would not fit on one machine.

    With a launch's `token`, they are its trainers.
    """
    link = membership_of(site.run)
    for number in range(count):
        Member(link.server, link.keys, link.upkeep).call(
            JOIN,
            **dict.fromkeys(("known_epoch", "new_epoch", "replaces", "host", "role"), ""),
            **dict.fromkeys(
                ("joined", "confirmed", "uptime", "process_age", "watches", "replacement_timeout"),
                0,
            ),
            format=RUN_FORMAT,
            timeout=3600 * 10**6,
            pid=number,
            token=token,
            trains=bool(token),
        )


@workload
def run_many_members(site: Site) -> None:
    join_members(site, site.many)
    members = site.run.status()["members"]
    patient = [member["pid"] for member in members if member["heartbeat_timeout"] == 3600]
    assert sorted(patient) == list(range(site.many))
    site.run.delete()
    with rt.Observer(site.url) as observer:
        assert site.run.name not in observer.runs()
