"""Connections that break around a call, which is then sent again."""

import random

import pytest

import rl_transport as rt
from rl_transport._objects.episodes.scripts import CLAIM, FETCH, FREE, STORE
from rl_transport._run.membership import Membership
from tests.payload.tools import chunk_keys, episode, numbers_in
from tests.proxy import AFTER, BEFORE, LATE, Proxy, calls
from tests.support import eventually

either_side = pytest.mark.parametrize("where", [BEFORE, AFTER])


@either_side
@pytest.mark.parametrize("confirm", [True, False])
@pytest.mark.parametrize("via", ["inline", "redis", "shm"])
def test_a_cut_store_is_stored_once(join, proxy, via, confirm, where):
    publisher = rt.RolloutPublisher(join(proxy.url), 0, 1, via=via)
    publisher.store(episode(0), confirm=confirm)
    publisher.flush()
    proxy.cut_once(where, calls(STORE))
    assert [publisher.store(episode(number), confirm=confirm) for number in (1, 2)] == [1, 2]
    publisher.flush()
    stats = publisher.stats()
    assert (proxy.cuts, stats["produced"], stats["items"], stats["dropped"]) == (1, 3, 3, 0)
    assert numbers_in(rt.TrainerFetcher(join()).fetch(range(3), timeout=20)) == [0, 1, 2]


@either_side
@pytest.mark.parametrize(
    "step",
    [calls(FETCH), lambda command: command[0] == b"MGET", calls(FREE)],
    ids=["records", "chunks", "ack"],
)
def test_a_cut_fetch_loses_nothing(join, proxy, step, where):
    publisher = rt.RolloutPublisher(join(), 0, 1, via="redis")
    for number in range(3):
        publisher.store(episode(number, 1_500_000))
    fetcher = rt.TrainerFetcher(join(proxy.url))
    proxy.cut_once(where, step)
    with fetcher.fetch(range(3), timeout=20) as batch:
        assert numbers_in(batch) == [0, 1, 2]
    stats = fetcher.stats()
    assert (proxy.cuts, stats["consumed"], stats["items"], stats["dropped"]) == (1, 3, 0, 0)


@either_side
def test_a_cut_claim_skips_no_number(join, proxy, where):
    publisher = rt.RolloutPublisher(join(proxy.url), 0, 1)
    rt.TrainerFetcher(join()).request([0, 1])
    proxy.cut_once(where, calls(CLAIM))
    assert next(publisher.requests(timeout=20)) == 0
    assert proxy.cuts == 1


def test_a_store_that_arrives_after_its_repeat_does_nothing(join, proxy):
    publisher = rt.RolloutPublisher(join(proxy.url), 0, 1)
    publisher.store(0)
    proxy.cut_once(LATE, calls(STORE))
    assert [publisher.store(number) for number in (1, 2)] == [1, 2]
    assert len(proxy.deliver_late()) == 1
    assert publisher.stats()["produced"] == 3


@pytest.mark.parametrize(("where", "stored"), [(BEFORE, 0), (AFTER, 1)])
def test_a_store_that_gave_up_is_whole_or_leaves_nothing(
    server, join, proxy, run_name, where, stored
):
    publisher = rt.RolloutPublisher(join(proxy.url, reconnect_timeout=0.2), 0, 1, via="redis")
    proxy.rule = lambda command: where if calls(STORE)(command) else None
    with pytest.raises(rt.Unavailable):
        publisher.store(episode(0))
    proxy.rule = lambda command: None
    eventually(lambda: len(chunk_keys(server, run_name)) == stored)
    assert publisher.store(episode(stored)) == stored
    numbers = list(range(stored + 1))
    assert numbers_in(rt.TrainerFetcher(join()).fetch(numbers, timeout=20)) == numbers


@pytest.mark.parametrize("via", ["inline", "redis", "shm"])
def test_concurrent_threads_lose_and_repeat_nothing(server, join, proxy, background, run_name, via):
    publisher = rt.RolloutPublisher(join(proxy.url), 0, 1, via=via)
    dice = random.Random(0)
    proxy.rule = lambda command: (
        dice.choice([BEFORE, AFTER])
        if command[0] in (b"EVALSHA", b"SET") and dice.random() < 0.04
        else None
    )

    def store(first):
        return {publisher.store(episode(n, 10_000)): n for n in range(first, first + 75)}

    stored = {}
    for thread in [background(store, first) for first in range(0, 600, 75)]:
        stored |= thread.result()
    assert proxy.cuts >= 10
    assert sorted(stored) == list(range(600))
    with rt.TrainerFetcher(join()).fetch(range(600), timeout=20) as batch:
        assert dict(zip(batch.keys, numbers_in(batch), strict=True)) == stored
    assert publisher.stats()["produced"] == 600
    assert chunk_keys(server, run_name) == []


def test_a_store_that_was_given_up_cannot_take_a_later_one_s_number(server, join, monkeypatch):
    monkeypatch.setattr(Membership, "_do_deferred_work", lambda _: None)  # as if it were held up
    fetcher = rt.TrainerFetcher(join())
    with Proxy(server.port) as proxy:
        publisher = rt.RolloutPublisher(join(proxy.url, reconnect_timeout=0), 0, 1)
        publisher.store("first")
        proxy.rule = lambda command: LATE if calls(STORE)(command) else None
        with pytest.raises(rt.Unavailable):
            publisher.store("given up")
        proxy.rule = lambda command: None
        publisher.store("second", confirm=False)
        publisher.flush()
        proxy.deliver_late()
        number = publisher.store("third", confirm=False)
        publisher.close()
    assert fetcher.fetch([number], timeout=20).values == ["third"]
    assert fetcher.stats()["dropped"] == 0
