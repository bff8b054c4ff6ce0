"""Deleting one object of a run."""

import gymnasium
import numpy as np
import pytest

import rl_transport as rt
from tests.faults.objects import OBJECTS
from tests.support import eventually

LARGE = np.arange(50_000)


def keys(server, run_name, *words):
    found = [key.decode() for key in server.client.keys(f"rlt:*{run_name}*")]
    return [key for key in found if any(word in key for word in words)]


@pytest.mark.parametrize("via", ["redis", "shm"])
@pytest.mark.parametrize("kind", OBJECTS)
def test_all_of_it_goes_and_nothing_else(join, server, run_name, background, kind, via):
    run = join()
    neighbour = rt.Queue(run, "queue*")
    neighbour.put("stays")
    own, other, idle = kind(run, via), kind(join()), kind(join())
    own.write(0, LARGE)
    assert (other.read(0) == LARGE).all()
    own.write(1, LARGE)
    waiting = background(lambda: [other.read(9) for _ in range(2)])
    eventually(lambda: server.client.pubsub_shardchannels(f"*{run_name}*:data"))

    with own.handle:
        own.handle.delete()
    own.handle.delete()
    for call in (waiting.result, idle.handle.stats, lambda: idle.read(0)):
        with pytest.raises(rt.Gone, match="has been deleted"):
            call()
    other.handle.close()
    assert [entry["name"] for entry in run.status()["objects"]] == ["queue*"]
    scopes = (":episodes:", ":weights:", "}:queue:queue:", ":table:", ":replay:")
    assert keys(server, run_name, ":chunk:", "}:payloads", "}:areas", *scopes) == []
    assert len(keys(server, run_name, ":seat:")) == 1
    assert neighbour.get().values == ["stays"]

    fresh = kind(run)
    assert fresh.handle.stats()["produced"] == 0
    fresh.write(0, "new")
    for call in (idle.handle.stats, lambda: idle.read(0)):
        with pytest.raises(rt.Gone):
            call()
    assert fresh.read(0) == "new"


@pytest.mark.core
def test_the_name_is_free_for_other_settings_and_indices(join):
    table = rt.Table(run := join(), "table", stages={"a": ["x"]}, group_size=2)
    table.add_groups([0], shared={"x": [1]})
    table.delete()
    assert rt.Table(run, "table", stages={"b": ["x"]}).add_groups([0], {"x": [1]}) == [0]


def test_unconfirmed_writes_go_with_it(join):
    with join() as run, rt.Queue(run, "queue", max_items=1) as queue:
        for number in range(3):
            queue.put(number, confirm=False)
        queue.delete()
        assert run.status()["objects"] == []


def test_trajectories_and_pools(join, server, run_name):
    run = join()
    buffer, learner = rt.TrajectoryBuffer(run, "steps"), rt.TrajectoryBuffer(join(), "steps")
    buffer.writer().append({"obs": LARGE})
    buffer.flush()
    learner.sample(1)
    buffer.delete()
    with pytest.raises(rt.Gone, match="has been deleted"):
        learner.sync()
    learner.close()
    pool = rt.EnvPool(run, 2, make_env=lambda: gymnasium.make("CartPole-v1"), threads=1)
    pool.reset()
    pool.receive(at_least=2)
    pool.delete()
    assert keys(server, run_name, ":trajectories:", ":envs:", ":chunk:", ":seat:") == []


def test_a_hosts_copy_of_large_weights_goes_too(join, shm):
    trainer, reader = rt.Weights(join(), via="redis"), rt.Weights(join())
    trainer.publish({"w": np.ones(10**7)})
    reader.latest()
    assert list(shm.glob("*-host-*"))
    trainer.delete()
    assert not list(shm.glob("*-host-*"))
