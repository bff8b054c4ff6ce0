"""Limits, eviction, the end, and bookkeeping that levels off."""

import functools
import random

import pytest

import rl_transport as rt
from rl_transport._objects.replay.scripts import REPLAY
from tests.payload.tools import chunk_keys, episode
from tests.replay.support import assert_accounted, entries, stored
from tests.support import eventually


@pytest.mark.core
@pytest.mark.parametrize("sampler", ["uniform", "prioritized", "newest", "least_used", "highest"])
@pytest.mark.parametrize(("evict", "left"), [("oldest", "cde"), ("lowest", "acd")])
def test_eviction_is_chosen_apart_from_sampling(open_buffer, sampler, evict, left):
    buffer = open_buffer(sampler=sampler, evict=evict, max_items=3, max_uses=1)
    keys = buffer.add_many(list("abc"), priorities=[0, 2, 2])
    buffer.set_priorities(keys[:1], [9])
    buffer.add("d", priority=3)
    buffer.add("e", priority=1)
    assert buffer.stats()["dropped_overflow"] == 2
    assert sorted(buffer.sample(3).values) == list(left)


@pytest.mark.core
def test_max_bytes_evicts_as_many_as_it_takes(open_buffer):
    buffer = open_buffer(max_bytes="100kB")
    buffer.add_many([bytes(20_000)] * 4)
    buffer.add(bytes(70_000))
    assert list(map(len, stored(buffer))) == [20_000, 70_000]
    assert 90_000 < buffer.stats()["bytes"] <= 100_000
    with pytest.raises(rt.Full, match="can ever hold") as caught:
        buffer.add_many([b"fits", bytes(100_001), b"comes after"])
    assert list(caught.value.unconfirmed) == [1, 2]
    assert list(map(len, stored(buffer))) == [20_000, 70_000, 4]
    assert_accounted(buffer)


def test_max_bytes_may_be_no_limit(open_buffer):
    buffer = open_buffer(max_bytes="50kB")
    buffer.configure(max_bytes=None)
    buffer.add_many([bytes(20_000)] * 5)
    assert buffer.stats()["items"] == 5


@pytest.mark.parametrize(
    ("named", "warnings"),
    [({"max_items": 100}, 1), ({"max_items": 100, "max_bytes": 50_000}, 0), ({}, 0)],
)
def test_one_warning_when_the_default_max_bytes_evicts_below_max_items(
    open_buffer, monkeypatch, caplog, named, warnings
):
    small = REPLAY.settings["max_bytes"]._replace(default=50_000)
    monkeypatch.setitem(REPLAY.settings, "max_bytes", small)
    buffer = open_buffer(**named)
    for _ in range(6):
        buffer.add(bytes(20_000))
    assert buffer.stats()["items"] == 2
    assert caplog.text.count("default max_bytes") == warnings


def test_min_items_that_max_bytes_keeps_out_of_reach_raises_full(open_buffer):
    buffer = open_buffer(min_items=10, max_bytes="50kB")
    for size in (20_000, 20_000, 20_000, 10):
        buffer.add(bytes(size))
    with pytest.raises(rt.Full, match="10"):
        buffer.sample(1, timeout=20)


def test_a_lowered_limit_holds_from_the_next_add(open_buffer):
    buffer = open_buffer()
    buffer.add_many(range(10))
    buffer.configure(max_items=2)
    buffer.add(10)
    assert stored(buffer) == [9, 10]


@pytest.mark.parametrize("setting", [{"sampler": "newest"}, {"evict": "lowest"}, {"exponent": 2}])
def test_what_shapes_the_data_is_fixed_by_the_first_add(open_buffer, setting):
    buffer = open_buffer()
    buffer.add(0)
    with pytest.raises(rt.ConfigMismatch):
        buffer.configure(**setting)
    with pytest.raises(rt.ConfigMismatch):
        open_buffer(**setting)


@pytest.mark.core
def test_keys_name_their_values_whatever_the_way_in(open_buffer):
    buffer = open_buffer()
    assert buffer.add_many([]) == []
    assert buffer.add(-1, confirm=False) is None
    keys = buffer.add_many(range(1500))
    found = {item.key: item.value for page in buffer.scan(700) for item in page}
    assert list(found.values()) == list(range(-1, 1500))
    assert [found[key] for key in keys] == list(range(1500))
    assert buffer.stats()["sampled"] == 0


@pytest.mark.core
def test_finish_stops_the_actors_and_leaves_the_items(open_buffer):
    trainer, actor = open_buffer(), open_buffer()
    actor.add("kept")
    trainer.finish()
    for add in (lambda: actor.add(1), lambda: actor.add_many([1])):
        with pytest.raises(rt.Finished):
            add()
    actor.add(1, confirm=False)
    with pytest.raises(rt.Finished):
        actor.flush()
    assert trainer.sample(2).values == ["kept"] * 2


@pytest.mark.core
def test_finish_ends_a_waiting_sample(open_buffer, asleep):
    sample = asleep(functools.partial(open_buffer().sample, 1))
    open_buffer().finish()
    assert isinstance(sample.exception(20), rt.Finished)


@pytest.mark.core
def test_clear_empties_reopens_and_reuses_no_key(open_buffer):
    buffer = open_buffer(sampler="prioritized", samples_per_insert=1, slack=2, cooldown=600)
    old = buffer.add_many(range(3), priorities=[5, 6, 7], version=1)
    buffer.sample(1)
    buffer.finish()
    buffer.clear()
    new = buffer.add_many(list("abc"), timeout=0)
    assert not set(old) & set(new)
    assert buffer.set_priorities(old, [1, 1, 1]) == 0
    assert sorted(buffer.sample(3, min_version=2, timeout=0).values) == list("abc")
    assert buffer.stats()["dropped_discarded"] == 3
    assert_accounted(buffer)


@pytest.mark.parametrize(
    "settings",
    [
        {"sampler": "prioritized", "evict": "lowest", "decay": 0.5, "max_uses": 2},
        {"sampler": "least_used", "cooldown": 0},
    ],
    ids=["prioritized", "least_used"],
)
def test_nothing_grows_in_a_long_run(server, run_name, open_buffer, settings):
    buffer, dice = open_buffer(max_items=20, **settings), random.Random(0)

    def churn(versions):
        for version in versions:
            buffer.add_many([episode(0, 9000), *range(9)], version=version)
            sample = buffer.sample(5, min_version=version - 1, timeout=20)
            buffer.set_priorities(sample.keys, [10 ** dice.uniform(-20, 20) for _ in sample])
        return entries(server, run_name)

    early = churn(range(20))
    assert churn(range(20, 170)) < early + 75  # a leak of one entry a round would be 150
    assert_accounted(buffer)
    buffer.clear()
    eventually(lambda: not chunk_keys(server, run_name))
    assert entries(server, run_name) < early - 40


def test_the_servers_work_does_not_depend_on_the_size(start_redis, join):
    server = start_redis()

    def commands(size):
        buffer = rt.ReplayBuffer(
            join(server.url), f"of-{size}", sampler="prioritized", max_items=size, seed=0
        )
        buffer.add_many(range(size), priorities=[1 + n % 7 for n in range(size)])
        server.client.config_resetstat()
        for _ in range(30):
            buffer.add(0)
            buffer.set_priorities(buffer.sample(4).keys, [1, 3, 5, 7])
        return server.client.info("stats")["total_commands_processed"]

    assert commands(10_000) < 1.25 * commands(200)
