import dataclasses
from decimal import Decimal

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rl_transport as rt
from rl_transport._values.codec import decode
from tests.codec import strategies
from tests.codec.compare import fingerprint, frame_of, round_trip
from tests.codec.strategies import seeded

TORCH_DTYPES = [
    getattr(torch, name)
    for name in "uint8 int8 int16 uint16 int32 int64 float16 bfloat16 float32 float64 complex64 "  # noqa: SIM905
    "float8_e4m3fn float8_e5m2".split()
]


@settings(seeded, max_examples=200)
@given(strategies.values)
def test_any_value_comes_back_the_same(value):
    assert fingerprint(round_trip(value)) == fingerprint(value)


@settings(seeded, max_examples=400)
@given(strategies.rich_values, st.booleans())
def test_sets_classes_and_other_rich_values_come_back_the_same(value, allow_pickle):
    frame = frame_of(value, allow_pickle=allow_pickle)
    assert fingerprint(decode(frame)) == fingerprint(value)


@settings(seeded, max_examples=300)
@given(strategies.arrays())
def test_an_array_keeps_its_bits_and_arrives_aligned_and_writable(array):
    _, received = round_trip([np.zeros(3, np.uint8), array])
    assert fingerprint(received) == fingerprint(array)
    assert received.flags.writeable and received.flags.aligned and received.flags.c_contiguous


@settings(seeded, max_examples=200)
@given(st.sampled_from(TORCH_DTYPES), strategies.shapes, st.integers(0, 3), st.integers(0, 99))
def test_a_tensor_keeps_its_bits_whatever_its_strides(dtype, shape, layout, seed):
    size = int(np.prod(shape)) * dtype.itemsize
    noise = np.random.default_rng(seed).integers(256, size=size + 16, dtype=np.uint8)
    tensor = torch.from_numpy(noise)[16:].view(dtype).reshape(shape)
    if shape:
        reversed_axes = tensor.permute(*reversed(range(len(shape))))
        tensor = [tensor, reversed_axes, tensor[..., 1::2], tensor.expand(2, *shape)][layout]
    assert fingerprint(round_trip([b"x" * 1025, tensor])[1]) == fingerprint(tensor)


def test_lazy_views_and_gradients_arrive_as_plain_values():
    weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
    conjugate = torch.tensor([1 + 2j]).conj()
    received = round_trip([weight, weight * 2, conjugate, conjugate.imag])
    assert type(received[0]) is torch.nn.Parameter and received[0].requires_grad
    assert [tensor.tolist() for tensor in received] == [[1, -2], [2, -4], [1 - 2j], [-2]]


def test_a_state_dict_loads_into_another_module():
    source, target = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3)
    source(torch.randn(8, 3))
    target.load_state_dict(round_trip(source.state_dict()))
    assert fingerprint(target.state_dict()) == fingerprint(source.state_dict())


@pytest.mark.parametrize(
    "value",
    [
        np.ones(3, np.dtype([("flag", "u1"), ("value", ">f8")], align=True)),
        np.ones(900, np.dtype([("flag", "u1"), ("value", "f8")], align=True))[::-1],
        np.ones(3, [("a", "i2"), ("b", "f4"), ("c", "u1")])[["a", "c"]],
        np.ones(3, [("a", "O"), ("b", "f4", (2,))]),
        np.ones(3, [("a", "O"), ("b", "f4")])[0],
        np.ones(3, [("a", ml_dtypes.bfloat16, (2,)), ("b", "u1")]),
        np.array(None),
        torch.Size([2, 3]),
        torch.bfloat16,
        torch.device("cuda", 1),
        torch.arange(4.0).max(0),
        np.ones(2, [("inner", [("x", "f2", (2, 2))])])[0],
        np.array(["2020-01-01", "NaT"], "M8[10ms]"),
        np.datetime64("NaT"),
        np.str_(""),
        np.bytes_(b"ab"),
        np.void(b"\0\1"),
        {(1, "a"): 1, np.float32(0.5): 2},
    ],
    ids=lambda value: str(getattr(value, "dtype", type(value).__name__))[:50],
)
def test_unusual_values_come_back_the_same(value):
    assert fingerprint(round_trip(value)) == fingerprint(value)


def test_fields_that_lie_out_of_order_arrive_packed():
    received = round_trip(np.array([(1, 2.5)], [("a", "i2"), ("b", "f4")])[["b", "a"]])
    assert received.dtype.names == ("b", "a") and received.tolist() == [(2.5, 1)]


@pytest.mark.skipif(not hasattr(np, "strings"), reason="needs NumPy 2")
def test_text_of_any_width_keeps_its_dtype():
    texts = np.array([["a", None, "long " * 9]], np.dtypes.StringDType(na_object=None))
    assert fingerprint(round_trip(texts)) == fingerprint(texts)


def test_two_reads_of_one_layout_share_nothing():
    value = {"rewards": list(range(20)), "empty": [], "frames": np.zeros(4)}
    first, second = round_trip(value), round_trip(value)
    first["rewards"].append(0)
    first["empty"].append(0)
    first["frames"] += 1
    assert fingerprint(second) == fingerprint(value)


class Price(Decimal):
    """A registration lasts as long as the process, so it takes a type that no other test uses."""


def test_a_type_travels_through_its_own_functions():
    rt.register_type(Price, "tests.Price", str, Price)
    assert fingerprint(round_trip([Price("0.1")])) == fingerprint([Price("0.1")])


def test_post_init_does_not_run_a_second_time():
    @dataclasses.dataclass
    class Scaled:
        reward: float

        def __post_init__(self):
            self.reward *= 2

    rt.register_type(Scaled, "tests.Scaled")
    assert round_trip(Scaled(1.0)).reward == 2.0


def test_register_type_refuses_bad_arguments():
    with pytest.raises(TypeError, match="must be a class"):
        rt.register_type(3, "three")
    with pytest.raises(TypeError, match="needs encode and decode"):
        rt.register_type(range, "range")
    with pytest.raises(TypeError, match="both encode and decode"):
        rt.register_type(range, "range", encode=list)
    with pytest.raises(ValueError, match="already stands for Span"):
        rt.register_type(strategies.Transition, "tests.Span")
