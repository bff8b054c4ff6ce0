"""Items in Parquet: a queue's folder, a replay buffer's file, and files that others wrote."""

import datetime
import os
import signal
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import rl_transport as rt
from rl_transport._tools.archive.parquet import folder
from tests.archive.support import take_all
from tests.archive.test_round_trips import VALUES
from tests.codec.compare import fingerprint
from tests.support import eventually

ODD = [
    {"_frame": 1, "": 2, "empty": {}, "mixed": [1, "a"], "text": np.array(["a", "b"])},
    {"mixed": "a", "empty": [{}], "half": np.ones(2, "f2"), "big": np.array([2**63], "u8")},
    {"half": [0.5], "big": [-1], "text": "ab", "none": np.zeros((2**40, 0)), "c": np.ones(1, "c8")},
    {"bytes": torch.zeros(4, dtype=torch.uint8).view(torch.float8_e5m2), "no": torch.zeros(0, 3)},
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "archive.parquet"


def fields(path):
    table = pq.read_table(path)
    return table.select([name for name in table.column_names if name[0] != "_"]).to_pylist()


@pytest.mark.parametrize("batch", [1, 100])
@pytest.mark.parametrize("kind", [rt.Queue, rt.ReplayBuffer])
def test_values_come_back_exactly(run, restored, path, monkeypatch, kind, batch):
    monkeypatch.setattr("rl_transport._tools.archive.rows.BATCH_ITEMS", batch)
    monkeypatch.setattr("rl_transport._tools.archive.saving.BATCH_ITEMS", batch)
    source, values = kind(run, "source"), VALUES + ODD
    for index, value in enumerate(values):
        (source.put if kind is rt.Queue else source.add)(value, version=index)
    assert rt.archive(source, path, drain=True) == rt.load(path, restored) == len(values)
    found = [(fingerprint(item.value), item.version) for item in take_all(restored)]
    assert found == [(fingerprint(value), index) for index, value in enumerate(values)]
    assert pq.read_table(path)["_version"].to_pylist() == list(range(len(values)))


def test_fields_are_ordinary_columns(queue, path):
    chat = [{"role": "user", "content": "é"}]
    arrays = {"tokens": np.arange(3), "kl": torch.tensor([[0.5]], dtype=torch.bfloat16)}
    others = {"image": np.full((1, 2), 7, np.uint8), "info": {"won": np.True_}}
    queue.put({"reward": torch.tensor(0.25), "chat": chat, **arrays, **others}, worker=2)
    rt.archive(queue, path, drain=True)
    expected = {"reward": 0.25, "chat": chat, "tokens": [0, 1, 2], "kl": [[0.5]]}
    assert fields(path) == [{**expected, "image": b"\7\7", "info": {"won": True}}]
    assert pq.read_table(path)["_worker"].to_pylist() == [2]


def test_later_items_widen_the_columns_of_all_parts(queue, path):
    for value in [{"reward": 0}, {"reward": 0.5, "note": "new"}, {"reward": "high"}]:
        queue.put(value)
        rt.archive(queue, path, drain=True)
    assert len({pq.read_schema(part) for part in path.iterdir()}) == 1
    assert [tuple(row.values()) for row in fields(path)] == [(0, None), (0.5, "new"), (None, None)]


def test_keys_that_are_data_do_not_add_columns_for_ever(queue, path):
    queue.put_many({f"id{n}": n, "seen": {f"id{n}": n}} for n in range(600))
    rt.archive(queue, path, drain=True)
    assert pq.read_metadata(path / "part-00000001.parquet").num_columns < 520


def test_small_batches_share_a_part_and_one_archive_writes(run, queue, path, background):
    archived = background(rt.archive, queue, path)
    for number in range(3):
        queue.put({"n": number})
        eventually(lambda: queue.groups().get("archive") == 0)
    eventually(lambda: any(path.glob("part*")))
    with pytest.raises(rt.Unavailable, match="another archive"):
        rt.archive(queue, path, group="archive2", drain=True)
    queue.finish()
    assert archived.result(60) == 3
    assert os.listdir(path) == ["part-00000001.parquet"]


def archive_until_killed(pipe, url, run_name, path, syncs):
    fsync, left = os.fsync, iter(range(syncs))

    def fatal(descriptor):
        if next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        fsync(descriptor)

    os.fsync = fatal
    rt.archive(rt.Queue(rt.connect(url, run_name), "rollouts"), path, drain=True)


@pytest.mark.parametrize("syncs", [2, 3, 4], ids=["in a draft", "before the ack", "widening"])
def test_a_killed_archive_leaves_whole_parts(queue, restored, path, spawn, server, run_name, syncs):
    queue.put({"n": 0})
    rt.archive(queue, path, drain=True)
    queue.put({"n": 1, "late": True})
    assert spawn(archive_until_killed, server.url, run_name, path, syncs).join() == -9
    assert fields(path)[0]["n"] == 0
    rt.archive(queue, path, drain=True)
    assert fields(path) == [{"n": 0, "late": None}, {"n": 1, "late": True}]
    assert not list(path.glob(".*"))


def test_a_full_part_is_left_alone(queue, restored, path, monkeypatch):
    monkeypatch.setattr(folder, "_PART_BYTES", 1)
    queue.put_many(range(1500))
    rt.archive(queue, path, drain=True)
    assert len(os.listdir(path)) == 2
    assert rt.load(path, restored, start=1200) == 301
    assert take_all(restored).values == list(range(1199, 1500))


def test_a_snapshot_replaces_only_its_own_and_only_when_whole(run, path):
    buffer, stop = rt.ReplayBuffer(run, "buffer"), threading.Event()
    for count in (1, 2):
        buffer.add("item", priority=count)
        assert rt.archive(buffer, path) == count
    buffer.add("item")
    stop.set()
    with pytest.raises(rt.TransportError, match="stopped"):
        rt.archive(buffer, path, stop=stop)
    with pytest.raises(rt.CodecError, match="holds buffer 'buffer' of run"):
        rt.archive(rt.ReplayBuffer(run, "other"), path)
    assert pq.read_table(path)["_priority"].to_pylist() == [1, 2]
    assert os.listdir(path.parent) == [path.name]


def test_somebody_elses_files_are_left_alone(run, queue, path):
    path.mkdir()
    pq.write_table(pa.table({"prompt": ["mine"]}), mine := path / "train.parquet")
    buffer = rt.ReplayBuffer(run, "buffer")
    for source, target, message in [
        (queue, path, "train.parquet in .* is no part of an archive"),
        (queue, mine, "is a file, but"),
        (buffer, path, "is a folder, but"),
        (buffer, mine, "is no snapshot"),
    ]:
        with pytest.raises((ValueError, rt.CodecError), match=message):
            rt.archive(source, target, drain=True)
    assert (os.listdir(path), fields(path)) == ([mine.name], [{"prompt": "mine"}])


def test_anyones_prompts_load(restored, tmp_path):
    rows = [
        {"prompt": [{"role": "user", "content": "é"}], "n": n, "day": datetime.date(2024, 2, 1)}
        for n in (1, None)
    ]
    for number, row in enumerate(rows):
        pq.write_table(pa.Table.from_pylist([row]), tmp_path / f"train-{number}.parquet")
    assert rt.load(tmp_path / "train-0.parquet", restored) == 1
    assert rt.load(tmp_path, restored) == 2
    assert take_all(restored).values == [row | {"day": "2024-02-01"} for row in (rows[0], *rows)]


def test_a_row_that_python_cannot_hold_is_named(restored, path):
    pq.write_table(pa.table({"at": pa.array([None, 2**62], pa.timestamp("ms"))}), path)
    with pytest.raises(rt.CodecError, match=r"^row 2 of .*Nothing was loaded"):
        rt.load(path, restored)
    assert rt.load(path, restored, skip_bad=True) == 1


@pytest.mark.parametrize("damage", ["cut", "flipped", "text"])
def test_a_damaged_file_loads_nothing(run, restored, path, damage):
    buffer = rt.ReplayBuffer(run, "buffer")
    buffer.add_many(np.random.default_rng(0).bytes(100_000) for _ in range(2))
    rt.archive(buffer, path)
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    path.write_bytes({"cut": data[:-9], "flipped": data, "text": b"prompt\n"}[damage])
    with pytest.raises(rt.CodecError, match=r"(?s)cannot be read as Parquet.*Nothing was loaded"):
        rt.load(path, restored)


def test_without_pyarrow_the_extra_is_named(queue, path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, folder.__name__)
    with pytest.raises(ValueError, match=r"\[parquet\] extra"):
        rt.archive(queue, path, drain=True)
