"""A reader whose CUDA fails gets an error, and the value stays for everybody."""

import os
import signal
import types

import pytest
import torch

import rl_transport as rt
from rl_transport._payload.cuda import driver
from rl_transport._payload.record import Location
from rl_transport._payload.scripts import LOCATE
from rl_transport._run.member import Member
from rl_transport._values.codec import gpu
from tests.cuda import standin
from tests.cuda.test_values import KINDS
from tests.support import eventually

START_ERRORS = {
    "deferred": torch.cuda.DeferredCudaCallError,
    "runtime": RuntimeError,
    "assertion": AssertionError,
}


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


def break_cuda(actor, fault):
    """This is the first call into CUDA that the library makes."""
    actor.properties = torch.cuda.get_device_properties
    if fault == "torch 2.4":
        torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(name="a GPU")
    else:
        torch.cuda.get_device_properties = raising(START_ERRORS[fault]("CUDA did not start"))


def mend_cuda(actor):
    torch.cuda.get_device_properties = actor.properties


@pytest.mark.parametrize(
    ("kind", "fault"),
    [(kind, "deferred") for kind in KINDS]
    + [("weights", fault) for fault in ("runtime", "assertion", "torch 2.4")],
)
def test_a_reader_whose_cuda_does_not_start_costs_no_data(anywhere, kind, fault):
    reader = anywhere.reader(kind)
    reader.do(break_cuda, fault)
    cause = "cannot tell GPUs apart" if fault == "torch 2.4" else "CUDA did not start"
    writer = anywhere.writer(kind)
    writer.write(0)
    assert [cause in warning for warning in writer.warnings()] == [True]
    with pytest.raises(rt.CodecError, match=cause):
        reader.read(0)
    assert reader.stats()["dropped"] == 0
    reader.do(mend_cuda)
    assert reader.read(0) == (0, "shm", anywhere.uuids[0])


def test_a_late_reader_whose_cuda_does_not_start_can_read_to_the_cpu(machine):
    writer = machine.writer("queue", via="cuda")
    writer.write(0)
    reader = machine.reader("queue", refuses=["start"])
    with pytest.raises(rt.CodecError, match=r"cannot put a tensor on cuda.*failed lazily"):
        reader.read(0, device="cuda")
    assert reader.read(0, device="cpu") == (0, "redis", None)
    assert reader.warnings() == []


def fail_once(actor, name, error):
    function = getattr(driver, name)

    def fail(*arguments):
        setattr(driver, name, function)
        raise error("the GPU is not well")

    setattr(driver, name, fail)


@pytest.mark.parametrize("error", [torch.cuda.OutOfMemoryError, torch.cuda.DeferredCudaCallError])
@pytest.mark.parametrize("kind", ["episodes", "weights", "queue", "table"])
def test_a_copy_that_fails_costs_no_data(machine, kind, error):
    reader, writer = machine.reader(kind), machine.writer(kind)
    writer.write(0)
    reader.do(fail_once, "copy_out", error)
    with pytest.raises(rt.CodecError, match="the GPU is not well"):
        reader.read(0)
    assert reader.stats()["dropped"] == 0
    assert reader.read(0) == (0, "cuda", "first")


def break_handles(actor):
    driver.open_handle = raising(AttributeError("this binding has no such function"))


def test_any_error_in_opening_a_handle_has_the_payload_moved(machine):
    writer = machine.writer(via="cuda")
    writer.write(0)
    reader = machine.reader()
    reader.do(break_handles)
    assert reader.read(0) == (0, "redis", "first")


def interrupt_once(actor, name):
    function = getattr(driver, name)

    def handler(number, frame):
        raise TimeoutError("the program's own alarm")

    def interrupted(*arguments):
        setattr(driver, name, function)
        signal.raise_signal(signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, handler)
    setattr(driver, name, interrupted)


@pytest.mark.parametrize("name", ["open_handle", "copy_out"])
def test_a_signal_handler_s_error_is_not_taken_for_the_driver_s(machine, name):
    writer = machine.writer(via="cuda")
    writer.write(0)
    reader = machine.reader()
    reader.do(interrupt_once, name)
    with pytest.raises(TimeoutError, match="own alarm") as raised:
        reader.read(0)
    assert raised.type is TimeoutError
    assert reader.read(0) == (0, "cuda", "first")


def write_with_torch_2_4(actor):
    torch.zeros(1).to("cuda")  # torch itself needs the real properties to start CUDA
    gpu.uuid_of = lambda tensor: gpu._uuid_at(0)
    break_cuda(actor, "torch 2.4")
    actor.write(0)


def test_a_writer_with_torch_2_4_is_told_what_to_do(anywhere):
    with pytest.raises(rt.CodecError, match=r"value\['frames'\].*2\.5.*move the tensor to the CPU"):
        anywhere.writer().do(write_with_torch_2_4)


def held_locations(actor):
    service = actor.run._membership.member().payloads
    return [tuple(held.location) for arena in service._arenas for held in arena.held.values()]


def writer_still_holds(actor, location):
    mappings = actor.run._membership.member().payloads.gpu_mappings
    return mappings.writer_still_holds(Location(*location))


def test_a_reader_needs_no_cuda_to_tell_a_silent_writer_from_a_dead_one(machine):
    writer, reader = machine.writer(via="cuda"), machine.start(refuses=["start"])
    writer.write(0)
    (location,) = writer.do(held_locations)
    writer.pause()
    assert reader.do(writer_still_holds, location)
    writer.kill()
    assert not reader.do(writer_still_holds, location)


@pytest.mark.parametrize("fault", ["start", "handles"])
def test_a_silent_writer_s_payload_is_not_lost_to_a_reader_that_cannot_open_it(machine, fault):
    writer = machine.writer("queue", via="cuda", heartbeat_timeout=1)
    writer.write(0)
    reader = machine.reader("queue", refuses=[fault])
    machine.cut_off(writer)
    eventually(lambda: "dead" in reader.states())
    with pytest.raises(rt.Timeout):
        reader.read(0, device="cpu", timeout=0.3)
    assert reader.stats()["dropped"] == 0
    writer.resume()
    assert reader.read(0, device="cpu") == (0, "redis", None)


def let_the_writer_move_it_just_after_locating(actor, pid, memory):
    call = Member.call

    def call_and_dawdle(member, script, *arguments, **named):
        reply = call(member, script, *arguments, **named)
        if script is LOCATE and reply.fates == [b"lost"]:
            os.kill(pid, signal.SIGCONT)
            eventually(lambda: standin.memory_in_use(memory) == 0)
        return reply

    Member.call = call_and_dawdle


def test_a_payload_that_its_writer_moves_while_a_reader_asks_for_it_is_not_lost(machine):
    writer = machine.writer("queue", via="cuda", heartbeat_timeout=1)
    writer.write(0)
    reader = machine.reader("queue", refuses=["handles"])
    machine.cut_off(writer)
    eventually(lambda: "dead" in reader.states())
    reader.do(let_the_writer_move_it_just_after_locating, writer.pid, machine.memory)
    assert reader.read(0, device="cpu", timeout=5) == (0, "redis", None)
    assert reader.stats()["dropped"] == 0
