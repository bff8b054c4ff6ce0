"""Which items a sample holds, and with what chances."""

import functools
import random
from collections import Counter

import numpy as np
import pytest

import rl_transport as rt
from tests.replay.support import assert_draws_follow, fits, normalized, priorities_of


def test_the_statistical_check_notices_a_small_bias():
    true = normalized({key: 1 + key % 3 for key in range(30)})
    biased = {key: chance * (1.3 if key % 2 else 1) for key, chance in true.items()}

    def drawn(weights):
        return Counter(random.Random(0).choices(list(weights), list(weights.values()), k=6000))

    assert fits(drawn(true), true)
    assert not fits(drawn(biased), true)
    assert not fits(drawn(true) + Counter([30]), true)


@pytest.mark.core
def test_uniform_ignores_priorities_and_evicted_items(open_buffer):
    buffer = open_buffer(max_items=30, seed=1)
    keys = buffer.add_many(range(50), priorities=range(50))
    assert_draws_follow(buffer, dict.fromkeys(keys[20:], 1))


@pytest.mark.core
@pytest.mark.parametrize(("evict", "exponent"), [("oldest", 1), ("lowest", 0.6), ("oldest", 0)])
def test_prioritized_frequencies_after_updates_and_evictions(open_buffer, evict, exponent):
    buffer = open_buffer(
        sampler="prioritized", exponent=exponent, evict=evict, max_items=30, seed=2
    )
    dice, model = random.Random(3), {}
    for _ in range(15):
        priorities = [2 ** dice.uniform(-2, 3) for _ in range(8)]
        model |= zip(buffer.add_many(range(8), priorities=priorities), priorities, strict=True)
        victims = sorted(model, key=model.get if evict == "lowest" else None)
        model = {key: model[key] for key in victims[-30:]}
        changed = {key: 2 ** dice.uniform(-2, 3) for key in dice.sample(sorted(model), 6)}
        assert buffer.set_priorities(changed.keys(), changed.values()) == 6
        model |= changed
    assert priorities_of(buffer) == model
    assert_draws_follow(buffer, {key: priority**exponent for key, priority in model.items()})


def test_close_priorities_are_told_apart_one_draw_at_a_time(open_buffer):
    buffer = open_buffer(sampler="prioritized", seed=4)
    priorities = [1.01, 1.4, 2.0]
    weights = dict(zip(buffer.add_many(range(3), priorities=priorities), priorities, strict=True))
    counts = Counter(buffer.sample(1).keys[0] for _ in range(1500))
    assert fits(counts, normalized(weights))
    assert not fits(counts, normalized(dict.fromkeys(weights, 1)))


@pytest.mark.core
def test_a_huge_priority_that_has_gone_leaves_no_rounding_behind(open_buffer):
    buffer = open_buffer(sampler="prioritized", exponent=2, seed=5)
    keys = buffer.add_many(range(3), priorities=[1e-9, 2e-9, 1e30])
    assert set(buffer.sample(50).keys) == {keys[2]}
    buffer.set_priorities([keys[2]], [3e-9])
    assert_draws_follow(buffer, dict(zip(keys, [1, 4, 9], strict=True)), 2000)


@pytest.mark.core
def test_priority_zero_is_drawn_only_when_there_is_nothing_else(open_buffer):
    buffer = open_buffer(sampler="prioritized", seed=6)
    keys = buffer.add_many(range(4), priorities=[0, -0.0, 0, 1e-300])
    assert set(buffer.sample(200).keys) == {keys[3]}
    buffer.set_priorities([keys[3]], [0])
    assert_draws_follow(buffer, dict.fromkeys(keys, 1), 2000)


@pytest.mark.core
def test_newest(open_buffer):
    buffer = open_buffer(sampler="newest")
    buffer.add_many(range(12))
    assert buffer.sample(3).values == buffer.sample(3).values == [11, 10, 9]
    buffer.add(12)
    sample = buffer.sample(2)
    assert (sample.values, list(sample.uses)) == ([12, 11], [1, 3])
    assert list(sample.probabilities) == [1, 1]


@pytest.mark.core
def test_least_used_prefers_the_newest_among_equals(open_buffer):
    buffer = open_buffer(sampler="least_used")
    buffer.add_many(range(5))
    assert [buffer.sample(2).values for _ in range(3)] == [[4, 3], [2, 1], [0, 4]]
    buffer.add(5)
    assert buffer.sample(2).values == [5, 3]


@pytest.mark.core
def test_highest_follows_updates_and_prefers_the_oldest_among_equals(open_buffer):
    buffer = open_buffer(sampler="highest")
    keys = buffer.add_many(list("abcd"), priorities=[1, 5, 5, 0])
    assert buffer.sample(4).values == list("bcad")
    buffer.set_priorities([keys[3], keys[1]], [9, 0.5])
    assert buffer.sample(4).values == list("dcab")


@pytest.mark.core
@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
def test_a_seed_makes_sampling_repeatable(open_buffer, sampler):
    open_buffer(sampler=sampler).add_many(range(100), priorities=range(1, 101))

    def draws(seed):
        buffer = open_buffer(seed=seed)
        return [buffer.sample(10).values for _ in range(2)]

    first = draws(7)
    assert first == draws(7) != draws(8)
    assert first[0] != first[1]
    assert draws(None) != draws(None)


@pytest.mark.core
def test_a_new_item_gets_the_highest_priority_so_far(open_buffer):
    buffer = open_buffer(sampler="prioritized")
    first = buffer.add("a")
    assert priorities_of(buffer) == {first: 1}
    buffer.set_priorities([first], [7])
    buffer.set_priorities([first], [2])
    second = buffer.add("b")
    assert priorities_of(buffer) == {first: 2, second: 7}


@pytest.mark.core
def test_updates_for_evicted_keys_are_ignored_and_the_last_for_a_key_wins(open_buffer):
    buffer = open_buffer(sampler="prioritized", max_items=2)
    keys = buffer.add_many(range(3))
    assert buffer.set_priorities([keys[0], 10**9], [50, 50]) == 0
    buffer.set_priorities(np.array([keys[1], keys[1]]), np.array([9, 3], np.float32))
    assert priorities_of(buffer) == {keys[1]: 3, keys[2]: 1}
    assert buffer.set_priorities([], []) == 0


@pytest.mark.parametrize("bad", [float("nan"), -1e-9, float("inf"), "1", True])
def test_a_bad_priority_is_refused_and_changes_nothing(open_buffer, bad):
    buffer = open_buffer(sampler="prioritized")
    key = buffer.add("a", priority=2)
    for call in (
        lambda: buffer.add("b", priority=bad),
        lambda: buffer.add("b", priority=bad, confirm=False),
        lambda: buffer.add_many(["b", "c"], priorities=[1, bad]),
        lambda: buffer.set_priorities([key, key], [5, bad]),
    ):
        with pytest.raises(ValueError if isinstance(bad, float) else TypeError, match="priority"):
            call()
    buffer.flush()
    assert priorities_of(buffer) == {key: 2}


def test_arguments_that_do_not_pair_up_are_refused(open_buffer):
    buffer = open_buffer()
    with pytest.raises(ValueError, match="1 priorities for 2 items"):
        buffer.add_many([1, 2], priorities=[1])
    with pytest.raises(ValueError, match="1 priorities for 2 items"):
        buffer.set_priorities([1, 2], np.ones(1))
    with pytest.raises(ValueError, match="3 versions for 2 items"):
        buffer.add_many([1, 2], version=[1, 2, 3])
    with pytest.raises(ValueError, match="count"):
        buffer.sample(0)


@pytest.mark.core
def test_values_belong_to_the_caller_even_when_drawn_twice(open_buffer):
    buffer = open_buffer()
    buffer.add({"obs": np.arange(3.0)}, version=4)
    sample = buffer.sample(2)
    sample[0].value["obs"][:] = -1
    assert sample.stack()["obs"].tolist() == [[-1, -1, -1], [0, 1, 2]]
    assert ([item.version for item in sample], list(sample.uses)) == ([4, 4], [1, 2])
    assert buffer.sample(1).values[0]["obs"].tolist() == [0, 1, 2]


@pytest.mark.core
def test_a_sample_waits_for_min_items(open_buffer, asleep):
    buffer, writer = open_buffer(min_items=3), open_buffer()
    writer.add_many([0, 0])
    with pytest.raises(rt.Timeout, match=r"needs 3 items.*holds 2"):
        buffer.sample(1, timeout=0.05)
    sample = asleep(functools.partial(buffer.sample, 5))
    writer.add(0)
    assert sample.result(20).values == [0] * 5
    assert buffer.stats()["sampled"] == 5
