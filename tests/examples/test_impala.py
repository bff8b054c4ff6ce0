import shlex
import sys

import pytest

from tests.commands import ROOT

IMPALA = shlex.join([sys.executable, str(ROOT / "scripts/examples/impala.py")])


def job(launch, server, run_name, actors, options):
    words = ["--url", server.url, "--run", run_name, "--trainer", f"{IMPALA} learner {options}"]
    words += ["--role", f"inference={IMPALA} inference", "--role", f"actor:{actors}={IMPALA} actor"]
    return launch("rl-transport", "launch", *words)


def mean_returns(output):
    return [float(line.split()[-1]) for line in output.splitlines() if "mean return" in line]


def test_the_roles_work_together(launch, server, run_name):
    output = job(launch, server, run_name, 1, "--goal 10 --report-every 1").ends()
    assert "update 1: 1280 steps" in output and mean_returns(output)[-1] >= 10


@pytest.mark.slow
def test_learns_to_balance_without_seeing_velocities(launch, server, run_name):
    command = job(launch, server, run_name, 2, "--goal 300 --report-every 5")
    command.until("the trainer has succeeded", 600)
    first, *_, last = mean_returns(command.ends())
    assert first < 50 and last >= 300
