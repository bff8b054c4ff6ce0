"""Views, closing, deaths and forks."""

import gc
import multiprocessing

import pytest
import torch

import rl_transport as rt
from rl_transport._payload.cuda import arena
from rl_transport._values.codec import gpu
from tests.cuda import standin
from tests.cuda.conftest import Machine
from tests.support import eventually

MIB = 2**20
ONE_SLOT = {"via": "cuda", "max_gpu_bytes": 2 * MIB}
FILLS_IT = 3 * MIB // 2


@pytest.mark.parametrize("ending", ["drop", "kill"])
def test_a_view_keeps_its_slot_until_it_is_dropped_or_its_reader_dies(anywhere, ending):
    viewer, writer = anywhere.reader(), anywhere.writer(**ONE_SLOT)
    writer.write(0, FILLS_IT)
    viewer.read(0, copy=False, keep=True)
    with pytest.raises(rt.Full):
        writer.write(1, FILLS_IT)
    assert viewer.kept() == [0]
    getattr(viewer, ending)()
    writer.write(1, FILLS_IT)
    assert anywhere.reader().read(1)[:2] == (1, "cuda")


def test_a_copy_keeps_no_slot(anywhere):
    reader, writer = anywhere.reader(), anywhere.writer(**ONE_SLOT)
    for number in range(3):
        writer.write(number, FILLS_IT)
        reader.read(number, keep=True)
    assert reader.kept() == [0, 1, 2]


def test_a_dropped_view_waits_for_queued_kernels(machine):
    reader = machine.reader()
    machine.writer().write(0)
    reader.read(0, copy=False, keep=True)
    assert reader.calls()["synchronize"] == 0
    reader.drop()
    assert reader.calls()["synchronize"] == 1


def test_a_dead_reader_s_item_goes_to_another_and_its_slot_returns(anywhere):
    first, writer = (
        anywhere.reader("queue", heartbeat_timeout=1),
        anywhere.writer("queue", **ONE_SLOT),
    )
    writer.write(0, FILLS_IT)
    first.read(0, copy=False, keep=True, ack=False)
    first.kill()
    second = anywhere.reader("queue")
    assert second.read(0)[:2] == (0, "cuda")
    writer.write(1, FILLS_IT)
    assert second.read(1)[:2] == (1, "cuda")


def used_on_the_gpu(actor):
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return total - free


def test_memory_returns_to_its_baseline_though_a_reader_is_killed(anywhere):
    """On a GPU this reads the whole card's free memory, so nothing else may be using it."""
    size = 64 * 10**6 if anywhere.is_real else 100_000
    reader, writer = anywhere.reader("queue"), anywhere.writer("queue", via="cuda")

    def used():
        if anywhere.is_real:
            reader.do(used_on_the_gpu)
            return writer.do(used_on_the_gpu)
        return standin.memory_in_use(anywhere.memory)

    writer.write(0, size)  # both load their kernels
    reader.read(0)
    baseline = used() - writer.exported()
    for number in range(1, 200):
        if number == 100:
            doomed = anywhere.reader("queue", heartbeat_timeout=2)
            doomed.kill()
        writer.write(number, size)
        assert reader.read(number, copy=number % 2 == 0)[:2] == (number, "cuda")
    assert writer.peak() <= 3 * 72 * MIB
    writer.close()
    eventually(lambda: writer.exported() == 0)
    eventually(lambda: used() <= baseline + 32 * MIB * anywhere.is_real)


@pytest.mark.parametrize("kind", ["episodes", "weights", "queue", "table"])
def test_a_closing_writer_moves_its_payloads_out(machine, kind):
    reader, writer = machine.reader(kind), machine.writer(kind)
    writer.write(0)
    assert reader.stats()["via_cuda"] == 1
    writer.close()
    eventually(lambda: standin.memory_in_use(machine.memory) == 0)
    writer.kill()
    assert reader.read(0) == (0, "redis", "first")


def close_writer(actor):
    actor.writer.close()


def test_close_raises_if_payloads_cannot_leave_the_gpu(nursery, start_redis, run_name, shm):
    server = start_redis()
    machine = Machine(nursery, server.url, run_name, shm)
    try:
        machine.reader()
        writer = machine.writer()
        writer.write(0)
        server.client.config_set("maxmemory", 1)
        with pytest.raises(rt.Full, match="on this process's GPU"):
            writer.do(close_writer)
    finally:
        machine.finish()


def forget_writer(actor):
    del actor.writer
    gc.collect()


def test_closing_a_run_saves_the_payloads_of_a_handle_that_was_dropped(anywhere):
    reader, writer = anywhere.reader(), anywhere.writer()
    writer.write(0)
    writer.do(forget_writer)
    writer.close()
    assert reader.read(0, timeout=5) == (0, "redis", anywhere.uuids[0])


def close_impatiently(actor):
    arena._LETTING_GO_SECONDS = 0.2
    actor.close()


def test_a_closing_writer_frees_memory_only_after_readers_have_let_go(anywhere):
    reader, writer = anywhere.reader(), anywhere.writer()
    writer.write(0)
    reader.read(0, copy=False, keep=True, ack=False)
    writer.do(close_impatiently)
    assert writer.exported() > 0
    assert ["readers still use" in warning for warning in writer.warnings()] == [True]
    assert reader.kept() == [0]
    reader.drop()
    eventually(lambda: writer.exported() == 0)
    assert reader.read(0) == (0, "redis", anywhere.uuids[0])


def close_while_payloads_are_freed(actor):
    """Everything is acknowledged, and its memory given up, during the first payload's move."""
    download = gpu.download

    def interrupted(flat):
        gpu.download = download
        with rt.TrainerFetcher(actor.run) as fetcher:
            fetcher.discard(range(2))
        arena.Arena.trim.__defaults__ = (0,)
        eventually(lambda: actor.exported() <= 2 * MIB)
        return download(flat)

    gpu.download = interrupted
    actor.close()
    return gpu.download is download


def test_payloads_may_be_freed_while_their_writer_moves_them(machine):
    writer = machine.writer(via="cuda", max_gpu_bytes=4 * MIB)
    for number in range(2):
        writer.write(number, FILLS_IT)
    assert writer.do(close_while_payloads_are_freed)
    eventually(lambda: writer.exported() == 0)


def test_a_killed_writer_s_episode_is_lost_and_wanted_again(anywhere):
    reader = anywhere.reader()
    writer = anywhere.writer(heartbeat_timeout=5 if anywhere.is_real else 1)
    writer.write(0)
    assert reader.read(0, ack=False)[:2] == (0, "cuda")
    writer.kill()
    with pytest.raises(rt.WorkerFailed):
        reader.read(0)
    assert reader.stats()["dropped_lost"] == 1
    successor = anywhere.writer()
    assert successor.do(wanted) == [0]
    successor.write(0)
    assert reader.read(0)[:2] == (0, "cuda")


def wanted(actor):
    return actor.writer.wanted()


def try_to_read(reader):
    with pytest.raises((rt.Timeout, rt.WorkerFailed)):
        reader.read(0, timeout=0.3)
    return reader.stats()["dropped_lost"]


@pytest.mark.parametrize("kind", ["weights", "queue", "table"])
def test_a_killed_writer_s_payload_is_counted_as_lost_and_never_read(machine, kind):
    reader, writer = machine.reader(kind), machine.writer(kind, heartbeat_timeout=1)
    writer.write(0)
    assert reader.stats()["via_cuda"] == 1
    writer.kill()
    assert eventually(lambda: try_to_read(reader)) == 1
    assert reader.calls()["copy_out"] == 0
    eventually(lambda: standin.memory_in_use(machine.memory) == 0)


def test_a_writer_taken_for_dead_loses_nothing(anywhere):
    reader, writer = anywhere.reader("queue"), anywhere.writer("queue", heartbeat_timeout=1)
    writer.write(0)
    writer.write(1)
    anywhere.cut_off(writer)
    eventually(lambda: "dead" in reader.states())
    assert reader.read(0)[:2] == (0, "cuda")
    writer.resume()
    eventually(lambda: writer.exported() == 0)
    writer.write(2)
    assert [reader.read(number)[:2] for number in (1, 2)] == [(1, "redis"), (2, "cuda")]
    assert reader.stats()["dropped"] == 0


def test_a_reader_taken_for_dead_keeps_its_view(machine):
    reader, writer = machine.reader(heartbeat_timeout=1), machine.writer(**ONE_SLOT)
    writer.write(0, FILLS_IT)
    reader.read(0, copy=False, keep=True)
    machine.cut_off(reader)
    eventually(lambda: "dead" in writer.states())
    with pytest.raises(rt.Full):
        writer.write(1, FILLS_IT)
    reader.resume()
    assert reader.kept() == [0]
    reader.drop()
    eventually(lambda: reader.calls()["close_handle"])
    writer.write(1, FILLS_IT)
    assert reader.read(1)[:2] == (1, "cuda")


def in_fork(actor, action, *arguments):
    ours, theirs = multiprocessing.Pipe()

    def child():
        theirs.send(getattr(actor, action)(*arguments))
        actor.drop()
        gc.collect()
        actor.close()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(30)
    return process.exitcode, ours.poll() and ours.recv()


def test_a_forked_reader_gets_cpu_tensors_and_leaves_its_parent_s_view_alone(anywhere):
    reader, writer = anywhere.reader(), anywhere.writer()
    writer.write(0)
    writer.write(1)
    reader.read(0, copy=False, keep=True)
    assert reader.do(in_fork, "read", 1) == (0, (1, "redis", None))
    writer.write(2)
    assert reader.read(2)[:2] == (2, "cuda")
    assert reader.kept() == [0]


def test_a_forked_child_leaves_its_parent_s_payloads_alone(anywhere):
    reader, writer = anywhere.reader(), anywhere.writer()
    writer.write(0)
    assert writer.do(in_fork, "gpus") == (0, [])
    assert reader.read(0) == (0, "cuda", anywhere.uuids[0])
