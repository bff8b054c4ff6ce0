"""A TorchRL collector's steps, through a vector writer and into SACLoss."""

import pytest


@pytest.mark.timeout(400)
def test_sac_learns_from_a_vector_writers_steps(run_page):
    lines = run_page("torchrl.md", "SACLoss").splitlines()
    returns = [float(line.split()[-1]) for line in lines if line.startswith("mean return")]
    assert len(returns) == 30 and returns[0] < -800 and sum(returns[-3:]) / 3 > -500
