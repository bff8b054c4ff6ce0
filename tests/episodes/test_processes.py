"""Workers and trainers as processes that are killed, paused and started again."""

import random
import signal
import time

import pytest

import rl_transport as rt
from tests.episodes.support import MOMENT, PATIENCE, counters, episode, is_episode, serve
from tests.support import eventually

SILENCE = 2.0


def store_and_hang(pipe, url, name, worker, num_workers, count):
    run = rt.connect(url, name, heartbeat_timeout=SILENCE)
    handle = rt.RolloutPublisher(run, worker, num_workers)
    pipe.send([handle.store("first life") for _ in range(count)])
    signal.pause()


def test_killed_workers_are_named_and_their_episodes_stay(server, run_name, fetcher, spawn):
    children = [spawn(store_and_hang, server.url, run_name, w, 2, 2 - w) for w in range(2)]
    assert [child.receive() for child in children] == [[0, 2], [1]]
    for child in children:
        child.kill()
    with pytest.raises(rt.WorkerFailed, match="3 of 8") as caught:
        fetcher.fetch(range(8), timeout=PATIENCE)
    assert "worker 0: " in str(caught.value)
    assert "worker 1: " in str(caught.value)
    assert "no heartbeat" in str(caught.value)
    assert fetcher.fetch(range(3)).values == ["first life"] * 3


def store_and_end(pipe, url, name, fails, uses_with):
    def work(handle):
        for number in range(3):
            handle.store(episode(number), confirm=False)
        if fails:
            raise ValueError("bad reward")

    if uses_with:
        with rt.connect(url, name) as run, rt.RolloutPublisher(run, 0, 1) as handle:
            work(handle)
    else:
        work(rt.RolloutPublisher(rt.connect(url, name), 0, 1))


@pytest.mark.parametrize("uses_with", [True, False])
def test_the_exception_of_a_worker_reaches_the_trainer(server, run_name, fetcher, spawn, uses_with):
    spawn(store_and_end, server.url, run_name, True, uses_with)
    with pytest.raises(rt.WorkerFailed) as caught:
        fetcher.fetch(range(5), timeout=PATIENCE / 2)
    for fact in ("3 of 5", "worker 0", "Traceback", "in work", "ValueError: bad reward"):
        assert fact in str(caught.value)


@pytest.mark.parametrize("uses_with", [True, False])
def test_a_clean_exit_is_a_normal_ending(server, run_name, join, spawn, uses_with):
    fetcher = rt.TrainerFetcher(join(heartbeat_timeout=1))
    assert spawn(store_and_end, server.url, run_name, False, uses_with).join() == 0
    with pytest.raises(rt.Finished, match="3 of 5"):
        fetcher.fetch(range(5), timeout=PATIENCE)
    assert all(map(is_episode, fetcher.fetch(range(3))))


def test_fetching_from_the_wrong_run_says_so(server, run_name, join, spawn):
    assert spawn(store_and_end, server.url, run_name, False, True).join() == 0
    wrong = rt.TrainerFetcher(join(run=f"{run_name}-b"))
    with pytest.raises(rt.Timeout, match=f"(?s)0 of 3.*{run_name}-b has never had a publisher"):
        wrong.fetch(range(3), timeout=MOMENT)
    assert [found["stats"]["items"] for found in join().status()["objects"]] == [3]


def serve_until(pipe, url, name, worker, num_workers, hangs_in=None):
    def play(number):
        if number == hangs_in:
            pipe.send("hanging")
            signal.pause()
        return episode(number)

    silence = 30 if hangs_in is None else SILENCE
    with rt.connect(url, name, heartbeat_timeout=silence) as run:
        handle = rt.RolloutPublisher(run, worker, num_workers)
        pipe.send("open")
        pipe.send(serve(handle, play))


def test_the_numbers_of_a_killed_worker_are_played_by_others(server, run_name, fetcher, spawn):
    others = [spawn(serve_until, server.url, run_name, worker, 4) for worker in (0, 2, 3)]
    victim = spawn(serve_until, server.url, run_name, 1, 4, 9)
    assert [child.receive() for child in (*others, victim)] == ["open"] * 4
    fetcher.request(range(20))
    assert victim.receive() == "hanging"
    victim.kill()
    batch = fetcher.fetch(range(20), timeout=PATIENCE)
    assert all(map(is_episode, batch))
    assert [item.key for item in batch if item.worker == 1] == [1, 5]
    fetcher.finish()
    played = sorted(number for child in others for number in child.receive())
    assert played == sorted(set(range(20)) - {1, 5})


def test_a_killed_worker_that_restarts_repeats_nothing(server, run_name, fetcher, spawn):
    first = spawn(store_and_hang, server.url, run_name, 1, 4, 2)
    assert first.receive() == [1, 5]
    first.kill()
    with pytest.raises((rt.Timeout, rt.WorkerFailed), match="missing 9, 13, 17"):
        fetcher.fetch(range(1, 20, 4), timeout=MOMENT)
    assert spawn(store_and_hang, server.url, run_name, 1, 4, 3).receive() == [9, 13, 17]
    assert counters(fetcher, "items", "dropped") == (5, 0)


def test_a_number_that_kills_its_worker_twice_is_reported(server, run_name, fetcher, spawn):
    fetcher.request([0])
    for _ in range(2):
        child = spawn(serve_until, server.url, run_name, 0, 1, 0)
        assert [child.receive(), child.receive()] == ["open", "hanging"]
        child.kill()
    assert spawn(serve_until, server.url, run_name, 0, 1).receive() == "open"
    with pytest.raises(rt.WorkerFailed, match="failed twice"):
        fetcher.fetch([0, 1], timeout=PATIENCE)
    fetcher.discard([0])
    assert is_episode(fetcher.fetch([1], timeout=PATIENCE)[0])


def train_and_hang(pipe, url, name):
    fetcher = rt.TrainerFetcher(rt.connect(url, name, heartbeat_timeout=1))
    fetcher.fetch(range(4), timeout=PATIENCE).ack()
    with fetcher.fetch(range(4, 8), timeout=PATIENCE):
        pipe.send("learning")
        signal.pause()


def test_workers_outlive_a_killed_trainer_and_serve_the_next(server, run_name, join, spawn):
    worker = spawn(serve_until, server.url, run_name, 0, 1)
    trainer = spawn(train_and_hang, server.url, run_name)
    assert (worker.receive(), trainer.receive()) == ("open", "learning")
    trainer.kill()
    run = join()
    eventually(lambda: "dead" in [member["state"] for member in run.status()["members"]])
    fetcher = rt.TrainerFetcher(run)
    assert next(fetcher.batches(4, timeout=PATIENCE)).keys == [4, 5, 6, 7]
    fetcher.restart(at=2)
    assert all(map(is_episode, fetcher.fetch([2, 3], timeout=PATIENCE)))
    fetcher.finish()
    assert worker.receive() == [*range(8), 2, 3]


def store_sizes(pipe, url, name, worker, num_workers, sizes):
    with rt.connect(url, name) as run, rt.RolloutPublisher(run, worker, num_workers) as handle:
        for number in range(worker, len(sizes), num_workers):
            handle.store(episode(number, sizes[number]))


def test_stored_bytes_stay_within_the_budget_of_a_slow_trainer(server, run_name, join, spawn):
    budget = 32_000_000
    sizes = random.Random(0).choices([1000, 100_000, 3_000_000, 8_000_000], k=60)
    fetcher = rt.TrainerFetcher(join(), max_bytes=budget)
    children = [spawn(store_sizes, server.url, run_name, w, 2, sizes) for w in range(2)]
    eventually(lambda: counters(fetcher, "blocked_workers") == (2,))
    assert budget - 8_001_000 < fetcher.stats()["bytes"] <= budget
    for number, size in enumerate(sizes):
        with fetcher.fetch([number], timeout=PATIENCE) as (item,):
            assert is_episode(item, size)
            assert fetcher.stats()["bytes"] <= budget + size + 1000
        assert fetcher.stats()["bytes"] <= budget
    assert [child.join() for child in children] == [0, 0]
    assert fetcher.stats()["writer_wait_seconds"] > 0


def fetch_large(pipe, url, name):
    with rt.connect(url, name) as run, rt.TrainerFetcher(run) as fetcher:
        pipe.send([is_episode(item, 9_000_000) for item in fetcher.fetch(range(20), timeout=60)])


@pytest.mark.parametrize("via", ["auto", "redis"])
def test_a_suspended_trainer_misses_nothing(start_redis, run_name, join, spawn, via):
    url = start_redis().url
    handle = rt.RolloutPublisher(join(url), 0, 1, via=via)
    trainer = spawn(fetch_large, url, run_name)
    eventually(handle.wanted)
    trainer.pause()
    for number in range(20):
        handle.store(episode(number, 9_000_000), timeout=PATIENCE)
    trainer.resume()
    assert trainer.receive() == [True] * 20


def store_late(pipe, url, name, delay):
    with rt.connect(url, name) as run, rt.RolloutPublisher(run, 0, 1) as handle:
        for number in handle.requests(timeout=PATIENCE):
            time.sleep(delay)
            handle.store("late", number=number)


def test_a_wait_outlasts_the_socket_timeout_of_the_client(server, run_name, fetcher, spawn):
    spawn(store_late, server.url, run_name, 6)  # redis-py 8 gives up on a socket after 5 s
    assert fetcher.fetch([0], timeout=30).values == ["late"]
