"""Learners that are far from their server, while many writers write."""

import time

import numpy as np
import pytest

import rl_transport as rt
from rl_transport._objects.trajectories import priorities, scripts
from tests.proxy import Proxy, calls
from tests.support import eventually
from tests.trajectories.steps import fill


@pytest.fixture
def link(server):
    """Each script takes 100 ms longer, and is listed in `scripts`."""
    with Proxy(server.port) as proxy:
        proxy.scripts = []

        def delay(command):
            if command[0] == b"EVALSHA":
                proxy.scripts.append(command[:2])
                time.sleep(0.1)

        proxy.rule = delay
        yield proxy


def act(pipe, url, name):
    """A thousand environments write two steps a second each. The pipe sets their reward."""
    buffer = rt.TrajectoryBuffer(rt.connect(url, name), "replay")
    writers, reward = [buffer.writer() for _ in range(1000)], 0.0
    while True:
        for writer in writers:
            writer.append({"obs": 0.0, "reward": reward}, priority=1e9 if reward else 1)
        buffer.flush()
        pipe.send(reward)
        reward = pipe.recv() if pipe.poll(0.5) else reward


def test_a_far_learner_keeps_up_with_many_writers(server, run_name, join, link, spawn):
    learner = rt.TrajectoryBuffer(join(link.url), "replay", sampler="prioritized")
    actor = spawn(act, server.url, run_name)
    for _ in range(6):
        actor.receive()

    def train():
        sample = learner.sample(64, timeout=30)
        assert learner.set_priorities(sample.keys, np.ones(64)) == 64
        return sample.data["reward"].any()

    assert not train()
    learner.sync(30)
    actor.send(1.0)
    eventually(actor.receive)
    link.scripts.clear()
    eventually(train)
    assert len(link.scripts) < 20  # round trips, which a busy machine does not add to


def test_a_learner_that_cannot_catch_up_samples_and_sets_priorities(server, join, open_buffer):
    fill(open_buffer(sampler="prioritized"), 40_000)
    with Proxy(server.port) as proxy:
        learner, is_page = rt.TrajectoryBuffer(join(proxy.url), "replay"), calls(scripts.FOLLOW)

        def slow_pages(command):
            if is_page(command):
                time.sleep(1.1)

        proxy.rule = slow_pages
        assert learner.sample(100, timeout=30).keys.max() < 39_999
        assert learner.set_priorities([5, 39_999], [1e12, 3e12]) == 2
        assert set(learner.sample(100, timeout=0).keys) == {5}
        proxy.rule = lambda command: None
        learner.sync(30)
        sample = learner.sample(100)
        assert np.allclose(sample.probabilities, np.where(sample.keys == 5, 0.25, 0.75))
        learner.close()


def test_priorities_all_over_a_large_buffer_take_few_round_trips(join, link, open_buffer):
    actor, pages = open_buffer(sampler="prioritized"), 20
    with actor.writer() as writer:
        writer.extend({"x": np.zeros(pages * priorities.PAGE_KEYS, bool)})
    learner, other = (rt.TrajectoryBuffer(join(link.url), "replay") for _ in range(2))
    learner.sync(60)
    other.sync(60)
    keys = np.arange(pages) * priorities.PAGE_KEYS
    link.scripts.clear()
    learner.set_priorities(keys, np.full(pages, 1e15))
    learner.flush()
    other.sync(60)
    assert set(other.sample(1000).keys) == set(keys)
    for script in (scripts.PRIORITIZE, scripts.PRIORITIES):
        assert sum(map(calls(script), link.scripts)) <= 3
