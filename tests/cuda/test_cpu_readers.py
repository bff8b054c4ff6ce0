"""A reader on the CPU gets no CUDA context because its writer is on a GPU."""

import itertools

import pytest
import torch

from tests.cuda import test_weights as pieces
from tests.cuda.test_values import KINDS
from tests.support import eventually


@pytest.mark.parametrize("kind", KINDS)
def test_it_declines_and_the_writer_allocates_nothing(anywhere, kind):
    reader, writer = anywhere.reader(kind, on_cpu=True), anywhere.writer(kind)
    for number in range(2):
        writer.write(number)
        assert reader.read(number, device="cpu") == (number, "shm", None)
    assert not reader.has_started_cuda() and writer.peak() == 0
    assert ["has not started CUDA" in each for each in writer.warnings()] == [True]


@pytest.mark.parametrize(("via", "arrives_by"), [("auto", "redis"), ("cuda", "cuda")])
def test_one_that_joins_after_the_write_declines_unless_the_writer_insists(
    anywhere, via, arrives_by
):
    first, writer = anywhere.reader(), anywhere.writer(via=via)
    writer.write(0)
    assert first.read(0, ack=False)[1] == "cuda"
    late = anywhere.reader(on_cpu=True)
    assert late.read(0, device="cpu") == (0, arrives_by, None)
    assert late.has_started_cuda() == (via == "cuda")


def test_a_writer_that_insists_starts_cuda_in_it(anywhere):
    reader, writer = anywhere.reader(on_cpu=True), anywhere.writer(via="cuda")
    writer.write(0)
    assert reader.read(0) == (0, "cuda", anywhere.uuids[0])


def test_the_gpu_is_used_once_it_has_started_cuda(anywhere):
    reader, writer = anywhere.reader(on_cpu=True), anywhere.writer()
    writer.write(0)
    assert reader.read(0) == (0, "shm", anywhere.uuids[0])  # placing the tensor has started it
    numbers = itertools.count(1)
    eventually(lambda: writer.write(n := next(numbers)) or reader.read(n)[:2] == (n, "cuda"))


def fill_on_the_cpu(actor):
    target = {name: torch.zeros(700, 300) for name in ("large", "tied")}
    target |= {"small": torch.zeros(50).bfloat16(), "host": torch.zeros(3)}
    item = actor.reader.latest(into=target, timeout=30)
    torch.manual_seed(0)
    expected = torch.randn(700, 300)
    expected[::50, 0] += item.version
    return item.via, item.version, torch.equal(target["large"], expected)


def test_it_declines_the_pieces_of_large_weights(anywhere):
    on_gpu, trainer = anywhere.reader("weights"), anywhere.start()
    trainer.do(pieces.open_trainer)
    trainer.do(pieces.publish, 1)
    assert on_gpu.do(pieces.read, "into")[:2] == ("cuda", True)
    on_cpu = anywhere.reader("weights", on_cpu=True)
    assert on_cpu.do(fill_on_the_cpu) == ("shm", 1, True)
    trainer.do(pieces.publish, 2)
    assert on_cpu.do(fill_on_the_cpu) == ("shm", 2, True)
    assert not on_cpu.has_started_cuda()
    on_cpu.close()
    trainer.do(pieces.publish, 3)
    assert on_gpu.do(pieces.read, "into")[:2] == ("cuda", True)
