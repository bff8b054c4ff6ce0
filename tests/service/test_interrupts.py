"""An interrupt at the worst moments, which one that comes by a timer seldom meets."""

import asyncio
import socket
import threading

import numpy as np
import pytest

import rl_transport as rt
from rl_transport import aio
from rl_transport._base.operations import operation
from rl_transport._channel.caller import Caller
from rl_transport._channel.links import SocketLink
from rl_transport._payload.arena import Arena
from tests.service.support import PATIENCE, announce, serving
from tests.service.test_calls import waiting
from tests.support import eventually


@pytest.fixture
def interrupt_once(monkeypatch):
    """The method's next call ends as if by Ctrl-C, before it has done anything."""

    def arm(owner, name):
        intact = getattr(owner, name)

        def interrupted(*_):
            monkeypatch.setattr(owner, name, intact)
            raise KeyboardInterrupt

        monkeypatch.setattr(owner, name, interrupted)

    return arm


def test_no_interrupt_can_lose_a_caller_that_is_being_accepted(join, background, monkeypatch):
    def accept(listening, intact=socket.socket.accept):
        accepted = intact(listening)
        if threading.current_thread() is threading.main_thread():  # where handlers run
            raise KeyboardInterrupt
        return accepted

    server, client = announce(rt.Service(join(), "echo")), rt.Service(join(), "echo")
    monkeypatch.setattr(socket.socket, "accept", accept)
    reply = background(client.call, 1, timeout=PATIENCE)
    next(server.batches(1, timeout=PATIENCE)).reply([2])
    assert reply.result(PATIENCE).value == 2


@pytest.mark.parametrize("moment", [(SocketLink, "close"), (Caller, "_on_closed")])
def test_a_caller_that_is_interrupted_as_its_server_goes_leaves_it(join, interrupt_once, moment):
    server, client = rt.Service(join(), "echo"), rt.Service(join(), "echo")
    with serving(server):
        client.call(0, timeout=PATIENCE)
        (end,) = client._ends._ends.values()
        (link,) = end.links.values()
        link.end()
        interrupt_once(*moment)
        with pytest.raises(KeyboardInterrupt):
            client.call(1, timeout=PATIENCE)
        assert client.call(2, timeout=PATIENCE).value == 2


def test_a_caller_that_is_interrupted_as_it_drops_its_inbox_reads_on(join, interrupt_once):
    server, client = (rt.Service(join(), "echo", via="redis") for _ in range(2))
    with serving(server):
        client.call(0, timeout=PATIENCE)
        (end,) = client._ends._ends.values()
        inbox = end._inbox
        interrupt_once(end.pump, "unwatch")
        with pytest.raises(KeyboardInterrupt):
            operation(end._drop_inbox)(inbox)
        assert inbox.connection.fileno() == -1
        assert client.call(1, timeout=PATIENCE).value == 1


def test_a_caller_that_is_interrupted_as_it_frees_its_slot_frees_it(join, interrupt_once):
    server, client = rt.Service(join(), "echo"), rt.Service(join(), "echo")
    with serving(server, answer=len):
        client.call("first", timeout=PATIENCE)
        (end,) = client._ends._ends.values()
        interrupt_once(end._arena, "give_back")
        with pytest.raises(KeyboardInterrupt):
            client.call(np.ones(10**5), timeout=PATIENCE)
        assert not end._arena.held


def test_a_reply_that_is_given_again_leaves_no_slot(join, background, interrupt_once, shm):
    server, large = rt.Service(join(), "echo"), np.ones(10**5)
    reply = background(rt.Service(join(), "echo").call, 1, timeout=PATIENCE)
    (request,) = next(server.batches(1, timeout=PATIENCE))
    interrupt_once(Arena, "write")
    with pytest.raises(KeyboardInterrupt):
        request.reply(large)
    request.reply(large)
    assert reply.result(PATIENCE).value.all()
    server.close()
    assert sum(each.stat().st_size for each in shm.iterdir()) < large.nbytes


def test_a_cancelled_server_stops_lingering(join, background):
    server = announce(rt.Service(join(), "echo"))
    reply = background(rt.Service(join(), "echo").call, 1, timeout=PATIENCE)
    waiting(server, 1)
    (end,) = server._ends._ends.values()

    async def main():
        lingering = asyncio.ensure_future(anext(aio.wrap(server).batches(2, linger=600)))
        await asyncio.to_thread(eventually, lambda: end.pump.sleepers)
        lingering.cancel()
        await asyncio.wait([lingering])

    asyncio.run(main())
    eventually(lambda: not end.pump.sleepers)
    next(server.batches(1, timeout=PATIENCE)).reply([2], version=-1)
    assert (reply.result(PATIENCE).value, reply.result().version) == (2, -1)
