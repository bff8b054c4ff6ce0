"""Snapshots of a trajectory buffer."""

import itertools
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import rl_transport as rt
from rl_transport._objects.trajectories import log
from rl_transport._objects.trajectories.snapshots import Scan
from rl_transport._tools.archive.parquet import steps
from tests.archive.support import settings_of
from tests.codec.compare import fingerprint


@pytest.fixture
def path(tmp_path):
    return tmp_path / "steps.parquet"


def step(n):
    return {
        "obs": {"pixels": np.full((40, 40), n, np.uint8), "pair": (np.full((2, 1), n, "f2"), n)},
        "reward": n / 4,
        "logits": torch.full((2,), n, dtype=torch.bfloat16),
        "_step": n % 2 == 0,
        "n": n,
    }


@pytest.fixture
def saved(run):
    """Interleaved episodes with every kind of ending, of which the first is partly evicted."""
    buffer = rt.TrajectoryBuffer(run, "saved", sampler="prioritized", max_steps=28)
    writers = [buffer.writer(worker=worker) for worker in (None, 1)]
    endings = {
        8: ({"obs": step(99)["obs"]}, False),
        11: (None, True),
        16: (None, False),
        21: ({"n": 98}, True),
    }
    for n in range(30):
        writers[n % 2].append(step(n), priority=n + 1, version=n or None)
        if n < 3 or n % 4 == 0:
            buffer.flush()  # so that some endings come without a step
        if n in endings:
            writers[n % 2].end(endings[n][0], terminated=endings[n][1])
    writers[0].end(terminated=True)
    writers[1].end(terminated=False)
    buffer.flush()
    buffer.set_priorities(buffer.transitions(1, timeout=20).keys, [40])
    buffer.configure(samples_per_insert=1000, slack=10**6)
    return buffer


def everything(buffer):
    """Each transition and each window that can be drawn, by the number of its first step."""
    found = {}
    buffer.sync(20)
    sample = buffer.transitions(6000, n_step=2, stack=2, timeout=20)
    windows = buffer.sample(6000, 3, pad=True, timeout=20)
    flags = [windows.mask, windows.is_first, windows.is_last, windows.is_terminal]
    for kind, drawn, more in [("transition", sample, []), ("window", windows, flags)]:
        numbers = drawn.data["n"].reshape(6000, -1)[:, 0]
        rows = np.unique(numbers, return_index=True)[1]
        parts = [drawn.data, np.asarray(drawn.versions), drawn.probabilities.round(9), *more]
        found[kind] = fingerprint(torch.utils._pytree.tree_map(lambda x, at=rows: x[at], parts))
    return found


@pytest.mark.parametrize("group_bytes", [1, 2**20])
def test_a_restored_buffer_samples_the_same(run, saved, path, monkeypatch, group_bytes):
    monkeypatch.setattr(steps, "BATCH_BYTES", group_bytes)
    monkeypatch.setattr("rl_transport._tools.archive.rows.BATCH_BYTES", group_bytes)
    copy = rt.TrajectoryBuffer(run, "copy")
    assert rt.archive(saved, path) == rt.load(path, copy, timeout=20) == saved.stats()["items"] < 30
    assert settings_of(run, "copy") == settings_of(run, "saved")
    assert everything(copy) == everything(saved)


def test_a_row_is_a_step(saved, path):
    rt.archive(saved, path)
    rows = {row["n"]: row for row in pq.read_table(path).to_pylist()}
    assert rows[11]["obs.pixels"] == bytes([11]) * 1600
    names = ["obs.pair.1", "reward", "_step", "_worker", "_version", "_terminated", "_is_step"]
    assert [rows[11][name] for name in names] == [11, 2.75, 5, 1, 11, True, True]
    assert [rows[16][name] for name in ("_truncated", "_worker")] == [True, None]
    assert [rows[98][name] for name in ("_terminated", "_is_step", "_has_obs")] == [1, 0, 0]


def test_an_open_episode_comes_back_truncated(run, path):
    buffer, copy = (rt.TrajectoryBuffer(run, name) for name in ("buffer", "copy"))
    writer = buffer.writer()
    writer.extend({"obs": np.arange(3), "reward": np.ones(3)})
    assert rt.archive(buffer, path) == rt.load(path, copy) == 3
    window = copy.sample(1, 3, timeout=20)
    assert (window.is_last.tolist(), window.is_terminal.any()) == ([[0, 0, 1]], False)


def test_the_commands_take_one_even_if_it_is_empty(run, saved, path, invoke):
    count = saved.stats()["items"]
    assert invoke("archive", "saved", str(path), "--replay").output == f"Archived {count} steps.\n"
    assert invoke("load", str(path), "copy").output == f"Loaded {count} steps.\n"
    assert settings_of(run, "copy") == settings_of(run, "saved")
    rt.archive(rt.TrajectoryBuffer(run, "empty", max_steps=7), "empty.parquet")
    assert invoke("load", "empty.parquet", "small", "--replay").output == "Loaded 0 steps.\n"
    assert settings_of(run, "small")["max_steps"] == 7


def test_what_does_not_fit_loads_nothing(run, saved, restored, path):
    rt.archive(saved, path)
    rt.archive(rt.ReplayBuffer(run, "items"), items := path.with_name("items.parquet"))
    pq.write_table(pq.read_table(path).drop_columns("n"), edited := path.with_name("edit.parquet"))
    copy, other, stop = *(rt.TrajectoryBuffer(run, name) for name in "ab"), threading.Event()
    other.writer().append({"n": 1})
    stop.set()
    for attempt, message in [
        (lambda: rt.archive(saved, path.with_suffix(".jsonl")), "ends in .parquet"),
        (lambda: rt.load(path, restored), "only into a TrajectoryBuffer"),
        (lambda: rt.load(items, copy), "no snapshot of a TrajectoryBuffer"),
        (lambda: rt.load(edited, copy), "no longer has the columns"),
        (lambda: rt.load(path, copy, start=2), "loaded whole"),
        (lambda: rt.load(path, copy, stop=stop), "stopped on request. Nothing was loaded"),
        (lambda: rt.load(path, other), "pixels.* differs"),
    ]:
        with pytest.raises((ValueError, rt.TransportError), match=message):
            attempt()
    assert (copy.stats()["items"], settings_of(run, "a")["sampler"]) == (0, "uniform")


def add_numbers(buffer, first, count, width=1):
    random = np.random.default_rng(first)
    with buffer.writer() as writer:
        writer.extend({"n": np.arange(first, first + count), "x": random.random((count, width))})


def before_each_page(monkeypatch, action):
    """Pages hold one chunk each, and `action` gets the number of each one after the first."""
    numbers, next_page = itertools.count(1), Scan._next_page
    monkeypatch.setattr(log, "_FIRST_PAGE_STEPS", 1)
    monkeypatch.setattr(log, "_PAGE_STEPS", 1)
    monkeypatch.setattr(Scan, "_next_page", lambda scan: action(next(numbers)) or next_page(scan))


@pytest.fixture
def full(run):
    buffer = rt.TrajectoryBuffer(run, "full", max_steps=40)
    for first in range(0, 40, 10):
        add_numbers(buffer, first, 10)
    return buffer


def test_a_snapshot_that_eviction_overtakes_holds_all_of_a_later_moment(full, path, monkeypatch):
    before_each_page(monkeypatch, lambda page: add_numbers(full, 40, 25) if page == 1 else None)
    count = rt.archive(full, path)
    numbers = pq.read_table(path)["n"].to_pylist()
    assert len(numbers) == len(set(numbers)) == count
    assert set(range(25, 65)) <= set(numbers)


@pytest.mark.parametrize(
    ("cause", "action"),
    [
        ("faster than", lambda buffer, _: [add_numbers(buffer, 0, 20) for _ in range(3)] and None),
        ("was cleared", lambda buffer, _: buffer.clear()),
    ],
)
def test_a_part_never_replaces_a_whole_snapshot(full, path, monkeypatch, cause, action):
    rt.archive(full, path)
    before_each_page(monkeypatch, lambda page: action(full, page))
    with pytest.raises(rt.Gone, match=f"{cause}.*Nothing was saved"):
        rt.archive(full, path)
    assert pq.read_table(path)["n"].to_pylist() == list(range(40))


def test_a_widened_buffer_is_saved_and_widens_the_one_that_loads_it(run, path):
    wide, narrow = (rt.TrajectoryBuffer(run, name) for name in "ab")
    for buffer, values in [(wide, [1, 0.1]), (narrow, [7])]:
        with buffer.writer() as writer:
            for value in values:
                writer.append({"n": value, "frame": np.full(2000, value)})
    assert rt.archive(wide, path) == rt.load(path, narrow) == 2
    data = narrow.sample(200, timeout=20).data
    assert set(data["n"][:, 0]) == {1, 0.1, 7}
    assert (data["frame"] == data["n"][..., None]).all()


def test_a_snapshot_arrives_whole_on_a_server_with_less_room(run, join, start_redis, path):
    add_numbers(large := rt.TrajectoryBuffer(run, "large"), 0, 1000, width=2000)
    rt.archive(large, path)
    other = join(start_redis("--maxmemory", "32mb").url)
    small, copy = rt.TrajectoryBuffer(other, "a", max_bytes="1MB"), rt.TrajectoryBuffer(other, "b")
    rt.load(path, small)
    assert 0 < small.stats()["bytes"] <= 1e6
    assert rt.load(path, copy) == copy.stats()["items"] == 1000
    add_numbers(copy, 1000, 10, width=2000)
    assert copy.stats()["bytes"] < 16 * 2**20
