"""A writer and a reader that really share no memory."""

import contextlib
import subprocess

import pytest

import rl_transport as rt
from tests.faults.objects import OBJECTS
from tests.payload.tools import MB, episode, number_in, segments
from tests.scale.hosts import ADDRESSES, Host, NoNamespaces
from tests.support import server_program

URL = f"redis://{ADDRESSES[0]}"
EVERY_OBJECT = len(OBJECTS)


@pytest.fixture
def hosts(tmp_path):
    with contextlib.ExitStack() as stack:
        try:
            first = stack.enter_context(contextlib.closing(Host()))
            second = stack.enter_context(contextlib.closing(Host(beside=first)))
            first.connect_to(second)
        except (NoNamespaces, FileNotFoundError) as error:
            pytest.skip(f"namespaces with a veth pair cannot be made here: {error}")
        options = ("--bind", ADDRESSES[0], "--protected-mode", "no", "--dir", tmp_path)
        server = first.start(server_program(), *options, "--save", "", stdout=subprocess.PIPE)
        assert any(b"Ready to accept" in line for line in server.stdout)
        yield first, second


def obey(pipe, via, heartbeat_timeout):
    """Opens every kind of object, and then writes or reads the number that it is sent."""
    with rt.connect(URL, heartbeat_timeout=heartbeat_timeout) as run:
        objects = [kind(run, via) for kind in OBJECTS]
        pipe.send("open")
        while True:
            match pipe.recv():
                case "write", number:
                    pipe.send([each.write(number, episode(number, 2 * MB)) for each in objects])
                case "read", number:
                    pipe.send([number_in(each.read(number)) for each in objects])
                case "count", counter:
                    pipe.send([each.handle.stats().get(counter, 0) for each in objects])


def member_on(host, via="auto", heartbeat_timeout=30.0):
    guest = host.spawn(obey, via, heartbeat_timeout)
    assert guest.receive() == "open"

    def order(*words):
        guest.send(words)
        return guest.receive()

    order.kill = guest.kill
    return order


def test_auto_leaves_shared_memory_once_a_reader_on_another_host_has_joined(hosts):
    here, there = hosts
    writer, neighbour = member_on(here), member_on(here)
    for number in (0, 1):  # a handle becomes a known reader with its first read
        writer("write", number)
        assert neighbour("read", number) == [number] * EVERY_OBJECT
    writer("write", 2)
    shared = writer("count", "via_shm")
    assert all(shared) and segments(here.shm)

    stranger = member_on(there)
    assert stranger("read", 2) == [2] * EVERY_OBJECT
    through_redis = writer("count", "via_redis")
    writer("write", 3)
    assert stranger("read", 3) == [3] * EVERY_OBJECT
    assert writer("count", "via_shm") == shared
    assert writer("count", "via_redis") == [count + 1 for count in through_redis]
    assert writer("count", "dropped_lost") == [0] * EVERY_OBJECT
    assert segments(there.shm) == []


def test_a_reader_that_was_there_first_is_served_through_redis(hosts):
    here, there = hosts
    reader, writer = member_on(here), member_on(there)
    for number in range(3):
        writer("write", number)
        assert reader("read", number) == [number] * EVERY_OBJECT
    assert reader("count", "via_redis") == [3] * EVERY_OBJECT
    assert segments(here.shm) == segments(there.shm) == []


def test_a_neighbour_hands_over_what_a_killed_writer_left_in_shared_memory(hosts):
    here, there = hosts
    writer, neighbour = member_on(here, "shm", 2.0), member_on(here)
    writer("write", 0)
    assert neighbour("count", "via_shm") == [1] * EVERY_OBJECT
    writer.kill()
    assert member_on(there)("read", 0) == [0] * EVERY_OBJECT
