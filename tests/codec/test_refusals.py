import contextlib
import threading
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rl_transport as rt
from rl_transport._tools.archive.outline import outline
from rl_transport._tools.observe.structure import header_of, structure
from rl_transport._values.codec import decode
from rl_transport._values.codec import frame as layout
from tests.codec import strategies
from tests.codec.compare import frame_of, round_trip
from tests.codec.frames import in_format_1, with_header
from tests.codec.strategies import Span, Transition, seeded

SAMPLE = {
    "array": np.arange(6, dtype=">i2").reshape(2, 3),
    "fields": np.zeros(1, [("a", "U1")]),
    "tensors": (torch.ones(2, dtype=torch.bfloat16), torch.nn.Parameter(torch.ones(1))),
    np.int8(1): Span(2**70, np.str_("é")),
    "plain": [0.5] * 9,
}


def is_rejected(frame):
    try:
        decode(frame)
    except rt.CodecError:
        return True
    return False


@pytest.mark.parametrize("write", [frame_of, in_format_1])
def test_a_frame_of_any_other_length_is_rejected(write):
    frame = write(SAMPLE)
    assert not is_rejected(frame)
    assert all(is_rejected(frame[:length]) for length in range(len(frame)))
    assert is_rejected(frame + b"\0")


@pytest.mark.parametrize("write", [frame_of, in_format_1])
def test_a_flipped_bit_raises_codec_error_or_nothing(write):
    frame = write(SAMPLE)
    rejected = 0
    for bit in range(8 * len(frame)):
        damaged = frame.copy()
        damaged[bit // 8] ^= 1 << bit % 8
        rejected += is_rejected(damaged)
    assert rejected > len(frame)


@settings(seeded, max_examples=300)
@given(
    strategies.values | strategies.rich_values, st.randoms(use_true_random=True), st.integers(1, 4)
)
def test_overwritten_bytes_raise_codec_error_or_nothing(value, random, count):
    frame = frame_of(value)
    for _ in range(10):
        damaged = frame.copy()
        for _ in range(count):
            damaged[random.randrange(min(len(frame), 200))] = random.randrange(256)
        with contextlib.suppress(rt.CodecError):
            decode(damaged)


words = st.sampled_from(["<f4", "|O", "|S0", "|V0", "<U1", "float32", "qint8", "tests.Span", b"ab"])
sizes = st.sampled_from([-1, 0, 1, 2, 16, 2**31, 2**40, 2**63, None, True, 0.5])
trees = st.recursive(
    words | sizes,
    lambda nodes: (
        st.lists(nodes, max_size=3)
        | st.builds(lambda tag, rest: [tag, *rest], st.integers(0, 14), st.lists(nodes, max_size=3))
    ),
    max_leaves=8,
)


@settings(seeded, max_examples=400)
@given(trees, st.sampled_from([0, 4, 16]))
def test_a_made_up_header_raises_codec_error_or_nothing(tree, size):
    with contextlib.suppress(rt.CodecError):
        decode(with_header(tree, bytes(size)))


@pytest.mark.parametrize(
    "tree",
    [
        [layout.ARRAY, "|O8", [2]],
        [layout.ARRAY, [layout.LIST, [[layout.TUPLE, ["a", "|O"]]]], [2]],
        [layout.ARRAY, "<f8", [-1, -2]],
        [layout.ARRAY, "<f8", [2**61 + 2]],
        [layout.TENSOR, "load", [2], None],
        [layout.TENSOR, "qint8", [16], None],
        [layout.BYTES, 2**40],
    ],
)
def test_a_header_cannot_name_pointers_or_memory_outside_the_frame(tree):
    assert not is_rejected(with_header([layout.ARRAY, "<f8", [2]], bytes(16)))
    assert is_rejected(with_header(tree, bytes(16)))


def test_a_later_format_is_named():
    frame = frame_of(1)
    frame[3] += 1
    with pytest.raises(rt.CodecError, match=f"format {layout.FORMAT + 1}"):
        decode(frame)


WRAPS = [lambda x: [x], lambda x: (x,), lambda x: {"a": x}, lambda x: OrderedDict(a=x)]


def nested(value, wrap, levels):
    for _ in range(levels):
        value = wrap(value)
    return value


@pytest.mark.parametrize("leaf", [1, "\ud800", b"x" * 70_000], ids=["plain", "surrogate", "long"])
@pytest.mark.parametrize("wrap", WRAPS)
def test_100_levels_always_travel(wrap, leaf):
    value = nested(leaf, wrap, 100)
    assert round_trip(value) == decode(in_format_1(value)) == value


@pytest.mark.parametrize("leaf", [1, [], torch.ones(())], ids=["number", "empty", "tensor"])
@pytest.mark.parametrize("wrap", WRAPS)
def test_a_deeper_value_is_refused_or_can_be_read_by_all(wrap, leaf):
    refused = []
    for levels in [101, 400, *range(508, 514), *range(1020, 1027)]:
        try:
            frame = rt.dumps(nested(leaf, wrap, levels))
        except rt.CodecError as refusal:
            assert "more than 100 deep" in str(refusal)
            refused.append(levels)
        else:
            assert rt.dumps(rt.loads(frame)) == frame
            assert not outline(frame).is_whole
            assert structure(header_of(frame))["length"] == 1
    assert 1025 in refused and 101 not in refused


@pytest.mark.parametrize("wrap", [*WRAPS, lambda x: Span(x, x)])
def test_a_value_that_contains_itself_is_refused(wrap):
    loop = []
    loop += wrap(loop), wrap(loop)
    with pytest.raises(rt.CodecError, match="contains itself"):
        frame_of(loop)


def test_a_header_nested_too_deep_is_rejected():
    tree = 1
    for _ in range(150):
        tree = [layout.LIST, [tree]]
    with pytest.raises(rt.CodecError, match="100 deep"):
        decode(with_header(tree))


@pytest.mark.parametrize(
    ("leaf", "named"),
    [
        (object(), "builtins.object"),
        (defaultdict(lambda: 0), "builtins.function"),
        (np.array([range(2), None], object), "builtins.range"),
        (np.ma.array([1], mask=[True]), "MaskedArray"),
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.empty(2, device="meta"), "meta"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_gives_the_path_to_the_field(leaf, named):
    with pytest.raises(rt.CodecError, match=named) as refusal:
        frame_of({"steps": [0, Transition(None, {7: leaf})]})
    assert "value['steps'][1]['reward'][7]" in str(refusal.value)


def test_what_pickle_cannot_take_is_refused_with_its_path():
    with pytest.raises(rt.CodecError, match=r"value\['lock'\]: pickling"):
        frame_of({"lock": threading.Lock()}, allow_pickle=True)


def test_an_unknown_type_says_what_to_register():
    with pytest.raises(rt.CodecError, match=r"'elsewhere\.Step'.*register_type"):
        decode(with_header([layout.REGISTERED, "elsewhere.Step", None]))
