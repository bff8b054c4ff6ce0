"""When GPU memory cannot be shared."""

import contextlib
import re
import threading
import time

import pytest
import torch

import rl_transport as rt
from tests.cuda.processes import start_nursery
from tests.support import eventually

MIB = 2**20
OBSTACLES = {  # the reader's options, the writer's, the cause, and what happens instead
    "no gpu": ({"gpus": ()}, {}, "it has (not started CUDA|no GPU)", "shm", None),
    "another host": ({"remote": True}, {}, "another host", "redis", "first"),
    "handle": ({"refuses": ["handles"]}, {}, "CUDA_ERROR_INVALID_HANDLE", "shm", "first"),
    "peer": ({"gpus": (1,), "refuses": ["peers"]}, {}, "PEER_ACCESS_UNSUPPORTED", "shm", None),
    "cap": ({}, {"max_gpu_bytes": "1MB"}, "max_gpu_bytes", "shm", "first"),
    "memory": ({}, {"refuses": ["memory"]}, "CUDA_ERROR_OUT_OF_MEMORY", "shm", "first"),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_auto_falls_back_with_one_warning_and_cuda_raises(machine, obstacle):
    theirs, ours, cause, via, place = OBSTACLES[obstacle]
    reader, writer = machine.reader(**theirs), machine.writer(**ours)
    for number in range(3):
        writer.write(number)
        assert reader.read(number) == (number, via, place)
    (warning,) = writer.warnings()
    assert re.search(cause, warning)
    assert writer.calls()["pin"] == 1

    writer.open_writer(via="cuda")
    with pytest.raises(rt.Full if ours else rt.Unavailable, match=cause):
        writer.write(3)
    stats = reader.stats()
    assert (stats["produced"], stats[f"via_{via}"], stats.get("via_cuda", 0)) == (3, 3, 0)


@pytest.mark.parametrize("kind", ["weights", "queue", "table"])
def test_one_reader_out_of_reach_decides_for_all(machine, kind):
    near, _ = machine.reader(kind), machine.reader(kind, gpus=())
    writer = machine.writer(kind)
    writer.write(0)
    assert near.read(0) == (0, "shm", "first")
    assert len(writer.warnings()) == 1


@pytest.mark.parametrize("via", ["auto", "cuda"])
def test_the_gpu_is_used_again_once_that_reader_has_left(machine, via):
    near, far, writer = machine.reader(), machine.reader(gpus=()), machine.writer(via=via)
    with pytest.raises(rt.Unavailable) if via == "cuda" else contextlib.nullcontext():
        writer.write(0)
    far.close()
    writer.write(1)
    assert near.read(1)[:2] == (1, "cuda")


def test_a_silent_reader_is_waited_for_once(machine):
    reader, writer = machine.reader(), machine.writer()
    reader.pause()
    writer.write(0, timeout=4)
    writer.write(1, timeout=4)
    reader.resume()
    assert [reader.read(number)[:2] for number in (0, 1)] == [(0, "shm"), (1, "shm")]
    assert ["not answered" in warning for warning in writer.warnings()] == [True]
    numbers = iter(range(2, 10**6))
    eventually(lambda: writer.write(n := next(numbers)) or reader.read(n)[1] == "cuda")


def test_a_late_reader_without_a_gpu_has_the_payload_moved(anywhere):
    writer = anywhere.writer(via="cuda")
    writer.write(0)
    assert anywhere.reader().read(0, ack=False) == (0, "cuda", anywhere.uuids[0])
    assert anywhere.reader(gpus=()).read(0) == (0, "redis", None)


def test_a_late_reader_on_another_host_has_the_payload_moved(machine):
    machine.reader("queue")
    writer = machine.writer("queue")
    writer.write(0)
    assert writer.stats()["via_cuda"] == 1
    assert machine.reader("queue", gpus=(2,), remote=True).read(0) == (0, "redis", None)


def test_the_cap_holds_and_slots_return_after_acknowledgement(anywhere):
    reader, writer = anywhere.reader(), anywhere.writer(max_gpu_bytes=8 * MIB)
    for number in range(3):
        writer.write(number, 3 * MIB)
    assert [reader.read(number)[1] for number in range(3)] == ["cuda", "cuda", "shm"]
    for number in range(3, 9):
        writer.write(number, 3 * MIB)
        assert reader.read(number)[:2] == (number, "cuda")
    assert writer.peak() == 8 * MIB
    assert len(writer.warnings()) == 1


def test_empty_slots_of_one_size_make_room_for_another(anywhere):
    reader, writer = anywhere.reader(), anywhere.writer(via="cuda", max_gpu_bytes=8 * MIB)
    for number, size in enumerate([3 * MIB, 7 * MIB, 1000, 7 * MIB]):
        writer.write(number, size)
        assert reader.read(number)[:2] == (number, "cuda")
    assert writer.peak() == 8 * MIB


def slow_down_upkeep(actor):
    """Widens the gap between hearing of a freed slot and taking it back."""
    payloads, actor.heard = actor.run._membership.member().payloads, threading.Event()
    give_back = payloads._give_back

    def give_back_slowly(identifiers):
        if identifiers and not actor.heard.is_set():
            actor.heard.set()
            time.sleep(0.5)
        give_back(identifiers)

    payloads._give_back = give_back_slowly


def write_once_upkeep_has_heard(actor, number, size):
    assert actor.heard.wait(20)
    actor.write(number, size)


def test_a_slot_that_upkeep_is_taking_back_counts_as_room(machine):
    reader, writer = machine.reader(), machine.writer(via="cuda", max_gpu_bytes=8 * MIB)
    writer.do(slow_down_upkeep)
    writer.write(0, 7 * MIB)
    reader.read(0)
    writer.do(write_once_upkeep_has_heard, 1, 7 * MIB)
    assert reader.read(1)[:2] == (1, "cuda")


def test_a_small_payload_does_not_take_the_whole_cap(machine):
    reader, writer = machine.reader(), machine.writer(via="cuda", max_gpu_bytes=16 * MIB)
    writer.write(0)
    writer.write(1, 7 * MIB)
    assert [reader.read(number)[:2] for number in (0, 1)] == [(0, "cuda"), (1, "cuda")]


def write_in_inference_mode(actor, number):
    with torch.inference_mode():
        actor.write(number)


def test_the_pinned_buffer_works_in_and_out_of_inference_mode(machine):
    reader, writer = machine.reader(), machine.writer(via="shm")
    writer.do(write_in_inference_mode, 0)
    writer.write(1)
    assert [reader.read(number)[0] for number in (0, 1)] == [0, 1]


def claim_rocm(actor):
    actor.start_cuda()
    actor.gpus()  # torch remembers them, and so does not ask AMD's library
    torch.version.hip = "6.2.41133"


def test_a_writer_on_rocm_is_not_told_to_install_nvidia_s_bindings(anywhere):
    reader, writer = anywhere.reader(), anywhere.writer()
    writer.do(claim_rocm)
    writer.write(0)
    assert reader.read(0) == (0, "shm", anywhere.uuids[0])
    (warning,) = writer.warnings()
    assert "built for ROCm" in warning and "[cuda]" not in warning


@pytest.fixture
def expandable():
    """Torch may read this setting as early as its import."""
    nursery = start_nursery(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    yield nursery
    nursery.kill()


def has_expandable_segments(actor):
    return any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def test_tensors_arrive_with_expandable_segments(expandable, anywhere):
    reader, writer = anywhere.reader(nursery=expandable), anywhere.writer(nursery=expandable)
    for number, copy in enumerate([True, False]):
        writer.write(number, 30 * MIB)
        assert reader.read(number, copy=copy) == (number, "cuda", anywhere.uuids[0])
    assert reader.stats()["via_cuda"] == 2
    if anywhere.is_real:
        assert writer.do(has_expandable_segments) and reader.do(has_expandable_segments)
