"""A run that format 1 has stored opens whole, and work goes on in it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rl_transport as rt
from tests.release.stored import RUN, Counter, value
from tests.support import RedisProcess

STORED = Path(__file__).parent / "format-1"


@pytest.fixture
def stored(tmp_path):
    shutil.copy(STORED / "dump.rdb", tmp_path)
    server = RedisProcess(tmp_path)
    yield server
    server.kill()


@pytest.fixture
def run(stored):
    with rt.connect(stored.url, RUN) as joined:
        yield joined


def assert_values(found, numbers):
    np.testing.assert_equal(list(found), [value(number) for number in numbers])


def test_it_has_every_kind_of_object(run):
    kinds = {entry["kind"]: entry["stats"]["items"] for entry in run.status()["objects"]}
    assert kinds == {"episodes": 4, "weights": 2, "queue": 5, "table": 4, "replay": 3, "envs": 0}


def test_episodes(run):
    fetcher = rt.TrainerFetcher(run)
    with pytest.raises(rt.Gone):
        fetcher.fetch([1], timeout=0)
    with fetcher.fetch(range(2, 6), timeout=0) as batch:
        assert_values(batch.values, range(2, 6))
        labels = [(item.worker, item.steps, item.version, item.via) for item in batch[:2]]
        assert labels == [(0, 2, 7, "inline"), (1, 3, 7, "redis")]
    publisher = rt.RolloutPublisher(run, 0, 2)
    assert publisher.wanted() == [6]
    assert publisher.store("next") == 6
    with pytest.raises(rt.ConfigMismatch):
        rt.TrainerFetcher(run, max_bytes="2MB")


def test_weights(run):
    weights = rt.Weights(run)
    assert_values([weights.latest(timeout=0).value], [3])
    assert (weights.version, weights.publish("next")) == (2, 3)


def test_queue(run):
    trainer = rt.Queue(run, "samples", reader="trainer")
    trainer.load_state_dict(json.loads((STORED / "checkpoint.json").read_text()))
    batch = trainer.get(9, at_least=1, timeout=0)
    assert_values(batch.values, range(2, 6))
    assert [item.version for item in batch] == [2, 3, 4, 5]
    queue = rt.Queue(run, "samples")
    assert_values([item.value for item in queue.dead_letters(group="audit")], [0])
    assert_values(queue.get(9, at_least=1, group="audit", timeout=0).values, range(1, 6))


def test_table(run):
    table = rt.Table(run, "rows")
    batch = table.take("rollout", 2, timeout=0)
    assert [(item.key, item.age, len(item.value["response"])) for item in batch] == [(3, 1, 4)]
    table.write(batch.keys, {"response": [np.arange(9)]}, completes=batch)
    with table.take("train", 4, timeout=0) as batch:
        rows = sorted(batch, key=lambda item: item.key)
        assert_values([row.value["prompt"] for row in rows], [0, 0, 1, 1])
        responses = [row.value["response"].tolist() for row in rows]
        assert responses == [list(range(length)) for length in (1, 2, 3, 9)]
    assert table.metrics() == {"reward": [0.5]}
    assert (table.stats()["bytes"], table.allocate(2)) == (0, range(4, 6))


@pytest.mark.parametrize("source", ["server", "archive"])
def test_replay(run, source):
    replay = rt.ReplayBuffer(run, "replay")
    if source == "archive":
        replay.clear()
        rt.load(STORED / "replay.jsonl", replay)
    (page,) = replay.scan()
    assert_values(page.values, [1, 2, 3])
    sample = replay.sample(200, timeout=0)
    chances = dict(zip(sample.keys, sample.probabilities, strict=True))
    assert chances == dict(zip(page.keys, [1 / 8, 3 / 8, 4 / 8], strict=True))


def test_envs(run):
    with rt.EnvPool(run, 1, make_env=Counter, threads=1) as pool:
        pool.reset(seeds=8, timeout=20)
        assert pool.receive(timeout=20)[0].observation == 8


def test_a_later_format_is_refused_by_name(stored):
    (key,) = stored.client.keys("rlt:*:run")
    stored.client.hset(key, "format", 4)
    with pytest.raises(rt.ConfigMismatch, match="format 4"):
        rt.connect(stored.url, RUN)
