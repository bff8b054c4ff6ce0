"""Members that die, and members that only seem to."""

import functools
import itertools
import os
import signal
import time

import pytest

import rl_transport as rt
from rl_transport._objects.episodes.scripts import STORE
from tests.payload.tools import (
    MB,
    bytes_used,
    chunk_keys,
    episode,
    files,
    number_in,
    numbers_in,
    segments,
    states,
    store_and_stay,
)
from tests.proxy import BEFORE, calls
from tests.support import cut_off, eventually


def store_when_told(pipe, url, name, via):
    with rt.connect(url, name, heartbeat_timeout=1) as run:
        publisher = rt.RolloutPublisher(run, 0, 1, via=via)
        pipe.send("open")
        while (number := pipe.recv()) is not None:
            pipe.send(publisher.store(episode(number, 5 * MB), number=number))


def at_commit(proxy, strike):
    """Strike a writer between staging its next payload and committing it."""

    def is_commit(command):
        if found := calls(STORE)(command) and any(b":5000064:" in word for word in command):
            strike()
        return found

    proxy.cut_once(BEFORE, is_commit)


@pytest.mark.parametrize("via", ["redis", "shm"])
def test_a_writer_taken_for_dead_stages_its_swept_bytes_again(
    server, join, proxy, spawn, run_name, shm, via
):
    run = join(heartbeat_timeout=5)
    fetcher = rt.TrainerFetcher(run)
    writer = spawn(store_when_told, proxy.url, run_name, via)
    writer.receive()
    at_commit(proxy, lambda: cut_off(server.url, writer.pid))
    writer.send(4)
    eventually(lambda: proxy.cuts and "dead" in states(run))
    eventually(lambda: not chunk_keys(server, run_name) and not segments(shm))

    writer.resume()
    assert writer.receive() == 4
    assert numbers_in(fetcher.fetch([4], timeout=20)) == [4]
    assert (fetcher.stats()["produced"], fetcher.stats()["dropped"]) == (1, 0)
    assert states(run).count("alive") == 2


def test_a_writer_killed_between_chunks_leaves_nothing(server, join, proxy, spawn, run_name):
    fetcher = rt.TrainerFetcher(join(heartbeat_timeout=5))
    writer = spawn(store_when_told, proxy.url, run_name, "redis")
    writer.receive()
    chunks = itertools.count()

    def is_fourth_chunk(command):
        if found := command[0] == b"SET" and next(chunks) == 3:
            eventually(lambda: len(chunk_keys(server, run_name)) == 3)
            os.kill(writer.pid, signal.SIGKILL)
        return found

    proxy.cut_once(BEFORE, is_fourth_chunk)
    writer.send(0)
    assert writer.join() == -signal.SIGKILL
    assert not fetcher.fetch([0], at_least=0)
    eventually(lambda: not chunk_keys(server, run_name))
    assert fetcher.stats()["produced"] == 0


def test_twenty_writers_killed_mid_write_leave_only_what_they_committed(
    server, join, proxy, spawn, run_name, shm
):
    bystander = join(run=f"{run_name}-other")
    rt.RolloutPublisher(bystander, 0, 1, via="shm").store(episode(99))
    others = files(shm)
    run = join(heartbeat_timeout=5)
    for number in range(20):
        writer = spawn(store_when_told, proxy.url, run_name, ["shm", "redis"][number % 2])
        writer.receive()
        if number < 4:
            writer.send(number)
            writer.receive()
        at_commit(proxy, functools.partial(os.kill, writer.pid, signal.SIGKILL))
        writer.send(100 + number)
        assert writer.join() == -signal.SIGKILL

    eventually(lambda: len(files(shm)) == 3 and len(chunk_keys(server, run_name)) == 10)
    with rt.TrainerFetcher(run).fetch(range(4), timeout=20) as batch:
        assert numbers_in(batch) == [0, 1, 2, 3]
    eventually(lambda: segments(shm) == others and not chunk_keys(server, run_name))
    assert numbers_in(rt.TrainerFetcher(bystander).fetch([0], timeout=20)) == [99]


def hold_a_view(pipe, url, name):
    run = rt.connect(url, name, heartbeat_timeout=1)
    with rt.TrainerFetcher(run).fetch([0], copy=False, timeout=20) as batch:
        (view,) = batch.values
    while True:
        pipe.send(number_in(view))
        pipe.recv()


def test_a_view_pins_its_slot_through_a_pause_and_until_a_kill(server, join, spawn, run_name, shm):
    run = join(heartbeat_timeout=5)
    publisher, fetcher = rt.RolloutPublisher(run, 0, 1, via="shm"), rt.TrainerFetcher(run)
    publisher.store(episode(-1, MB))
    reader = spawn(hold_a_view, server.url, run_name)
    assert reader.receive() == -1
    cut_off(server.url, reader.pid)
    eventually(lambda: "dead" in states(run))
    for number in range(20):
        fetcher.fetch([publisher.store(episode(number, MB))], timeout=20).ack()
    reader.resume()
    reader.send()
    assert reader.receive() == -1

    reader.kill()
    used = bytes_used(shm)
    assert used >= 2 * MB
    for number in range(used // MB):  # these fit only if the pinned slot is free again
        publisher.store(episode(number, MB))
    assert bytes_used(shm) == used


def test_a_new_publisher_displaces_the_old_one_at_once(server, join, spawn, run_name):
    old = spawn(store_and_stay, server.url, run_name, "shm", 2, 600.0)
    assert old.receive() == [0, 1]
    old.kill()
    second = rt.RolloutPublisher(join(), 0, 1, via="redis")
    assert second.store(episode(2), timeout=20) == 2
    third = rt.RolloutPublisher(join(), 0, 1)
    with pytest.raises(rt.LeaseLost, match="newer RolloutPublisher"):
        second.store(episode(-1))
    assert third.store(episode(3)) == 3
    with rt.TrainerFetcher(join()).fetch(range(4), timeout=20) as batch:
        assert numbers_in(batch) == [0, 1, 2, 3]
    assert chunk_keys(server, run_name) == []


def test_members_live_and_read_on_a_server_over_its_maxmemory(start_redis, join):
    server = start_redis()
    writer = join(server.url, heartbeat_timeout=2)
    publisher = rt.RolloutPublisher(writer, 0, 1, via="redis")
    publisher.store(episode(0))
    rt.Weights(writer).publish(episode(1))
    server.client.config_set("maxmemory", 1)
    server.client.script_flush()

    reader = join(server.url, heartbeat_timeout=2)
    with pytest.raises(rt.Full):
        publisher.store("small")
    time.sleep(2.5)  # longer than anybody may be silent
    assert states(reader) == ["alive", "alive"]
    assert number_in(rt.Weights(reader).latest(timeout=20).value) == 1
    with rt.TrainerFetcher(reader).fetch([0], timeout=20) as batch:
        assert numbers_in(batch) == [0]
    assert publisher.stats()["consumed"] == 1
    writer.close()
    assert sorted(states(reader)) == ["alive", "closed"]
