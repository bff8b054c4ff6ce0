"""Every living caller gets its own reply or a clear error, and nothing is left behind."""

import asyncio
import contextlib
import gc
import os
import random
import signal
import socket
import stat
import threading

import numpy as np
import pytest

import rl_transport as rt
from rl_transport import aio
from tests.proxy import AFTER, BEFORE, Proxy
from tests.service.support import PATIENCE, announce, echo_with_pid, hold, serving
from tests.service.test_calls import waiting
from tests.signals import Interrupted, Interrupter
from tests.support import eventually

hosts = pytest.mark.parametrize("remote", [False, True], ids=["one host", "two hosts"])


def lists(server, run_name):
    return server.client.keys(f"*{run_name}*:re[qp]*")


def test_an_exception_fails_the_requests_that_are_unanswered(service, background):
    server, client = announce(service()), service()
    replies = [background(client.call, n, timeout=PATIENCE) for n in range(3)]
    with pytest.raises(ZeroDivisionError), next(server.batches(3, linger=PATIENCE)) as requests:
        by_value = {request.value: request for request in requests}
        by_value[0].reply("fine")
        by_value[1].fail(ValueError("no such tool\x1b[2J"))
        raise ZeroDivisionError("in the model")
    assert replies[0].result(PATIENCE).value == "fine"
    with pytest.raises(rt.WorkerFailed, match=r"no such tool[^\x1b]*$"):
        replies[1].result(PATIENCE)
    with pytest.raises(rt.WorkerFailed, match=r"(?s)Traceback.*ZeroDivisionError: in the model"):
        replies[2].result(PATIENCE)
    assert (server.stats()["failed"], server.stats()["consumed"]) == (2, 3)


def test_a_request_that_its_server_drops_or_cannot_read_fails(service, background):
    server, client = service(), service(allow_pickle=True)
    unreadable = background(client.call, threading.Thread, timeout=PATIENCE)
    dropped = background(client.call, "dropped", timeout=PATIENCE)
    assert next(server.batches(2, timeout=PATIENCE)).values == ["dropped"]
    with serving(server):
        with pytest.raises(rt.WorkerFailed, match="allow_pickle"):
            unreadable.result(PATIENCE)
        with pytest.raises(rt.WorkerFailed, match="without an answer"):
            dropped.result(PATIENCE)


@pytest.mark.parametrize("size", [1, 100_000])
def test_calls_that_have_timed_out_are_not_handed_out(service, server, run_name, shm, size):
    host, client = announce(service()), service()
    eventually(lambda: host.stats()["servers"])
    for _ in range(30):
        with pytest.raises(rt.Timeout, match=r"has not answered|nobody serves|not been sent"):
            client.call(np.zeros(size), timeout=0.01)
    eventually(lambda: sum(map(server.client.llen, lists(server, run_name))) <= 1)
    assert sum(each.stat().st_blocks * 512 for each in shm.iterdir()) < 2**21
    with serving(host) as seen:
        assert client.call("wanted", timeout=PATIENCE).value == "wanted"
    assert seen == ["wanted"]


def test_a_cancelled_call_is_not_handed_out(join, via):
    server = announce(rt.Service(join(), "echo", via=via))

    async def main():
        client = await aio.Service(join(), "echo", via=via)
        calls = [asyncio.create_task(client.call(number)) for number in range(6)]
        await asyncio.to_thread(waiting, server, 6)
        for call in calls[1:]:
            call.cancel()
        await asyncio.wait(calls[1:])
        await asyncio.to_thread(waiting, server, 1)
        (request,) = next(server.batches(6))
        request.reply("only")
        assert (await calls[0]).value == "only"

    asyncio.run(main())
    assert server.stats()["dropped_discarded"] == 5


def call_for_ever(pipe, url, name):
    rt.Service(rt.connect(url, name), "echo").call(np.zeros(100_000))


@hosts
def test_a_dead_callers_request_is_not_handed_out(join, spawn, server, run_name, shm, remote):
    host = announce(rt.Service(join(), "echo"))
    caller = spawn(call_for_ever, server.url, run_name, remote=remote)
    waiting(host, 1)
    caller.kill()
    if remote:  # nobody on its host is left to see it go, so a neighbour joins there
        (directory,) = shm.glob("remote-*")
        spawn(announce_and_wait, server.url, run_name, RL_TRANSPORT_SHM_DIR=str(directory))
    waiting(host, 0)
    with pytest.raises(rt.Timeout):
        next(host.batches(1, timeout=0))
    eventually(lambda: not lists(server, run_name))
    eventually(lambda: sum(each.stat().st_size for each in shm.glob("**/rlt-*")) < 10**5)


def announce_and_wait(pipe, url, name):
    with rt.connect(url, name):
        pipe.recv()


@pytest.mark.parametrize("key", [None, "episode"])
def test_a_dead_servers_request_goes_to_another(service, spawn, server, run_name, background, key):
    first, client = spawn(hold, server.url, run_name), service()
    reply = background(client.call, "again", key=key, timeout=PATIENCE)
    assert first.receive() == ["again"]
    with serving(service()):
        eventually(lambda: client.stats()["servers"] == 2)
        first.kill()
        assert (reply.result(PATIENCE).value, reply.result().attempt) == ("again", 2)
        eventually(lambda: client.stats()["servers"] == 1)
    client.close()
    eventually(lambda: not lists(server, run_name))


@hosts
def test_calls_leave_a_paused_server(join, spawn, server, run_name, remote):
    options = {"heartbeat_timeout": 1}
    servers = [spawn(echo_with_pid, server.url, run_name, options, remote=remote) for _ in range(2)]
    client = rt.Service(join(heartbeat_timeout=1), "echo")

    def pids():
        return {client.call(0, timeout=PATIENCE).value[1] for _ in range(6)}

    eventually(lambda: len(pids()) == 2)
    key = next(k for k in range(100) if client.call(0, key=k).value[1] == servers[0].pid)
    servers[0].pause()
    assert pids() == {servers[1].pid}
    with pytest.raises(rt.Timeout, match="no heartbeat"):
        client.call(0, key=key, timeout=0.1)
    servers[0].resume()
    assert client.call(0, key=key, timeout=PATIENCE).value[1] == servers[0].pid
    eventually(lambda: len(pids()) == 2)


def call_much(pipe, url, name):
    async def main():
        client = await aio.Service(rt.connect(url, name), "echo")
        replies = await asyncio.gather(*(client.call(number) for number in range(300)))
        pipe.send([int(reply.value[0]) for reply in replies])

    asyncio.run(main())


@hosts
def test_a_paused_caller_holds_up_nobody(join, spawn, server, run_name, remote):
    host = announce(rt.Service(join(), "echo"))
    paused = spawn(call_much, server.url, run_name, remote=remote)
    waiting(host, 300)
    paused.pause()
    with serving(host, lambda number: np.full(2000, number)):
        assert rt.Service(join(), "echo").call(7, timeout=PATIENCE).value[0] == 7
        paused.resume()
        assert paused.receive() == list(range(300))


def test_status_tells_of_a_request_that_an_idle_server_has_left_unanswered(
    service, join, background
):
    run, server = join(), service()
    reply = background(service().call, 1, timeout=PATIENCE)
    batches = server.batches(1)
    (request,) = next(batches)
    background(next, batches, None)
    eventually(lambda: "has yet to answer 1 request" in run.status()["diagnosis"])
    request.reply(2)
    assert reply.result(PATIENCE).value == 2
    server.close()


def test_nobody_waits_for_servers_that_have_all_failed(service, join):
    run = join()
    client = service()
    with pytest.raises(rt.Timeout, match="nobody serves"):
        client.call(1, timeout=0.2)
    eventually(lambda: "1 caller and no server" in run.status()["diagnosis"])
    with pytest.raises(MemoryError), announce(service()) as failing:
        eventually(lambda: failing.stats()["servers"])
        raise MemoryError("the model does not fit")
    with pytest.raises(rt.WorkerFailed, match="the model does not fit"):
        client.call(1, timeout=PATIENCE)
    with serving(service()):
        eventually(lambda: client.stats()["servers"])
        assert client.call(1, timeout=PATIENCE).value == 1


def test_a_request_that_kills_its_servers_is_given_up(join, spawn, server, run_name):
    servers = [spawn(echo_with_pid, server.url, run_name) for _ in range(6)]
    client = rt.Service(join(), "echo")
    eventually(lambda: client.stats()["servers"] == 6)
    with pytest.raises(rt.WorkerFailed, match="5 servers"):
        client.call("die", timeout=PATIENCE)
    survivor = client.call(0, timeout=PATIENCE).value[1]
    eventually(lambda: [each.pid for each in servers if each.process.is_alive()] == [survivor])


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_server_may_close_right_after_its_reply(service, background, size):
    for _ in range(3):
        reply = background(service().call, 1, timeout=PATIENCE)
        with (server := service())._client.run:
            next(server.batches(1, timeout=PATIENCE)).reply([np.ones(size)])
        assert reply.result(PATIENCE).value.sum() == size


@pytest.mark.parametrize("where", [BEFORE, AFTER])
@pytest.mark.parametrize("command", [b"RPUSH", b"BLMPOP"])
@pytest.mark.parametrize("end", ["caller", "server"])
def test_a_cut_connection_loses_no_call(server, join, end, command, where):
    with Proxy(server.port) as proxy:
        client, host = (
            rt.Service(join(proxy.url if name == end else None), "echo", via="redis")
            for name in ("caller", "server")
        )
        with serving(host):
            client.call(0, timeout=PATIENCE)
            proxy.cut_once(where, lambda words: words[0] == command)
            assert [client.call(n, timeout=PATIENCE).value for n in range(5)] == list(range(5))
            assert proxy.cuts == 1
        client.close()


def test_on_one_host_calls_go_on_while_redis_is_away(server, join):
    with Proxy(server.port) as proxy:
        client, host = (rt.Service(join(proxy.url), "echo") for _ in range(2))
        with serving(host):
            client.call(0, timeout=PATIENCE)
            proxy.go_down()
            assert [client.call(n, timeout=PATIENCE).value for n in range(50)] == list(range(50))
            proxy.come_up()
        client.close()


def test_a_full_redis_is_named(start_redis, join):
    server = start_redis()
    client, host = (rt.Service(join(server.url), "echo", via="redis") for _ in range(2))
    with serving(host):
        client.call(0, timeout=PATIENCE)
        server.client.config_set("maxmemory", 1)
        with pytest.raises(rt.Full, match="maxmemory"):
            client.call(1, timeout=PATIENCE)
        server.client.config_set("maxmemory", 0)
        assert client.call(2, timeout=PATIENCE).value == 2


def test_closing_or_deleting_ends_those_who_wait(service, background):
    server, clients = announce(service()), [service(), service()]
    replies = [background(client.call, 1) for client in clients]
    waiting(server, 2)
    clients[0].close()
    with pytest.raises(ValueError, match="closed"):
        replies[0].result(PATIENCE)
    service().delete()
    with pytest.raises(rt.Gone):
        replies[1].result(PATIENCE)
    with pytest.raises(rt.Gone):
        for _ in server.batches(1, timeout=PATIENCE):
            pass


def test_a_dropped_handle_stops_serving_and_leaves_no_thread(join):
    run = join()
    other, before = rt.Service(run, "echo"), set(threading.enumerate())
    server = announce(rt.Service(run, "echo"))
    eventually(lambda: other.stats()["servers"] == 1)
    del server
    eventually(lambda: (gc.collect(), other.stats()["servers"])[1] == 0)
    eventually(lambda: not [t for t in set(threading.enumerate()) - before if "channel" in t.name])


def fork_and_call(pipe, url, name):
    client = rt.Service(rt.connect(url, name), "echo")
    client.call("before")
    is_child = os.fork() == 0
    values = [(is_child, number) for number in range(200)]
    is_right = [client.call(value, timeout=PATIENCE).value for value in values] == values
    if is_child:
        client.close()
        os._exit(not is_right)
    pipe.send((is_right, os.wait()[1], client.call("after", timeout=PATIENCE).value))


@hosts
def test_a_forked_child_gets_its_own_replies(join, spawn, server, run_name, remote):
    with serving(rt.Service(join(), "echo")):
        child = spawn(fork_and_call, server.url, run_name, remote=remote)
        assert child.receive() == (True, 0, "after")


def serve_and_fork(pipe, url, name):
    held = next((service := rt.Service(rt.connect(url, name), "echo")).batches(1))
    if os.fork() == 0:
        held.reply(["from the child"])
        pipe.send(service.name)
        pipe.recv()
        os._exit(0)
    signal.pause()


def test_a_servers_child_neither_answers_nor_hides_its_death(
    join, spawn, server, run_name, background
):
    parent = spawn(serve_and_fork, server.url, run_name)
    reply = background(rt.Service(join(replacement_timeout=60), "echo").call, 1, timeout=PATIENCE)
    parent.receive()
    os.kill(parent.pid, signal.SIGKILL)
    with serving(rt.Service(join(), "echo")):
        assert reply.result(PATIENCE).value == 1
    parent.send()


def under_interrupts(pipe, url, name, role):
    interrupter, choose = Interrupter(), random.Random(0)
    signal.signal(signal.SIGALRM, interrupter.handle)
    service = rt.Service(rt.connect(url, name), "echo")

    def call(value):
        assert np.array_equal(service.call(value, timeout=PATIENCE).value, value)

    def serve(_):
        requests = interrupter.call(next, service.batches(4, timeout=PATIENCE))
        while True:
            try:
                return interrupter.call(requests.reply, requests.values)
            except Interrupted:
                pass

    signal.setitimer(signal.ITIMER_REAL, 0.0007, 0.0007)
    while interrupter.raised < 300:
        value = np.full(choose.choice([1, 1, 1, 10_000]), choose.random())
        with contextlib.suppress(Interrupted):
            interrupter.call(call, value) if role == "caller" else serve(value)
    signal.setitimer(signal.ITIMER_REAL, 0)
    pipe.send("done")
    if role == "caller":
        call(np.arange(10_000))
        pipe.send("still works")
    for requests in service.batches(4) if role == "server" else ():
        requests.reply(requests.values)
    pipe.recv()


@hosts
def test_an_interrupted_caller_never_gets_another_reply(join, spawn, server, run_name, remote):
    host = rt.Service(join(), "echo")
    with serving(host):
        child = spawn(under_interrupts, server.url, run_name, "caller", remote=remote)
        assert (child.receive(), child.receive()) == ("done", "still works")
        eventually(lambda: host.stats()["unanswered"] == 0)


@hosts
def test_an_interrupted_server_answers_every_call(join, spawn, server, run_name, remote):
    child = spawn(under_interrupts, server.url, run_name, "server", remote=remote)
    client, choose = rt.Service(join(), "echo"), random.Random(0)
    while not child.pipe.poll():
        value = np.full(choose.choice([1, 1, 10_000]), choose.random())
        assert np.array_equal(client.call(value, timeout=PATIENCE).value, value)
    assert child.receive() == "done"


def connect_as_another_user(pipe, path):
    os.setuid(65534)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as opened:
        pipe.send(opened.connect_ex(path))


def test_only_the_servers_user_can_reach_its_socket(join, spawn, shm):
    server = announce(rt.Service(join(), "echo"))
    (path,) = eventually(lambda: [each for each in shm.iterdir() if each.is_socket()])
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    if os.geteuid() == 0:
        shm.chmod(0o755)
        assert spawn(connect_as_another_user, str(path)).receive() == 13  # permission denied
    server.close()
    assert not path.exists()


def test_a_list_is_removed_when_the_last_to_push_to_it_has_died(join, spawn, server, run_name):
    """A server may answer a caller that has left, and die before it hears of that."""
    holder, client = spawn(hold, server.url, run_name), rt.Service(join(), "echo", via="redis")
    replies = client._client.channel(f"replies:{client._client.seat().id}")
    eventually(lambda: client.stats()["servers"])
    client.close()
    server.client.rpush(replies, b"a late reply")
    holder.kill()
    watcher = rt.Service(join(), "echo")
    eventually(lambda: not watcher.stats()["servers"] and not lists(server, run_name))
