"""Processes that are stopped in the middle of a call, killed, or left behind."""

import threading

import numpy as np
import pytest

import rl_transport as rt
from rl_transport._payload.payloads import Payloads
from tests.episodes.support import PATIENCE
from tests.support import cut_off, eventually


def layers(value):
    return {name: np.full(300_000, value, np.float32) for name in "abcd"}


def values_in(weights):
    return {float(bound(layer)) for layer in weights.values() for bound in (np.min, np.max)}


def read_in_two_halves(pipe, url, name, silence):
    class Halting(np.ndarray):
        def __array_function__(self, function, types, arguments, keywords):
            if function is np.copyto:
                pipe.send("halfway")
                pipe.recv()
            return super().__array_function__(function, types, arguments, keywords)

    target = layers(0)
    with rt.connect(url, name, heartbeat_timeout=silence) as run:
        weights = rt.Weights(run)
        weights.poll()
        pipe.send("reading")
        pipe.recv()
        item = weights.latest(into={**target, "c": target["c"].view(Halting)})
        pipe.send((item.version, values_in(target), weights.poll().version))


@pytest.fixture(params=["redis", "shm"])
def overtaken(request, server, run_name, join, spawn):
    """Starts a reader that is halfway through v3 while v4 to v6 are published."""

    def start(silence):
        trainer = rt.Weights(join(), keep=2, via=request.param)
        reader = spawn(read_in_two_halves, server.url, run_name, silence)
        assert reader.receive() == "reading"
        trainer.publish(layers(3), version=3)
        reader.send()
        assert reader.receive() == "halfway"
        reader.pause()
        for version in (4, 5, 6):
            trainer.publish(layers(version))
        return trainer, reader

    return start


def test_a_read_pins_its_version_beyond_keep(overtaken):
    trainer, reader = overtaken(silence=30)
    assert trainer.stats()["items"] == 3
    reader.resume()
    reader.send()
    assert reader.receive() == (3, {3}, 6)
    assert trainer.stats()["items"] == 2


def test_a_reader_taken_for_dead_loses_its_pin_and_still_gets_a_whole_version(overtaken):
    trainer, reader = overtaken(silence=1)
    eventually(lambda: trainer.stats()["items"] == 2)
    for version in (7, 8, 9):
        trainer.publish(layers(version))
    reader.resume()
    reader.send()
    assert reader.receive() == (3, {3}, 9)


def publish_with_a_halt(pipe, url, name, step, elements):
    original = getattr(Payloads, step)

    def halting(*arguments):
        if threading.current_thread() is threading.main_thread():
            setattr(Payloads, step, original)
            pipe.send("halfway")
            pipe.recv()
        return original(*arguments)

    with rt.connect(url, name, heartbeat_timeout=1) as run:
        weights = rt.Weights(run)
        weights.publish(layers(1))
        setattr(Payloads, step, halting)
        pipe.send(weights.publish({"w": np.full(elements, 2, np.float32)}))


@pytest.mark.parametrize(
    ("step", "elements"),
    [("readers", 10_000_000), ("readers", 30_000_000), ("reclaim", 30_000_000)],
)
def test_a_publisher_taken_for_dead_as_it_chooses_a_carrier_carries_on(
    server, run_name, spawn, worker, step, elements
):
    """The smaller size is one record if all readers are on this host. The larger is in pieces."""
    worker.poll()
    trainer = spawn(publish_with_a_halt, server.url, run_name, step, elements)
    assert trainer.receive() == "halfway"
    members = f"rlt:{{{run_name}}}:alive"
    assert server.client.zcard(members) == 2
    cut_off(server.url, trainer.pid)
    eventually(lambda: server.client.zcard(members) == 1)
    trainer.resume()
    trainer.send()
    assert trainer.receive() == 2
    assert values_in(worker.poll().value) == {2}


def follow(pipe, url, name, last):
    target, seen = layers(0), []
    with rt.connect(url, name) as run:
        weights = rt.Weights(run)
        weights.poll()
        pipe.send("reading")
        while weights.version != last:
            weights.latest(into=target, min_version=(weights.version or 0) + 1, timeout=PATIENCE)
            seen.append((weights.version, values_in(target)))
    pipe.send(seen)


@pytest.mark.parametrize("remote", [False, True])
def test_readers_that_race_the_trainer_never_see_a_mixture(server, run_name, join, spawn, remote):
    trainer = rt.Weights(join(), keep=1)
    readers = [spawn(follow, server.url, run_name, 40, remote=remote) for _ in range(2)]
    assert [reader.receive() for reader in readers] == ["reading"] * 2
    for version in range(1, 41):
        trainer.publish(layers(version))
    for reader in readers:
        seen = reader.receive()
        assert seen == [(version, {version}) for version in sorted(dict(seen))]
    assert (trainer.stats()["items"], trainer.stats()["dropped"]) == (1, 0)


def play(pipe, url, name, worker, applies):
    policy = np.empty(4)
    with rt.connect(url, name) as run, rt.RolloutPublisher(run, worker, 3) as publisher:
        weights = rt.Weights(run)
        weights.latest(into=policy, timeout=PATIENCE)
        for number in publisher.requests(timeout=PATIENCE):
            if applies:
                weights.poll(into=policy)
            publisher.store(float(policy.sum()), number=number, version=weights.version)


def test_a_worker_that_never_applies_new_weights_shows_as_behind(server, run_name, join, spawn):
    run = join()
    trainer, fetcher = rt.Weights(run), rt.TrainerFetcher(run)
    trainer.publish(np.ones(4))
    for worker in range(3):
        spawn(play, server.url, run_name, worker, worker != 1)
    assert fetcher.fetch(range(3), timeout=PATIENCE).values == [4, 4, 4]
    trainer.publish(np.zeros(4))
    batch = fetcher.fetch(range(3, 6), timeout=PATIENCE)
    assert [(item.version, item.value) for item in batch] == [(2, 0), (1, 4), (2, 0)]
    assert [worker["weights"]["policy"] for worker in run.status()["workers"]] == [2, 1, 2]
    assert trainer.stats()["version"] == 2
