"""What msgpack alone would change or refuse arrives as it was sent, or is refused by the writer."""

import enum
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from tensordict import TensorDict

import rl_transport as rt
from rl_transport._tools.archive.outline import outline
from rl_transport._tools.observe.structure import header_of, structure
from rl_transport._values.codec import decode
from rl_transport._values.codec import frame as layout
from tests.codec import strategies
from tests.codec.compare import fingerprint, round_trip
from tests.codec.frames import in_format_1
from tests.codec.strategies import Span, Transition, seeded


class Absorbing:
    """Makes any sum a number again."""

    def __radd__(self, other):
        return self

    def __add__(self, other):
        return 0


class Sealed:
    def __init__(self, content):
        self.content = content


rt.register_type(Absorbing, "tests.Absorbing", lambda _: None, lambda _: Absorbing())
rt.register_type(Sealed, "tests.Sealed", lambda x: rt.dumps(x.content), rt.loads)

PLACES = {
    "alone": lambda x: x,
    "field": lambda x: {"a": {"b": [{"c": [x]}]}},
    "tuple": lambda x: [(1, (x,))],
    "ordered": lambda x: OrderedDict(a=[x]),
    "state": lambda x: Transition(Span(1, {"a": x}), 0),
    "few numbers": lambda x: [1, x, 2.0],
    "many numbers": lambda x: [*range(50), x, 2.0],
    "between arrays": lambda x: [np.ones(3), 1, np.float32(1), x, np.ones(5000)],
    "walked": lambda x: [np.ones(3), "\ud800", x, np.ones(3)],
}
anywhere = pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)


class Action(enum.IntEnum):
    LEFT = 1


SUBCLASSES = [
    type(f"My{kind.__name__}", (kind,), {})()
    for kind in (dict, list, str, int, float, bytes, tuple)
]
BUFFERS = [bytearray(), bytearray(b"1"), bytearray(300), bytearray(70_000)]
VIEWS = [memoryview(b"1"), memoryview(b"abcd")[::2], np.ones(2).data]


@anywhere
def test_what_msgpack_would_change_is_refused(place):
    for leaf in [*BUFFERS, *VIEWS, *SUBCLASSES, msgpack.Timestamp(2**70)]:
        with pytest.raises(rt.CodecError, match=f"{type(leaf).__name__} is not supported"):
            rt.dumps(place(leaf))


@anywhere
def test_with_pickle_it_keeps_its_type(place):
    value = place([*BUFFERS, Action.LEFT])
    back = rt.loads(rt.dumps(value, allow_pickle=True), allow_pickle=True)
    assert fingerprint(back) == fingerprint(value)


@pytest.mark.parametrize(
    "value",
    [{memoryview(b"a"): 1}, {(memoryview(b"a"),): 1}, [*range(50), Absorbing(), bytearray(1), 1]],
    ids=["key", "in a key", "among numbers"],
)
def test_a_well_hidden_buffer_is_refused(value):
    with pytest.raises(rt.CodecError, match="is not supported"):
        rt.dumps(value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [1, 50])
def test_no_arithmetic_is_done_on_the_elements_of_a_list(count):
    value = [*[0] * count, np.uint8(200), np.uint8(200), np.ones(3), 196]
    with np.errstate(all="call", call=lambda *_: pytest.fail("they were added")):
        assert fingerprint(round_trip(value)) == fingerprint(value)


EXACT = {
    "surrogates": ["\ud800", "\ud83d\ude00", {"\udfff": "é\udc80" * 40_000}],
    "bytes": [b"\xc4" * size for size in (0, 255, 256, 1024, 1025, 65_535, 65_536)],
    "long": [b"a" * 65_537, "é" * 65_537, {"k" * 65_537: np.ones(1)}],
    "integers": [2**64 - 1, 2**64, -(2**63), -(2**63) - 1, {2**64: [0] * 20 + [2**2000]}],
    "long integer": [-(2**600_000)],
    "long field name": [np.ones(2, [("n" * 70_000, "u1")])],
    "msgpack's own": [
        msgpack.ExtType(0, b""),
        msgpack.ExtType(127, b"a"),
        msgpack.Timestamp(-1, 5),
    ],
    "scalars": [np.float64(1), np.str_("a"), np.bytes_(b"a"), np.True_],
    "empty": [np.ones(1, "u1"), np.zeros((0, 3)), np.zeros(0, "U1"), torch.zeros(0), np.zeros(0)],
    "axes": [np.ones(()), np.ones((1,) * 8), np.ones((1,) * 9)],
}


@anywhere
@pytest.mark.parametrize("name", EXACT)
def test_it_arrives_exactly_and_tools_can_read_it(place, name):
    value = place(EXACT[name])
    frame = rt.dumps(value)
    assert fingerprint(rt.loads(frame)) == fingerprint(round_trip(value)) == fingerprint(value)
    assert not outline(frame).has_pickle
    assert structure(header_of(frame))["length"] >= 1


def test_long_bytes_and_text_do_not_count_as_plain_data(monkeypatch):
    monkeypatch.setattr(layout, "MAX_HEADER", 2**20)
    value = [b"a" * 1025, "b" * 50_000] * 30
    assert round_trip(value) == value
    with pytest.raises(rt.CodecError, match="plain Python data"):
        rt.dumps([b"a" * 1024] * 1024)


def test_an_encoder_may_call_dumps():
    inner = [np.arange(3), (1, np.arange(4))]
    back = round_trip([np.ones(2), Sealed(inner), np.zeros(5)])
    assert fingerprint(back) == fingerprint([np.ones(2), inner, np.zeros(5)])


def test_a_refusal_leaves_nothing_behind_for_the_next_value():
    before = rt.dumps([np.ones(2)])
    with pytest.raises(rt.CodecError):
        rt.dumps([np.ones(9), (1,), object()])
    rt.dumps(range(1), allow_pickle=True)
    assert rt.dumps([np.ones(2)]) == before
    with pytest.raises(rt.CodecError, match="allow_pickle"):
        rt.dumps(range(1))


def test_threads_do_not_mix_their_values():
    def send(number):
        value = [np.full(number, number), (number, "\ud800" * (number % 2)), np.full(2, number)]
        return all(fingerprint(rt.loads(rt.dumps(value))) == fingerprint(value) for _ in range(200))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(send, range(8)))
    finally:
        sys.setswitchinterval(interval)


@settings(seeded, max_examples=100)
@given(strategies.values)
def test_any_value_in_format_1_comes_back_the_same(value):
    frame = in_format_1(value)
    assert fingerprint(decode(frame)) == fingerprint(value)
    assert outline(bytes(frame)) == outline(rt.dumps(value))


def test_tensors_and_pickles_in_format_1_come_back_the_same():
    value = [torch.ones(3000, dtype=torch.bfloat16), torch.nn.Parameter(torch.ones(2)), {1}]
    frame = in_format_1([*value, TensorDict({"a": torch.ones(2)}, [2])])
    *back, collection = decode(frame, allow_pickle=True)
    assert fingerprint(back) == fingerprint(value) and back[1].requires_grad
    assert collection["a"].tolist() == [1, 1]
