import shlex
import sys

import pytest

from tests.commands import ROOT

SAC = (sys.executable, ROOT / "scripts/examples/sac_pendulum.py")


def job(url, checkpoints, *options):
    def command(role):
        return shlex.join(map(str, [*SAC, role, "--checkpoints", checkpoints, *options]))

    roles = [
        word for role in ("actor", "evaluator") for word in ("--role", f"{role}={command(role)}")
    ]
    return "rl-transport", "launch", "--url", url, "--trainer", command("learner"), *roles


def test_its_three_roles_reach_a_low_goal(launch, server, run_name, tmp_path):
    options = ("--goal", -2000, "--evaluate-every", 5, "--publish-every", 5, "--min-steps", 200)
    output = launch(*job(server.url, tmp_path, *options), RL_TRANSPORT_RUN=run_name).ends()
    assert -2000 <= float(output.split()[-1]) < 0
    assert (tmp_path / "learner.pt").exists() and (tmp_path / "replay.parquet").exists()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_learns_though_it_is_killed_and_resumed_on_another_server(launch, start_redis, tmp_path):
    first = launch(*job(start_redis().url, tmp_path, "--goal", 0))
    first.until("update 1500:", 300)
    first.kill()
    second = launch(*job(start_redis().url, tmp_path))
    second.process.wait(300)
    resumed, *scores = second.ends().splitlines()
    assert "resumed from" in resumed and float(scores[-1].split()[-1]) >= -200
