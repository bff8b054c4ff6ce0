"""An archive beside a trainer: who keeps what, and how it ends."""

import signal
import threading

import pytest

import rl_transport as rt
from tests.archive.support import take_all, values
from tests.support import eventually


def holds(path, count):
    return lambda: path.exists() and path.read_bytes().count(b"\n") == count


@pytest.mark.core
def test_both_get_everything_and_nothing_stays(run, path, background):
    queue = rt.Queue(run, "rollouts", max_items=10, groups=["default", "archive"])
    archived = background(rt.archive, queue, path)
    background(lambda: (queue.put_many(range(35)), queue.finish()))
    trained = []
    for batch in queue.batches(5):
        with batch:
            trained += batch.values
    assert archived.result(60) == 35
    assert trained == values(path) == list(range(35))
    assert (queue.stats()["bytes"], queue.stats()["consumed"]) == (0, 35)


def test_a_trainer_that_starts_late_misses_nothing(run, tmp_path, background, caplog):
    queue = rt.Queue(run, "rollouts")
    paths = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    archives = [background(rt.archive, queue, p, group=f"archive-{p.stem}") for p in paths]
    queue.put_many(range(20))
    for path in paths:
        eventually(holds(path, 20))
    eventually(lambda: caplog.text.count("no trainer reads") == 2)
    with queue.get(20, group="learner", timeout=20) as batch:
        assert batch.values == list(range(20))
    eventually(lambda: queue.stats()["bytes"] == 0)
    queue.finish()
    assert [archived.result(60) for archived in archives] == [20, 20]


def test_a_trainer_that_starts_after_the_end_misses_nothing(run, path):
    queue = rt.Queue(run, "rollouts")
    queue.put_many(range(5))
    queue.finish()
    assert [rt.archive(queue, path), rt.archive(queue, path)] == [5, 0]
    assert take_all(queue).values == values(path) == list(range(5))
    assert (queue.stats()["bytes"], queue.stats()["consumed"]) == (0, 5)


def test_with_consume_no_trainer_is_needed(run, path, background):
    queue = rt.Queue(run, "rollouts", max_bytes=2000)
    archived = background(rt.archive, queue, path, consume=True)
    queue.put_many(range(100), timeout=60)
    queue.finish()
    assert archived.result(60) == 100
    assert queue.stats()["bytes"] == 0


def test_a_drain_ends_although_writers_go_on(queue, path, background):
    done = threading.Event()

    def write():
        while not done.is_set():
            queue.put(0)

    queue.put_many(range(2500))
    writer = background(write)
    try:
        assert background(rt.archive, queue, path, drain=True).result(60) >= 2500
    finally:
        done.set()
        writer.result(60)


def test_it_outlives_failed_writers_and_a_clear(join, queue, path, background, caplog):
    stop = threading.Event()
    archived = background(rt.archive, queue, path, stop=stop)
    eventually(lambda: "archive" in queue.groups())
    with pytest.raises(KeyError), rt.Queue(join(), "rollouts") as failing:
        failing.put("before")
        raise KeyError
    eventually(lambda: "have failed" in caplog.text)
    queue.clear()
    queue.put("after")
    eventually(holds(path, 2))
    stop.set()
    assert archived.result(60) == 2


def test_a_trainers_group_cannot_be_taken(queue, path):
    with pytest.raises(ValueError, match="group must start with 'archive'"):
        rt.archive(queue, path, group="default")


def test_a_file_has_one_writer_and_a_group_one_archive(queue, path, background):
    first = background(rt.archive, queue, path)
    eventually(lambda: "archive" in queue.groups())
    with pytest.raises(rt.Unavailable, match="another archive is writing"):
        rt.archive(queue, path, drain=True)
    rt.archive(queue, path.with_name("other.jsonl"), drain=True)
    with pytest.raises(rt.LeaseLost, match="newer reader"):
        first.result(60)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_cleanly(queue, path, command, number):
    queue.put_many(range(3))
    archiver = command("archive", "rollouts", path)
    eventually(holds(path, 3), 60)
    archiver.process.send_signal(number)
    assert archiver.ends(128 + number) == "Archived 3 items.\n"
    assert "--drain --leave" in archiver.errors
    take_all(queue)
    assert queue.stats()["bytes"] == 0


def test_leave_removes_the_group(queue, path, command):
    queue.put(1)
    command("archive", "rollouts", path, "--drain", "--leave").ends()
    assert queue.groups() == {"default": 1}
    queue.put(2)
    assert rt.archive(queue, path, drain=True) == 1
