"""The pace of adding and sampling, and settings that could never work."""

import pytest

import rl_transport as rt
from tests.replay.support import add_until_held_up, sample_until_held_up
from tests.support import eventually


@pytest.mark.core
def test_either_side_stops_at_its_slack(open_buffer):
    buffer = open_buffer(samples_per_insert=2, slack=6, min_items=10)
    assert add_until_held_up(buffer) == 10 + 3
    assert sample_until_held_up(buffer) == 6 + 6
    assert add_until_held_up(buffer) == 6
    assert buffer.stats()["produced"] == 19


@pytest.mark.core
def test_a_rate_below_one(open_buffer):
    buffer = open_buffer(samples_per_insert=0.25, slack=1)
    assert add_until_held_up(buffer) == 1 + 4
    buffer.sample(1)
    assert add_until_held_up(buffer) == 4


def test_timeouts_name_the_limiter(open_buffer):
    buffer = open_buffer(samples_per_insert=1, slack=1)
    with pytest.raises(rt.Timeout, match="samples_per_insert") as caught:
        buffer.add_many(range(5), timeout=0.05)
    assert list(caught.value.unconfirmed) == [2, 3, 4]
    with pytest.raises(rt.Timeout, match="1 samples per insert"):
        buffer.sample(3, timeout=0.05)
    assert buffer.stats()["sampled"] == 0


@pytest.mark.core
@pytest.mark.parametrize(
    "settings",
    [
        {"samples_per_insert": 4},
        {"samples_per_insert": 4, "max_items": 16, "sampler": "least_used"},
        {"samples_per_insert": 4, "max_uses": 4, "min_items": 5, "max_items": 20},
    ],
    ids=["plain", "ordered", "capped"],
)
def test_samples_larger_than_the_slack_keep_the_pace(open_buffer, background, no_polling, settings):
    reader = open_buffer(**settings)

    def write(buffer):
        with pytest.raises(rt.Finished):
            while True:
                buffer.add(0)

    writers = [background(write, open_buffer()) for _ in range(2)]
    samplers = [
        background(lambda size=size: [reader.sample(size) for _ in range(160 // size)])
        for size in (8, 16)
    ]
    for sampler in samplers:
        sampler.result(30)
    reader.finish()
    for writer in writers:
        writer.result(30)
    stats = reader.stats()
    assert stats["sampled"] == 320
    assert 80 <= stats["produced"] <= 80 + 20


@pytest.mark.core
def test_writers_replace_stale_items_though_they_are_ahead(open_buffer, background, no_polling):
    buffer = open_buffer(samples_per_insert=1, slack=1, min_items=2)
    buffer.add_many(["old"] * 3, version=1)
    adding = background(open_buffer().add_many, ["new"] * 2, version=2)
    eventually(lambda: buffer.stats()["blocked_writers"])
    assert background(buffer.sample, 1, min_version=2).result(20).values == ["new"]
    assert len(adding.result(20)) == 2


def test_a_new_rate_applies_from_now_on(open_buffer):
    buffer = open_buffer()
    buffer.add_many(range(500))
    buffer.configure(samples_per_insert=1, slack=4)
    assert sample_until_held_up(buffer) <= 8
    for _ in range(50):
        buffer.add(0, timeout=0)
        buffer.sample(1, timeout=0)
    buffer.configure(samples_per_insert=4)
    assert sample_until_held_up(buffer) <= 8


def test_an_abandoned_small_sample_does_not_hold_up_a_large_one(open_buffer, background):
    buffer = open_buffer(samples_per_insert=1, slack=1)
    with pytest.raises(rt.Timeout):
        buffer.sample(4, timeout=0)
    buffer.add_many(range(3), timeout=0)
    buffer.configure(slack=2)
    background(open_buffer().add_many, range(18), timeout=30)
    assert len(buffer.sample(20, timeout=5)) == 20


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"min_items": 11, "max_items": 10}, "min_items is above max_items"),
        ({"samples_per_insert": 3, "max_uses": 2}, "above max_uses"),
        ({"samples_per_insert": 8, "slack": 7}, "slack"),
        ({"samples_per_insert": 0.1, "slack": 0.5}, "slack"),
    ],
)
def test_settings_that_must_deadlock_are_refused(open_buffer, settings, cause):
    with pytest.raises(ValueError, match=cause):
        open_buffer(**settings)
    first, second = ({name: value} for name, value in settings.items())
    buffer = open_buffer(**first)
    with pytest.raises(ValueError, match=cause):
        buffer.configure(**second)
    with pytest.raises(ValueError, match=cause):
        open_buffer(**second)


@pytest.mark.parametrize(
    "setting",
    [
        {"sampler": "best"},
        {"evict": "newest"},
        {"exponent": -1},
        {"decay": 1.5},
        {"cooldown": float("nan")},
        {"max_uses": 0},
        {"samples_per_insert": 0},
        {"seed": -1},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_bad_setting_is_named(open_buffer, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        open_buffer(**setting)


@pytest.mark.core
def test_a_sample_that_the_limits_rule_out_raises_full(open_buffer):
    buffer = open_buffer(sampler="newest", max_items=50, max_bytes=5000)
    with pytest.raises(rt.Full, match="51 items"):
        buffer.sample(51, timeout=20)
    buffer.add_many([bytes(1000)] * 10)
    with pytest.raises(rt.Full, match="8 items"):
        buffer.sample(8, timeout=20)
