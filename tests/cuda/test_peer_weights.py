"""Large weights for a reader on another GPU than the trainer's, which has no room for a copy."""

import weakref

import pytest
import torch

import rl_transport as rt
from rl_transport._payload.cuda import driver
from tests.cuda.test_weights import PIECE, open_trainer

LAYERS = 24


def model(version):
    """Layers of a piece and a half, and small ones that share a piece."""
    sizes = [3 * PIECE // 8, 100] * LAYERS
    return {
        f"layer{at}": torch.arange(size).add_(1000 * version + at).float().to("cuda")
        for at, size in enumerate(sizes)
    }


def publish(actor, version):
    actor.writer.publish(model(version), version=version)


def versions_in(layers):
    """None stands for a layer that is of no version."""
    known = [model(version) for version in range(3)]
    return {
        next((at for at, each in enumerate(known) if torch.equal(each[name], layer)), None)
        for name, layer in layers.items()
    }


def limit_copies(actor, room):
    """The GPU holds only so many bytes that were copied from the peer."""
    copy_out, alive = driver.copy_out, weakref.WeakValueDictionary()

    def limited(device, spans):
        held = sum(storage.nbytes() for storage in alive.values())
        if held + sum(size for _, size in spans) > room:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        copies = copy_out(device, spans)
        alive.update((object(), copy.untyped_storage()) for copy in copies)
        return copies

    driver.copy_out = limited


def make_target(actor):
    actor.target = model(0)


def fill(actor, **options):
    return actor.reader.latest(into=actor.target, timeout=30, **options).via


def stream(actor, most=None):
    if not hasattr(actor, "opened"):
        actor.opened = actor.reader.open(timeout=30)
        actor.tensors = actor.opened.tensors(device="cuda", timeout=30)
    for count, (name, tensor) in enumerate(actor.tensors, 1):
        actor.target[name].copy_(tensor)
        if count == most:
            return


def held(actor):
    return versions_in(actor.target), actor.reader.version


def read_and_measure(actor, how, is_real):
    """The most memory that torch has held on the GPU besides the target."""
    if is_real:
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() if is_real else 0
    if how == "tensors":
        stream(actor)
    else:
        assert fill(actor, device="cuda" if how == "into, with device" else None) == "cuda"
    return torch.cuda.max_memory_allocated() - before if is_real else 0


def start(machine):
    reader, trainer = machine.reader("weights", gpus=(1,)), machine.start()
    trainer.do(open_trainer)
    trainer.do(publish, 1)
    reader.do(make_target)
    return reader, trainer


@pytest.mark.parametrize("how", ["into", "into, with device", "tensors"])
def test_a_reader_on_a_peer_keeps_no_second_model(anywhere, how):
    reader, _ = start(anywhere)
    reader.do(limit_copies, 2 * PIECE)
    assert reader.do(read_and_measure, how, anywhere.is_real) <= 6 * PIECE
    assert reader.do(held) == ({1}, 1)


def read_value(actor, copy):
    return versions_in(actor.reader.latest(copy=copy, device="cuda", timeout=30).value)


def test_a_reader_on_a_peer_gets_values_too(anywhere):
    reader, _ = start(anywhere)
    assert [reader.do(read_value, copy) for copy in (True, False)] == [{1}, {1}]


def put_a_small_layer_first(actor):
    actor.target = {"layer1": actor.target["layer1"]} | actor.target


def test_a_gpu_without_room_for_two_pieces_leaves_the_target_as_it_was(machine):
    reader, _ = start(machine)
    reader.do(put_a_small_layer_first)
    reader.do(limit_copies, PIECE + 1000)
    with pytest.raises(rt.CodecError, match="out of memory"):
        reader.do(fill)
    assert reader.do(held) == ({0}, None)


def test_a_stream_keeps_its_slots_when_their_pieces_are_moved_into_redis(anywhere):
    reader, trainer = start(anywhere)
    reader.do(stream, 3)
    remote = anywhere.reader("weights", remote=True)
    assert remote.do(read_value, True) == {1}
    remote.close()
    for _ in range(4):
        trainer.do(publish, 2)
    reader.do(stream)
    assert reader.do(held) == ({1}, 1)


def close_handle(actor):
    actor.writer.close()


def test_a_stream_goes_on_from_redis_once_the_trainer_has_closed_and_ended(anywhere):
    reader, trainer = start(anywhere)
    reader.do(stream, 3)
    trainer.do(close_handle)
    trainer.kill()
    reader.do(stream)
    assert reader.do(held) == ({1}, 1)


def test_a_stream_fails_if_the_trainer_is_killed(machine):
    reader, trainer = machine.reader("weights", gpus=(1,)), machine.start(heartbeat_timeout=1)
    trainer.do(open_trainer)
    trainer.do(publish, 1)
    reader.do(make_target)
    reader.do(stream, 3)
    trainer.kill()
    with pytest.raises(rt.Gone, match="writer that has died"):
        reader.do(stream)
    assert reader.do(held) == ({0, 1}, None)
