"""Archiving what one stage of a table consumes."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import rl_transport as rt
from tests.archive.support import records, values
from tests.support import eventually

STAGES = {"rollout": ["prompt"], "train": ["tokens"]}


@pytest.fixture
def table(run):
    return rt.Table(run, "samples", stages=STAGES, group_size=2)


def play(table, groups, version=0):
    table.add_groups(groups, shared={"prompt": [f"p{group}" for group in groups]})
    batch = table.take("rollout", 2 * len(groups))
    tokens = [np.arange(row + 1) for row in batch.keys]
    table.write(batch.keys, {"tokens": tokens}, completes=batch, version=version)


def drain(table, target):
    return rt.archive(table, target, stage="train", drain=True)


def test_parquet_has_the_consumed_rows_and_the_dropped_groups(table, tmp_path, background):
    folder = tmp_path / "rows.parquet"
    assert drain(table, folder) == 0
    following = background(rt.archive, table, folder, stage="train")
    play(table, [0], version=1)
    play(table, [1, 2], version=5)
    table.drop([5])
    table.finish()
    with table.take("train", 2, min_version=2):
        pass

    assert following.result(20) == 4
    rows = pq.read_table(folder).sort_by("_key").to_pylist()
    names = "_key", "_group", "_version", "_dropped", "prompt", "tokens"
    assert [tuple(map(row.get, names)) for row in rows] == [
        (0, 0, 1, "stale", None, None),
        (2, 1, 5, "", "p1", [0, 1, 2]),
        (3, 1, 5, "", "p1", [0, 1, 2, 3]),
        (4, 2, 5, "discarded", None, None),
    ]
    assert [table.stats()[name] for name in ("bytes", "unarchived")] == [0, 0]


def test_a_named_reader_s_rows_are_saved_once_they_are_committed(table, run, target):
    drain(table, target)
    play(table, [0, 1, 2])
    trainer = rt.Table(run, "samples", reader="trainer")
    trainer.take("train", 2).ack()
    state = trainer.state_dict()
    trainer.take("train", 2).ack()
    assert drain(table, target) == 0

    trainer = rt.Table(run, "samples", reader="trainer")
    trainer.load_state_dict(state)
    assert drain(table, target) == 2
    trainer.take("train", 2).ack()
    table.drop(table.rows())
    drain(table, target)
    found = [(each["key"], each["value"]["_dropped"]) for each in records(target)]
    assert sorted(found) == [(0, ""), (1, ""), (2, ""), (3, ""), (4, "discarded")]


def test_rows_that_could_not_be_written_stay_and_none_is_written_twice(
    table, path, restored, monkeypatch
):
    drain(table, path)
    play(table, [0, 1])
    table.take("train", 4).ack()

    def fail(descriptor):
        if path.stat().st_size:
            raise OSError("the disk is full")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk is full"):
        patch.setattr("os.fsync", fail)
        drain(table, path)
    assert table.stats()["unarchived"] == 4
    drain(table, path)
    assert [each["key"] for each in records(path)] == [0, 1, 2, 3]

    rt.load(path, restored)
    assert restored.get(4)[3].value["tokens"].tolist() == [0, 1, 2, 3]


def test_a_stopped_archive_holds_writers_back_until_it_leaves(run, path, invoke):
    table = rt.Table(run, "samples", stages={"train": ["x"]}, max_bytes=15_000)
    words = "archive", "samples", str(path), "--stage", "train", "--drain"
    assert "table keeps new items" in invoke(*words).output
    table.write([0], {"x": [bytes(10_000)]})
    table.take("train", 1).ack()
    with pytest.raises(rt.Timeout):
        table.write([1], {"x": [bytes(10_000)]}, timeout=0.01)
    with pytest.raises(rt.Timeout):  # and not Full, since room will come
        table.take("train", 1, timeout=0.01)

    result = invoke(*words, "--leave")
    assert "Archived 1 row." in result.output and values(path) == [{"_group": 0, "_dropped": ""}]
    table.write([1], {"x": [bytes(10_000)]}, timeout=20)
    table.take("train", 1).ack()
    assert table.stats()["bytes"] == 0


def test_clear_empties_the_log_and_a_newer_archive_takes_over(table, path, tmp_path, background):
    drain(table, path)
    play(table, [0])
    table.take("train", 2).ack()
    table.clear()
    first = background(rt.archive, table, path, stage="train")
    play(table, [1])
    table.take("train", 2).ack()
    eventually(lambda: not table.stats()["unarchived"])

    assert drain(table, tmp_path / "other.jsonl") == 0
    with pytest.raises(rt.LeaseLost, match="newer reader"):
        first.result(20)
    assert [each["key"] for each in records(path)] == [2, 3]


def test_mistakes(table, queue, path, invoke):
    with pytest.raises(ValueError, match="needs stage"):
        rt.archive(table, path)
    with pytest.raises(ValueError, match="has no stage 'training'"):
        rt.archive(table, path, stage="training")
    with pytest.raises(ValueError, match="for queues"):
        rt.archive(table, path, stage="train", consume=True)
    with pytest.raises(ValueError, match="stage is for tables"):
        rt.archive(queue, path, stage="train")
    drain(table, path)
    with pytest.raises(ValueError, match="archived at stage 'train'"):
        rt.archive(table, path, stage="rollout")
    assert "add --stage" in invoke("archive", "samples", str(path)).output
    assert "no table 'rollouts'" in invoke("archive", "rollouts", str(path), "--stage", "a").output
