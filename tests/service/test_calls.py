"""Calls, batches and replies while nothing goes wrong."""

import asyncio
import collections
import resource
import time

import numpy as np
import pytest
import torch

import rl_transport as rt
from rl_transport import aio
from rl_transport._channel import caller
from tests.service.support import PATIENCE, announce, serving
from tests.support import eventually


def waiting(server, count):
    """Until the server has so many requests, none of which it has handed out."""

    def has_them():
        for end in server._ends._ends.values():
            end.catch_up()
        return server.stats()["unanswered"] == count

    eventually(has_them)


@pytest.mark.core
def test_a_caller_gets_its_reply_with_the_version(service, background, via):
    reply = background(service().call, {"obs": np.arange(3)}, key="episode 7", timeout=PATIENCE)
    server = service()
    (request,) = next(server.batches(8, timeout=PATIENCE))
    assert (request.value["obs"].tolist(), request.key) == ([0, 1, 2], "episode 7")
    request.reply("left", version=4)
    request.reply("right")
    item = reply.result(PATIENCE)
    assert (item.value, item.version, item.key, item.attempt) == ("left", 4, "episode 7", 1)
    assert item.via == {"auto": "shm", "redis": "redis"}[via]
    stats = server.stats()
    assert [stats[name] for name in ("produced", "consumed", "batches", "servers")] == [1] * 4


def test_a_reply_without_a_key_is_no_filler(service):
    with serving(service()):
        item = service().call(1, timeout=PATIENCE)
    assert (item.key, item.is_filler) == (None, False)


def test_a_servers_wait_for_calls_is_counted(service):
    server = service()
    with pytest.raises(rt.Timeout):
        next(server.batches(1, timeout=0.3))
    stats = server.stats()
    assert stats["reader_wait_seconds"] > 0.1 and stats["produced"] == 0


def test_requests_are_stacked_and_each_caller_gets_its_row(service, background):
    server, client = announce(service()), service()
    values = [{"obs": np.full(2, n), "state": (torch.full((3,), n), "text")} for n in range(5)]
    replies = [background(client.call, value, timeout=PATIENCE) for value in values]
    waiting(server, 5)
    batches = server.batches(3, timeout=PATIENCE)
    for size in 3, 2:
        stacked = (requests := next(batches)).stack()
        assert stacked["obs"].shape == (size, 2)
        with pytest.raises(ValueError, match=rf"\['short'\] has 1 rows, and must have {size}"):
            requests.reply_stacked({"short": np.ones(1)})
        with pytest.raises(ValueError, match="1 replies"):
            requests.reply([None])
        with pytest.raises(rt.CodecError, match="reply 1"):
            requests.reply([None, object(), None][:size])
        requests.reply_stacked({"action": stacked["obs"].sum(1), "state": stacked["state"]})
    for number, reply in enumerate(replies):
        value = reply.result(PATIENCE).value
        assert value["action"] == 2 * number
        assert (value["state"][0].tolist(), value["state"][1]) == ([number] * 3, "text")


def test_replies_may_come_one_by_one_in_any_order(service, background):
    server, client = announce(service()), service()
    replies = [background(client.call, number, timeout=PATIENCE) for number in range(4)]
    requests = next(server.batches(4, linger=PATIENCE))
    for request in sorted(requests, key=lambda request: -request.value):
        assert not replies[request.value].done()
        request.reply(-request.value)
        assert replies[request.value].result(PATIENCE).value == -request.value


def test_lingering_ends_without_a_full_batch(service, background):
    reply = background(service().call, 1, timeout=PATIENCE)
    server = service()
    next(server.batches(4, linger=0.05, timeout=PATIENCE)).reply([2])
    assert reply.result(PATIENCE).value == 2


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("size", [49_000, 49_200, 5 * 10**6])
def test_large_values_go_both_ways_and_leave_nothing(service, server, run_name, shm, size, copy):
    client, sent = service(), np.random.default_rng(0).integers(0, 255, size, np.uint8)
    with serving(service(), lambda value: value[::-1], copy=copy) as seen:
        for _ in range(6):
            seen.clear()
            assert np.array_equal(client.call(sent, timeout=PATIENCE, copy=copy).value, sent[::-1])
        assert sum(each.stat().st_blocks * 512 for each in shm.iterdir()) < 5 * size + 2**20
    client.close()
    eventually(lambda: not server.client.keys(f"*{run_name}*:re[qp]*"))
    assert [each.name for each in shm.iterdir() if not each.name.endswith("lock")] == []


def test_large_values_go_through_the_socket_when_shared_memory_is_full(join, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("rl_transport._payload.segment.reserve", refuse)
    sent = np.arange(10**6)
    with serving(rt.Service(join(), "echo")):
        assert np.array_equal(rt.Service(join(), "echo").call(sent, timeout=PATIENCE).value, sent)


def test_compressed_calls_take_less_of_the_network(start_redis, join):
    server = start_redis()
    client, host = (rt.Service(join(server.url), "echo", via="redis", compress=True) for _ in "ab")
    with serving(host):
        assert not client.call(np.zeros(10**6), timeout=PATIENCE).value.any()
    assert server.client.info("stats")["total_net_input_bytes"] < 10**6


def test_servers_share_the_load_and_a_key_stays_with_its_server(service):
    first, second, third, clients = service(), service(), service(), [service(), service()]

    def owners():
        found = [
            [each.call(0, key=key, timeout=PATIENCE).value for key in keys] for each in clients
        ]
        assert found[0] == found[1]
        return found[0]

    keys = [*range(10), *map(str, range(10)), b"", "", np.int64(3), -(2**63)]
    with serving(first, lambda _: "first"):
        with serving(second, lambda _: "second"):
            eventually(lambda: first.stats()["servers"] == 2)
            before = owners()
            assert 10 <= before.count("first") <= 14 and before[3] == before[-2]
            served = collections.Counter(clients[0].call(0).value for _ in range(40))
            assert served == {"first": 20, "second": 20}
            with serving(third, lambda _: "third"):
                eventually(lambda: clients[0].call(0).value == "third")
                assert owners() == before
        assert set(owners()) == {"first"}


def test_one_handle_can_serve_and_call(service):
    both = service()
    with serving(both, lambda value: value + 1):
        assert both.call(1, timeout=PATIENCE).value == 2


def test_many_threads_each_get_their_own_replies(service, background):
    client = service()

    def call(thread):
        return [client.call((thread, n), timeout=PATIENCE).value for n in range(200)]

    with serving(service()):
        for thread, found in enumerate([background(call, thread) for thread in range(6)]):
            assert found.result(PATIENCE) == [(thread, n) for n in range(200)]


def test_awaited_calls_and_an_awaited_server(join, via):
    async def serve(server):
        async for requests in server.batches(100):
            async with requests:
                await requests[0].reply(-requests[0].value, version=1)
                await requests.reply_stacked(-requests.stack(), version=1)

    async def main():
        client, server = [await aio.Service(join(), "echo", via=via) for _ in range(2)]
        task = asyncio.create_task(serve(server))
        replies = await asyncio.gather(*(client.call(n, timeout=PATIENCE) for n in range(1000)))
        assert [(each.value, each.version) for each in replies] == [(-n, 1) for n in range(1000)]
        await server.close()
        await task

    asyncio.run(main())


@pytest.mark.parametrize("limit", ["MOST_CALLS", "MOST_BYTES"])
def test_too_many_waiting_requests_hold_callers_back(service, background, monkeypatch, limit):
    monkeypatch.setattr(caller, limit, {"MOST_CALLS": 4, "MOST_BYTES": 4500}[limit])
    server, client = announce(service()), service()
    replies = [background(client.call, bytes([n]) * 1000, timeout=PATIENCE) for n in range(20)]
    waiting(server, 4)
    with pytest.raises(rt.Timeout, match="has not been sent"):
        client.call(bytes(1000), timeout=0.1)
    for requests in server.batches(100, timeout=PATIENCE):
        assert len(requests) <= 4
        requests.reply(requests.values)
        if server.stats()["consumed"] == 20:
            break
    assert [reply.result(PATIENCE).value[0] for reply in replies] == list(range(20))


def test_waiting_ends_do_not_spin(service, background):
    idle, slow, client = rt.Service(service()._client.run, "idle"), announce(service()), service()
    reply = background(client.call, 1, timeout=PATIENCE)
    (request,) = next(slow.batches(1, timeout=PATIENCE))
    before, cpu = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw, time.process_time()
    with pytest.raises(rt.Timeout, match="no call"):
        next(idle.batches(1, timeout=1))
    assert time.process_time() - cpu < 0.25
    assert resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before < 500
    request.reply(2)
    assert reply.result(PATIENCE).value == 2


def test_bad_arguments_are_named(join):
    service = rt.Service(join(), "echo")
    with pytest.raises(TypeError, match="key"):
        service.call(1, key=1.5)
    with pytest.raises(ValueError, match="key"):
        service.call(1, key="x" * 5000)
    with pytest.raises(rt.CodecError):
        service.call(object())
    with pytest.raises(ValueError, match="size"):
        service.batches(0)
    with pytest.raises(ValueError, match="via"):
        rt.Service(join(), "echo", via="inline")
    service.close()
    with pytest.raises(ValueError, match="closed"):
        service.call(1)
