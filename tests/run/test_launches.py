"""A launch is told from the one before it, and from another that is under way."""

import os
import pickle
import signal

import numpy as np
import pytest

import rl_transport as rt
from tests.queue.support import MOMENT, PATIENCE
from tests.support import cut_off, eventually


def own_a_launch(pipe, url, name, heartbeat_timeout=30):
    with rt.connect(url, name, role="learner", heartbeat_timeout=heartbeat_timeout) as run:
        run.begin()
        weights = rt.Weights(run)
        pipe.send(weights.publish("old"))
        pipe.recv()
        try:
            pipe.send(weights.publish("late"))
        except rt.Unavailable as error:
            pipe.send(str(error))


@pytest.fixture
def owner(server, run_name, spawn):
    def start(*arguments, **options):
        process = spawn(own_a_launch, server.url, run_name, *arguments, **options)
        assert process.receive() == 1
        return process

    return start


def begun(run):
    run.begin()
    return run


@pytest.mark.parametrize("begin", [rt.Run.begin, lambda run: rt.TrainerFetcher(run).restart()])
def test_a_living_owner_is_named_and_keeps_its_run(join, owner, begin):
    process, run = owner(), join()
    with pytest.raises(rt.ConfigMismatch, match=rf"learner \(process {process.pid} on .*running"):
        begin(run)
    with pytest.raises(rt.ConfigMismatch):
        run.begin(fresh=True)
    process.send()
    assert process.receive() == 2


@pytest.mark.parametrize("remote", [False, True])
def test_a_killed_owner_is_waited_out(join, owner, remote):
    owner(1, remote=remote).kill()
    run = join()
    run.begin(timeout=PATIENCE)
    assert (run.status()["launch"]["state"], run.status()["launch"]["pid"]) == (
        "running",
        os.getpid(),
    )


def test_an_owner_that_may_have_died_is_named_in_the_timeout(server, join, owner):
    cut_off(server.url, (process := owner(remote=True)).pid)
    with pytest.raises(rt.Timeout, match=f"process {process.pid} .* not yet known"):
        join().begin(timeout=0.3)


def test_a_trainer_that_was_taken_for_dead_cannot_publish_in_the_next_launch(server, join, owner):
    cut_off(server.url, (process := owner(0.5, remote=True)).pid)
    weights = rt.Weights(begun(join()))
    weights.publish("new")
    os.kill(process.pid, signal.SIGCONT)
    process.send()
    assert "launched again" in process.receive()
    assert weights.latest().value == "new"


def test_an_owner_that_was_taken_for_dead_keeps_its_launch_if_none_has_followed(
    server, join, owner
):
    run = join()
    cut_off(server.url, (process := owner(0.5, remote=True)).pid)
    eventually(lambda: run.status()["launch"]["state"] == "dead")
    os.kill(process.pid, signal.SIGCONT)
    eventually(lambda: run.status()["launch"]["state"] == "running")
    with pytest.raises(rt.ConfigMismatch):
        run.begin()


@pytest.mark.core
def test_within_its_own_launch_begin_does_nothing(join):
    queue = rt.Queue(run := begun(join()), "q")
    queue.put(1)
    queue.finish()
    run.begin(fresh=True)
    with pickle.loads(pickle.dumps(run)) as copy:
        copy.begin(fresh=True)
    assert (queue.stats()["finished"], queue.stats()["items"]) == (1, 1)
    assert run.status()["launch"]["state"] == "running"


@pytest.mark.core
def test_fresh_empties_the_run(join):
    with begun(join()) as run:
        rt.Queue(run, "q", max_items=3).put(1)
    (run := join()).begin(fresh=True)
    assert (run.status()["objects"], run.status()["launch"]["state"]) == ([], "running")


def write(handle):
    if isinstance(handle, rt.TrajectoryBuffer):
        with handle.writer() as writer:
            writer.append({"obs": np.zeros(2)})
    elif isinstance(handle, rt.Table):
        handle.write(handle.allocate(1), {"a": [1]})
    else:
        (handle.put if isinstance(handle, rt.Queue) else handle.add)(1)


KINDS = {
    "queue": lambda run: rt.Queue(run, "x"),
    "table": lambda run: rt.Table(run, "x", stages={"train": ["a"]}),
    "replay": lambda run: rt.ReplayBuffer(run, "x"),
    "trajectories": lambda run: rt.TrajectoryBuffer(run, "x"),
}


@pytest.mark.core
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("finisher", ["trainer", "worker", "worker, after the trainer"])
def test_the_next_launch_keeps_the_data_and_undoes_finish(join, kind, finisher):
    worker = KINDS[kind](join())
    with begun(join()) as run:
        write(worker)
        if finisher != "worker, after the trainer":
            (worker if finisher == "worker" else KINDS[kind](run)).finish()
    if finisher == "worker, after the trainer":
        worker.finish()
    assert worker.stats()["finished"]
    handle = KINDS[kind](begun(join()))
    write(handle)
    assert (handle.stats()["finished"], handle.stats()["items"]) == (0, 2)


@pytest.mark.parametrize("launches_before", [0, 1])
def test_a_finish_outside_any_launch_stands(join, launches_before):
    for _ in range(launches_before):
        begun(join()).close()
    with join() as run:
        rt.Queue(run, "offline").finish()
    for _ in range(3):
        with begun(join()) as run:
            assert rt.Queue(run, "offline").stats()["finished"]


def test_producers_are_counted_anew(join):
    with begun(join()) as run, rt.Queue(run, "q", producers=2).producer():
        pass
    queue = rt.Queue(begun(join()), "q")
    for finished in (0, 1):
        with queue.producer():
            pass
        assert queue.stats()["finished"] == finished


@pytest.mark.core
@pytest.mark.parametrize("begins_first", [True, False])
def test_a_launch_replaces_the_settings_that_it_names(join, begins_first):
    with begun(join()) as run:
        rt.Queue(run, "q", max_items=3, max_attempts=7)
    run = begun(join()) if begins_first else join()
    rt.Queue(run, "q", max_items=4)
    run.begin()
    (entry,) = run.status()["objects"]
    assert (entry["settings"]["max_items"], entry["settings"]["max_attempts"]) == (4, 7)
    with pytest.raises(rt.ConfigMismatch, match="max_items=4"):
        rt.Queue(join(), "q", max_items=5)


def test_frozen_settings_and_those_from_outside_stay(join):
    with join() as run:
        rt.Queue(run, "q", max_items=3)
    with begun(join()) as run:
        rt.Table(run, "t", stages={"train": ["a"]}, group_size=1).add_groups([0], {"a": [1]})
    run = begun(join())
    with pytest.raises(rt.ConfigMismatch, match="max_items=3"):
        rt.Queue(run, "q", max_items=4)
    with pytest.raises(rt.ConfigMismatch, match="shapes the stored data"):
        rt.Table(run, "t", group_size=2)


def work_until_killed(pipe, url, name):
    run = rt.connect(url, name, heartbeat_timeout=1)
    queue, publisher = rt.Queue(run, "q"), rt.RolloutPublisher(run, 0, 1)
    queue.put(0)
    requests = publisher.requests()
    pipe.send(next(requests))
    pipe.recv()


def test_the_earlier_launchs_deaths_are_no_failures_though_they_are_found_late(
    server, run_name, join, spawn
):
    for _ in range(2):  # twice on one number would otherwise make that number a suspect
        with begun(join()) as run:
            rt.TrainerFetcher(run).request([0])
            worker = spawn(work_until_killed, server.url, run_name, remote=True)
            assert worker.receive() == 0
        worker.kill()
    run = join()
    queue, fetcher = rt.Queue(run, "q"), rt.TrainerFetcher(run)
    run.begin()
    eventually(lambda: [each["state"] for each in run.status()["members"]].count("alive") == 1)
    for read in (lambda: queue.get(3, timeout=0.3), lambda: fetcher.fetch([0], timeout=0.3)):
        with pytest.raises(rt.Timeout):
            read()


def test_every_object_of_a_large_run_is_reached(join):
    with begun(join()) as run:
        for number in range(300):
            with rt.Queue(run, str(number)) as queue:
                queue.finish()
    assert [each["stats"]["finished"] for each in begun(join()).status()["objects"]] == [0] * 300


def test_a_process_may_launch_again_without_closing(join):
    first = begun(join())
    rt.Weights(first).publish("old")
    begun(join())
    with pytest.raises(rt.Timeout, match="earlier launch"):
        rt.Weights(join()).latest(timeout=MOMENT)
    assert first.status()["launch"]["state"] == "running"
