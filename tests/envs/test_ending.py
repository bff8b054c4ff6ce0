"""What a pool leaves behind."""

import contextlib
import gc
import multiprocessing
import signal
import threading
import time

import numpy as np
import pytest

import rl_transport as rt
from rl_transport._objects.envs import local_servers
from tests.envs.support import Counter, Echo, await_arrival, is_running, play, serve
from tests.payload.tools import chunk_keys, files, segments
from tests.support import eventually

LISTS = "requests", "replies"


@pytest.mark.parametrize("place", ["threads", "processes"])
def test_closing_closes_every_environment_and_counts_every_message(started, join, tmp_path, place):
    class Marking(Counter):
        def close(self):
            (tmp_path / str(self.number)).touch()

    run, threads = join(), set(threading.enumerate())
    with started(3, run, make_env=Marking, **{place: 2}) as pool:
        pids = pool.call("pid")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "2"]
    assert place == "threads" or not any(map(is_running, pids))
    assert "rl_transport-envs" not in {each.name for each in set(threading.enumerate()) - threads}
    stats = rt.EnvPool(run, 3).stats()
    assert (stats["produced"], stats["consumed"], stats["items"], stats["bytes"]) == (8, 8, 0, 0)


@pytest.mark.parametrize("via", ["auto", "redis"])
def test_nothing_grows_and_nothing_is_left(started, join, server, run_name, shm, via):
    run = join()
    with started(2, run, make_env=Echo, processes=2, via=via) as pool:
        for _ in range(40):
            play(pool, dict.fromkeys(range(2), np.ones(10_000)))
        assert pool.stats()["items"] <= 4 and len(chunk_keys(server, run_name)) <= 4
        assert len(segments(shm)) <= 6
        pool.send(dict.fromkeys(range(2), np.ones(10_000)))
    assert [server.client.keys(f"*{run_name}*:{name}:*") for name in LISTS] == [[], []]
    run.delete()
    run.close()
    assert server.client.keys(f"*{run_name}*") == [] and files(shm) == []


def test_an_outside_server_leaves_no_file(started, join, spawn, server, run_name, shm):
    run, worker = join(), spawn(serve, server.url, run_name, [0], Echo)
    with started(1, run) as pool:
        play(pool, {0: np.ones(10_000)})
        assert segments(shm)
    assert worker.join() == 0
    run.close()
    assert files(shm) == [] and chunk_keys(server, run_name) == []


@pytest.mark.parametrize(("place", "error"), [("threads", None), ("processes", KeyError)])
def test_each_environment_gets_its_own_time_to_close(started, tmp_path, monkeypatch, place, error):
    class Slow(Counter):
        def close(self):
            time.sleep(0.1)  # together they take longer than the limit
            (tmp_path / str(self.number)).touch()

    monkeypatch.setattr(local_servers, "STOPPING_SECONDS", 0.8)
    monkeypatch.setattr("rl_transport._run.membership._FAILING_SECONDS", 0.8)
    with contextlib.suppress(KeyError), started(12, make_env=Slow, **{place: 1}):
        if error:
            raise error
    assert len(list(tmp_path.iterdir())) == 12


class Stubborn(Counter):
    def step(self, action):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return super().step(action)


@pytest.mark.parametrize("timeout", [0.1, None])
def test_a_process_that_will_not_stop_is_killed(started, gate, monkeypatch, timeout):
    monkeypatch.setattr(local_servers, "STOPPING_SECONDS", 600 if timeout else 0.1)
    pool = started(1, make_env=Stubborn, processes=1)
    (pid,) = pool.call("pid")
    pool.send({0: str(gate)})
    await_arrival(gate)
    pool.close(timeout)
    assert not is_running(pid)


@pytest.mark.parametrize("place", ["threads", "processes"])
def test_closing_ends_a_wait_on_another_thread(started, background, place):
    pool = started(1, **{place: 1})
    waiting = background(pool.receive)
    eventually(waiting.running)
    pool.close()
    with pytest.raises(ValueError, match="closed"):
        waiting.result(30)


def test_a_dropped_pool_stops_its_processes(started):
    (pid,) = started(1, processes=1).call("pid")
    gc.collect()
    eventually(lambda: not is_running(pid))


class Parent(Echo):
    def fork(self):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(0,))
        child.start()
        child.join()
        return child.exitcode


def test_an_environment_may_start_processes(started):
    pool = started(1, make_env=Parent, processes=1)
    assert pool.call("fork", timeout=30) == [0]
    assert play(pool, {0: 1}) == {0: 1}
