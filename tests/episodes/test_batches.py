import pytest

import rl_transport as rt
from tests.episodes.support import MOMENT, PATIENCE, counters, is_episode, serve


@pytest.fixture
def stocked(publisher):
    """A publisher that has stored episodes 0 to 6."""
    handle = publisher()
    for number in range(7):
        handle.store(number)
    return handle


@pytest.mark.core
def test_batches_drive_the_workers(publisher, fetcher, background):
    workers = [background(serve, publisher(worker, 2)) for worker in range(2)]
    batches = fetcher.batches(3, ahead=1, timeout=PATIENCE)
    for start in range(0, 12, 3):
        with next(batches) as batch:
            assert batch.keys == [start, start + 1, start + 2]
            assert all(map(is_episode, batch))
    fetcher.finish()
    assert max(max(worker.result(PATIENCE)) for worker in workers) < 15


@pytest.mark.parametrize(("ahead", "wanted"), [(0, []), (1, [7]), (2, [7, 8, 9, 10, 11])])
def test_ahead_requests_that_many_more_batches(stocked, fetcher, ahead, wanted):
    assert next(fetcher.batches(4, ahead=ahead)).keys == [0, 1, 2, 3]
    assert stocked.wanted() == wanted


@pytest.mark.core
def test_batches_start_at_the_lowest_number_not_freed_and_skip_freed_ones(stocked, fetcher):
    fetcher.discard([0, 2])
    batches = fetcher.batches(2, timeout=PATIENCE)
    assert next(batches).keys == [1, 3]
    fetcher.discard([5])
    assert next(batches).keys == [4, 6]
    assert next(fetcher.batches(2)).keys == [1, 3]


@pytest.mark.core
def test_a_released_batch_comes_again(stocked, fetcher):
    batches = fetcher.batches(2, timeout=PATIENCE)
    first, second = next(batches), next(batches)
    first.release()
    second.ack()
    assert [next(batches).keys, next(batches).keys] == [[0, 1], [4, 5]]


def test_the_rest_of_a_released_batch_comes_again_after_a_discard(stocked, fetcher):
    batches = fetcher.batches(2, timeout=PATIENCE)
    next(batches).release()
    fetcher.discard([0])
    fetcher.finish()
    assert sorted(key for batch in batches for key in batch.keys) == [1, 2, 3, 4, 5, 6]


def test_batches_follow_a_restart(stocked, fetcher):
    batches = fetcher.batches(2, timeout=PATIENCE)
    next(batches).ack()
    from_before = next(batches)
    fetcher.restart(at=1)
    from_before.release()
    for _ in range(4):
        stocked.store("after")
    assert [(item.key, item.value) for item in next(batches)] == [(1, "after"), (2, "after")]
    assert next(batches).keys == [3, 4]


@pytest.mark.core
def test_after_finish_what_is_stored_follows_and_the_iteration_ends(stocked, fetcher):
    stocked.store("past a gap", number=20)
    fetcher.finish()
    seen = []
    for batch in fetcher.batches(3, ahead=1, timeout=PATIENCE):
        with batch:
            seen.append(batch.keys)
    assert seen == [[0, 1, 2], [3, 4, 5], [6, 20]]
    assert counters(fetcher, "consumed", "items") == (8, 0)


def test_the_iteration_ends_when_every_worker_has_closed(join, publisher):
    fetcher = rt.TrainerFetcher(join(heartbeat_timeout=1))
    for worker, count in enumerate([3, 1]):
        with publisher(worker, 2) as handle:
            for _ in range(count):
                handle.store("played")
    assert [batch.keys for batch in fetcher.batches(3, timeout=PATIENCE)] == [[0, 1, 2], [4]]


def test_a_timeout_loses_no_episode(stocked, fetcher):
    batches = fetcher.batches(4, timeout=MOMENT)
    next(batches).ack()
    with pytest.raises(rt.Timeout, match="missing 7"):
        next(batches)
    stocked.store(7)
    assert next(fetcher.batches(4)).values == [4, 5, 6, 7]
