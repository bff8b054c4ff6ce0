"""The columns that an archive gives to values which disagree, and where it keeps its drafts."""

import errno
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rl_transport as rt
from tests.archive.test_parquet import fields


@pytest.fixture
def path(tmp_path):
    return tmp_path / "archive.parquet"


def chat(argument, content="hi"):
    call = {"function": {"name": "f", "arguments": {"x": argument}}}
    return [
        {"role": "user", "content": content, "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]


CASES = {
    "leaf": ([chat(1), chat("1"), chat([1]), chat(2)], [chat(1), chat(None), chat(None), chat(2)]),
    "parts": (
        [chat(1), chat(1, [{"text": "é"}]), chat(1), chat(1)],
        [chat(1), chat(1, '[{"text": "é"}]'), chat(1), chat(1)],
    ),
    "odd_first": (["failed", chat(1), chat(2), chat(3)], [None, chat(1), chat(2), chat(3)]),
    "element": ([[1, "a", 2], [3], [], None], [[1, None, 2], [3], [], None]),
    "answer": ([4, "x", "y", "z"], ["4", "x", "y", "z"]),
    "reward": ([True, 0.5, 2, "none"], [1, 0.5, 2, None]),
    "arrays": (
        [np.ones(1, "i1"), np.array([0.5], "f4"), [2], np.array([True])],
        [[1], [0.5], [2], [1]],
    ),
}


@pytest.mark.parametrize("batch", [1, 100])
@pytest.mark.parametrize("kind", [rt.Queue, rt.ReplayBuffer])
def test_an_odd_leaf_costs_only_itself(run, path, monkeypatch, kind, batch):
    monkeypatch.setattr("rl_transport._tools.archive.rows.BATCH_ITEMS", batch)
    monkeypatch.setattr("rl_transport._tools.archive.saving.BATCH_ITEMS", batch)
    source = kind(run, "source")
    for row in range(4):
        value = {name: given[row] for name, (given, _) in CASES.items()}
        (source.put if kind is rt.Queue else source.add)(value)
    rt.archive(source, path, drain=True)
    found = pq.read_table(path, columns=list(CASES)).to_pydict()
    assert found == {name: expected for name, (_, expected) in CASES.items()}


def test_a_later_archive_keeps_the_columns_and_their_dtypes(queue, path):
    for values in [[np.ones(2, "f4")] * 3, ["odd", np.ones(1, "f4")]]:
        queue.put_many({"logprobs": value} for value in values)
        rt.archive(queue, path, drain=True)
    assert [row["logprobs"] for row in fields(path)] == [[1, 1]] * 3 + [None, [1]]
    assert pq.read_table(path)["logprobs"].type == pa.list_(pa.float32())


def test_the_folder_holds_nothing_but_whole_parts(queue, path, monkeypatch):
    path.mkdir()
    (path / ".part-00000001.parquet.draft").write_text("left by a crash")
    seen, write = set(), pq.ParquetWriter.write_table
    monkeypatch.setattr(
        pq.ParquetWriter, "write_table", lambda *args: (write(*args), seen.update(os.listdir(path)))
    )
    for value in [{"n": 0}, {"n": 1, "late": True}]:
        queue.put(value)
        rt.archive(queue, path, drain=True)
    assert seen == {"part-00000001.parquet", "part-00000002.parquet"}
    assert os.listdir(path.parent) == [path.name]


def test_a_folder_that_is_a_mount_point_is_written(queue, path, monkeypatch):
    def replace(source, target):
        if source.parent != target.parent:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        os.replace(source, target)

    monkeypatch.setattr(Path, "replace", replace)
    queue.put({"n": 0})
    rt.archive(queue, path, drain=True)
    assert (fields(path), os.listdir(path.parent)) == ([{"n": 0}], [path.name])
