import sys

from tests.commands import ROOT

APEX = (sys.executable, ROOT / "scripts/examples/apex_dqn.py")


def test_learns_though_an_actor_is_killed(launch, server, run_name):
    options = ("--url", server.url, "--run", run_name, "--goal", 100, "--evaluate-every", 100)
    killed, survivor = (launch(*APEX, "actor", "--worker", index, *options) for index in (0, 1))
    learner = launch(*APEX, "learner", *options)
    learner.until("update 100:")
    killed.process.kill()
    assert float(learner.ends().split()[-1]) >= 100
    survivor.ends()
