import gc
import json
import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest

import rl_transport as rt
from tests.payload.tools import episode, states, store_and_stay
from tests.support import eventually


def store_a_set(pipe, run):
    with run:
        rt.RolloutPublisher(run, 0, 1).store({1, 2})


@pytest.mark.core
def test_a_run_pickles_as_its_address_and_options(join, spawn):
    run = join(allow_pickle=True)
    with pickle.loads(pickle.dumps(run)) as twin:
        assert twin.name == run.name and states(twin) == ["alive", "alive"]
    assert spawn(store_a_set, run).join() == 0
    assert rt.TrainerFetcher(run).fetch([0], timeout=20).values == [{1, 2}]


@pytest.mark.core
def test_status_is_plain_data_about_members_workers_and_objects(join, run_name):
    trainer, worker = join(), join()
    rt.Weights(trainer).publish([1], version=41)
    weights, publisher = rt.Weights(worker), rt.RolloutPublisher(worker, 1, 2)
    weights.latest(timeout=20)
    publisher.store(episode(0))

    status = trainer.status()
    assert json.loads(json.dumps(status)) == status and status["run"] == run_name
    assert [(m["pid"], m["state"]) for m in status["members"]] == [(os.getpid(), "alive")] * 2
    (seen,) = status["workers"]
    assert (seen["worker"], seen["last"], seen["weights"]) == (1, 1, {"policy": 41})
    episodes, policy = status["objects"]
    assert (episodes["kind"], policy["kind"], policy["name"]) == ("episodes", "weights", "policy")
    assert episodes["stats"]["items"] == 1 and episodes["stats"]["bytes"] >= 100_000
    assert episodes["settings"]["num_workers"] == 2


def test_status_tells_closed_failed_and_dead_apart(server, join, spawn, run_name):
    run = join(heartbeat_timeout=5)
    join().close()
    with pytest.raises(ValueError), join():
        raise ValueError("bad reward")
    victim = spawn(store_and_stay, server.url, run_name, "auto", 0, 1.0)
    victim.receive()
    victim.kill()
    eventually(lambda: "dead" in states(run))
    members = {member["state"]: member for member in run.status()["members"]}
    assert sorted(members) == ["alive", "closed", "dead", "failed"]
    assert "Traceback" in members["failed"]["error"] and "bad reward" in members["failed"]["error"]
    assert members["dead"]["pid"] == victim.pid and members["closed"]["error"] is None


@pytest.mark.parametrize(("last_line", "state"), [("pass", "closed"), ("1 / 0", "failed")])
def test_a_script_that_never_closes_still_confirms_and_leaves(
    server, join, run_name, pytestconfig, last_line, state
):
    script = f"""
import sys, rl_transport as rt
publisher = rt.RolloutPublisher(rt.connect(*sys.argv[1:]), 0, 1)
for number in range(500):
    publisher.store(number, confirm=False)
assert not {{"torch", "gymnasium"}} & set(sys.modules)
{last_line}
"""
    subprocess.run([sys.executable, "-c", script, server.url, run_name], cwd=pytestconfig.rootpath)
    run = join()
    assert sorted(states(run)) == ["alive", state]
    assert rt.TrainerFetcher(run).fetch(range(500), timeout=20).values == list(range(500))


def test_a_dropped_run_leaves(server, join, run_name):
    run = join()
    rt.connect(server.url, run_name)
    gc.collect()
    eventually(lambda: sorted(states(run)) == ["alive", "closed"])


def open_and_close(pipe, url, name):
    def resources():
        return threading.active_count(), len(os.listdir("/proc/self/fd"))

    before = resources()
    for _ in range(10):
        with rt.connect(url, name) as run:
            fetcher, publisher = rt.TrainerFetcher(run), rt.RolloutPublisher(run, 0, 1)
            fetcher.fetch([publisher.store(episode(0), confirm=False)], timeout=20).ack()
    pipe.send(eventually(lambda: resources() == before))


def test_closing_leaves_no_thread_or_descriptor(server, spawn, run_name):
    assert spawn(open_and_close, server.url, run_name).receive()


@pytest.mark.core
def test_a_closed_run_says_so(join):
    run = join()
    publisher = rt.RolloutPublisher(run, 0, 1)
    run.close()
    run.close()
    for call in (
        run.status,
        run.delete,
        publisher.stats,
        lambda: rt.Weights(run),
        lambda: publisher.store(1),
        lambda: publisher.store(1, confirm=False),
    ):
        with pytest.raises(ValueError, match="closed"):
            call()


def test_closing_a_run_ends_a_wait_in_another_thread(join, background):
    run = join()
    publisher = rt.RolloutPublisher(join(), 0, 1)
    fetch = background(rt.TrainerFetcher(run).fetch, [0])
    eventually(publisher.wanted)
    run.close()
    with pytest.raises(ValueError, match="closed"):
        fetch.result(20)


@pytest.mark.core
def test_a_deleted_run_starts_afresh(join):
    run = join()
    rt.RolloutPublisher(run, 0, 1).store("old")
    run.delete()
    assert rt.RolloutPublisher(run, 0, 2).store("new") == 0
    assert rt.TrainerFetcher(join()).fetch([0], timeout=20).values == ["new"]


@pytest.mark.parametrize(
    ("worker", "num_workers", "error", "cause"),
    [
        (4, 4, ValueError, "worker .* between 0 and 3, not 4"),
        (-1, 4, ValueError, "worker .* between 0 and 3, not -1"),
        (0, 0, ValueError, "num_workers must be between 1"),
        (1.0, 4, TypeError, "worker .* must be an integer"),
        (True, 4, TypeError, "worker .* must be an integer"),
    ],
)
def test_a_bad_worker_index_is_refused_and_stores_nothing(join, worker, num_workers, error, cause):
    run = join()
    with pytest.raises(error, match=cause):
        rt.RolloutPublisher(run, worker, num_workers)
    assert run.status()["objects"] == []
    assert rt.RolloutPublisher(run, np.int64(3), np.uint8(4)).store("fine") == 3


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("heartbeat_timeout", 0, ValueError),
        ("heartbeat_timeout", float("nan"), ValueError),
        ("reconnect_timeout", -1, ValueError),
        ("reconnect_timeout", "60", TypeError),
    ],
)
def test_a_bad_option_is_named(join, option, value, error):
    with pytest.raises(error, match=option):
        join(**{option: value})


def test_text_does_not_switch_pickle_on(join):
    with pytest.raises((TypeError, rt.CodecError), match="allow_pickle"):
        rt.RolloutPublisher(join(allow_pickle="false"), 0, 1).store({1, 2})


def test_timeouts_may_be_infinite(join):
    run = join(heartbeat_timeout=float("inf"), reconnect_timeout=float("inf"))
    rt.RolloutPublisher(run, 0, 1).store(1, timeout=float("inf"))
    assert rt.TrainerFetcher(run).fetch([0], timeout=float("inf")).values == [1]
