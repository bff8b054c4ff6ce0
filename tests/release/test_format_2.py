"""What version 0.2.0 has stored opens whole, and work goes on in it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rl_transport as rt
from tests.release.stored_2 import RUN, model, step, value
from tests.support import RedisProcess

STORED = Path(__file__).parent / "format-2"
VALUES = [value(number) for number in range(4)]


@pytest.fixture
def run(tmp_path):
    shutil.copy(STORED / "dump.rdb", tmp_path)
    server = RedisProcess(tmp_path)
    with rt.connect(server.url, RUN) as joined:
        yield joined
    server.kill()


def test_compressed_episodes_and_items(run):
    np.testing.assert_equal(rt.TrainerFetcher(run).fetch(range(4), timeout=0).values, VALUES)
    np.testing.assert_equal(rt.Queue(run, "samples").get(4, timeout=0).values, VALUES)


def test_weights_in_pieces_and_deltas(run):
    weights = rt.Weights(run)
    assert weights.versions() == [2, 4, 5]
    assert weights.publish(model(6)) == 6
    for version in (2, 5, 6):
        np.testing.assert_equal(weights.get(version).value, model(version))


def test_a_table_of_indexed_groups(run):
    table = rt.Table(run, "rows", reader="trainer")
    table.load_state_dict(json.loads((STORED / "checkpoint.json").read_text()))
    assert table.add_groups([0, 2, 5], shared={"prompt": list("xyz")}) == []
    assert [drop["key"] for drop in table.recent_drops()] == [10, 11]
    batch = table.take(
        "train", 8, at_least=2, max_version=5, redo="rollout", token_columns=["response"]
    )
    assert (batch.keys, batch.tokens) == ([2, 3], {"response": 3})
    assert table.take("rollout", 2, timeout=0).values == [{"prompt": "c"}] * 2


def test_a_table_is_seen_before_it_is_converted_and_counts_its_cells_after(tmp_path):
    shutil.copy(STORED / "dump.rdb", tmp_path)
    server = RedisProcess(tmp_path)
    with rt.Observer(server.url) as observer:
        before = observer.peek(RUN, "rows", 3)
        assert [part["name"] for part in before["parts"]] == ["prompt", "response"]
        with rt.connect(server.url, RUN) as run:
            table = rt.Table(run, "rows")
            assert observer.peek(RUN, "rows", 3) == before
            table.drop(table.rows())
    prefix = f"rlt:{{{RUN}}}:table:rows:"
    assert server.client.hmget(f"{prefix}state", "cells", "#bytes") == [b"0", b"0"]
    assert not server.client.exists(*(prefix + key for key in ("rows", "records", "sources")))
    server.kill()


@pytest.mark.parametrize("source", ["run", "steps.parquet"])
def test_trajectories(run, source):
    buffer = rt.TrajectoryBuffer(run, "steps" if source == "run" else "restored")
    if source != "run":
        assert rt.load(STORED / source, buffer) == 6
    sample = buffer.transitions(3, n_step=2, gamma=1, timeout=20)
    assert sample.data["reward"].tolist() == [4 + 5] * 3 and sample.versions.tolist() == [7] * 3
    assert sample.data["discount"].tolist() == [0] * 3
    np.testing.assert_equal(sample.data["next_obs"][0], step(6)["obs"])


@pytest.mark.parametrize("source", ["replay.parquet", "replay.jsonl"])
def test_snapshots(run, source):
    buffer = rt.ReplayBuffer(run, "restored")
    assert rt.load(STORED / source, buffer) == 4
    (batch,) = buffer.scan()
    np.testing.assert_equal(batch.values, VALUES)
    assert batch.priorities.tolist() == [1, 2, 3, 4]
    settings = {entry["name"]: entry["settings"] for entry in run.status()["objects"]}
    assert settings["restored"]["max_items"] == 9


def test_a_queues_folder_of_parts(run):
    queue = rt.Queue(run, "restored")
    assert rt.load(STORED / "queue.parquet", queue) == 4
    np.testing.assert_equal(queue.get(4, timeout=0).values, VALUES)
