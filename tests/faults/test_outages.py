"""A server that stops, and comes back with all, some or none of its data."""

import os
import signal
import time

import pytest

import rl_transport as rt
from tests.payload.tools import episode, numbers_in, states
from tests.support import eventually

DURABLE = ("--appendonly", "yes", "--appendfsync", "always")


@pytest.mark.parametrize("outage", ["paused", "restarted"])
def test_an_outage_makes_nobody_look_dead(start_redis, join, outage):
    server = start_redis(*DURABLE)
    runs = [join(server.url, heartbeat_timeout=2) for _ in range(3)]
    if outage == "paused":
        os.kill(server.process.pid, signal.SIGSTOP)
        time.sleep(3)
        os.kill(server.process.pid, signal.SIGCONT)
    else:
        server.kill()
        time.sleep(3)
        server.start()
    newcomer = join(server.url)
    eventually(lambda: all(member["silent_for"] < 1 for member in newcomer.status()["members"]))
    assert states(runs[0]) == ["alive"] * 4


def test_waiting_calls_and_every_carrier_survive_a_restart(start_redis, join, background):
    server = start_redis(*DURABLE)
    run = join(server.url)
    vias = ["inline", "redis", "shm"]
    publishers = [rt.RolloutPublisher(run, n, 3, via=via) for n, via in enumerate(vias)]
    for number, publisher in enumerate(publishers):
        publisher.store(episode(number))
    fetch = background(rt.TrainerFetcher(join(server.url)).fetch, range(6), timeout=60)
    eventually(lambda: publishers[0].wanted() == [3])
    server.kill()
    stores = [background(p.store, episode(3 + n)) for n, p in enumerate(publishers)]
    server.start()
    assert [store.result() for store in stores] == [3, 4, 5]
    assert numbers_in(fetch.result()) == list(range(6))


def test_calls_give_up_after_reconnect_timeout_and_work_again_later(start_redis, join):
    server = start_redis(*DURABLE)
    run = join(server.url, reconnect_timeout=0.3)
    publisher, fetcher = rt.RolloutPublisher(run, 0, 1), rt.TrainerFetcher(run)
    publisher.store(0, confirm=False)
    publisher.flush()
    server.kill()
    with pytest.raises(rt.Unavailable, match=f"cannot reach Redis at {server.url}") as failure:
        publisher.store(1, number=1, confirm=False)
        publisher.flush()
    assert list(failure.value.unconfirmed) == [1]
    for call in (run.status, fetcher.stats, lambda: fetcher.fetch([0])):
        with pytest.raises(rt.Unavailable):
            call()
    server.start()
    assert publisher.store(1) == 1
    assert fetcher.fetch([0, 1], timeout=20).values == [0, 1]


def test_a_timeout_holds_while_the_server_is_away(start_redis, join):
    server = start_redis()
    fetcher = rt.TrainerFetcher(join(server.url, reconnect_timeout=3600))
    server.kill()
    with pytest.raises(rt.Timeout, match="cannot reach Redis"):
        fetcher.fetch([0], timeout=0.2)
    server.start()


def test_a_server_that_comes_back_empty_is_reported(start_redis, join):
    server = start_redis()
    publisher = rt.RolloutPublisher(join(server.url), 0, 1)
    publisher.store(episode(0))
    server.kill()
    server.start()
    with pytest.raises(rt.Unavailable, match="came back empty"):
        publisher.store(episode(1))
    eventually(lambda: server.client.keys() == [])


@pytest.mark.parametrize("first_call", ["put", "stats", "another open"])
@pytest.mark.parametrize("name", ["old", "new"])
def test_a_handle_whose_opening_the_server_has_lost_carries_on(start_redis, join, name, first_call):
    server = start_redis()
    run = join(server.url)
    earlier = rt.Queue(run, "old")
    server.client.save()
    queue = rt.Queue(run, name)
    server.kill()
    server.start()
    if first_call == "stats":
        assert queue.stats()["produced"] == 0
    elif first_call == "another open":
        rt.Queue(run, "other").put(0)
    queue.put(1)
    assert queue.get(1).values == [1]
    assert earlier.stats()["items"] == (name == "old")


def test_a_server_that_comes_back_from_an_older_snapshot_is_reported(start_redis, join):
    server = start_redis()
    publisher = rt.RolloutPublisher(join(server.url), 0, 1)
    publisher.store(0)
    server.client.save()
    publisher.store(1)
    server.kill()
    server.start()
    with pytest.raises(rt.Unavailable, match="lost writes"):
        publisher.store(2)
    assert publisher.store(1) == 1
