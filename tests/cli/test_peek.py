"""The structure of stored items."""

import dataclasses
import os
import sys

import numpy as np
import pytest

import rl_transport as rt
from tests.cli.support import as_json, command, furnish


@pytest.mark.core
def test_every_kind_of_object_can_be_looked_into(server, join, run_name):
    _, _, queue, table, _ = handles = furnish(join())

    def peek(*words, code=0):
        return command(server.url, "peek", *words, "--run", run_name, code=code)

    assert peek().startswith(f"episode 0 of 'episodes' in run {run_name}\nagent: ")
    assert peek("episodes", 2).endswith("steps 5\n  dict of 1\n    'obs': ndarray uint8 (5, 3)\n")
    assert "'layer': ndarray float32 (4, 2)" in peek("policy", 1)
    assert "'n': int 1" in peek("jobs") and "'n': int 2" in peek("jobs", 3)
    assert "ndarray int64 (3,)" in peek("rows") and "ndarray int64 (7,)" in peek("rows", 1)
    assert peek("memory").endswith("  tuple of 2\n    0: float 1.5\n    1: str 'text'\n")
    for handle in handles:
        assert peek(handle.name, 99, code=1).endswith("under key 99\n")
        assert peek(handle.name, "--run", run_name, "--json").startswith("{")
    assert "it has episodes episodes, queue jobs" in peek("job", code=1)
    assert queue.get(2, group="train", timeout=20).values == [{"n": 1}, {"n": 2}]
    assert table.take("reward", 2, timeout=20).keys == [0, 1]


@pytest.mark.parametrize("via", ["redis", "shm"])
def test_large_items_are_found_in_their_carrier(server, join, run_name, via, tmp_path):
    publisher = rt.RolloutPublisher(join(), 0, 1, via=via)
    publisher.store([np.zeros((3, 2**20), np.uint8), *range(20)])
    (part,) = as_json(server.url, "peek", "--run", run_name)["parts"]
    assert (part["via"], part["structure"]["children"][0]["shape"]) == (via, [3, 2**20])
    words = ["peek", "--run", run_name]
    elsewhere = command(
        server.url, *words, code=int(via == "shm"), RL_TRANSPORT_SHM_DIR=str(tmp_path)
    )
    assert ("the writer's host" if via == "shm" else "... 13 more") in elsewhere


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@dataclasses.dataclass
class Transition:
    reward: np.float32


def test_no_class_torch_or_pickle_is_needed(server, join, launch, run_name, tmp_path):
    import torch

    rt.register_type(Transition, "test_peek.Transition")
    queue = rt.Queue(join(allow_pickle=True), "jobs")
    tensor = torch.zeros(2, 3, dtype=torch.bfloat16)
    queue.put({"a": Trap(str(tmp_path / "ran")), "b": Transition(np.float32(2)), 7: tensor})
    program = (
        "import sys; sys.modules['torch'] = None; from rl_transport._tools.cli import main; main()"
    )
    words = ["peek", "jobs", "--url", server.url, "--run", run_name]
    output = launch(sys.executable, "-c", program, *words).ends()
    for text in ("'a': pickle", "'b': test_peek.Transition", "numpy.float32 2.0"):
        assert text in output
    assert "7: Tensor bfloat16 (2, 3)" in output and not (tmp_path / "ran").exists()


def test_a_name_that_two_kinds_share_needs_its_kind(server, join, run_name):
    run = join()
    rt.Queue(run, "same").put(1)
    rt.ReplayBuffer(run, "same")
    words = ["peek", "same", "--run", run_name]
    assert "queue or replay" in command(server.url, *words, code=2)
    assert "int 1" in command(server.url, *words, "--kind", "queue")
    assert "nothing is stored" in command(server.url, *words, "--kind", "replay", code=1)


def test_damaged_bytes_get_one_line(server, join, run_name):
    rt.Queue(join(), "jobs").put(bytes(200_000))
    (chunk,) = server.client.keys(f"rlt:{run_name}:chunk:*")
    server.client.setrange(chunk, 8, b"\xc1" * 4)
    output = command(server.url, "peek", "jobs", "--run", run_name, code=1)
    assert output == "Error: the frame is malformed: its prefix describes no possible header\n"
