import pytest

import rl_transport as rt
from tests.episodes.support import MOMENT, PATIENCE, counters, crash, is_episode, serve
from tests.support import eventually


@pytest.mark.core
@pytest.mark.parametrize("confirm", [True, False])
def test_each_worker_plays_its_own_requested_numbers_once(publisher, fetcher, background, confirm):
    workers = [background(serve, publisher(worker, 3), confirm=confirm) for worker in range(3)]
    for start in (0, 6):
        with fetcher.fetch(range(start, start + 6), timeout=PATIENCE) as batch:
            assert all(map(is_episode, batch))
    fetcher.finish()
    played = [sorted(worker.result(PATIENCE)) for worker in workers]
    assert played == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]


@pytest.mark.core
def test_requests_wait_for_workers_that_connect_later(publisher, fetcher):
    fetcher.request([11, 2, 9, 100])
    odd, even = publisher(1, 2), publisher(0, 2)
    assert odd.wanted() == [9, 11]
    assert even.wanted() == [2, 100]


def test_wanted_does_not_claim_and_leaves_out_stored_and_freed_numbers(publisher, fetcher):
    handle = publisher()
    handle.store("early", number=3)
    fetcher.discard([4])
    fetcher.request(range(5))
    assert handle.wanted() == handle.wanted() == [0, 1, 2]
    assert next(handle.requests(timeout=PATIENCE)) == 0
    handle.store("played", number=1)
    fetcher.discard([2])
    assert handle.wanted() == [0]


def test_a_worker_without_requests_times_out_and_says_so(publisher, fetcher):
    handle = publisher(1, 2)
    fetcher.request([0])
    with pytest.raises(rt.Timeout, match=r"worker 1 .* no request"):
        next(handle.requests(timeout=MOMENT))


@pytest.mark.core
def test_moving_on_gives_a_number_back_without_holding_up_the_others(publisher, fetcher):
    handle = publisher()
    fetcher.request([0, 1])
    requests = handle.requests(timeout=PATIENCE)
    assert [next(requests), next(requests)] == [0, 1]
    handle.store("played", number=1)
    assert next(requests) == 0


def test_leaving_the_loop_gives_a_number_back(publisher, fetcher):
    first, second = publisher(0, 3), publisher(1, 3)
    publisher(2, 3).close()
    fetcher.request([2])
    requests = first.requests(timeout=PATIENCE)
    assert next(requests) == 2
    assert second.wanted() == []
    requests.close()
    assert second.wanted() == [2]


@pytest.mark.core
@pytest.mark.parametrize("end", [crash, rt.RolloutPublisher.close])
def test_the_numbers_of_an_ended_worker_are_taken_over(publisher, fetcher, background, end):
    survivor, leaver = publisher(0, 2), publisher(1, 2)
    fetcher.request(range(4))
    requests = leaver.requests(timeout=PATIENCE)
    assert next(requests) == 1
    end(leaver)
    playing = background(serve, survivor)
    assert [item.worker for item in fetcher.fetch(range(6), timeout=PATIENCE)] == [0] * 6
    fetcher.finish()
    assert sorted(playing.result(PATIENCE)) == list(range(6))


def test_a_worker_that_comes_back_owns_its_numbers_again(publisher, fetcher):
    other = publisher(0, 2)
    crash(publisher(1, 2))
    back = publisher(1, 2)
    fetcher.request([0, 1])
    assert (other.wanted(), back.wanted()) == ([0], [1])


@pytest.mark.core
def test_again_lets_another_worker_play_what_a_stuck_one_has_claimed(publisher, fetcher):
    stuck, other = publisher(0, 2), publisher(1, 2)
    fetcher.request([0])
    held = stuck.requests(timeout=PATIENCE)
    assert next(held) == 0
    fetcher.request([0])
    assert other.wanted() == []
    fetcher.request([0], again=True)
    taken = other.requests(timeout=PATIENCE)
    other.store("other", number=next(taken))
    stuck.store("stuck", number=0)
    assert fetcher.fetch([0]).values == ["other"]
    fetcher.request([0], again=True)
    assert other.wanted() == []


def fail_on_request(handle, message):
    with pytest.raises(RuntimeError), handle:
        for number in handle.requests(timeout=PATIENCE):
            raise RuntimeError(f"{message} in {number}")


def test_an_episode_played_after_a_failure_is_its_second_attempt(publisher, fetcher, background):
    fetcher.request([0])
    fail_on_request(publisher(), "overflow")
    background(serve, publisher())
    assert [item.attempt for item in fetcher.fetch([0, 1], timeout=PATIENCE)] == [2, 1]
    fetcher.finish()


@pytest.mark.core
def test_a_number_that_fails_twice_is_reported_before_it_reaches_a_third(publisher, fetcher):
    first, second, third = (publisher(worker, 3) for worker in range(3))
    fetcher.request([0])
    fail_on_request(first, "overflow")
    fail_on_request(second, "underflow")
    assert third.wanted() == []
    with pytest.raises(rt.WorkerFailed, match=r"episode 0 .* failed twice") as caught:
        fetcher.fetch([0], timeout=PATIENCE)
    assert "overflow in 0" in str(caught.value)
    assert "underflow in 0" in str(caught.value)
    fetcher.request([0])
    assert third.wanted() == [0]


def test_an_episode_claimed_before_a_restart_is_dropped_and_played_again(publisher, fetcher):
    handle = publisher()
    fetcher.request([0])
    requests = handle.requests(timeout=PATIENCE)
    number = next(requests)
    fetcher.restart()
    fetcher.request([0])
    handle.store("old weights", number=number)
    handle.store("new weights", number=next(requests))
    assert fetcher.fetch([0]).values == ["new weights"]
    assert counters(fetcher, "dropped_stale") == (1,)


def test_a_claim_that_has_ended_does_not_spoil_its_number_after_a_restart(publisher, fetcher):
    handle = publisher()
    fetcher.request([0])
    for number in handle.requests(timeout=PATIENCE):
        handle.store("before", number=number)
        break
    fetcher.restart()
    fetcher.request([0])
    for number in handle.wanted():
        handle.store("after", number=number)
    assert fetcher.fetch([0], timeout=MOMENT).values == ["after"]


@pytest.mark.core
def test_finish_ends_workers_and_leaves_what_is_stored(publisher, fetcher):
    handle = publisher()
    handle.store("kept")
    fetcher.request([1])
    fetcher.finish()
    assert list(handle.requests(timeout=PATIENCE)) == []
    with pytest.raises(rt.Finished):
        handle.store("too late")
    assert fetcher.fetch([0]).values == ["kept"]
    with pytest.raises(rt.Finished, match="missing 1"):
        fetcher.fetch([0, 1], timeout=PATIENCE)


def test_finish_ends_a_worker_that_does_not_confirm(publisher, fetcher):
    handle = publisher()
    handle.store("first", confirm=False)
    fetcher.finish()
    with pytest.raises(rt.Finished):
        eventually(lambda: handle.store("more", confirm=False) is None)


@pytest.mark.core
def test_a_finish_from_before_a_worker_connected_does_not_end_it(publisher, fetcher, join):
    fetcher.finish()
    fetcher.close()
    handle = publisher()
    with pytest.raises(rt.Timeout):
        next(handle.requests(timeout=MOMENT))
    assert handle.store("played") == 0
    rt.TrainerFetcher(join()).finish()
    assert list(handle.requests(timeout=PATIENCE)) == []


@pytest.mark.parametrize("confirm", [True, False])
def test_restart_takes_back_a_finish(publisher, fetcher, confirm):
    handle = publisher()
    fetcher.finish()
    with pytest.raises(rt.Finished):
        handle.store("refused", confirm=confirm)
    fetcher.restart(at=4)
    assert handle.store("accepted", confirm=confirm) == 4
    fetcher.request([5])
    assert next(handle.requests(timeout=PATIENCE)) == 5
