"""How often an item is offered: caps, decay, cool-downs and versions."""

import functools
import time

import pytest

import rl_transport as rt
from tests.replay.support import assert_accounted, priorities_of, stored

SAMPLERS = ["uniform", "prioritized", "newest", "least_used", "highest"]


@pytest.mark.core
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_each_item_is_used_max_uses_times(open_buffer, sampler):
    buffer = open_buffer(sampler=sampler, max_uses=3, seed=0)
    buffer.add_many(range(6), priorities=range(6))
    buffer.finish()
    uses = [(sample.values[0], sample.uses[0]) for sample in buffer.batches(1, timeout=20)]
    assert sorted(uses) == [(value, use) for value in range(6) for use in (1, 2, 3)]
    stats = buffer.stats()
    assert (stats["items"], stats["bytes"], stats["consumed"], stats["sampled"]) == (0, 0, 6, 18)


def test_concurrent_samplers_never_share_an_item_of_one_use(open_buffer, background):
    writer = open_buffer(max_uses=1)

    def drain(buffer):
        return [value for sample in buffer.batches(4, timeout=60) for value in sample.values]

    readers = [background(drain, open_buffer()) for _ in range(3)]
    for value in range(400):
        writer.add(value, confirm=False)
    writer.finish()
    assert sorted(value for reader in readers for value in reader.result()) == list(range(400))


@pytest.mark.core
def test_decay_lets_the_others_have_their_turn(open_buffer):
    buffer = open_buffer(sampler="highest", decay=0.5)
    keys = buffer.add_many(["a", "b"], priorities=[8, 3])
    assert [buffer.sample(1).values[0] for _ in range(5)] == list("aabab")
    assert priorities_of(buffer) == dict(zip(keys, [1, 0.75], strict=True))


@pytest.mark.core
def test_probabilities_follow_decay_within_a_sample(open_buffer):
    buffer = open_buffer(sampler="prioritized", decay=0.7, exponent=2, seed=1)
    model = dict(zip(buffer.add_many(range(3), priorities=[1, 2, 5]), [1, 2, 5], strict=True))
    sample = buffer.sample(60)
    for key, probability in zip(sample.keys, sample.probabilities, strict=True):
        assert probability == pytest.approx(model[key] ** 2 / sum(p**2 for p in model.values()))
        model[key] *= 0.7


@pytest.mark.core
@pytest.mark.parametrize("sampler", ["prioritized", "highest"])
def test_a_priority_can_decay_through_the_smallest_floats(open_buffer, sampler):
    buffer = open_buffer(sampler=sampler, evict="lowest", decay=0.01)
    key = buffer.add("a", priority=1e-300)
    assert [buffer.sample(1).probabilities[0] for _ in range(15)] == [1] * 15
    assert priorities_of(buffer) == {key: 0}


@pytest.mark.core
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_cooling_item_is_not_offered(open_buffer, sampler):
    buffer = open_buffer(sampler=sampler, cooldown=600, max_items=6)
    keys = buffer.add_many(range(6))
    assert sorted(buffer.sample(3).values + buffer.sample(3).values) == list(range(6))
    assert buffer.set_priorities(keys, [5] * 6) == 6
    with pytest.raises(rt.Timeout, match="6 are cooling"):
        buffer.sample(1, timeout=0)
    buffer.add_many([6, 7])
    assert buffer.stats()["cooling"] == 4
    assert sorted(buffer.sample(2).values) == [6, 7]


@pytest.mark.core
def test_an_item_comes_back_after_its_cooldown_with_its_new_priority(open_buffer, no_polling):
    buffer = open_buffer(sampler="prioritized", cooldown=0.2)
    keys = buffer.add_many(["a", "b"])
    started = time.monotonic()
    buffer.sample(2)
    buffer.set_priorities(keys, [0, 4])
    assert buffer.sample(2).values == ["b", "a"]
    assert time.monotonic() - started >= 0.19


def test_a_cooldown_of_zero_draws_without_replacement(open_buffer):
    buffer = open_buffer(cooldown=0)
    buffer.add_many(range(4))
    for _ in range(3):
        sample = buffer.sample(4, timeout=20)
        assert sorted(sample.values) == [0, 1, 2, 3]
        assert list(sample.probabilities) == pytest.approx([1 / 4, 1 / 3, 1 / 2, 1])


def test_a_new_item_wakes_a_sample_that_waits_for_cooling(open_buffer, asleep):
    buffer, writer = open_buffer(cooldown=600), open_buffer()
    writer.add("old")
    buffer.sample(1)
    sample = asleep(functools.partial(buffer.sample, 1))
    writer.add("new")
    assert sample.result(10).values == ["new"]


@pytest.mark.core
@pytest.mark.parametrize("sampler", ["prioritized", "least_used"])
def test_min_version_drops_older_items(open_buffer, sampler):
    buffer = open_buffer(sampler=sampler, evict="lowest")
    buffer.add_many(list("abcde"), version=[3, -1, None, 2, 4])
    assert set(buffer.sample(3, min_version=3).values) <= set("ace")
    assert (stored(buffer), buffer.stats()["dropped_stale"]) == (list("ace"), 2)
    assert_accounted(buffer)


def test_min_version_drops_any_number_before_it_draws(open_buffer):
    buffer = open_buffer()
    buffer.add_many(range(4500), version=1)
    buffer.add("fresh", version=2)
    assert buffer.sample(3, min_version=2).values == ["fresh"] * 3
    with pytest.raises(rt.Timeout, match="4501 were stale"):
        buffer.sample(1, min_version=3, timeout=0)


def test_what_was_put_back_comes_again(open_buffer):
    buffer = open_buffer(max_uses=1)
    buffer.add_many(range(4))
    first = buffer.sample(2)
    first.put_back()
    first.put_back()
    again = buffer.sample(4, timeout=20)
    assert again.values[:2] == first.values
    assert sorted(again.values) == [0, 1, 2, 3]


def test_what_was_put_back_obeys_min_version(open_buffer):
    buffer = open_buffer()
    buffer.add("stale", version=1)
    buffer.sample(1).put_back()
    buffer.add("fresh", version=2)
    assert buffer.sample(1, min_version=2).values == ["fresh"]
