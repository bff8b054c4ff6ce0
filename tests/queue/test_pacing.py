"""The two answers to staleness: admitting only what will be fresh, and dropping."""

import contextlib
import random

import pytest

import rl_transport as rt
from tests.queue.support import MOMENT, PATIENCE, counters, drain, take


def admit_all(queue, version):
    """Every slot that pacing gives out now."""
    slots = []
    with contextlib.suppress(rt.Timeout):
        while len(slots) < 1000:
            slots.append(queue.reserve(version=version, timeout=0))
    return slots


def play(queue, version):
    slots = admit_all(queue, version)
    for slot in slots:
        slot.put(version)
    return len(slots)


@pytest.mark.core
def test_a_resumed_run_admits_only_what_it_can_train_on(open_queue):
    queue = open_queue(max_lag=2, per_version=8)
    assert play(queue, 100) == 24
    take(queue, 8, version=100)
    assert (play(queue, 100), play(queue, 101)) == (0, 8)


@pytest.mark.core
def test_a_read_waits_for_a_slow_rollout_that_would_be_too_late(open_queue):
    queue = open_queue(max_lag=1, per_version=2)
    slow, *others = admit_all(queue, 0)
    for slot in others:
        slot.put("fast")
    take(queue, 2, version=0)
    assert play(queue, 1) == 2
    with pytest.raises(rt.Timeout, match="1 reserved rollouts"):
        queue.get(2, version=1, timeout=MOMENT)
    slow.put("slow")
    assert take(queue, 2, version=1) == ["fast", "slow"]


@pytest.mark.parametrize(("max_lag", "count"), [(0, 4), (1, 4), (3, 4), (2, 1)])
def test_nothing_is_late_or_lost_when_one_rollout_in_ten_is_slow(open_queue, max_lag, count):
    queue = open_queue(max_lag=max_lag, per_version=4)
    dice, playing, lags, started = random.Random(max_lag), [], [], 0
    for tick in range(2000):
        if (version := len(lags) // 4) == 20:
            break
        with contextlib.suppress(rt.Timeout):
            while len(playing) < 6:
                slot = queue.reserve(version=version, timeout=0)
                playing.append((tick + (10 if dice.random() < 0.1 else 1), slot))
                started += 1
        for end, slot in playing:
            if end == tick:
                slot.put(tick)
        playing = [each for each in playing if each[0] > tick]
        with contextlib.suppress(rt.Timeout), queue.get(count, version=version, timeout=0) as batch:
            lags += [version - item.version for item in batch]
    assert (len(lags), max(lags)) == (80, max_lag)
    assert counters(queue, "dropped", "produced") == (0, started - len(playing))


def test_a_worker_waits_until_it_has_loaded_the_trainers_weights(open_queue, background):
    trainer, worker = open_queue(max_lag=0, per_version=1), open_queue()
    drain(trainer, version=13)
    loaded = [12]
    with pytest.raises(rt.Timeout, match=r"v12.*trainer is at v13"):
        worker.reserve(version=12, timeout=PATIENCE)
    reserved = background(worker.reserve, version=lambda: loaded[0], timeout=PATIENCE)
    loaded[0] = 13
    with reserved.result() as slot:
        slot.put("fresh")
    assert [(item.value, item.version) for item in trainer.get(version=13)] == [("fresh", 13)]


def test_pacing_follows_a_trainer_that_goes_back_to_a_checkpoint(open_queue):
    queue = open_queue(max_lag=1, per_version=2)
    drain(queue, version=3)
    with queue.reserve(version=9, timeout=0) as slot:  # this worker has not heard yet
        slot.put(9)
    with pytest.raises(rt.Timeout):
        queue.get(2, version=3, timeout=MOMENT)
    assert play(queue, 3) > 0
    assert len(take(queue, 2, version=3)) == 2


@pytest.mark.core
def test_an_unused_slot_is_given_up_and_a_used_one_is_spent(open_queue):
    queue = open_queue(max_lag=0, per_version=1)
    with pytest.raises(RuntimeError), queue.reserve(version=0):
        raise RuntimeError
    with queue.reserve(version=0, timeout=0) as slot:
        slot.put("one")
        with pytest.raises(ValueError, match="one item"):
            slot.put("two")
    assert counters(queue, "reserved", "produced") == (0, 1)


def test_a_killed_workers_slot_goes_to_another(open_queue, elsewhere):
    queue = open_queue(max_lag=0, per_version=1)
    worker = elsewhere(mortal=True)
    worker.reserve(version=0)
    worker.process.kill()
    queue.reserve(version=0, timeout=PATIENCE).put("second try")
    assert take(queue, version=0) == ["second try"]


def test_a_released_batch_keeps_its_place_in_the_pace(open_queue):
    queue = open_queue(max_lag=0, per_version=2)
    assert play(queue, 0) == 2
    queue.get(2, version=0).release()
    assert (play(queue, 0), take(queue, 2, version=0)) == (0, [0, 0])


def test_reading_more_than_pacing_admits_is_an_error(open_queue):
    queue = open_queue(max_lag=0, per_version=2)
    with pytest.raises(ValueError, match="per_version"):
        queue.get(3, version=0, timeout=PATIENCE)


def test_another_group_does_not_disturb_the_pace(open_queue):
    queue = open_queue(max_lag=0, per_version=2, groups=["default", "log"])
    for version in range(3):
        assert play(queue, version) == 2
        assert take(queue, 2, version=version) == [version] * 2
    assert drain(queue, group="log") == [0, 0, 1, 1, 2, 2]


def test_without_pacing_every_rollout_is_admitted(queue):
    for _ in range(3):
        queue.reserve(version=5, timeout=0).put("x")
    assert [item.version for item in queue.get(3)] == [5] * 3


@pytest.mark.core
def test_min_version_drops_and_names_older_items(queue):
    for version in (1, 5, None, 2, 6):
        queue.put(version, version=version)
    assert take(queue, 3, min_version=5) == [5, None, 6]
    assert queue.recent_drops() == [
        {"key": 1, "version": 1, "reason": "stale"},
        {"key": 4, "version": 2, "reason": "stale"},
    ]
    assert counters(queue, "dropped_stale", "items", "bytes") == (2, 0, 0)


def test_a_timeout_says_that_all_arrivals_were_stale(queue):
    queue.put_many(range(6000), version=12)
    with pytest.raises(rt.Timeout, match=r"All arrivals were stale: 6000 .* v12"):
        queue.get(min_version=13, timeout=MOMENT)
    assert len(queue.recent_drops()) == 1000


@pytest.mark.parametrize("world_size", [1, 2])
def test_pacing_goes_on_after_an_exact_resume(open_queue, world_size):
    def launch():
        return [open_queue(reader="t", rank=r, world_size=world_size) for r in range(world_size)]

    def step(ranks, version):
        play(worker, version)
        return [value for rank in ranks for value in take(rank, 2 // world_size, version=version)]

    worker, ranks = open_queue(max_lag=1, per_version=2), launch()
    step(ranks, 0)
    state = ranks[0].state_dict()
    before = [step(ranks, version) for version in (1, 2, 3)]
    ranks = launch()
    for rank in ranks:
        rank.load_state_dict(state)
    after = [step(ranks, version) for version in (1, 2, 3, 4, 5)]
    assert after == [*before, [3, 3], [4, 4]]


def reserved_at_version_0(run):
    queue = rt.Queue(run, "late", max_lag=1, per_version=3)
    for _ in range(6):
        with queue.reserve(version=0) as slot:
            slot.put("rollout")
    return queue


def test_a_trainer_that_takes_too_few_gets_nothing_older_than_max_lag(join):
    queue = reserved_at_version_0(join())
    for version in range(2):
        queue.get(1, version=version).ack()
    with pytest.raises(rt.Timeout, match="stale: 4 dropped so far, the newest of v0"):
        queue.get(1, version=2, timeout=0.05)
    with queue.reserve(version=2, timeout=20) as slot:
        slot.put("fresh")
    assert queue.get(1, version=2).values == ["fresh"]
    assert queue.stats()["late"] == 0


def test_a_lower_min_version_lets_late_items_through_and_counts_them(join):
    queue, late = reserved_at_version_0(join()), []
    for version in range(4):
        queue.get(1, version=version, min_version=0).ack()
        late.append(queue.stats()["late"])
    assert late == [0, 0, 1, 2]
