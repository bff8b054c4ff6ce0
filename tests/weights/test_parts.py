"""A reader that fills only a part of a model downloads only the pieces of that part."""

import asyncio
import errno

import numpy as np
import pytest

import rl_transport as rt
from rl_transport import aio
from rl_transport._objects.weights.cutting import PIECE_BYTES as REAL_PIECE
from rl_transport._payload import segment
from tests.weights.models import (
    PATIENCE,
    PIECE,
    bits_of,
    bytes_out,
    chunks,
    like,
    model,
    shared_bytes,
    size_of,
    step,
)

pytestmark = pytest.mark.usefixtures("small_pieces")


@pytest.fixture
def server(start_redis):
    """One of its own, so that all its traffic is this test's."""
    return start_redis()


@pytest.fixture
def trainer(join):
    return rt.Weights(join(), via="redis")


def layers(weights, numbers):
    return {f"layer{number}": weights[f"layer{number}"] for number in numbers}


def cost_of_reading(server, reader, part):
    """The bytes that it takes to fill a target with the names of `part`, and with its values."""
    before = bytes_out(server)
    item = reader.latest(into=like(part), strict=False, timeout=PATIENCE)
    cost = bytes_out(server) - before
    assert bits_of(item.value) == bits_of(part)
    return cost


def test_a_stage_of_real_pieces_costs_its_own_size(server, trainer, worker, piece_bytes, shm):
    piece_bytes(REAL_PIECE)
    weights = {f"layer{number}": np.full(2**22, number, np.float32) for number in range(12)}
    trainer.publish(weights)
    stage = layers(weights, (4, 5))
    assert (size_of(stage), size_of(weights)) == (32 * 2**20, 192 * 2**20)
    assert 32 <= cost_of_reading(server, worker, stage) / 2**20 < 32.1
    assert shared_bytes(shm) / 2**20 < 32.1


def serve_part(pipe, url, name, numbers):
    with rt.connect(url, name) as run:
        weights, target = rt.Weights(run), like(layers(model(layers=24), numbers))
        pipe.send("ready")
        while pipe.recv():
            pipe.send(bits_of(weights.poll(into=target, strict=False, timeout=PATIENCE).value))


@pytest.mark.parametrize("delta", [False, True])
def test_readers_of_one_host_download_the_union_of_their_parts(
    server, run_name, join, spawn, shm, delta
):
    far, parts = shm / "far", [range(8), range(4, 12), range(20, 24)]
    far.mkdir()
    where = {"RL_TRANSPORT_SHM_DIR": str(far)}
    readers = [spawn(serve_part, server.url, run_name, part, **where) for part in parts]
    assert [reader.receive() for reader in readers] == ["ready"] * 3
    trainer, weights = rt.Weights(join(), delta=delta), model(layers=24)
    union = size_of(weights) * 16 / 24
    for version in range(3):
        trainer.publish(step(weights))
        before = bytes_out(server)
        for reader in readers:
            reader.send(True)
        for reader, part in zip(readers, parts, strict=True):
            assert reader.receive() == bits_of(layers(weights, part))
        assert bytes_out(server) - before < (0.05 if delta and version else 1.05) * union
        assert shared_bytes(far) < 1.05 * union


@pytest.mark.parametrize("room", [0, 0.3, 2])
def test_a_reader_that_is_ahead_leaves_another_what_it_will_patch(
    server, join, shm, monkeypatch, room
):
    weights, reserve = model(layers=24), segment.reserve

    def scarce(descriptor, start, size):
        if shared_bytes(shm) + size > room * size_of(weights):
            raise OSError(errno.ENOSPC, "No space left on device")
        reserve(descriptor, start, size)

    monkeypatch.setattr(segment, "reserve", scarce)
    trainer = rt.Weights(join(), via="redis", delta=True)
    quick, slow = rt.Weights(join()), rt.Weights(join())
    first, second = layers(weights, range(12)), layers(weights, range(12, 24))
    for version in range(7):
        trainer.publish(step(weights))
        most = (0.1 if version else 1.05) * size_of(first)
        if version % 3 == 0:
            assert cost_of_reading(server, slow, second) < most
        assert cost_of_reading(server, quick, first) < most
        assert shared_bytes(shm) < 1.05 * size_of(weights)
    assert len(list(shm.glob("*-host-*-v*"))) == 1  # No older version is left to keep pieces for.


def test_a_host_is_not_said_to_have_a_version_until_it_has_all(server, join, trainer, worker):
    run, weights = join(), model()
    trainer.publish(weights)
    for numbers, hosts in ((range(2), 0), (range(2, 6), 1)):
        cost_of_reading(server, worker, layers(weights, numbers))
        (version,) = run.status()["objects"][0]["versions"]
        assert len(version["hosts"]) == hosts


def test_a_module_is_cast_and_checked_by_its_own_pieces(server, trainer, worker):
    import torch  # not at the top, where every reader's process would pay for it

    def network(names, dtype=torch.float32):
        return torch.nn.ModuleDict({name: torch.nn.Linear(256, 255, dtype=dtype) for name in names})

    whole, stage = network("abcdefgh"), network("c", torch.float16)
    whole["a"].weight.data[0, 0] = 1e30
    trainer.publish(whole.state_dict())
    before = bytes_out(server)
    worker.poll(into=stage, strict=False)
    assert bytes_out(server) - before < 1.2 * PIECE
    assert torch.equal(stage["c"].weight, whole["c"].weight.half())

    other = network("ba", torch.float16)
    untouched = other["b"].weight.clone()
    with pytest.raises(ValueError, match="cannot hold the 1"):
        worker.latest(into=other, strict=False)
    assert torch.equal(other["b"].weight, untouched)


def test_what_a_target_keeps_or_replaces_arrives_whole(server, trainer, worker):
    weights = model()
    listed = [np.arange(PIECE // 8)]
    trainer.publish({"actor": weights, "critic": model(1, layers=24), "listed": listed, "step": 3})
    target = {"actor": like(weights) | {"layer0": None}, "listed": None, "step": 0}
    before = bytes_out(server)
    worker.poll(into=target, strict=False)
    assert bytes_out(server) - before < 7.2 * PIECE
    assert bits_of(target["actor"]) == bits_of(weights) and target["step"] == 3
    assert np.array_equal(target["listed"], listed)


def test_a_target_that_does_not_fit_is_refused_before_any_download(server, trainer, worker):
    trainer.publish(model())
    before = bytes_out(server)
    with pytest.raises(ValueError, match="has the shape"):
        worker.poll(into={"layer1": np.zeros(3)}, strict=False)
    assert bytes_out(server) - before < PIECE / 10


def test_a_damaged_piece_of_the_part_leaves_the_target_as_it_was(server, run_name, trainer, worker):
    trainer.publish(weights := model())
    for key in chunks(server, run_name)[3:]:
        server.client.setrange(key, 5000, b"damage")
    target = like(layers(weights, range(5)))
    with pytest.raises(rt.CodecError, match="checksum"):
        worker.poll(into=target, strict=False)
    assert not any(layer.any() for layer in target.values()) and worker.version is None


def test_an_awaited_read_takes_a_part_too(server, run_name, trainer):
    trainer.publish(weights := model(layers=24))
    part = layers(weights, (7, 8))

    async def read():
        async with await aio.connect(server.url, run_name) as run:
            reader = await aio.Weights(run)
            before = bytes_out(server)
            item = await reader.latest(into=like(part), strict=False, timeout=PATIENCE)
            return bits_of(item.value), bytes_out(server) - before

    bits, cost = asyncio.run(read())
    assert bits == bits_of(part) and cost < 1.1 * size_of(part)


def fill_shards(pipe, url, name):
    """As the second of four ranks. A fill talks to no other rank, so those need not exist."""
    from torch.distributed import init_process_group
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, zeros
    from torch.testing._internal.distributed.fake_pg import FakeStore

    init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    mesh = init_device_mesh("cpu", (4,))
    with rt.connect(url, name) as run:
        weights = rt.Weights(run)
        pipe.send("ready")
        while (axis := pipe.recv()) is not None:
            target = {"w": zeros(2048, 256, device_mesh=mesh, placements=[Shard(axis)])}
            weights.poll(into=target, timeout=PATIENCE)
            pipe.send(target["w"].to_local().numpy())


def test_a_rank_downloads_the_pieces_that_its_shard_has_elements_in(server, run_name, join, spawn):
    pytest.importorskip("torch", minversion="2.5", reason="DTensor is public from PyTorch 2.5")
    rank = spawn(fill_shards, server.url, run_name, remote=True)
    trainer = rt.Weights(join(), delta=True)
    assert rank.receive() == "ready"
    whole = np.arange(2048 * 256, dtype=np.float32).reshape(2048, 256)
    # A piece has whole rows, so a shard of columns needs the three quarters that are not yet here.
    for axis, share in ((0, 0.25), (0, 0), (1, 0.75)):
        whole[::50, ::50] += 1
        trainer.publish({"w": whole})
        before = bytes_out(server)
        rank.send(axis)
        assert np.array_equal(rank.receive(), np.split(whole, 4, axis)[1])
        assert (bytes_out(server) - before) / whole.nbytes == pytest.approx(share, abs=0.02)
