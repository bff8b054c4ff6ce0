"""A job that is started again loads its snapshot, trains, and saves over it."""

import threading

import numpy as np
import pytest

import rl_transport as rt
from rl_transport._run.handle import client_of
from rl_transport._tools.archive import loading, trajectories
from rl_transport._tools.archive.lineage import Lineage


class Items:
    minimum = "min_items"

    def __init__(self, run, **settings):
        self.buffer = rt.ReplayBuffer(run, "memory", **settings)

    def add(self, numbers, timeout=20):
        self.buffer.add_many(numbers, timeout=timeout)

    def stored(self):
        return sorted(item.value for page in self.buffer.scan() for item in page)


class Steps:
    minimum = "min_steps"

    def __init__(self, run, **settings):
        self.buffer = rt.TrajectoryBuffer(run, "memory", **settings)

    def add(self, numbers, timeout=20):
        with self.buffer.writer() as writer:
            writer.extend({"obs": np.array(numbers)}, timeout=timeout)

    def stored(self):
        stretches = trajectories.Scan(self.buffer).stretches()
        return sorted(int(number) for each in stretches for number in each.columns[0])


KINDS = pytest.mark.parametrize("kind", [Items, Steps])
FORMATS = pytest.mark.parametrize(
    ("kind", "ending"),
    [(Items, "jsonl"), (Items, "sqlite"), (Items, "parquet"), (Steps, "parquet")],
)


@pytest.fixture
def other_run(join, run_name):
    return lambda word: join(run=f"{run_name}-{word}")


def saved(kind, run, path, numbers=range(100)):
    first = kind(run)
    first.add(numbers)
    rt.archive(first.buffer, path)
    return path


@KINDS
def test_a_restore_is_not_paced_and_calls_for_no_samples(kind, run, other_run, tmp_path):
    path = saved(kind, run, tmp_path / "a.parquet", range(3000))
    second = kind(other_run("b"), samples_per_insert=4, slack=40, **{kind.minimum: 100})
    assert rt.load(path, second.buffer, timeout=10) == 3000
    second.add(range(10))
    second.buffer.sample(80, timeout=10)  # 40 for the new ones, and the slack
    with pytest.raises(rt.Timeout):
        second.buffer.sample(1, timeout=0.3)


def test_a_file_that_is_no_snapshot_is_still_paced(run, path):
    path.write_text("1\n" * 50)
    buffer = rt.ReplayBuffer(run, "memory", samples_per_insert=1, slack=4)
    with pytest.raises(rt.Timeout, match="Loaded 5 items"):
        rt.load(path, buffer, timeout=0.3)


@FORMATS
def test_each_generation_replaces_the_one_before(kind, ending, run, other_run, tmp_path):
    path = saved(kind, run, tmp_path / f"a.{ending}")
    for count in (100, 101, 102):
        job = kind(other_run(count))
        assert rt.load(path, job.buffer) == count
        assert job.stored() == list(range(count))
        job.add([count])
        assert [rt.archive(job.buffer, path) for _ in range(2)] == [count + 1] * 2


@FORMATS
def test_a_later_snapshot_of_the_other_run_is_kept(kind, ending, run, other_run, tmp_path):
    path, job = saved(kind, run, tmp_path / f"a.{ending}"), kind(other_run("b"))
    rt.load(path, job.buffer)
    saved(kind, run, path, [100])
    if ending == "parquet":
        with pytest.raises(rt.CodecError, match="so it was not replaced"):
            rt.archive(job.buffer, path)
    else:
        rt.archive(job.buffer, path)
    assert rt.load(path, kind(other_run("c")).buffer, from_run=run.name) == 101


@FORMATS
def test_a_buffer_that_holds_the_snapshot_gets_nothing(kind, ending, join, other_run, tmp_path):
    path, again = saved(kind, join(), tmp_path / f"a.{ending}"), kind(join())
    again.add([100])
    assert rt.load(path, again.buffer) == 0
    assert again.stored() == list(range(101))
    assert [rt.load(path, kind(other_run("b")).buffer) for _ in range(2)] == [100, 0]
    again.buffer.clear()
    again.add([100])
    assert rt.load(path, again.buffer) == 100


@KINDS
@pytest.mark.parametrize("has_others", [False, True])
def test_a_load_that_was_cut_off(kind, has_others, run, other_run, tmp_path, monkeypatch, caplog):
    path, job = tmp_path / "a.parquet", kind(other_run("b"))
    kind(run).add(range(700))
    saved(kind, run, path, range(700, 1500))
    writer = loading.FrameWriter if kind is Items else trajectories.Restorer
    write = writer.write

    def write_once(*arguments):
        write(*arguments)
        raise rt.Timeout("the server is slow")

    with monkeypatch.context() as patch:
        patch.setattr(writer, "write", write_once)
        with pytest.raises(rt.Timeout, match="the server is slow"):
            rt.load(path, job.buffer)
    assert 0 < len(job.stored()) < 1500
    if has_others:
        job.add([-1])
    assert rt.load(path, kind(other_run("b")).buffer) == 1500
    assert ("will be there twice" in caplog.text) == has_others
    assert has_others or job.stored() == list(range(1500))


@KINDS
def test_ranks_that_load_at_once_load_it_once(kind, run, other_run, tmp_path, background):
    path = saved(kind, run, tmp_path / "a.parquet", range(3000))
    ranks, start = [kind(other_run("b")) for _ in range(2)], threading.Barrier(2)

    def load(rank):
        start.wait()
        return rt.load(path, rank.buffer)

    loads = [background(load, rank) for rank in ranks]
    assert sorted(each.result(60) for each in loads) == [0, 3000]
    assert ranks[0].stored() == list(range(3000))


def test_a_load_waits_only_for_a_living_loader(run, other_run, tmp_path):
    path = saved(Items, run, tmp_path / "a.parquet")
    first, second = Items(other_run("b")).buffer, Items(other_run("b")).buffer
    Lineage(first)._begin([], None, None)
    with pytest.raises(rt.Timeout, match="another process"):
        rt.load(path, second, timeout=0.1)
    client_of(first).run.close()
    assert rt.load(path, second, timeout=10) == 100
