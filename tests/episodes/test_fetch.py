import logging
import re

import numpy as np
import pytest

import rl_transport as rt
from tests.episodes.support import MOMENT, PATIENCE, counters, crash, episode, is_episode
from tests.support import eventually


@pytest.mark.core
def test_episodes_come_in_the_order_asked_with_their_labels(publisher, fetcher):
    handle = publisher(1, 2)
    handle.store({"reward": np.ones(2)}, steps=2, version=7)
    handle.store({"reward": np.zeros(2)})
    batch = fetcher.fetch([3, 1])
    assert [(i.key, i.worker, i.version, i.steps, i.attempt) for i in batch] == [
        (3, 1, None, None, 1),
        (1, 1, 7, 2, 1),
    ]
    assert batch.stack()["reward"].tolist() == [[0, 0], [1, 1]]
    assert len(fetcher.fetch([])) == 0


@pytest.mark.core
def test_only_a_block_that_succeeds_frees_its_episodes(publisher, fetcher, join):
    publisher().store("kept")
    with pytest.raises(KeyError), fetcher.fetch([0]):
        raise KeyError
    fetcher.fetch([0])
    crash(fetcher)
    successor = rt.TrainerFetcher(join())
    with successor.fetch([0]) as batch:
        assert batch.values == ["kept"]
    with pytest.raises(rt.Gone, match=r"episode 0 .*restart"):
        successor.fetch([0])


def test_an_episode_acknowledged_twice_is_counted_once(publisher, fetcher):
    publisher().store("once")
    first, second = fetcher.fetch([0]), fetcher.fetch([0])
    for batch in (first, first, second):
        batch.ack()
    assert counters(fetcher, "consumed", "items", "bytes", "dropped") == (1, 0, 0, 0)


@pytest.mark.core
def test_discard_frees_stored_and_unplayed_numbers_alike(publisher, fetcher):
    handle = publisher()
    for number in range(3):
        handle.store(number)
    fetcher.discard([7, 1, 1, 5])
    for number in (1, 5, 7):
        with pytest.raises(rt.Gone, match=f"episode {number} "):
            fetcher.fetch([0, number], timeout=MOMENT)
    fetcher.request(range(9))
    assert handle.wanted() == [3, 4, 6, 8]
    assert fetcher.fetch([0, 2]).values == [0, 2]
    assert counters(fetcher, "dropped_discarded", "items") == (1, 2)


def test_a_waiting_fetch_hears_that_its_number_was_discarded(publisher, fetcher, background):
    handle = publisher()
    waiting = background(fetcher.fetch, [0], timeout=PATIENCE)
    eventually(handle.wanted)
    fetcher.discard([0])
    assert isinstance(waiting.exception(PATIENCE), rt.Gone)


def test_thousands_of_numbers_fit_in_one_fetch(publisher, fetcher):
    with publisher() as handle:
        fetcher.request(range(9000))
        for number in range(9000):
            handle.store(number, confirm=False)
    with fetcher.fetch(range(9000)) as batch:
        assert batch.values == list(range(9000))
    assert counters(fetcher, "consumed", "items", "wanted") == (9000, 0, 0)


@pytest.mark.core
def test_at_least_returns_all_that_are_there_and_leaves_the_rest_wanted(publisher, fetcher):
    handle = publisher()
    assert fetcher.fetch(range(5), at_least=0).keys == []
    for number in (4, 1, 3):
        handle.store(episode(number), number=number)
    with pytest.raises(rt.Timeout, match="3 of 5"):
        fetcher.fetch(range(5), at_least=4, timeout=MOMENT)
    with fetcher.fetch(range(5), at_least=2) as batch:
        assert batch.keys == [1, 3, 4]
        assert all(map(is_episode, batch))
    assert handle.wanted() == [0, 2]


def test_at_least_returns_once_enough_have_arrived(publisher, fetcher, background):
    handle = publisher()
    waiting = background(fetcher.fetch, range(5), at_least=2, timeout=PATIENCE)
    eventually(handle.wanted)
    handle.store("four", number=4)
    handle.store("two", number=2)
    assert waiting.result(PATIENCE).values == ["two", "four"]


@pytest.mark.core
@pytest.mark.parametrize(("cap", "kept"), [(1, 1), (29, 1), (30, 2), (59, 2), (60, 3), (999, 4)])
def test_max_steps_keeps_the_longest_prefix_and_discards_the_rest(publisher, fetcher, cap, kept):
    handle = publisher()
    for steps in (10, 20, 30, 1):
        handle.store(steps, steps=steps)
    assert fetcher.fetch(range(4), max_steps=cap).keys == list(range(kept))
    assert counters(fetcher, "items", "dropped_discarded") == (kept, 4 - kept)
    # As after a crash of the trainer.
    assert fetcher.fetch(range(4), max_steps=cap).keys == list(range(kept))


def test_max_steps_waits_for_the_prefix_alone_and_nobody_plays_the_rest(publisher, fetcher):
    handle = publisher()
    handle.store("first", steps=6)
    handle.store("third", number=2, steps=6)
    with pytest.raises(rt.Timeout):
        fetcher.fetch(range(6), max_steps=15, timeout=MOMENT)
    assert handle.wanted() == [1, 3, 4, 5]
    handle.store("second", steps=6)
    assert fetcher.fetch(range(6), max_steps=15, timeout=PATIENCE).values == ["first", "second"]
    assert handle.wanted() == []
    assert handle.store("next") == 6


def test_max_steps_without_steps_is_refused_and_loses_nothing(publisher, fetcher):
    handle = publisher()
    handle.store("counted", steps=1)
    handle.store("uncounted")
    with pytest.raises(ValueError, match="stored with steps"):
        fetcher.fetch(range(2), max_steps=10)
    assert fetcher.fetch(range(2)).values == ["counted", "uncounted"]


@pytest.mark.core
def test_a_timeout_says_what_is_missing_and_who_owes_it(join, fetcher, run_name):
    run, trainer = join(), rt.Weights(join())
    trainer.publish("old", version=41)
    weights = rt.Weights(run)
    weights.latest()
    trainer.publish("new")
    handles = [rt.RolloutPublisher(run, worker, 3) for worker in range(2)]
    for worker in (0, 1, 0):
        handles[worker].store("played")
    with pytest.raises(rt.Timeout) as caught:
        fetcher.fetch(range(5), timeout=MOMENT)
    text = str(caught.value)
    assert isinstance(caught.value, TimeoutError)
    assert re.search(f"run {run_name} has 3 of 5 episodes after .*; missing 2, 4", text)
    assert "worker 1: alive, last episode 1, weights v41 (latest v42)" in text
    assert "worker 2: never connected" in text
    assert "of 2 GiB" in text
    assert fetcher.fetch([0, 1, 3]).values == ["played"] * 3


def test_a_long_wait_logs_what_it_waits_for(publisher, fetcher, background, caplog, monkeypatch):
    monkeypatch.setattr("rl_transport._run.waiting.REPORT_SECONDS", 0.0)
    handle = publisher()
    with caplog.at_level(logging.WARNING):
        waiting = background(fetcher.fetch, [7], timeout=PATIENCE)
        eventually(lambda: "missing 7" in caplog.text)
    handle.store("late", number=7)
    assert waiting.result(PATIENCE).values == ["late"]


def test_a_failure_from_before_the_fetcher_opened_does_not_end_its_wait(publisher, join):
    crash(publisher())
    with pytest.raises(rt.Timeout, match="bad reward"):
        rt.TrainerFetcher(join()).fetch([0], timeout=MOMENT)


def test_a_failure_ends_only_the_waits_that_no_other_worker_can(publisher, fetcher):
    counting = publisher(0, 2)
    counting.store("played")
    crash(publisher(1, 2))
    with pytest.raises(rt.Timeout):
        fetcher.fetch([0, 2], timeout=MOMENT)
    with pytest.raises(rt.Timeout):
        fetcher.fetch([0, 1, 2], at_least=2, timeout=MOMENT)
    with pytest.raises(rt.WorkerFailed, match="bad reward"):
        fetcher.fetch([0, 1], timeout=PATIENCE)
