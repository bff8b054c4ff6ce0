"""Datasets and weights, whose tensors must end on the reader's device and not the writer's."""

import numpy as np
import pytest
import torch

import rl_transport as rt
from rl_transport._values.codec import gpu
from rl_transport.torch import RolloutDataset
from tests.cuda import standin


def put(actor, number, device):
    frames = torch.full((9000,), number).to(device)
    actor.writer.put({"frames": frames, "steps": [(frames[:2],)], "done": torch.ones(1)})


def stack_by_hand(values):
    assert {gpu.uuid_of(value["done"]) for value in values} == {None}, "it was moved too early"
    torch.stack([value["steps"][0][0] for value in values])
    return {key: torch.stack([value[key] for value in values]) for key in ("frames", "done")}


def first_batch(actor, device, collate):
    (batch,) = RolloutDataset(actor.reader, 2, device=device, collate=collate, steps=1, timeout=30)
    return batch["frames"][:, 0].tolist(), gpu.uuid_of(batch["frames"]), gpu.uuid_of(batch["done"])


@pytest.mark.parametrize("collate", [None, stack_by_hand])
@pytest.mark.parametrize(
    ("seen", "other"), [((0, 1), (1,)), ((0,), (1,)), ((0,), ())], ids=["both", "own", "cpu"]
)
def test_a_dataset_stacks_what_comes_from_different_devices(anywhere, seen, other, collate):
    reader = anywhere.reader("queue", gpus=seen)
    anywhere.writer("queue").do(put, 0, "cuda")
    anywhere.writer("queue", gpus=other).do(put, 1, "cuda" if other else "cpu")
    assert reader.do(first_batch, "cuda", collate) == ([0, 1], *[anywhere.uuids[0]] * 2)


@pytest.mark.parametrize(
    ("error", "attempt"),
    [
        (torch.cuda.OutOfMemoryError("CUDA out of memory"), 1),
        (RuntimeError("CUDA error: unspecified launch failure"), 1),
        (MemoryError(), 1),
        (RuntimeError("the shapes differ"), 2),
    ],
)
def test_a_full_or_broken_gpu_costs_a_batch_no_attempt(join, error, attempt):
    def collate(values):
        raise error

    queue = rt.Queue(join(), "queue")
    queue.put(torch.ones(1))
    with pytest.raises(type(error)):
        next(iter(RolloutDataset(queue, 1, collate=collate)))
    assert queue.get(1, timeout=20)[0].attempt == attempt


def publish(actor):
    actor.writer.publish({name: torch.full((300, 300), 5.0).to("cuda") for name in "ab"})


def fill(actor, devices, is_real):
    """Returns what the target then holds, and whether tensors were moved on the way to it."""
    tensors = [torch.zeros(300, 300).to(device) for device in devices]
    target = dict(zip("ab", tensors, strict=True))
    standin.moves.clear()
    before = torch.cuda.max_memory_allocated() if is_real else 0
    via = actor.reader.latest(into=target, timeout=30).via
    took_a_detour = torch.cuda.max_memory_allocated() > before if is_real else bool(standin.moves)
    return via, [tensor.unique().tolist() for tensor in tensors], took_a_detour


@pytest.mark.parametrize("devices", [("cpu", "cpu"), ("cuda", "cpu")], ids=["cpu", "mixed"])
@pytest.mark.parametrize("via", ["cuda", "shm", "redis"])
def test_weights_go_straight_into_their_target(anywhere, via, devices):
    reader = anywhere.reader("weights")
    anywhere.writer("weights", via=via).do(publish)
    assert reader.do(fill, devices, anywhere.is_real) == (via, [[5.0]] * 2, False)


def test_weights_from_another_gpu_do_not_pass_through_the_host(machine):
    reader = machine.reader("weights", gpus=(1,))
    machine.writer("weights").do(publish)
    assert reader.do(fill, ("cuda", "cuda"), False) == ("cuda", [[5.0]] * 2, False)


def fill_on_the_host(actor):
    module = torch.nn.ParameterDict({name: torch.zeros(300, 300) for name in "ab"})
    arrays = {name: np.zeros((300, 300), np.float32) for name in "ab"}
    for target in (module, arrays):
        actor.reader.latest(into=target, timeout=30)
    return module["a"].unique().tolist(), np.unique(arrays["b"]).tolist()


def test_a_model_on_the_cpu_is_filled_without_starting_cuda(anywhere):
    reader = anywhere.reader("weights", on_cpu=True)
    anywhere.writer("weights", via="shm").do(publish)
    assert reader.do(fill_on_the_host) == ([5.0], [5.0])
    assert not reader.has_started_cuda()


def fill_a_placeholder(actor):
    standin.moves.clear()
    target = {"a": torch.zeros(300, 300), "b": None}
    actor.reader.latest(into=target, timeout=30)
    return target["b"].unique().tolist(), standin.moves


def test_a_tensor_that_replaces_a_part_is_placed_as_in_any_other_read(machine):
    reader = machine.reader("weights")
    machine.writer("weights", via="shm").do(publish)
    assert reader.do(fill_a_placeholder) == ([5.0], [(None, "first")] * 2)
