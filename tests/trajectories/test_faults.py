"""Trajectory buffers over time: memory, faults, and how writers end."""

import contextlib
import gc
import itertools
import threading
import tracemalloc

import numpy as np
import pytest

import rl_transport as rt
from rl_transport._objects.trajectories import priorities
from tests.support import eventually
from tests.trajectories.steps import fill, keys_of, step


def learn_and_wait(pipe, url, name):
    buffer = rt.TrajectoryBuffer(rt.connect(url, name), "replay")
    buffer.sample(1)
    buffer.set_priorities(np.arange(100), np.arange(100.0))
    pipe.recv()


def test_priorities_outlive_a_killed_learner(server, run_name, open_buffer, spawn):
    fill(other := open_buffer(sampler="prioritized"), 100)
    learner = spawn(learn_and_wait, server.url, run_name)
    eventually(lambda: len(set(other.sample(9).probabilities)) > 1, 60)
    learner.kill()
    sample = open_buffer().sample(50)
    assert np.allclose(sample.probabilities, sample.keys / 4950)


def test_stored_priorities_stay_small(server, run_name, open_buffer):
    learner, count = open_buffer(sampler="prioritized"), priorities.PAGE_KEYS + 100
    learner.writer().extend({"x": np.zeros(count)})
    learner.flush()
    follower, random = open_buffer(), np.random.default_rng(0)
    weights = np.ones(count)
    for turn in range(20):
        keys = random.integers(count, size=20_000)
        weights[keys] = values = random.random(20_000)
        learner.set_priorities(keys, values)
        learner.flush()
        follower.sync() if turn % 7 == 0 else None
    for reader in (learner, follower, open_buffer()):
        reader.sync()
        sample = reader.sample(500)
        assert np.allclose(sample.probabilities, weights[sample.keys] / weights.sum())
    key = f"rlt:{{{run_name}}}:trajectories:replay:priorities:0"
    assert sum(map(len, server.client.lrange(key, 0, -1))) < 2 * 2**20
    learner.configure(max_steps=50)
    assert not server.client.exists(key)


def test_a_learners_memory_stays_flat_under_eviction(open_buffer):
    buffer, random = open_buffer(max_steps=2000), np.random.default_rng(0)
    writer, sizes = buffer.writer(), []
    tracemalloc.start()
    try:
        for turn in range(1, 601):
            frames = random.integers(4, size=(25, 40, 40), dtype=np.uint8)
            writer.extend({"obs": frames, "reward": np.ones(25)})
            writer.end({"obs": frames[0]}, terminated=False)
            if turn % 20 == 0:
                buffer.flush()
                buffer.sync()
                buffer.transitions(1, stack=4)
                sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert min(sizes[-5:]) < 1.1 * max(sizes[5:10])
    assert buffer.stats()["bytes"] < 2600 * 1600 / 2


@pytest.mark.parametrize("harm", ["lost", "corrupt"])
def test_an_unreadable_chunk_is_counted_once_and_breaks_its_episode(
    server, run_name, open_buffer, harm
):
    actor, random = open_buffer(max_steps=30), np.random.default_rng(0)
    writer = actor.writer()
    for size in (10, 11, 9):
        before = set(server.client.keys(f"rlt:{run_name}:chunk:*"))
        writer.extend({"x": random.random((size, 200))})
        actor.flush()
        if size == 11:
            (key,) = set(server.client.keys(f"rlt:{run_name}:chunk:*")) - before
            server.client.delete(key) if harm == "lost" else server.client.setrange(
                key, 99, "wrong"
            )
    for learner in (open_buffer(), open_buffer()):
        assert set(learner.sample(100, 9).keys) == {0, 1, 21}
    assert [actor.stats()[key] for key in (f"dropped_{harm}", "items")] == [11, 19]
    writer.extend({"x": np.zeros((25, 200))})
    actor.flush()
    assert [actor.stats()[key] for key in ("dropped", "items")] == [25, 30]


def test_a_learner_rebuilds_its_copy_after_the_server_has_lost_steps(start_redis, join):
    server = start_redis()
    actor, learner = (rt.TrajectoryBuffer(join(server.url), "replay") for _ in range(2))
    fill(actor, 3)
    server.client.save()
    fill(actor, 3, first=100)
    assert keys_of(learner) == list(range(6))
    server.kill()
    server.start()
    fill(rt.TrajectoryBuffer(join(server.url), "replay"), 4, first=200)
    with contextlib.suppress(rt.Unavailable):
        learner.sync()
    learner.sync()
    assert set(learner.sample(500).data["action"][:, 0]) == {0, 1, 2, 200, 201, 202, 203}


def test_steps_that_the_server_refuses_are_named(start_redis, join):
    run = join(start_redis("--maxmemory", "4mb").url)
    buffer = rt.TrajectoryBuffer(run, "replay", max_bytes="1GB")
    writer = buffer.writer()
    writer.append({"x": np.zeros(10_000)})
    buffer.flush()
    writer.extend({"x": np.random.default_rng(0).random((100, 10_000))})
    with pytest.raises(rt.Full) as caught:
        buffer.flush()
    assert list(caught.value.unconfirmed) == list(range(buffer.stats()["produced"], 101))


def test_a_dropped_handle_sends_its_steps_and_ends_its_threads(join, open_buffer):
    run, before = join(), threading.active_count()
    buffer = rt.TrajectoryBuffer(run, "replay")
    buffer.sync()
    buffer.writer().append(step(0))
    del buffer
    eventually(lambda: gc.collect() >= 0 and threading.active_count() <= before)
    assert keys_of(open_buffer()) == [0]


def test_a_learner_that_lacks_steps_reports_that(open_buffer, monkeypatch, caplog):
    buffer = open_buffer(min_steps=200)
    fill(buffer, 10)
    monkeypatch.setattr("rl_transport._run.waiting.REPORT_SECONDS", 0.5)
    with pytest.raises(rt.Timeout):
        buffer.transitions(4, timeout=3)
    assert any("still waiting" in line and "it needs 200 steps" in line for line in caplog.messages)
    buffer.finish()
    with pytest.raises(rt.Finished, match="it needs 200 steps"):
        buffer.transitions(4)


def test_an_actor_that_finish_has_stopped_logs_no_error(join, open_buffer, caplog):
    open_buffer().finish()
    with (
        pytest.raises(rt.Finished),
        join() as run,
        rt.TrajectoryBuffer(run, "replay").writer() as writer,
    ):
        for number in itertools.count():
            writer.append(step(number))
    assert caplog.messages == []
