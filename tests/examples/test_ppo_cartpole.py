import sys

import pytest

from tests.commands import ROOT

PPO = (sys.executable, ROOT / "scripts/examples/ppo_cartpole.py")


def mean_return(line):
    return float(line.split()[-1])


@pytest.mark.slow
def test_learns_and_resumes_with_the_same_workers(launch, server, run_name, tmp_path):
    options = ("--url", server.url, "--run", run_name, "--checkpoints", tmp_path / "saved")
    options += ("--checkpoint-every", 4, "--goal", 150)
    workers = [launch(*PPO, "worker", "--worker", index, *options) for index in (0, 1)]
    first = launch(*PPO, "trainer", *options)
    first.until("update 6:")
    first.process.kill()
    before = first.ends(-9).splitlines()
    assert all(worker.process.poll() is None for worker in workers)

    second = launch(*PPO, "trainer", *options)
    resumed, *after = second.ends().splitlines()

    # Equal returns show that the workers went back to the older weights and episode numbers.
    assert "at update 4," in resumed and after[:2] == before[4:6]
    assert mean_return(before[0]) < 50 and mean_return(after[-1]) >= 150
    for worker in workers:
        worker.ends()
    (only,) = launch(*PPO, "trainer", *options).ends().splitlines()  # it has nothing left to do
    assert mean_return(only) == mean_return(after[-1])
