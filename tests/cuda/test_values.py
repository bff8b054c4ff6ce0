"""What arrives, and where."""

import io

import numpy as np
import pytest
import torch

import rl_transport as rt
from rl_transport._values.codec import gpu
from tests.codec.compare import fingerprint
from tests.cuda.actor import episode

KINDS = ["episodes", "weights", "queue", "table", "replay"]
DTYPES = """bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64
complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz""".split()  # noqa: SIM905


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_object_carries_gpu_tensors(anywhere, kind):
    reader, writer = anywhere.reader(kind), anywhere.writer(kind)
    for number, copy in enumerate([True, False, True, False]):
        writer.write(number)
        assert reader.read(number, copy=copy) == (number, "cuda", anywhere.uuids[0])
    assert reader.stats()["via_cuda"] == 4
    assert writer.warnings() == reader.warnings() == []


def assortment(device):
    """Random bits, so NaNs of every sort, in every dtype and many layouts."""
    noise = torch.Generator().manual_seed(0)
    value = {"text": "é" * 2000, "array": np.arange(5000), "host": torch.arange(7), "none": None}
    for name in DTYPES:
        dtype = getattr(torch, name)
        top = 2 if name == "bool" else 256
        bits = torch.randint(top, (15, 7 * dtype.itemsize), generator=noise, dtype=torch.uint8)
        tensor = bits.to(device).view(dtype)
        value[name] = [tensor, tensor.T, tensor[1::2, 2:5], tensor[3, 3], tensor[:0]]
    plain = torch.randn(2, 3, 4, 5, generator=noise).to(device)
    turned = torch.view_as_complex(plain.view(-1, 2)).conj()
    value["layouts"] = (
        plain[:1].expand(6, 3, 4, 5),
        plain.contiguous(memory_format=torch.channels_last),
        turned,
        turned.imag,
        torch.nn.Parameter(plain),
    )
    value["large"] = torch.arange(gpu.STAGING_BYTES // 8 + 1001).to(device)
    return value


def store_assortment(actor):
    actor.writer.store(assortment("cuda"))


def compare_assortment(actor, copy):
    (item,) = actor.reader.fetch([0], copy=copy, timeout=30)
    value, expected = item.value, assortment("cpu")
    wrong = [key for key in expected if fingerprint(value[key]) != fingerprint(expected[key])]
    places = {gpu.uuid_of(tensor) for name in [*DTYPES, "layouts"] for tensor in value[name]}
    return wrong, item.via, places, gpu.uuid_of(value["host"])


@pytest.mark.parametrize("via", ["cuda", "shm", "redis"])
def test_every_dtype_and_layout_arrives_bit_for_bit(anywhere, via):
    reader, writer = anywhere.reader(), anywhere.writer(via=via)
    writer.do(store_assortment)
    for copy in (True, False):
        assert reader.do(compare_assortment, copy) == ([], via, {anywhere.uuids[0]}, None)


def store_behind_running_kernels(actor, number, size, confirm):
    value = episode(-1, 8_000_000)
    value.update(id=number, rewards=np.full(3, number))
    busy = torch.ones(size, size).to("cuda")
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        busy @ busy  # the first product loads its kernels, and may wait for the GPU
        value["frames"].fill_(-2)
        torch.cuda.synchronize()
        for _ in range(200):
            busy @ busy
        value["frames"].fill_(number)
        was_running = not stream.query()
        actor.writer.store(value, number=number, confirm=confirm)
    value["frames"].fill_(-3)  # on another stream
    return was_running


@pytest.mark.parametrize("via", ["cuda", "shm"])
def test_a_write_comes_after_kernels_that_are_still_running(anywhere, via):
    """The stand-in queues nothing, so only a GPU can find a fault here."""
    reader, writer = anywhere.reader(), anywhere.writer(via=via)
    size = 4096 if anywhere.is_real else 8
    for number, confirm in enumerate([True, True, False]):
        assert writer.do(store_behind_running_kernels, number, size, confirm)
        assert reader.read(number) == (number, via, anywhere.uuids[0])


def use_tensors_separately(actor):
    actor.writer.store(
        [torch.ones(9, dtype=dtype).to("cuda") for dtype in (torch.float, torch.int)]
    )
    ((observations, counts),) = actor.reader.fetch([0], timeout=30).values
    weight = torch.ones(9).to("cuda").requires_grad_()
    loss = (weight * observations).sum()
    counts += 1
    loss.backward()
    torch.save([observations, counts], io.BytesIO())
    return weight.grad.tolist()


def test_the_tensors_of_a_value_are_independent(anywhere):
    both = anywhere.writer(via="cuda")
    both.open_reader()
    assert both.do(use_tensors_separately) == [1] * 9


def test_writer_and_reader_can_be_one_process(anywhere):
    both = anywhere.writer()
    both.open_reader()
    for number, copy in enumerate([True, False]):
        both.write(number)
        assert both.read(number, copy=copy) == (number, "cuda", anywhere.uuids[0])
    both.close()
    assert (both.exported(), both.warnings()) == (0, [])


def test_a_gpu_is_found_whatever_its_index(anywhere):
    reader, writer = anywhere.reader(gpus=(0, 1)), anywhere.writer(gpus=(1, 0))
    writer.write(0)
    assert reader.read(0, ack=False) == (0, "cuda", anywhere.uuids[1])
    assert reader.read(0, ack=False, device="cuda:0") == (0, "cuda", anywhere.uuids[0])


def test_a_reader_on_another_gpu_gets_a_peer_copy_if_the_driver_allows(anywhere):
    reader, writer = anywhere.reader(gpus=(1,)), anywhere.writer()
    writer.write(0)
    via = "shm" if anywhere.is_real and writer.warnings() else "cuda"
    assert reader.read(0, ack=False, device="cuda", copy=False) == (0, via, anywhere.uuids[1])
    assert reader.read(0) == (0, via, None)


def store_from_two_gpus(actor):
    actor.writer.store([torch.full((9000,), index).to(f"cuda:{index}") for index in (0, 1)])


def places(actor, number=0, **options):
    (item,) = actor.reader.fetch([number], timeout=30, **options)
    return item.via, [(tensor.unique().tolist(), gpu.uuid_of(tensor)) for tensor in item.value]


def test_a_value_may_span_gpus(anywhere):
    reader, writer = anywhere.reader(gpus=(1, 0)), anywhere.writer(gpus=(0, 1))
    writer.do(store_from_two_gpus)
    assert reader.do(places) == ("cuda", [([0], anywhere.uuids[0]), ([1], anywhere.uuids[1])])


def store_mixed(actor):
    actor.writer.store([torch.full((9000,), 3).to("cuda"), torch.full((9000,), 4)])


@pytest.mark.parametrize("via", ["cuda", "redis"])
def test_device_moves_every_tensor(machine, via):
    reader = machine.reader(gpus=(0, 2))
    machine.writer(via=via).do(store_mixed)
    assert reader.do(places) == (via, [([3], "first"), ([4], None)])
    assert reader.do(places, device="cpu", copy=False) == (via, [([3], None), ([4], None)])
    assert reader.do(places, device="cuda:1") == (via, [([3], "third"), ([4], "third")])
    with pytest.raises(rt.CodecError, match="cannot put a tensor on cuda:5"):
        reader.do(places, device="cuda:5")
    assert reader.stats()["items"] == 1


def publish_layer(actor):
    actor.writer.publish({"weight": torch.full((99, 99), 5.0).to("cuda")})


def fill_layer(actor):
    layer = torch.nn.Linear(99, 99, bias=False)
    layer.weight = torch.nn.Parameter(layer.weight.detach().to("cuda"))
    return actor.reader.latest(into=layer, timeout=30).via, layer.weight.unique().tolist()


def test_weights_fill_a_module_in_every_reader(anywhere):
    readers = [anywhere.reader("weights") for _ in range(2)]
    anywhere.writer("weights").do(publish_layer)
    assert [reader.do(fill_layer) for reader in readers] == [("cuda", [5.0])] * 2


@pytest.mark.parametrize("kind", ["episodes", "queue"])
def test_unconfirmed_writes_keep_what_the_tensors_held(anywhere, kind):
    reader, writer = anywhere.reader(kind), anywhere.writer(kind)
    for number in range(20):
        writer.write(number, confirm=False)
    assert [reader.read(n) for n in range(20)] == [
        (n, "cuda", anywhere.uuids[0]) for n in range(20)
    ]


def test_a_handle_is_exported_and_opened_once(machine):
    reader, writer = machine.reader(), machine.writer()
    for number in range(30):
        writer.write(number)
        assert reader.read(number)[0] == number
    assert (writer.calls()["allocate"], reader.calls()["open_handle"]) == (1, 1)
    assert writer.calls()["pin"] == 0


def put_odd_sizes(actor):
    actor.writer.put([torch.arange(count).to("cuda") for count in (3, 2001)])


def archive_and_load(actor, path):
    rt.archive(actor.reader, path, drain=True)
    again = rt.Queue(actor.run, "again")
    rt.load(path, again)
    return [tensor.tolist() for tensor in again.get(1, timeout=30)[0].value]


def test_a_payload_on_a_gpu_can_be_archived(anywhere, tmp_path):
    writer = anywhere.writer("queue", via="cuda")
    writer.do(put_odd_sizes)
    assert writer.stats()["via_cuda"] == 1
    back = anywhere.reader("queue").do(archive_and_load, tmp_path / "queue.jsonl")
    assert back == [list(range(3)), list(range(2001))]
