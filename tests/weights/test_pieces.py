"""Versions that travel as a manifest and pieces, and reading them one tensor at a time."""

import asyncio
import collections
import contextlib
import dataclasses
import gc
import resource
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rl_transport as rt
from rl_transport import aio
from rl_transport._values.codec import frame
from tests.support import eventually
from tests.weights.models import (
    PIECE,
    bits_of,
    chunks,
    flip_a_bit,
    holds_nothing,
    like,
    model,
    size_of,
    step,
    stored_bytes,
)

pytestmark = pytest.mark.usefixtures("small_pieces")


@dataclasses.dataclass
class Normaliser:
    mean: np.ndarray
    count: int


def varied():
    random = np.random.default_rng(0)
    matrix = random.normal(size=(300, 500))
    return {
        "strided": matrix.T[::2],
        "big endian": matrix.astype(">f4"),
        "bfloat16": matrix.astype(ml_dtypes.bfloat16),
        "records": np.ones(30_000, [("a", "u1"), ("b", "f8", 2)]),
        "dates": np.arange(70_000).astype("M8[s]"),
        "one long row": random.normal(size=(1, 2, 90_000)),
        "torch": collections.OrderedDict(
            weight=torch.nn.Parameter(torch.tensor(matrix).bfloat16()),
            frozen=torch.nn.Parameter(torch.ones(3), requires_grad=False),
            conjugate=torch.tensor(matrix).cfloat().conj(),
            count=torch.tensor(7),
            empty=torch.ones(0, 4),
        ),
        (1, "key"): [matrix > 0, (None, "text", np.float32(2))],
        "normaliser": Normaliser(matrix, 4),
        "batch": TensorDict({"a": torch.tensor(matrix)}, [300]),
        "blob": random.bytes(3 * PIECE),
        "nothing": {},
        "no elements": np.ones((0, 2)),
    }


@pytest.mark.core
@pytest.mark.parametrize("via", ["shm", "redis"])
@pytest.mark.parametrize("copy", [True, False])
def test_any_value_arrives_as_it_would_in_one_record(join, worker, via, copy):
    rt.Weights(join(), via=via).publish(varied())
    item = worker.latest(copy=copy)
    assert item.via == via
    assert rt.dumps(item.value) == rt.dumps(varied())


@pytest.mark.parametrize("value", [None, np.arange(10**5), [np.ones(10**5)] * 2, b"x" * 10**6])
def test_a_value_need_not_be_a_dict(trainer, worker, value):
    trainer.publish(value)
    assert rt.dumps(worker.latest().value) == rt.dumps(value)


def test_a_part_that_cannot_travel_is_named_and_nothing_stays(server, run_name, join):
    trainer = rt.Weights(join(), via="redis")
    with pytest.raises(rt.CodecError, match=r"value\['head'\]\['bad'\]\[1\]: builtins.object"):
        trainer.publish({**model(), "head": {"bad": [1, object()]}})
    endless = model()
    endless["again"] = endless
    with pytest.raises(rt.CodecError, match="contains itself"):
        trainer.publish(endless)
    holds_nothing(server, run_name, trainer)


def test_a_version_may_be_larger_than_any_frame(trainer, worker, monkeypatch):
    monkeypatch.setattr(frame, "MAX_FRAME", 2 * PIECE)
    layers = [torch.full((PIECE // 8,), float(n)) for n in range(8)]
    trainer.publish(TensorDict(dict(zip("abcdefgh", layers, strict=True))))
    assert all(map(torch.equal, worker.latest().value.values(), layers))


def test_thousands_of_pieces_take_few_file_descriptors(join, worker, piece_bytes):
    piece_bytes(4096)
    weights, limits = model(layers=12), resource.getrlimit(resource.RLIMIT_NOFILE)
    rt.Weights(join(), via="redis").publish(weights)
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, limits[1]))
    try:
        item = worker.latest(into=like(weights))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert bits_of(item.value) == bits_of(weights)


def tied_model():
    network = torch.nn.Sequential(torch.nn.Embedding(1000, 200), torch.nn.Linear(200, 1000))
    network[1].weight = network[0].weight
    return network


@pytest.mark.parametrize(
    "sent",
    [
        lambda state: state,
        lambda state: state.items(),
        lambda state: iter(state.items()),
        lambda state: {name: tensor.clone() for name, tensor in state.items()},
    ],
    ids=["tied", "items", "iterator", "equal copies"],
)
@pytest.mark.parametrize("copy", [True, False])
def test_tied_tensors_travel_once_and_arrive_apart(server, run_name, join, worker, sent, copy):
    source, target = tied_model(), tied_model()
    rt.Weights(join(), via="redis").publish(sent(source.state_dict()))
    assert stored_bytes(server, run_name) < 1.1 * source[0].weight.nbytes
    value = worker.latest(copy=copy).value
    value["0.weight"].zero_()
    assert torch.equal(value["1.weight"], source[0].weight)
    worker.latest(into=target)
    assert target[1].weight is target[0].weight and torch.equal(target[0].weight, source[0].weight)


def test_an_iterator_may_reuse_its_buffer(trainer, worker):
    def gathered():
        buffer = torch.empty(PIECE // 20)
        for number in range(30):
            yield f"layer{number}", buffer.fill_(number)

    trainer.publish(gathered())
    assert [each.unique().item() for each in worker.latest().value.values()] == list(range(30))


@pytest.mark.parametrize(
    ("pairs", "error", "cause"),
    [
        ([], ValueError, "used before"),
        ([np.ones(2)], TypeError, "pairs of a name and a tensor"),
        ([("a", np.ones(PIECE)), ("a", 2)], ValueError, "'a' twice"),
        (((str(n), np.ones(PIECE) * (1 / n)) for n in (2, 1, 0)), ZeroDivisionError, "zero"),
    ],
)
def test_a_bad_iterator_publishes_nothing(server, run_name, join, pairs, error, cause):
    trainer = rt.Weights(join(), via="redis")
    with pytest.raises(error, match=cause):
        trainer.publish(iter(pairs))
    holds_nothing(server, run_name, trainer)
    assert trainer.publish(model()) == 1


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("via", ["shm", "redis"])
def test_what_was_read_outlasts_its_version(join, worker, via, copy):
    trainer = rt.Weights(join(), via=via, delta=True)
    weights = {"large": np.ones(3 * PIECE, np.float16), **model()}
    trainer.publish(weights)
    expected = bits_of(weights)
    with worker.open() as version:
        held = [dict(version.tensors(copy=copy)), worker.latest(copy=copy).value]
    for _ in range(5):
        trainer.publish(step(weights))
        assert bits_of(worker.latest().value) == bits_of(weights)
    assert [bits_of(each) for each in held] == [expected] * 2


@pytest.mark.parametrize("via", ["shm", "redis"])
def test_a_streamed_tensor_may_be_changed(join, worker, via):
    weights = {"large": torch.rand(1001, 333), "small": torch.rand(5)}
    rt.Weights(join(), via=via).publish(weights)
    for _ in range(2):
        with worker.open() as version:
            for name, tensor in version.tensors():
                assert torch.equal(tensor, weights[name])
                tensor.zero_()


@pytest.mark.parametrize("size", [10, PIECE], ids=["one record", "pieces"])
def test_tensors_come_in_order_with_dotted_names(trainer, worker, size, monkeypatch):
    if size < PIECE:
        monkeypatch.setattr("rl_transport._objects.weights.publishing._LARGE_BYTES", PIECE)
    value = {"z": np.ones(size), "block": {0: {"w": torch.ones(2)}}, "step": 5}
    trainer.publish(value | {"td": TensorDict({"b": torch.zeros(size)})}, version=9)
    with worker.open() as version:
        stream = version.tensors()
        assert (version.version, next(stream)[0], worker.version) == (9, "z", None)
        assert [name for name, _ in stream] == ["block.0.w", "step", "td.b"]
    assert (worker.version, worker.poll()) == (9, None)


def test_a_list_is_streamed_in_bounded_memory_too(trainer, worker):
    trainer.publish(layers := list(model(layers=40).values()))
    tracemalloc.start()
    try:
        with worker.open() as version:
            for name, layer in version.tensors():
                assert layer.flags.writeable and np.array_equal(layer, layers[int(name)])
        assert tracemalloc.get_traced_memory()[1] < 10 * PIECE
    finally:
        tracemalloc.stop()


def test_a_stream_that_is_left_early_is_no_read(trainer, worker):
    trainer.publish(model())
    with worker.open() as version:
        next(stream := version.tensors())
    with pytest.raises(ValueError, match="inside the block"):
        next(stream)
    assert worker.poll().version == 1


def test_an_open_version_stays_stored_until_it_is_closed_or_dropped(trainer, worker):
    trainer.publish(model(1))
    closed = worker.open()
    trainer.publish(model(2))
    dropped = worker.open(min_version=2)
    for seed in (3, 4, 5):
        trainer.publish(model(seed))
    assert trainer.versions() == [1, 2, 4, 5]
    with closed:
        assert bits_of(dict(closed.tensors())) == bits_of(model(1))
    assert trainer.versions() == [2, 4, 5]
    del dropped
    gc.collect()
    eventually(lambda: trainer.versions() == [4, 5])


def test_open_waits_or_refuses_like_the_other_reads(trainer, worker):
    with pytest.raises(rt.Timeout, match="nobody has published"):
        worker.open(timeout=0.05)
    trainer.publish(np.ones(3))
    with pytest.raises(rt.Gone, match=r"v7 .* stored versions are: 1"):
        worker.open(7)
    with pytest.raises(ValueError, match="not both"):
        worker.open(1, min_version=1)
    with worker.open(1) as version, pytest.raises(ValueError, match="has no names"):
        next(version.tensors())


def test_the_awaited_twin_streams_too(trainer, worker):
    async def stream():
        weights = aio.wrap(worker)
        async with weights.open() as version:
            pairs = [pair async for pair in version.tensors()]
        return version.version, dict(pairs), await weights.prefetch(), await weights.versions()

    trainer.publish(model())
    label, value, prefetched, labels = asyncio.run(stream())
    assert (label, bits_of(value), prefetched, labels) == (1, bits_of(model()), 1, [1])


@pytest.mark.parametrize("place", ["redis", "shm", "manifest"])
def test_damage_is_caught_before_the_target_changes(server, run_name, join, worker, shm, place):
    trainer = rt.Weights(join(), via="shm" if place == "shm" else "redis")
    trainer.publish(model())
    if place == "shm":
        flip_a_bit(max(shm.iterdir(), key=lambda path: path.stat().st_blocks), at=50_000)
    elif place == "redis":
        server.client.setrange(chunks(server, run_name)[-1], 9000, b"wrong")
    else:
        key = f"rlt:{{{run_name}}}:weights:policy:records"
        ((serial, record),) = server.client.hgetall(key).items()
        server.client.hset(key, serial, record[:-30] + b"wrong" + record[-25:])
    target = like(model())
    with pytest.raises(rt.CodecError, match=r"checksum|manifest is damaged"):
        worker.latest(into=target)
    assert not any(layer.any() for layer in target.values())
    assert worker.stats()["dropped_corrupt"] == 1
    holds_nothing(server, run_name, trainer)


def test_a_version_that_has_lost_a_piece_gives_way_to_the_one_before(
    server, run_name, join, worker
):
    trainer = rt.Weights(join(), via="redis")
    trainer.publish(model(1))
    earlier = set(chunks(server, run_name))
    trainer.publish(model(2))
    server.client.delete(min(set(chunks(server, run_name)) - earlier))
    assert bits_of(worker.latest().value) == bits_of(model(1))
    assert worker.stats()["dropped_lost"] == 1


def test_a_full_server_gets_advice_that_fits_weights(start_redis, join):
    server = start_redis("--maxmemory", "12mb")
    run = join(server.url)
    trainer, weights = rt.Weights(run, keep=4, via="redis"), model(layers=12)
    trainer.retain(trainer.publish(weights))
    advice = r"keep \+ 1 whole.*lower keep from 4 or release some of the 1 retained.* delta=True"
    with pytest.raises(rt.Full, match=advice) as caught:
        for _ in range(5):
            trainer.publish(step(weights))
    assert "max_bytes" not in str(caught.value)
    assert trainer.stats()["bytes"] < 1.01 * len(trainer.versions()) * size_of(weights)
    with rt.Observer(server.url) as observer:
        (result,) = [each for each in observer.check() if each["check"] == "memory cap"]
    assert result["level"] != "ok" and "lower keep from 4" in result["fix"]
    trainer.configure(keep=1)
    trainer.release(1)

    def has_room():  # Redis frees large keys and its own buffers in the background
        with contextlib.suppress(rt.Full):
            return trainer.publish(weights)

    eventually(has_room)
    assert bits_of(trainer.latest().value) == bits_of(weights)


def test_peek_shows_the_names_without_reading_the_pieces(server, run_name, trainer):
    trainer.publish({"block": {"w": torch.ones(PIECE, 2)}, "both": [np.ones(PIECE), 3]})
    with rt.Observer(server.url) as observer:
        (part,) = observer.peek(run_name, "policy")["parts"]
    block, both = part["structure"]["children"]
    assert block["children"] == [
        {"key": "'w'", "type": "Tensor", "dtype": "float32", "shape": [PIECE, 2], "gpu": False}
    ]
    assert [child["type"] for child in both["children"]] == ["ndarray", "int"]
    assert part["bytes"] == pytest.approx(16 * PIECE, rel=0.01)


def test_a_copied_piece_is_the_readers_own_and_a_small_tensor_does_not_keep_it(trainer, worker):
    worker.poll()
    large = np.arange(PIECE // 8 - 16, dtype=np.float64)
    trainer.publish({"large": large, "tied": large, "small": np.ones(4)})
    first = worker.latest().value
    first["large"][:] = 0
    assert np.array_equal(first["tied"], large)
    assert np.array_equal(worker.latest().value["large"], large)
    assert first["small"].base.nbytes == first["small"].nbytes
