import sys

import pytest

from tests.commands import ROOT

PPO = (sys.executable, ROOT / "scripts/examples/ppo_cartpole.py")


def mean_return(line):
    return float(line.split()[-1])


@pytest.mark.slow
def test_learns_and_resumes_from_an_older_checkpoint(launch, server, run_name, tmp_path):
    options = ("--url", server.url, "--run", run_name, "--checkpoints", tmp_path / "saved")
    options += ("--checkpoint-every", 2, "--goal", 150)
    workers = [launch(*PPO, "worker", "--worker", index, *options) for index in (0, 1)]
    first = launch(*PPO, "trainer", *options)
    first.until("update 6:")
    first.process.kill()
    before = first.ends(-9).splitlines()
    assert (tmp_path / "saved/update-0006.pt").exists()
    assert all(worker.process.poll() is None for worker in workers)

    second = launch(*PPO, "trainer", *options, "--resume", tmp_path / "saved/update-0002.pt")
    after = second.ends().splitlines()

    # Equal returns show that the workers went back to the older weights and episode numbers.
    assert after[0].startswith("update 3:") and after[:4] == before[2:6]
    assert mean_return(before[0]) < 50 and mean_return(after[-1]) >= 150
    for worker in workers:
        worker.ends()
