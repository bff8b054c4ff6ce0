"""What version 0.3.0 has stored opens whole, and work goes on in it."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import rl_transport as rt
from tests.release.stored_2 import RUN, model
from tests.release.stored_3 import COUNT, value
from tests.support import RedisProcess

STORED = Path(__file__).parent / "format-3"


@pytest.fixture
def run(tmp_path):
    shutil.copy(STORED / "dump.rdb", tmp_path)
    server = RedisProcess(tmp_path)
    with rt.connect(server.url, RUN) as joined:
        yield joined
    server.kill()


def test_episodes_in_bundles_that_are_partly_freed(run):
    fetcher = rt.TrainerFetcher(run)
    left = [number for number in range(3, 2 * COUNT, 2) if number not in (101, 103)]
    with fetcher.fetch(left, timeout=0) as batch:
        np.testing.assert_equal(batch.values, list(map(value, left)))
        assert [(item.version, item.steps) for item in batch] == [(number, 3) for number in left]
    with pytest.raises(rt.Gone):
        fetcher.fetch([101], timeout=0)
    assert (fetcher.stats()["items"], fetcher.stats()["bytes"]) == (0, 0)


def test_a_queue_with_a_dead_letter_in_a_bundle(run):
    queue = rt.Queue(run, "samples")
    with queue.get(COUNT, at_least=1, timeout=0) as batch:
        np.testing.assert_equal(batch.values, list(map(value, range(11, COUNT))))
    np.testing.assert_equal([item.value for item in queue.dead_letters()], [value(10)])
    assert queue.discard() == 1
    assert (queue.stats()["items"], queue.stats()["bytes"]) == (0, 0)


def test_a_paced_table_with_trimmed_groups(run):
    table = rt.Table(run, "rows", reader="trainer")
    table.load_state_dict(json.loads((STORED / "checkpoint.json").read_text()))
    batch = table.take("train", 8, at_least=1, version=0, timeout=0)
    assert [len(row["response"]) - 1 for row in batch.values] == batch.keys == [4, 5, 6, 8, 9]
    assert table.stats()["dropped_unused"] == 3
    assert table.take("rollout", 4, version=0, timeout=0).values == [{"prompt": "d"}] * 4


def test_the_next_launch_hides_the_weights_from_workers(run):
    np.testing.assert_equal(rt.Weights(run).latest(timeout=0).value, model(3))
    run.begin()
    with pickle.loads(pickle.dumps(run)) as worker, pytest.raises(rt.Timeout):
        rt.Weights(worker).latest(timeout=0)


@pytest.mark.parametrize("source", ["run", "steps.parquet"])
def test_a_vector_writers_steps(run, source):
    buffer = rt.TrajectoryBuffer(run, "steps" if source == "run" else "restored", seed=0)
    if source != "run":
        assert rt.load(STORED / source, buffer) == 8
    buffer.sync()
    sample = buffer.sample(50, 4, across_episodes=True, timeout=20)
    windows = zip(sample.data["obs"].tolist(), sample.is_first.tolist(), strict=True)
    assert {(*obs, first[2]) for obs, first in windows} == {
        (0, 1, 2, 3, False),
        (10, 11, 99, 12, False),
        (11, 99, 12, 13, True),
    }
