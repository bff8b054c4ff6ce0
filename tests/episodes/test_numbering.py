import numpy as np
import pytest

import rl_transport as rt
from tests.episodes.support import MOMENT, PATIENCE, counters, episode
from tests.support import eventually, sender_held_up

both_ways = pytest.mark.parametrize("confirm", [True, False])


@pytest.mark.core
@both_ways
def test_each_worker_counts_through_its_own_numbers(publisher, fetcher, confirm):
    for worker in range(3):
        with publisher(worker, 3) as handle:
            numbers = [handle.store((worker, turn), confirm=confirm) for turn in range(4)]
        assert numbers == list(range(worker, 12, 3))
    batch = fetcher.fetch(range(12), timeout=PATIENCE)
    assert batch.values == [(number % 3, number // 3) for number in range(12)]
    assert [item.worker for item in batch] == [0, 1, 2] * 4


@pytest.mark.core
@both_ways
def test_a_restarted_worker_goes_on_after_its_stored_and_freed_numbers(publisher, fetcher, confirm):
    with publisher(1, 2) as first:
        for _ in range(3):
            first.store("first", confirm=confirm)
    fetcher.fetch([1, 5]).ack()
    with publisher(1, 2) as second:
        assert second.store("second", confirm=confirm) == 7
    assert fetcher.fetch([3, 7]).values == ["first", "second"]


@both_ways
def test_counting_passes_over_numbers_that_are_taken(publisher, fetcher, confirm):
    counter, other = publisher(0, 2), publisher(1, 2)
    other.store("other", number=2)
    fetcher.discard([4])
    counter.store("explicit", number=8, confirm=confirm)
    numbers = [counter.store("counted", confirm=confirm) for _ in range(3)]
    counter.flush()
    assert numbers == [0, 6, 10]
    assert fetcher.fetch(numbers, timeout=PATIENCE).values == ["counted"] * 3


def test_confirmed_and_unconfirmed_stores_share_one_count(publisher, fetcher):
    handle = publisher()
    assert [handle.store(n, confirm=n % 3 == 0) for n in range(12)] == list(range(12))
    assert fetcher.fetch(range(12), timeout=PATIENCE).values == list(range(12))


@pytest.mark.core
def test_duplicates_and_freed_numbers_are_counted_and_the_first_store_stands(publisher, fetcher):
    owner, other = publisher(0, 2), publisher(1, 2)
    fetcher.discard([2])
    assert other.store("first", number=0) == 0
    assert owner.store("second", number=0) == 0
    assert other.store("third", number=0) == 0
    assert owner.store("freed", number=2) == 2
    (item,) = fetcher.fetch([0])
    assert (item.value, item.worker) == ("first", 1)
    assert counters(fetcher, "produced", "items", "dropped_duplicate") == (4, 1, 3)


@pytest.mark.core
def test_a_new_publisher_displaces_the_old_one_at_once(publisher, fetcher):
    old = publisher()
    old.store("old")
    new = publisher()
    with pytest.raises(rt.LeaseLost):
        old.store("late")
    old.close()
    assert new.store("new") == 1
    assert fetcher.fetch([0, 1]).values == ["old", "new"]


@pytest.mark.core
def test_restart_drops_everything_and_numbers_on_from_there(publisher, fetcher):
    handle = publisher(1, 2)
    for _ in range(4):
        handle.store("before")
    fetcher.fetch([1, 3]).ack()
    fetcher.request([21])
    fetcher.restart(at=2)
    assert counters(fetcher, "items", "bytes", "dropped_discarded") == (0, 0, 2)
    assert handle.wanted() == []
    assert handle.store("after") == 3
    assert fetcher.fetch([3]).values == ["after"]
    with pytest.raises(rt.Gone):
        fetcher.fetch([1], timeout=MOMENT)


def test_unconfirmed_stores_follow_a_restart(publisher, fetcher):
    handle = publisher()
    for _ in range(5):
        handle.store("before", confirm=False)
    handle.flush()
    fetcher.restart(at=1000)
    eventually(lambda: handle.store("after", confirm=False) >= 1000)
    handle.flush()
    assert fetcher.fetch([1000], timeout=PATIENCE).values == ["after"]
    assert counters(fetcher, "items") == (1,)


def test_a_batch_from_before_a_restart_cannot_free_the_new_episodes(publisher, fetcher):
    handle = publisher()
    handle.store("before")
    old = fetcher.fetch([0])
    fetcher.restart()
    handle.store("after")
    old.ack()
    assert fetcher.fetch([0]).values == ["after"]


def test_the_largest_numbers_stay_exact(publisher, fetcher):
    first = 10**15 - 4
    handle = publisher(0, 2)
    fetcher.restart(at=first)
    assert [handle.store(n) for n in range(2)] == [first, first + 2]
    fetcher.fetch([first]).ack()
    assert fetcher.fetch([first + 2]).values == [1]


@pytest.mark.core
def test_numpy_integers_serve_wherever_integers_do(join):
    run = join()
    fetcher = rt.TrainerFetcher(run, max_bytes=np.int64(10**6))
    handle = rt.RolloutPublisher(run, np.int8(0), np.uint16(1))
    fetcher.restart(at=np.int64(5))
    fetcher.request(np.arange(5, 8))
    fetcher.discard(np.array([7], np.uint8))
    assert handle.wanted() == [5, 6]
    number = handle.store(episode(5), number=np.int64(5), steps=np.int32(3), version=np.uint8(2))
    (item,) = fetcher.fetch(np.arange(5, 7), at_least=np.int64(1))
    labels = [number, item.key, item.worker, item.steps, item.version]
    assert labels == [5, 5, 0, 3, 2]
    assert {type(label) for label in labels} == {int}
    assert fetcher.fetch(np.array([5]), max_steps=np.int64(3)).keys == [5]
    assert next(fetcher.batches(np.int64(1), ahead=np.int64(1))).keys == [5]


def test_names_keep_runs_and_objects_apart(join, run_name):
    names = ["a", "a:b", "a b", "{a}", "a*", "a%20b", "å\n"]
    places = [(join(run=run_name + suffix), name) for suffix in ("", ":a") for name in names]
    for index, (run, name) in enumerate(places):
        with rt.RolloutPublisher(run, 0, 1, name=name) as handle:
            assert handle.store(index) == 0
    for index, (run, name) in enumerate(places):
        assert rt.TrainerFetcher(run, name=name).fetch([0]).values == [index]


def test_a_trainers_own_restart_is_no_news(join, publisher, caplog):
    runs = [join(), join()]
    ranks = [rt.TrainerFetcher(run, rank=rank, world_size=2) for rank, run in enumerate(runs)]
    second_handle = rt.TrainerFetcher(runs[0])
    ranks[0].restart()
    worker = publisher()
    numbers = [worker.store(number) for number in range(2)]
    assert [rank.fetch(numbers, timeout=PATIENCE).values for rank in ranks] == [[0], [1]]
    assert second_handle.fetch(numbers, timeout=PATIENCE).values == [0, 1]
    assert caplog.messages == []


def test_a_stale_episode_does_not_use_up_a_counted_number(fetcher, publisher):
    worker = publisher()
    fetcher.request([1])
    requests = worker.requests(timeout=0)
    claimed = next(requests)
    fetcher.restart()
    with sender_held_up(worker):
        assert worker.store("counted", confirm=False) == 0
        worker.store("stale", number=claimed, confirm=False)
        worker.store("far", number=100, confirm=False)
    assert worker.store("next") == claimed
