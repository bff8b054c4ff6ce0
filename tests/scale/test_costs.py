"""What the usual calls cost, in counts that do not depend on the machine."""

import sys
from pathlib import Path

import numpy as np
import pytest

import rl_transport as rt
from rl_transport._run import waiting
from rl_transport._server.server import Server
from rl_transport._values import codec
from tests.scale import meter
from tests.support import sender_held_up

EPISODE = {"obs": np.zeros((32, 4), np.float32), "reward": np.ones(32), "info": {"seed": 1}}
NOT_FOR_ITEMS = "run", "payload"
"""The packages whose scripts are heartbeats and upkeep."""


class Episodes:
    def __init__(self, join):
        self.reader, self.writer = rt.TrainerFetcher(join()), rt.RolloutPublisher(join(), 0, 1)
        self.write, self.read_so_far = self.writer.store, 0

    def read(self, count):
        self.read_so_far += count
        return self.reader.fetch(range(self.read_so_far - count, self.read_so_far), timeout=0)


class Queue:
    def __init__(self, join):
        self.reader, self.writer = rt.Queue(join(), "queue"), rt.Queue(join(), "queue", via="auto")
        self.write, self.read = self.writer.put, self.reader.get


@pytest.fixture(params=[Episodes, Queue])
def pair(request, join):
    return request.param(join)


@pytest.fixture
def server(start_redis, monkeypatch):
    meter.install(monkeypatch)
    return start_redis()


@pytest.fixture
def scripts(monkeypatch):
    """The name of the script of each round trip."""
    names = []

    def run_and_note(server, script, *arguments, run=Server.run):
        if script.name.partition(".")[0] not in NOT_FOR_ITEMS:
            names.append(script.name)
        return run(server, script, *arguments)

    monkeypatch.setattr(Server, "run", run_and_note)
    return names


def test_128_items_take_at_most_twice_the_commands_of_one(server, pair, scripts):
    def commands():
        costs = meter.read(server.client)
        total = sum(costs[name]["commands"] for name in scripts)
        scripts.clear()
        return total

    def cycle(count):
        commands()
        with sender_held_up(pair.writer):
            for _ in range(count):
                pair.write(EPISODE, confirm=False)
        pair.writer.flush()
        writing = commands()
        batch = pair.read(count)
        reading = commands()
        batch.ack()
        return writing, reading, commands()

    for count in 1, 128, 1, 1, 1:  # the first calls introduce the two ends to each other
        cycle(count)
    for one, many in zip(cycle(1), cycle(128), strict=True):
        assert 0 < many <= 2 * one


def python_calls(action):
    """How many Python functions it calls in this thread, apart from the codec's."""
    count, of_codec = 0, str(Path(codec.__file__).parent)

    def note(frame, event, _):
        nonlocal count
        own, callers = frame.f_code.co_filename, frame.f_back.f_code.co_filename
        is_codec = own.startswith(of_codec) or callers.startswith(of_codec)
        count += event == "call" and not is_codec and own != __file__

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count


def test_an_unconfirmed_write_makes_8_python_calls_and_a_read_3_for_each_item(pair):
    def write():
        with sender_held_up(pair.writer):
            for _ in range(1024):
                pair.write(EPISODE, confirm=False)

    for _ in range(2):
        writing = python_calls(write)
        pair.writer.flush()
        reading = python_calls(lambda: [pair.read(256).ack() for _ in range(4)])
    assert 1024 < writing <= 8 * 1024
    assert 1024 < reading <= 3 * 1024


def test_a_requested_episode_costs_its_worker_one_round_trip(join, scripts):
    fetcher, publisher = rt.TrainerFetcher(join()), rt.RolloutPublisher(join(), 0, 1)
    fetcher.request(range(200))
    numbers = publisher.requests(timeout=0)
    for _ in range(10):
        publisher.store(EPISODE, number=next(numbers))
    scripts.clear()
    for expected in range(10, 110):
        assert publisher.store(EPISODE, number=next(numbers)) == expected
    # A worker that is held up for long between two episodes asks again.
    assert scripts.count("episodes.store_common") == 100 and len(scripts) <= 102


def test_a_worker_that_has_had_to_wait_claims_with_the_common_script(join, scripts):
    fetcher, publisher = rt.TrainerFetcher(join()), rt.RolloutPublisher(join(), 0, 1)
    numbers = publisher.requests(timeout=0)
    for expected in range(20):
        fetcher.request([expected])
        assert publisher.store(EPISODE, number=next(numbers)) == expected
    assert scripts.count("episodes.claim_common") == 20 and "episodes.claim" not in scripts


def test_a_fetch_of_eight_pages_polls_an_eighth_as_often(join, scripts, monkeypatch):
    monkeypatch.setattr(waiting, "POLL_SECONDS", 0.1)
    with pytest.raises(rt.Timeout):
        rt.TrainerFetcher(join()).fetch(range(8 * 1024), timeout=1.5)
    # It also looks when it begins, when its subscription has begun, and when its time is up.
    assert 1 <= scripts.count("episodes.fetch") / 8 <= 1 + 3


@pytest.mark.parametrize("count", [1, 128])
def test_unconfirmed_episodes_need_only_common_scripts(join, scripts, count):
    pair = Episodes(join)
    for _ in range(10):
        scripts.clear()
        with sender_held_up(pair.writer):
            for _ in range(count):
                pair.write(EPISODE, confirm=False)
        pair.writer.flush()
        pair.read(count).ack()
    assert scripts == [f"episodes.{name}_common" for name in ("store", "fetch", "free")]
