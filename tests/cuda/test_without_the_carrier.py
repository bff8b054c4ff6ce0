"""GPU tensors in what has no cuda carrier, and the commands that look at a GPU."""

import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import rl_transport as rt
from rl_transport._tools.observe import cuda as doctor
from tests.commands import ROOT

pytestmark = pytest.mark.gpu

SIZES = 17, 100_000


def call_a_doubling_service(actor, via):
    def serve():
        for requests in server.batches(4):
            requests.reply_stacked({"obs": requests.stack()["obs"] * 2})

    with (
        rt.Service(actor.run, "double", via=via) as server,
        rt.Service(actor.run, "double", via=via) as caller,
    ):
        threading.Thread(target=serve, daemon=True).start()
        sent = [torch.arange(size, device="cuda") for size in SIZES]
        replies = [caller.call({"obs": each}, timeout=30).value["obs"] for each in sent]
    return [torch.equal(reply, each * 2) for reply, each in zip(replies, sent, strict=True)]


@pytest.mark.parametrize("via", ["auto", "redis"])
def test_a_service_gets_and_returns_them_on_their_gpu(real_machine, via):
    assert real_machine.start().do(call_a_doubling_service, via) == [True, True]


class Summing:
    """An environment whose state lies on the GPU."""

    def reset(self, *, seed=None, options=None):
        self.total = torch.zeros(3, device="cuda")
        return self.total, {}

    def step(self, action):
        self.total += action
        return self.total, 0.0, False, False, {}


def step_a_pool(actor, options):
    with rt.EnvPool(actor.run, 2, make_env=Summing, **options) as pool:
        pool.reset()
        pool.receive(at_least=2, timeout=60)
        for _ in range(3):
            pool.send(torch.tensor([1.0, 2.0], device="cuda"), ids=[0, 1])
            steps = pool.receive(at_least=2, stack=True, timeout=60)
    return steps.observation.is_cuda, steps.observation[steps.ids.argsort()].tolist()


@pytest.mark.parametrize("options", [{"threads": 2}, {"processes": 1}], ids=str)
def test_a_pool_carries_them_both_ways(real_machine, options):
    assert real_machine.start().do(step_a_pool, options) == (True, [[3] * 3, [6] * 3])


def append_steps(actor, is_vector):
    rows = torch.arange(12.0, device="cuda").view(3, 2, 2)
    never = torch.zeros(2, dtype=torch.bool, device="cuda")
    with rt.TrajectoryBuffer(actor.run, "steps", seed=0) as buffer:
        with buffer.vector_writer(2) if is_vector else buffer.writer() as writer:
            for row in rows:
                if is_vector:
                    writer.append({"obs": row}, terminated=never, truncated=never)
                else:
                    writer.append({"obs": row[0]})
                row.fill_(-1)
        buffer.sync()
        windows = buffer.sample(64, length=3, timeout=30).data["obs"]
    return np.unique(np.asarray(windows)[..., 0], axis=0).tolist()


@pytest.mark.parametrize(
    ("is_vector", "expected"), [(False, [[0, 4, 8]]), (True, [[0, 4, 8], [2, 6, 10]])]
)
def test_a_trajectory_buffer_keeps_what_they_held(real_machine, is_vector, expected):
    assert real_machine.start().do(append_steps, is_vector) == expected


def test_peek_describes_an_item_on_a_gpu(real_machine, server, run_name):
    pytest.importorskip("click")
    real_machine.writer(via="cuda").write(0)
    words = sys.executable, "-m", "rl_transport", "peek", "--url", server.url, "--run", run_name
    shown = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "via cuda" in shown and "int32 (25000,)" in shown


@pytest.mark.usefixtures("real_machine")
def test_doctor_finds_that_processes_can_share_the_gpu():
    assert doctor.check()["finding"] == "a second process has opened memory on GPU 0"
