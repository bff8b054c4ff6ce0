"""Eviction during reads, killed processes, cut connections and restarts."""

import threading
import time

import pytest

import rl_transport as rt
from rl_transport._objects.replay.scripts import ADD, PRIORITIZE, SAMPLE, UNPIN
from rl_transport._payload.reader import Reader
from tests.faults.conftest import proxy
from tests.payload.tools import chunk_keys, episode, number_in, numbers_in
from tests.proxy import AFTER, BEFORE, LATE, calls
from tests.replay.support import (
    add_until_held_up,
    assert_accounted,
    assert_draws_follow,
    priorities_of,
)
from tests.support import eventually

__all__ = ["proxy"]

each_carrier = pytest.mark.parametrize("via", ["inline", "redis", "shm"])
either_side = pytest.mark.parametrize("where", [BEFORE, AFTER])


def between_draw_and_read(buffer, action):
    """Runs `action` once, when a sample has its records and has not touched their bytes."""

    def load(*arguments):
        del reader.load
        action()
        return Reader.load(reader, *arguments)

    reader = buffer._sampler._reader
    reader.load = load


@each_carrier
def test_an_item_evicted_after_its_draw_is_still_read(server, run_name, open_buffer, via):
    reader, writer = open_buffer(max_items=1), open_buffer(via=via)
    writer.add(episode(0))
    between_draw_and_read(reader, lambda: [writer.add(episode(n)) for n in range(1, 6)])
    sample = reader.sample(2, timeout=20)
    assert (numbers_in(sample), sample[0].via) == ([0, 0], via)
    eventually(lambda: len(chunk_keys(server, run_name)) == (via == "redis"))
    assert reader.stats()["dropped"] == reader.stats()["dropped_overflow"] == 5


@pytest.mark.parametrize("via", ["redis", "shm"])
def test_a_clear_during_a_read_yields_no_other_items_bytes(open_buffer, via):
    reader, writer = open_buffer(), open_buffer(via=via)
    numbers = {writer.add(episode(0)): 0}

    def replace():
        writer.clear()
        numbers.update({writer.add(episode(n)): n for n in (1, 2, 3)})

    between_draw_and_read(reader, replace)
    sample = reader.sample(2, timeout=20)
    assert numbers_in(sample) == [numbers[key] for key in sample.keys]
    assert reader.stats()["dropped_lost"] == 0


def test_a_view_outlasts_the_eviction_of_its_item(open_buffer):
    reader, writer = open_buffer(max_items=1), open_buffer(via="shm")
    writer.add(episode(7))
    view = reader.sample(1, copy=False).values[0]
    for number in range(20):
        writer.add(episode(number))
    assert number_in(view) == 7


def add_for_ever(pipe, url, name, via):
    buffer = rt.ReplayBuffer(rt.connect(url, name), "replay", via=via)
    for number in range(10**9):
        buffer.add(episode(number), version=number)


@each_carrier
def test_sampling_races_with_eviction(server, run_name, open_buffer, spawn, via):
    buffer, seen = open_buffer(max_items=2), set()
    spawn(add_for_ever, server.url, run_name, via)
    while len(seen) < 150:
        sample = buffer.sample(3, timeout=60, copy=len(seen) % 2 == 0)
        versions = [item.version for item in sample]
        assert numbers_in(sample) == versions
        seen.update(versions)
    stats = buffer.stats()
    assert stats["dropped"] == stats["dropped_overflow"]


def stall_in_a_sample(pipe, url, name):
    buffer = rt.ReplayBuffer(rt.connect(url, name, heartbeat_timeout=1), "replay")
    between_draw_and_read(buffer, lambda: (pipe.send("drawn"), time.sleep(600)))
    buffer.sample(2)


def test_a_killed_sampler_pins_nothing_for_ever(server, run_name, join, spawn):
    buffer = rt.ReplayBuffer(join(heartbeat_timeout=1), "replay", max_items=1)
    buffer.add(episode(0))
    sampler = spawn(stall_in_a_sample, server.url, run_name)
    sampler.receive()
    buffer.add(episode(1))
    sampler.kill()
    eventually(lambda: numbers_in(buffer.sample(1)) and len(chunk_keys(server, run_name)) == 1)
    assert numbers_in(buffer.sample(1)) == [1]
    assert_accounted(buffer)


def test_an_item_that_a_failed_sample_gives_back_is_not_held_up_by_pacing(open_buffer):
    def interrupt():
        raise KeyboardInterrupt

    buffer = open_buffer(max_uses=1, samples_per_insert=1, slack=4, via="redis")
    buffer.add_many([episode(number) for number in range(4)])
    for _ in range(3):
        between_draw_and_read(buffer, interrupt)
        with pytest.raises(KeyboardInterrupt):
            buffer.sample(4, timeout=5)
    assert sorted(numbers_in(buffer.sample(4, timeout=5))) == [0, 1, 2, 3]


def test_a_sample_says_when_its_writers_have_failed(open_buffer):
    buffer = open_buffer(min_items=2)
    with pytest.raises(ZeroDivisionError), open_buffer() as writer:
        writer.add(0)
        writer.add(1 / 0)
    with pytest.raises(rt.WorkerFailed, match="ZeroDivisionError"):
        buffer.sample(1, timeout=20)


def test_a_lost_item_is_replaced_by_a_different_one(server, run_name, open_buffer):
    buffer = open_buffer(sampler="newest")
    buffer.add_many([episode(0, 800), episode(1, 800), episode(2), episode(3, 800)])
    server.client.delete(*chunk_keys(server, run_name))
    assert numbers_in(buffer.sample(3, timeout=20)) == [3, 1, 0]
    assert buffer.stats()["dropped_lost"] == 1
    assert_accounted(buffer)


@either_side
@each_carrier
def test_a_cut_add_is_stored_once(proxy, open_buffer, via, where):
    buffer = open_buffer(proxy.url, via=via, sampler="newest")
    first = buffer.add(episode(0))
    proxy.cut_once(where, calls(ADD))
    keys = buffer.add_many([episode(1), episode(2)])
    sample = buffer.sample(3, timeout=20)
    assert (numbers_in(sample), sample.keys[::-1]) == ([2, 1, 0], [first, *keys])
    assert (proxy.cuts, buffer.stats()["produced"]) == (1, 3)


@either_side
@pytest.mark.parametrize("via", ["inline", "redis"])
@pytest.mark.parametrize("script", [SAMPLE, UNPIN], ids=["draw", "unpin"])
def test_a_cut_sample_uses_its_items_once(server, run_name, proxy, open_buffer, script, via, where):
    buffer = open_buffer(proxy.url, max_uses=1, via=via)
    buffer.add_many([episode(number) for number in range(4)])
    proxy.cut_once(where, calls(script))
    drawn = [number for _ in range(2) for number in numbers_in(buffer.sample(2, timeout=20))]
    assert (proxy.cuts, sorted(drawn), buffer.stats()["sampled"]) == (1, [0, 1, 2, 3], 4)
    eventually(lambda: not chunk_keys(server, run_name))


def test_an_update_that_arrives_late_does_not_undo_a_newer_one(proxy, open_buffer):
    buffer = open_buffer(proxy.url, sampler="prioritized")
    key = buffer.add("a")
    buffer.set_priorities([key], [2])
    proxy.cut_once(LATE, calls(PRIORITIZE))
    buffer.set_priorities([key], [3])
    buffer.set_priorities([key], [4])
    assert len(proxy.deliver_late()) == 1
    assert priorities_of(buffer) == {key: 4}


def test_items_priorities_and_pace_survive_a_restart(start_redis, open_buffer, background):
    server = start_redis("--appendonly", "yes", "--appendfsync", "always")
    buffer = open_buffer(
        server.url, sampler="prioritized", max_items=6, samples_per_insert=1000, slack=8000, seed=0
    )
    keys = [
        open_buffer(server.url, via=via).add(episode(number, 9000), priority=1)
        for number, via in enumerate(["inline", "redis", "shm"] * 3)
    ]
    weights = dict(zip(keys[3:], range(1, 7), strict=True))
    buffer.set_priorities(weights.keys(), weights.values())
    server.kill()
    started = threading.Event()
    sample = background(lambda: (started.set(), buffer.sample(1000, timeout=60))[1])
    started.wait()
    server.start()
    assert numbers_in(sample.result()) == [keys.index(key) for key in sample.result().keys]
    assert_draws_follow(buffer, weights, 2000)
    assert add_until_held_up(buffer) == 3


def test_a_server_that_is_full_refuses_adds_and_serves_samples(start_redis, open_buffer):
    server = start_redis()
    buffer = open_buffer(server.url, sampler="prioritized")
    key = buffer.add(episode(5))
    server.client.config_set("maxmemory", 1)
    with pytest.raises(rt.Full):
        buffer.add(0, timeout=20)
    assert numbers_in(buffer.sample(1, timeout=20)) == [5]
    assert buffer.set_priorities([key], [3]) == 1
