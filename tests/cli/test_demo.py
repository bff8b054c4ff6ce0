import os
import re
import signal
import sys

import gymnasium
import numpy as np
import pytest

from rl_transport._tools.cli.demo import learning
from tests.support import eventually, free_port

DEMO = (sys.executable, "-m", "rl_transport", "demo")


@pytest.fixture
def demo(launch, server, run_name):
    return lambda *options: launch(*DEMO, "--url", server.url, "--run", run_name, *options)


def row(output, label):
    """The numbers in one row of the summary."""
    text = re.search(rf"^  {label} +(.*)$", output, re.MULTILINE)[1]
    return [float(number.replace(",", "")) for number in re.findall(r"\d[\d,.]*", text)]


def assert_solved(output, workers):
    assert "Solved CartPole-v1" in output
    mean, window = row(output, "mean return")
    assert mean >= 475 and window == 100
    shares = row(output, "by worker")
    assert len(shares) == workers and sum(shares) == row(output, "episodes")[0]


def worker_pids(run):
    status = run.status()
    pids = {member["id"]: member["pid"] for member in status["members"]}
    return [pids[each["member"]] for each in status["workers"] if each["state"] == "alive"]


@pytest.mark.parametrize(
    "has_redis", [pytest.param(True, marks=pytest.mark.slow), False], ids=["redis", "fakeredis"]
)
def test_solves_cartpole_on_its_own_server_and_leaves_nothing(launch, shm, has_redis):
    command = launch(*DEMO, "--workers", 2, **({} if has_redis else {"PATH": ""}))
    assert_solved(command.ends(), workers=2)
    assert ("fakeredis" in command.errors) != has_redis
    assert not list(shm.iterdir())


@pytest.mark.slow
def test_runs_again_under_one_name_and_learns_the_same_when_a_worker_is_killed(demo, join, shm):
    undisturbed = demo("--workers", 2).ends()
    assert_solved(undisturbed, workers=2)

    command = demo("--workers", 3)
    command.until(f"{row(undisturbed, 'episodes')[0] // 40 * 20:.0f} episodes")
    with join() as run:
        victim = worker_pids(run)[1]
    assert victim in command.family()
    os.kill(victim, signal.SIGKILL)
    disturbed = command.ends()

    assert_solved(disturbed, workers=3)
    assert row(disturbed, "taken over")[0] > 0
    assert row(disturbed, "episodes") == row(undisturbed, "episodes")
    assert not list(shm.iterdir())


@pytest.mark.slow
def test_roles_start_in_either_order(demo, join, shm):
    with join() as run:
        trainer = demo("--role", "trainer", "--workers", 2)
        eventually(lambda: any(each["stats"].get("wanted") for each in run.status()["objects"]))
    workers = [demo("--role", "worker", "--workers", 2, "--worker", index) for index in (0, 1)]
    assert_solved(trainer.ends(), workers=2)
    for worker in workers:
        worker.ends()

    crew = demo("--role", "worker", "--workers", 3)
    with join() as run:  # the earlier launch's number of workers binds nobody
        eventually(lambda: sum(each["state"] == "alive" for each in run.status()["workers"]) == 3)
    assert_solved(demo("--role", "trainer", "--workers", 3, "--seed", 1).ends(), workers=3)
    crew.ends()
    assert not list(shm.iterdir())


def test_others_play_for_a_worker_that_never_starts(demo, join):
    worker = demo("--role", "worker", "--workers", 2, "--worker", 0)
    run = join()
    eventually(lambda: worker_pids(run))
    trainer = demo("--role", "trainer", "--workers", 2, "--max-episodes", 20)
    assert row(trainer.ends(1), "by worker") == [20, 0]
    assert "Still waiting" in trainer.errors
    worker.ends()


def test_fails_when_it_does_not_solve(demo):
    command = demo("--workers", 1, "--max-episodes", 30)
    output = command.ends(1)
    assert "Did not solve" in output and row(output, "episodes")[0] == 30
    assert command.errors == "Error: CartPole is not solved after 30 episodes\n"


def test_fails_when_every_worker_is_killed(demo, join):
    command = demo("--workers", 1)
    command.until("20 episodes")
    (victim,) = worker_pids(join())
    assert victim in command.family()
    os.kill(victim, signal.SIGKILL)
    command.ends(1)
    assert "Error: every worker has ended" in command.errors


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (signal.SIGINT, 130),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [(signal.SIGTERM, 143), (signal.SIGKILL, -9)]
        ),
    ],
)
def test_a_signal_leaves_nothing(launch, shm, sent, code):
    command = launch(*DEMO, "--workers", 2)
    command.until("40 episodes")
    assert len(command.family()) >= 4
    os.killpg(command.process.pid, sent)
    command.ends(code)
    assert "Traceback" not in command.errors
    assert not list(shm.iterdir())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--url", "http://:secret@127.0.0.1"], "the URL must look like"),
        (["--role", "trainer"], "give --url"),
        (["--worker", 1], "needs --role worker"),
        (["--role", "worker", "--worker", 4], "from 0 to 3"),
        (["--workers", 0], "--workers"),
    ],
)
def test_a_mistake_gets_one_line(launch, options, cause):
    command = launch(*DEMO, *options)
    command.ends(2)
    (line,) = command.errors.splitlines()
    assert cause in line and "secret" not in line


def test_a_server_that_is_down_gets_one_line(launch):
    port = free_port()
    command = launch(*DEMO, RL_TRANSPORT_URL=f"redis://:secret@127.0.0.1:{port}")
    command.ends(1)
    assert f"127.0.0.1:{port}" in command.errors.splitlines()[-1]
    assert "secret" not in command.errors and "Traceback" not in command.errors


def test_names_the_extra_when_gymnasium_is_missing(launch):
    program = (
        "import sys; sys.modules['gymnasium'] = None; import rl_transport._tools.cli as c; c.main()"
    )
    command = launch(sys.executable, "-c", program, "demo")
    command.ends(1)
    assert command.errors == "Error: the demo needs Gymnasium; install the extra [demo]\n"


def test_a_terminal_gets_a_progress_bar(launch):
    options = ("--workers", 1, "--max-episodes", 40)
    output = launch(*DEMO, *options, FORCE_COLOR="1", TERM="xterm", COLUMNS="120").ends(1)
    assert re.search(r"━.*mean return +[\d.]+ of 475, 40 episodes", output)


def test_an_update_follows_the_rewards():
    """Reversing the rewards must make the policy worse, so the gain is not built into it."""
    env = gymnasium.make(learning.ENVIRONMENT)

    def length_after_training(sign):
        policy = learning.untrained_policy()
        for update in range(6):
            episodes = [learning.play(env, policy, (update, number)) for number in range(20)]
            signed = [{**each, "rewards": sign * each["rewards"]} for each in episodes]
            policy = learning.improved(policy, signed)
        return np.mean([len(each["actions"]) for each in episodes])

    assert length_after_training(-1) < 20 < 40 < length_after_training(1)
