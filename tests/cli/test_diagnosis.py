"""The sentence in a run's status, and what it says of each worker."""

import itertools
import re
import threading
import time

import pytest

import rl_transport as rt
from tests.cli.support import command, line_with
from tests.support import eventually


def says(run, pattern):
    seen = []

    def matches():
        seen.append(run.status()["diagnosis"])
        return re.search(pattern, seen[-1])

    try:
        return eventually(matches).string
    except AssertionError:
        pytest.fail(f"{pattern!r} is not in {seen[-1]!r}")


def play(pipe, url, name, worker, fate):
    with rt.connect(url, name) as run, rt.RolloutPublisher(run, worker, 4) as publisher:
        for count in itertools.count():
            if count == 3 and fate == "exits":
                raise RuntimeError("the simulator has crashed")
            time.sleep(1000 if count == 3 and fate == "sticks" else 1 if fate == "slow" else 0.01)
            publisher.store(count)


def test_workers_that_exited_stuck_and_slowed_are_told_apart(server, join, spawn, run_name):
    run = join()
    for worker, fate in enumerate(("exits", "sticks", "slow", "well")):
        spawn(play, server.url, run_name, worker, fate)

    def activities():
        return [worker["activity"] for worker in run.status()["workers"]]

    eventually(lambda: activities() == ["failed", "stuck", "slow", "advancing"], 60)
    output = command(server.url, "status", "--run", run_name)
    assert re.fullmatch(
        r"worker 0 failed \S+ 8 .*has crashed",
        line_with("worker 0 failed", output.split("MEMBER")[1]),
    )
    assert re.fullmatch(r"worker 1 stuck \S+ 9 in one episode .*", line_with("worker 1", output))
    assert line_with("worker 2", output).startswith("worker 2 slow")
    assert "Traceback" in output.split("In worker 0:")[1]
    says(
        run,
        "^worker 0 failed with RuntimeError: the simulator has crashed; "
        r"worker 1 is alive but stuck in one episode for [\d.]+ s; "
        r"worker 2 is slow but advancing at [\d.]+ s an episode$",
    )


def hold(pipe, url, name):
    publisher = rt.RolloutPublisher(rt.connect(url, name, heartbeat_timeout=1), 1, 2)
    pipe.send(None)
    pipe.recv()
    publisher.close()


def test_the_trainer_is_said_to_wait_for_the_worker_worst_off(
    server, join, spawn, background, run_name
):
    run = join()
    fetcher = rt.TrainerFetcher(run)
    fetching = background(fetcher.fetch, range(8, 12), timeout=60)
    says(run, "^the trainer waits for episode 8, but this run has never had a publisher$")
    publisher = rt.RolloutPublisher(run, 0, 2)
    publisher.wanted()
    says(run, "^the trainer waits for episode 9 from worker 1, which has never connected$")
    child = spawn(hold, server.url, run_name)
    child.receive()
    child.pause()
    says(run, r"^the trainer waits for episode 9 from worker 1, silent for [\d.]+ s$")
    child.kill()
    says(run, r"^the trainer waits for episode 9 from worker 1, dead and silent for [\d.]+ s$")
    for number in range(8, 12):
        publisher.store(number, number=number)
    fetching.result(60).ack()
    says(run, "^worker 1 is dead")


def test_the_last_member_of_a_run_is_shown_as_silent(server, spawn, run_name):
    child = spawn(hold, server.url, run_name)
    child.receive()
    child.kill()
    with rt.Observer(server.url) as observer:
        eventually(lambda: observer.status(run_name)["workers"][0]["activity"] == "silent")
        status = observer.status(run_name)
    assert status["diagnosis"].startswith(f"no process is connected; process {child.pid} on ")
    assert rt.flat_stats(status)["members/silent"] == 1


@pytest.mark.core
def test_workers_without_a_trainer_are_idle(join, background):
    run = join()
    publisher = rt.RolloutPublisher(run, 0, 1)
    asking = background(list, publisher.requests(timeout=60))
    says(run, "^workers wait for requests, and no trainer is connected$")
    assert run.status()["workers"][0]["activity"] == "idle"
    fetcher = rt.TrainerFetcher(run)
    says(run, "^workers wait for the trainer to ask for more$")
    fetcher.finish()
    assert asking.result(60) == []


def test_a_worker_that_never_applies_weights_is_behind(server, join, run_name):
    trainer = join()
    publishing, workers = rt.Weights(trainer), [join() for _ in range(3)]
    readers = [rt.Weights(run) for run in workers]
    publishers = [rt.RolloutPublisher(run, index, 3) for index, run in enumerate(workers)]
    for applying in (readers, readers[::2]):
        publishing.publish([0.0])
        for reader in applying:
            reader.poll()
    for publisher, reader in zip(publishers, readers, strict=True):
        publisher.store(0, version=reader.version)
    status = trainer.status()
    assert "worker 1 is behind, on policy v1 (latest v2)" in status["diagnosis"]
    assert rt.flat_stats(status)["weights/policy/max_lag"] == 1
    members = command(server.url, "status", "--run", run_name).split("MEMBER")[1]
    assert ["v1 (1 behind)" in line_with(f"worker {n}", members) for n in range(3)] == [0, 1, 0]


@pytest.mark.core
def test_both_sides_of_a_queue(join, background):
    run = join()
    queue = rt.Queue(run, "jobs", max_items=2)
    getting = background(queue.get, 2, timeout=60)
    says(run, "^a reader waits for 2 items of queue jobs, which has 0, and no writer is at work$")
    queue.put_many([1, 2])
    batch = getting.result(60)
    putting = background(queue.put, 3, timeout=60)
    says(run, r"^workers are blocked on a full queue, jobs \(2 items")
    batch.ack()
    putting.result(60)
    says(run, "^nobody is waiting; 1 item is stored$")


def test_a_full_episode_budget(join, background):
    run = join()
    fetcher, publisher = rt.TrainerFetcher(run, max_bytes=1500), rt.RolloutPublisher(run, 0, 1)
    publisher.store(bytes(1000))
    storing = background(publisher.store, bytes(1000), timeout=60)
    says(run, "^workers are blocked on a full episode budget")
    assert run.status()["workers"][0]["activity"] == "blocked"
    fetcher.discard([0])
    assert storing.result(60) == 1


def test_a_wait_says_that_groups_are_incomplete_or_used_up(join):
    table = rt.Table(join(), "rows", stages={"train": ["x"]}, group_size=4)
    table.add_groups([0, 1])
    table.write([0, 1, 2, 4, 5, 6], {"x": range(6)})
    with pytest.raises(rt.Timeout, match="6 rows ready, but fewer than 4 of them in whole groups"):
        table.take("train", 4, timeout=0)
    table.write([3, 7], {"x": range(2)})
    table.take("train", 8, timeout=0).ack()
    assert table.add_groups([0, 1]) == []
    with pytest.raises(rt.Timeout, match=r"All its 8 rows so far are done with\. add_groups skips"):
        table.take("train", 4, timeout=0)


def test_a_full_table_names_the_stage_that_lacks_a_column(join, background):
    run = join()
    stages = {"reward": ["response"], "train": ["reward"]}
    table = rt.Table(run, "rows", stages=stages, max_rows=2)
    table.add_groups([0, 1], {"response": [1, 2]})
    with pytest.raises(rt.Timeout, match="Stage 'reward' has 2 rows ready, and nobody is working"):
        table.take("train", 2, timeout=0)
    table.write([0, 1], {"misspelt": [1, 2]}, completes=table.take("reward", 2))
    calls = [background(rt.Table(join(), "rows").take, stage, 2, timeout=60) for stage in stages]
    adding = background(table.add_groups, [2, 3], {"response": [3, 4], "reward": [3, 4]})
    eventually(lambda: len(run.status()["objects"][0]["waits"]) >= 2)
    says(run, r"full table, rows \(2 items, [^,]*\); stage train .* 2 without all its columns")
    table.drop([0, 1])
    assert adding.result(60) and all(call.result(60).keys == [2, 3] for call in calls)


def test_waits_for_rows_samples_weights_and_pace(join, background):
    run = join()
    table = rt.Table(run, "rows", stages={"train": ["score"]})
    table.write(table.allocate(2), {"prompt": [1, 2]})
    waiting = background(table.take, "train", 2, timeout=60)
    says(run, r"stage train of table rows waits for 2 rows \(0 ready, 2 without all its columns\)")
    table.write([0, 1], {"score": [1, 2]})
    waiting.result(60)
    waiting = background(table.read, [1], ["value"], timeout=60)
    says(run, "a reader waits for column value of row 1 of table rows")
    table.write([1], {"value": [1]})
    waiting.result(60)
    table.delete()

    with rt.ReplayBuffer(run, "memory") as replay:
        waiting = background(replay.sample, 1, timeout=60)
        says(run, "a reader waits for more in replay buffer memory, which has 0")
        replay.add(1)
        waiting.result(60)

    weights = rt.Weights(run)
    waiting = background(rt.Weights(run).latest, min_version=2, timeout=60)
    says(run, "^a reader finds no weights policy to read$")
    weights.publish(1)
    says(run, "^a reader waits for v2 of weights policy, which are at v1$")
    weights.publish(2)
    waiting.result(60)
    assert "weights" not in run.status()["diagnosis"]

    queue = rt.Queue(run, "paced", max_lag=0, per_version=1)
    with queue.reserve(version=0), pytest.raises(rt.Timeout):
        queue.reserve(version=0, timeout=0)
    says(run, "held back by the pacing of queue paced")


def test_an_environment_stuck_in_step_is_named(server, join, background, run_name):
    go_on = threading.Event()

    class Env:
        def reset(self, seed=None):
            return 0, {}

        def step(self, action):
            return go_on.wait(60), 0.0, False, False, {}

    run = join()
    with rt.EnvPool(run, 2) as pool:
        says(run, "^environment pool envs has no server$")
        serving = [background(rt.serve_env, join(), Env, [number]) for number in range(2)]
        pool.reset(timeout=60)
        pool.receive(at_least=2, timeout=60)
        pool.send({1: 0})
        says(run, r"^environment pool envs has waited [\d.]+ s for environment 1$")
        assert "env server" in command(server.url, "status", "--run", run_name)
        go_on.set()
        assert [step.id for step in pool.receive(timeout=60)] == [1]
    for each in serving:
        each.result(60)
