"""A paced trainer goes back to a checkpoint, and is given no rollout of abandoned weights."""

import contextlib

import pytest

import rl_transport as rt
from tests.queue.support import MOMENT, PATIENCE, counters, take


def play(queue, version, value):
    """As many rollouts as pacing admits."""
    played = 0
    with contextlib.suppress(rt.Timeout):
        while True:
            with queue.reserve(version=version, timeout=0) as slot:
                slot.put(value)
            played += 1
    return played


@pytest.fixture
def worker(join):
    return rt.Queue(join(), "q", max_lag=2, per_version=2)


@pytest.fixture
def trainer(join, worker):
    """It has read with version 20, and four rollouts of that wait."""
    trainer = rt.Queue(join(), "q")
    assert play(worker, 20, "abandoned") == 6
    take(trainer, 2, version=20)
    return trainer


@pytest.mark.core
@pytest.mark.parametrize("checkpoint", [10, 19])
def test_abandoned_rollouts_are_dropped_as_stale(join, worker, trainer, checkpoint):
    trainer.close()
    assert play(worker, checkpoint, "new") == 6
    assert take(rt.Queue(join(), "q"), 2, version=checkpoint) == ["new"] * 2
    assert counters(worker, "dropped_stale", "items") == (4, 4)


def test_a_trainer_goes_back_without_ending(worker, trainer):
    with pytest.raises(rt.Timeout):
        trainer.get(version=10, timeout=MOMENT)
    assert (play(worker, 20, "abandoned"), play(worker, 10, "new")) == (0, 6)


def test_weights_that_were_published_but_never_read_with_are_abandoned_too(join, worker, trainer):
    assert play(worker, 21, "never trained on") == 2
    trainer.close()
    assert take(rt.Queue(join(), "q"), 2, version=20) == ["abandoned"] * 2  # these are valid here
    assert [drop["version"] for drop in worker.recent_drops()] == [21, 21]


def test_a_slow_rollout_is_dropped_even_when_its_number_is_in_use_again(worker, trainer):
    take(trainer, 2, version=21)
    with worker.reserve(version=21, timeout=PATIENCE) as slot:
        for version in (19, 20, 21):
            trainer.get(2, at_least=0, version=version).ack()
        slot.put("abandoned")
    assert counters(worker, "items", "reserved") == (0, 0)
    assert counters(worker, "produced") == (sum(counters(worker, "consumed", "dropped_stale")),)
    assert play(worker, 21, "new") == 6


def test_what_an_unnoticed_death_gives_back_later_is_dropped_too(join, worker, trainer):
    held, successor = trainer.get(2, version=20), rt.Queue(join(), "q")
    assert not successor.get(at_least=0, version=19)
    held.release()
    assert not successor.get(at_least=0, version=20)
    assert counters(worker, "dropped_stale") == (4,)


def test_a_trainer_that_resumes_where_it_was_loses_nothing(join, worker, trainer):
    trainer.close()
    assert len(take(rt.Queue(join(), "q"), 2, version=21)) == 2
    assert counters(worker, "dropped_stale") == (0,)


def launched(join):
    (run := join()).begin()
    return run


@pytest.fixture
def relaunched(join, worker):
    """The first launch has left four rollouts of versions 0 and 1, and got as far as 2."""
    with launched(join) as run:
        trainer = rt.Queue(run, "q")
        assert play(worker, 0, "earlier") == 6
        take(trainer, 2, version=0)
        assert play(worker, 1, "earlier") == 2
        take(trainer, 2, version=1)
        with worker.reserve(version=2, timeout=PATIENCE):
            pass
    return lambda: rt.Queue(launched(join), "q")


@pytest.mark.core
@pytest.mark.parametrize("version", [0, 3], ids=["from the start", "counting on"])
def test_a_launch_without_a_checkpoint_gets_no_earlier_rollout(worker, relaunched, version):
    trainer = relaunched()
    play(worker, version, "new")
    taken = trainer.get(2, at_least=0, version=version, min_version=0)
    assert set(taken.values) <= {"new"} and counters(worker, "dropped_stale") == (4,)
    taken.release()
    play(worker, version, "new")
    assert take(trainer, 2, version=version) == ["new"] * 2


def test_a_job_that_counts_from_one_starts_afresh_at_one(join, worker):
    with launched(join) as run:
        play(worker, 1, "earlier")
        take(rt.Queue(run, "q"), 2, version=1)
    assert not rt.Queue(launched(join), "q").get(2, at_least=0, version=1)
    assert counters(worker, "dropped_stale") == (4,)


@pytest.mark.parametrize("version", [1, 2])
def test_a_launch_that_resumes_keeps_the_rollouts_of_its_own_past(worker, relaunched, version):
    assert take(relaunched(), 2, version=version) == ["earlier"] * 2
    assert counters(worker, "dropped_stale") == (0,)


def test_a_rollout_that_is_being_played_as_a_launch_begins_is_dropped(worker, relaunched):
    with worker.reserve(version=2, timeout=PATIENCE) as slot:
        relaunched()
        slot.put("earlier")
    assert counters(worker, "dropped_stale", "items", "reserved") == (1, 4, 0)
