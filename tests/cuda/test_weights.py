"""Weights in pieces and as deltas, from a trainer's GPU."""

import pytest
import torch

import rl_transport as rt
from rl_transport._objects.weights import cutting, publishing
from rl_transport._values.codec import gpu

PIECE = 2**18


def state(version):
    """A tensor of several pieces, a tied one, small ones, and one on the host."""
    torch.manual_seed(0)
    large, small = torch.randn(700, 300), torch.randn(50).bfloat16()
    large[::50, 0] += version
    on_gpu = large.to("cuda")
    return {"large": on_gpu, "tied": on_gpu, "small": small.to("cuda"), "host": torch.ones(3)}


def open_trainer(actor, **options):
    publishing._LARGE_BYTES, cutting.PIECE_BYTES, cutting._ALONE_BYTES = 0, PIECE, PIECE // 4
    actor.writer = rt.Weights(actor.run, "weights", **options)


def publish(actor, version, is_streamed=False):
    value = state(version)
    actor.writer.publish(iter(value.items()) if is_streamed else value, version=version)
    value["large"].fill_(-1)  # the caller may change its tensors at once
    return actor.run.status()["objects"][0]["versions"][-1]["cost"]


def read(actor, how):
    """The carrier, whether the values are right, and whether the tensors are on a GPU."""
    if how == "tensors":
        with actor.reader.open(timeout=30) as opened:
            via, version, value = None, opened.version, dict(opened.tensors())
    else:
        into = state(-5) if how == "into" else None
        item = actor.reader.latest(into=into, copy=how != "view", timeout=30)
        via, version, value = item.via, item.version, item.value
    is_right = all(
        torch.equal(value[name].cpu(), each.cpu()) for name, each in state(version).items()
    )
    return via, is_right, [gpu.uuid_of(each) is not None for each in value.values()]


PLACED = [True, True, True, False]


@pytest.mark.parametrize("delta", [False, True])
def test_readers_on_the_trainers_gpu_keep_the_cuda_carrier(anywhere, delta):
    trainer = anywhere.start()
    trainer.do(open_trainer, delta=delta)
    trainer.do(publish, 0)  # before any reader is known
    reader = anywhere.reader("weights")
    for version, how in enumerate(["into", "copy", "view", "tensors"], 1):
        trainer.do(publish, version, is_streamed=version % 2)
        assert reader.do(read, how) == (None if how == "tensors" else "cuda", True, PLACED)
    assert not trainer.warnings()


def test_a_remote_reader_gets_deltas_of_gpu_tensors(anywhere):
    reader, trainer = anywhere.reader("weights", remote=True), anywhere.start()
    trainer.do(open_trainer, delta=True)
    costs = []
    for version, how in enumerate(["into", "copy", "into"]):
        costs.append(trainer.do(publish, version))
        assert reader.do(read, how) == ("redis", True, PLACED)
    assert 700 * 300 * 4 < costs[0] < 700 * 300 * 5 and max(costs[1:]) < costs[0] / 100


@pytest.mark.parametrize("has_closed", [False, True])
def test_pieces_leave_the_gpu_for_a_late_remote_reader(anywhere, has_closed):
    near, trainer = anywhere.reader("weights"), anywhere.start()
    trainer.do(open_trainer)
    trainer.do(publish, 1)
    if has_closed:
        trainer.close()
    assert anywhere.reader("weights", remote=True).do(read, "into") == ("redis", True, PLACED)
    assert near.do(read, "into")[1:] == (True, PLACED)


def test_what_the_gpu_has_no_room_for_goes_through_the_host(anywhere):
    reader, trainer = anywhere.reader("weights"), anywhere.start(max_gpu_bytes="2MiB")
    trainer.do(open_trainer, keep=4)
    for version, how in enumerate(["into", "copy", "copy", "into"]):
        trainer.do(publish, version)
        assert reader.do(read, how)[1:] == (True, PLACED)
    assert len(trainer.warnings()) == 1
