import contextlib
import itertools
import random

import pytest

import rl_transport as rt
from tests.episodes.support import MOMENT, PATIENCE, counters, crash, episode, is_episode, serve
from tests.support import eventually, sender_held_up

ROOM_FOR_THREE = 3900


@pytest.fixture
def fetcher(join):
    return rt.TrainerFetcher(join(), max_bytes=ROOM_FOR_THREE)


@pytest.fixture
def full(fetcher, publisher):
    """Worker 0 of 2, which has filled the budget with episodes 0, 2 and 4."""
    handle = publisher(0, 2)
    for number in (0, 2, 4):
        handle.store(episode(number), timeout=PATIENCE)
    return handle


def blocked(fetcher):
    return eventually(lambda: fetcher.stats()["blocked_workers"])


@pytest.mark.core
def test_past_the_budget_a_store_times_out_and_uses_no_number(fetcher, full):
    with pytest.raises(rt.Timeout, match="no room"):
        full.store(episode(6), timeout=MOMENT)
    assert counters(fetcher, "produced", "items") == (3, 3)
    fetcher.discard([0])
    assert full.store(episode(6), timeout=PATIENCE) == 6


@pytest.mark.parametrize(
    "make_room",
    [
        pytest.param(lambda fetcher: fetcher.fetch([0]).ack(), id="ack"),
        pytest.param(lambda fetcher: fetcher.discard([2]), id="discard"),
        pytest.param(lambda fetcher: fetcher.restart(at=6), id="restart"),
        pytest.param(lambda fetcher: fetcher.configure(max_bytes="1MB"), id="configure"),
    ],
)
def test_a_waiting_store_goes_in_when_there_is_room(fetcher, full, background, make_room):
    waiting = background(full.store, episode(6), timeout=PATIENCE)
    blocked(fetcher)
    make_room(fetcher)
    assert waiting.result(PATIENCE) == 6
    assert is_episode(fetcher.fetch([6])[0])


def test_finish_ends_a_waiting_store(fetcher, full, background):
    waiting = background(full.store, episode(6), timeout=PATIENCE)
    blocked(fetcher)
    fetcher.finish()
    assert isinstance(waiting.exception(PATIENCE), rt.Finished)


@pytest.mark.core
def test_a_waiting_fetch_lets_in_only_the_worker_that_owes(fetcher, full, publisher, background):
    owing = publisher(1, 2)
    waiting = background(fetcher.fetch, [3], timeout=PATIENCE)
    assert owing.store(episode(1, 2_000_000), timeout=PATIENCE) == 1
    with pytest.raises(rt.Timeout):
        full.store(episode(6), timeout=MOMENT)
    assert owing.store(episode(3, 2_000_000), timeout=PATIENCE) == 3
    assert is_episode(waiting.result(PATIENCE)[0], 2_000_000)
    with pytest.raises(rt.Timeout):
        owing.store(episode(5), timeout=MOMENT)


def test_requests_and_fetches_that_have_ended_do_not_lift_the_budget(fetcher, full):
    fetcher.request([6])
    fetcher.fetch([0, 8], at_least=1)
    with pytest.raises(rt.Timeout):
        fetcher.fetch([10], timeout=MOMENT)
    with pytest.raises(rt.Timeout, match="no room"):
        full.store(episode(6), timeout=MOMENT)


def test_a_duplicate_does_not_wait_for_room(fetcher, full):
    assert full.store(episode(0), number=0, timeout=PATIENCE) == 0
    assert counters(fetcher, "dropped_duplicate") == (1,)


def count_on(handle, confirm):
    with contextlib.suppress(rt.Finished):
        for turn in range(8):
            handle.store(episode(turn), confirm=confirm, timeout=PATIENCE)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("workers", ["counting", "unconfirmed", "requested", "taking over"])
def test_no_order_of_fetches_deadlocks(fetcher, publisher, background, workers, seed):
    handles = [publisher(worker, 3) for worker in range(3)]
    if workers == "taking over":
        handles.pop().close()
    if workers in ("counting", "unconfirmed"):
        threads = [background(count_on, handle, workers == "counting") for handle in handles]
    else:
        threads = [background(serve, handle) for handle in handles]
    fetcher.request(range(24))
    blocked(fetcher)
    order = random.Random(seed).sample(range(24), 24)
    for start in range(0, 24, 4):
        with fetcher.fetch(order[start : start + 4], timeout=PATIENCE) as batch:
            assert batch.keys == order[start : start + 4]
    fetcher.finish()
    for thread in threads:
        thread.result(PATIENCE)
    assert counters(fetcher, "consumed", "dropped", "bytes") == (24, 0, 0)


def test_a_counting_worker_that_waits_for_room_does_not_hide_a_failure(
    fetcher, full, publisher, background
):
    crash(full)
    background(publisher(1, 2).store, episode(1), timeout=PATIENCE)
    blocked(fetcher)
    with pytest.raises(rt.WorkerFailed, match="bad reward"):
        fetcher.fetch([6], timeout=PATIENCE / 4)
    fetcher.finish()


def test_a_fetch_ends_the_wait_of_a_bundle_that_fits_in_part(join, publisher, monkeypatch):
    monkeypatch.setattr("rl_transport._run.waiting.POLL_SECONDS", 1000)
    fetcher, handle = rt.TrainerFetcher(join(), max_bytes=70_000), publisher()
    handle._writer._destination = handle._writer._destination._replace(patience=1000)
    for number in range(50):
        handle.store(episode(number))
    with sender_held_up(handle):
        for number in range(50, 70):
            handle.store(episode(number), number=number, confirm=False)
    blocked(fetcher)
    assert counters(fetcher, "items") == (50,)  # though there is room for 64
    assert all(map(is_episode, fetcher.fetch(range(70), timeout=PATIENCE)))


def test_room_for_one_turn_wakes_one_of_the_workers_with_a_backlog(
    server, run_name, join, publisher
):
    fetcher = rt.TrainerFetcher(join(), max_bytes=64 * len(rt.dumps(episode(0))))
    filler, *handles = (publisher(worker, 8) for worker in range(5))
    for number in range(64):
        filler.store(episode(number), number=8 * number)
    for handle in handles:
        with sender_held_up(handle):
            for _ in range(8):  # its share of the budget
                handle.store(episode(0), confirm=False)
    eventually(lambda: counters(fetcher, "blocked_workers") == (4,))
    topics = [f"rlt:{{{run_name}}}:episodes:episodes:room:{worker}" for worker in range(5)]
    with server.client.pubsub() as listener:
        listener.ssubscribe(*topics)
        heard = (listener.get_message(timeout=PATIENCE) for _ in itertools.count())
        assert [next(heard)["type"] for _ in topics] == ["ssubscribe"] * 5
        fetcher.discard(range(0, 8 * 12, 8))
        server.client.spublish(topics[0], "end")
        assert [next(heard)["data"] for _ in range(2)] == [b"", b"end"]
    fetcher.discard(range(0, 8 * 64, 8))
    for handle in handles:
        handle.flush(PATIENCE)


def test_a_wanted_episode_waits_for_no_turn(join, publisher, monkeypatch):
    monkeypatch.setattr("rl_transport._run.waiting.POLL_SECONDS", 1000)
    fetcher = rt.TrainerFetcher(join(), max_bytes=64 * len(rt.dumps(episode(0))))
    filler, handle = publisher(0, 2), publisher(1, 2)
    for number in range(64):
        filler.store(episode(number), number=2 * number)
    fetcher.request([1])
    with sender_held_up(handle):
        for number in range(8):
            handle.store(episode(number), confirm=False)
    blocked(fetcher)
    fetcher.discard([0])
    eventually(lambda: fetcher.fetch([1], at_least=0))
    fetcher.finish()
