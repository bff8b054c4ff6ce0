"""Frames of format 2 that no writer produces, given to every reader."""

import contextlib
import struct

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rl_transport as rt
from rl_transport._base.errors import Damaged
from rl_transport._values.codec import decode
from rl_transport._values.codec import frame as layout
from tests.codec.compare import frame_of
from tests.codec.frames import array, extension, format_2, tag
from tests.codec.strategies import seeded
from tests.codec.test_blame import READERS, blames_the_reader
from tests.codec.test_fuzz_findings import MIB, memory_under
from tests.codec.test_refusals import sizes, words

TUPLE, DICT, ARRAY, SCALAR = map(tag, (layout.TUPLE, layout.DICT, layout.ARRAY, layout.SCALAR))
TENSOR, BYTES, TEXT = map(tag, (layout.TENSOR, layout.BYTES, layout.TEXT))
BIG_INTEGER, REGISTERED = map(tag, (layout.BIG_INTEGER, layout.REGISTERED))
every_reader = pytest.mark.parametrize("reader", READERS)
readers_of_buffers = pytest.mark.parametrize("reader", ["decode", "loads", "outline"])

MALFORMED = {
    "empty": b"",
    "unused byte": b"\xc1",
    "cut": b"\x92\x01",
    "two values": b"\x01\x01",
    "bad text": b"\xa1\xff",
    "tag alone": TUPLE,
    "tag not first": [1, TUPLE],
    "two tags": [TUPLE, TUPLE],
    "tag as key": {TUPLE: 1},
    "tag as value": {"a": TUPLE},
    "tag of format 1": [tag(layout.LIST), 1],
    "unknown tag": [tag(14)],
    "long tag": [extension(layout.TAG_CODE, b"\1\1")],
    "unknown code": extension(-2, b"a"),
    "code after the arrays": extension(layout.FIRST_ARRAY_CODE + 14, b""),
    "code after the scalars": extension(layout.FIRST_SCALAR_CODE + 14, b"a"),
    "bad timestamp": b"\xd4\xff\x00",
    "empty scalar": extension(layout.FIRST_SCALAR_CODE, b""),
    "short scalar": extension(layout.FIRST_SCALAR_CODE + 3, b"abc"),
    "two scalars": extension(layout.FIRST_SCALAR_CODE, b"\0\0"),
    "cut shape": extension(layout.FIRST_ARRAY_CODE, bytes(7)),
    "nine axes": array(*[0] * 9),
    "too few parts": [ARRAY, "<f4"],
    "too many parts": [BIG_INTEGER, b"a", b"b"],
    "key alone": [DICT, "a"],
    "list as key": b"\x81\x90\x01",
    "list in a key": [DICT, [TUPLE, []], 1],
    "object dtype": [ARRAY, "|O", [0]],
    "object field": [ARRAY, [[TUPLE, "a", "|O"]], [0]],
    "dtype that divides by zero": [SCALAR, "<M8[s/0]"],
    "negative shape": [ARRAY, "<f4", [-1, 0]],
    "shape beyond 64 bits": [ARRAY, "<f4", [0, [BIG_INTEGER, b"\1" * 9]]],
    "tensor without dtype": [TENSOR, 7, [0], None],
    "tensor on no GPU": [TENSOR, "uint8", [0], 7],
    "parameter without flag": [tag(layout.PARAMETER), "uint8", [0], None, 1],
    "negative size": [BYTES, -1],
    "size of no number": [tag(layout.PICKLE), "1"],
    "integer of text": [BIG_INTEGER, "1"],
    "type without name": [REGISTERED, 1, None],
    "too deep": b"\x91" * 1025 + b"\0",
}


@every_reader
@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_header_is_damaged(reader, name):
    header = MALFORMED[name]
    header = header if type(header) is bytes else msgpack.packb(header)
    padded = b"\x92" + msgpack.packb("x" * 9000) + header
    for each in (header, padded):
        for flags in (0, layout.HAS_TAGS):
            with pytest.raises(Damaged):
                READERS[reader](format_2(each, flags=flags))


@every_reader
@pytest.mark.parametrize(
    "node",
    [
        array(17),
        array(2**40),
        array(2**64 - 1),
        array(2**32, 2**32),
        [array(1), array(1)],
        [ARRAY, "<f8", [2**61 + 2]],
        [SCALAR, "|V999999999"],
        [TENSOR, "uint8", [17], None],
        [BYTES, 2**40],
        [TEXT, 17],
        [tag(layout.PICKLE), 17],
    ],
)
def test_a_buffer_outside_the_frame_is_damaged_and_gets_no_memory(reader, node):
    READERS[reader](format_2(array(16), bytes(16)))
    frame = format_2(node, bytes(16))
    with memory_under(MIB), pytest.raises(Damaged):
        READERS[reader](frame)


@readers_of_buffers
@pytest.mark.parametrize(
    ("node", "body", "flags"),
    [
        (1, b"a", 0),
        (array(1), b"ab", 0),
        ([TEXT, 1], b"\xff", 1),
        ([SCALAR, "<U1"], b"\xff" * 4, 1),
        ([TUPLE], b"", 0),
        (1, b"", 2),
        (1, b"", 4),
        ([TENSOR, "uint8", [1], "GPU-0"], b"a", 1),
        ([TENSOR, "uint8", [1], "GPU-0"], b"a", 3),
    ],
)
def test_buffers_or_flags_that_do_not_fit_the_header_are_damaged(reader, node, body, flags):
    with pytest.raises(Damaged):
        READERS[reader](format_2(node, body, flags))


@readers_of_buffers
@pytest.mark.parametrize("value", [{"a": 1}, (np.ones(3), 1)], ids=["plain", "buffers"])
@pytest.mark.parametrize("byte", [0, 1, 2, *range(4, 8), *range(9, 17)])
def test_a_changed_prefix_is_damaged(reader, value, byte):
    for bit in range(8):
        frame = frame_of(value)
        frame[byte] ^= 1 << bit
        with memory_under(MIB), pytest.raises(Damaged):
            READERS[reader](frame)


@readers_of_buffers
def test_the_gpu_section_must_have_the_size_that_the_header_describes(reader):
    frame = format_2([TENSOR, "uint8", [2], "GPU-0"], flags=3)
    frame += bytes(-len(frame) % 64)
    READERS[reader](frame + b"ab")
    for section in (b"", b"a", b"abc"):
        with pytest.raises(Damaged):
            READERS[reader](frame + section)


@every_reader
@pytest.mark.parametrize("flags", [0, layout.HAS_TAGS])
@pytest.mark.parametrize("length", [2**11, 2**13, 2**16 - 1])
@pytest.mark.parametrize("start", [b"\xdc", b"\xde"], ids=["lists", "dicts"])
def test_nested_containers_that_claim_what_they_lack_get_little_memory(
    reader, flags, length, start
):
    claims = (start + struct.pack(">H", length if start == b"\xdc" else length // 2)) * 1000
    frame = format_2(claims[:length].ljust(length, b"\0"), flags=flags)
    with memory_under(24 * MIB), pytest.raises(Damaged):
        READERS[reader](frame)


@every_reader
@pytest.mark.parametrize(
    "key",
    [
        lambda n: 2**70 + n * (2**61 - 1),
        lambda n: (2**70 + n * (2**61 - 1),),
        lambda n: np.complex128(complex(1000003 * (2000 - n), n)),
    ],
    ids=["integers", "tuples", "complex"],
)
def test_keys_that_all_collide_are_refused(reader, key):
    assert len({hash(key(n)) for n in range(1001)}) == 1
    READERS[reader](frame_of({key(n): 0 for n in range(1000)}))
    with blames_the_reader("same hash"):
        READERS[reader](frame_of({key(n): 0 for n in range(1001)}))


def test_arrays_before_a_large_dict_keep_their_place():
    obs, counts, mask = decode(frame_of([np.arange(5), dict.fromkeys(range(2000)), np.ones(2)]))
    assert (obs.tolist(), len(counts), mask.tolist()) == ([0, 1, 2, 3, 4], 2000, [1, 1])


tags = st.integers(0, 14).map(tag)
extensions = st.builds(extension, st.integers(-128, 1), st.sampled_from([b"", b"\1", bytes(8)]))
trees = st.recursive(
    words | sizes | tags | extensions | st.builds(array, st.sampled_from([0, 4, 16, 2**63])),
    lambda nodes: (
        st.lists(nodes, max_size=3)
        | st.builds(lambda first, rest: [first, *rest], tags, st.lists(nodes, max_size=4))
        | st.dictionaries(words | tags | extensions, nodes, max_size=2)
    ),
    max_leaves=8,
)


@settings(seeded, max_examples=300)
@given(trees, st.sampled_from([0, 4, 16]), st.integers(0, 3))
def test_a_made_up_header_raises_codec_error_or_gives_a_value_without_tags(tree, size, flags):
    for read in READERS.values():
        with contextlib.suppress(rt.CodecError):
            assert "_Tag" not in repr(read(format_2(tree, bytes(size), flags)))
