import threading

import numpy as np
import pytest

import rl_transport as rt
from tests.episodes.support import MOMENT, PATIENCE, counters, episode, is_episode, serve
from tests.support import eventually


@pytest.mark.core
@pytest.mark.parametrize("confirm", [True, False])
@pytest.mark.parametrize("size", [10, 300_000])
def test_the_caller_may_change_its_arrays_once_store_returns(publisher, fetcher, confirm, size):
    handle, reused = publisher(), np.zeros(size, np.uint8)
    for number in range(10):
        reused[:] = number
        handle.store(reused, confirm=confirm)
    reused[:] = 255
    assert all(is_episode(item, size) for item in fetcher.fetch(range(10), timeout=PATIENCE))


@pytest.mark.core
@pytest.mark.parametrize("ending", ["flush", "close", "close the run"])
def test_flush_and_close_confirm_the_backlog(join, fetcher, ending):
    run = join()
    handle = rt.RolloutPublisher(run, 0, 1)
    for number in range(200):
        handle.store(number, confirm=False)
    {"flush": handle.flush, "close": handle.close, "close the run": run.close}[ending]()
    assert fetcher.fetch(range(200), at_least=0).values == list(range(200))


def test_a_flush_that_times_out_keeps_the_backlog(publisher, fetcher):
    fetcher.configure(max_bytes=1)
    handle = publisher()
    for number in range(3):
        handle.store(episode(number), confirm=False)
    with pytest.raises(rt.Timeout, match=r"3 episodes .* unconfirmed"):
        handle.flush(timeout=MOMENT)
    assert all(map(is_episode, fetcher.fetch(range(3), timeout=PATIENCE)))


def test_the_backlog_is_bounded_and_a_refused_store_uses_no_number(publisher, fetcher):
    fetcher.configure(max_bytes=1)
    handle, accepted = publisher(), []
    with pytest.raises(rt.Timeout):
        for number in range(50):
            accepted.append(handle.store(episode(number, 4_000_000), confirm=False, timeout=1))
    fetcher.configure(max_bytes="1GB")
    assert handle.store("next", confirm=False, timeout=PATIENCE) == len(accepted) > 1
    assert all(is_episode(item, 4_000_000) for item in fetcher.fetch(accepted, timeout=PATIENCE))


@pytest.fixture
def congested(publisher, fetcher):
    """A publisher whose episodes 0 to 2 are stored, while 3 to 9 wait in its backlog."""
    fetcher.configure(max_bytes=1)
    handle = publisher()
    for number in range(10):
        handle.store(episode(number), confirm=False)
    fetcher.configure(max_bytes=3900)
    eventually(lambda: counters(fetcher, "items", "blocked_workers") == (3, 1))
    return handle


def test_a_close_that_times_out_lists_what_is_unconfirmed(publisher, fetcher):
    fetcher.configure(max_bytes=1)
    handle = publisher()
    handle.store(episode(0), confirm=False)
    eventually(lambda: fetcher.stats()["blocked_workers"])
    for number in range(1, 10):  # these gather behind the first, and are sent together
        handle.store(episode(number), confirm=False)
    fetcher.configure(max_bytes=3900)
    eventually(lambda: counters(fetcher, "items") == (3,))
    with pytest.raises(rt.Timeout) as caught:
        handle.close(timeout=MOMENT)
    assert list(caught.value.unconfirmed) == list(range(3, 10))


@pytest.mark.parametrize("call", ["flush", "close", "store", "requests"])
def test_a_failure_interrupts_the_current_call_and_lists_what_is_unconfirmed(
    congested, publisher, background, call
):
    calls = {
        "flush": congested.flush,
        "close": congested.close,
        "store": lambda: congested.store("next"),
        "requests": lambda: next(congested.requests()),
    }
    waiting = background(calls[call])
    successor = publisher()
    error = waiting.exception(PATIENCE)
    assert isinstance(error, rt.LeaseLost)
    if call in ("store", "requests"):  # the loss is kept for the thread that made the writes
        with pytest.raises(rt.LeaseLost) as raised:
            congested.flush()
        error = raised.value
    assert list(error.unconfirmed) == list(range(3, 10))
    assert "Unconfirmed episodes, by number: 3" in str(error)
    assert successor.store("small", timeout=PATIENCE) == 3


def test_a_failure_interrupts_the_next_unconfirmed_store(congested, publisher):
    publisher()
    accepted = list(range(3, 10))
    with pytest.raises(rt.LeaseLost) as caught:
        eventually(lambda: accepted.append(congested.store("more", confirm=False)))
    assert list(caught.value.unconfirmed) == accepted


@pytest.mark.parametrize("confirms", [[True] * 4, [False] * 4, [True, False] * 2], ids=str)
def test_threads_that_share_a_publisher_get_different_numbers(
    publisher, fetcher, background, confirms
):
    handle, start = publisher(), threading.Barrier(4)

    def store_many(thread):
        start.wait(PATIENCE)
        return [
            (handle.store((thread, turn), confirm=confirms[thread]), (thread, turn))
            for turn in range(200)
        ]

    threads = [background(store_many, thread) for thread in range(4)]
    stored = sorted(pair for thread in threads for pair in thread.result(PATIENCE))
    handle.flush()
    assert counters(fetcher, "items", "dropped") == (800, 0)
    assert [(item.key, item.value) for item in fetcher.fetch(range(800))] == stored


@pytest.mark.parametrize("confirm", [True, False])
def test_threads_that_share_both_ends_play_each_number_once(
    publisher, fetcher, background, confirm
):
    def consume(first):
        for start in range(first, 300, 30):
            with fetcher.fetch(range(start, start + 10), timeout=PATIENCE) as batch:
                assert all(map(is_episode, batch))

    handle = publisher()
    players = [background(serve, handle, confirm=confirm) for _ in range(4)]
    for consumer in [background(consume, first) for first in (0, 10, 20)]:
        consumer.result(PATIENCE)
    fetcher.finish()
    assert sorted(n for player in players for n in player.result(PATIENCE)) == list(range(300))


def test_closing_a_handle_ends_the_wait_of_another_thread(publisher, fetcher, background):
    handle = publisher()
    waiting = background(fetcher.fetch, [0])
    eventually(handle.wanted)
    fetcher.close()
    with pytest.raises(ValueError, match="closed"):
        waiting.result(PATIENCE)
