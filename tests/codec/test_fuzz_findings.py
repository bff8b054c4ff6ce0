"""Small inputs that once cost far too much or crashed the reader, and inputs past each limit."""

import contextlib
import struct
import tracemalloc

import msgpack
import numpy as np
import pytest
import torch

import rl_transport as rt
from rl_transport._payload.record import Labels, pack_record, unpack_record
from rl_transport._values.codec import decode, encode, format_1
from rl_transport._values.codec import frame as layout
from tests.codec.compare import fingerprint, round_trip
from tests.codec.frames import with_header
from tests.codec.strategies import Span

MIB = 2**20


@contextlib.contextmanager
def memory_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def fields(*described):
    return [layout.LIST, [[layout.TUPLE, list(field)] for field in described]]


def decode_in_child(pipe, frame):
    try:
        pipe.send(decode(frame)[0].shape)
    except rt.CodecError as error:
        pipe.send(str(error))


def test_nested_arrays_that_claim_elements_they_lack_get_no_memory():
    header = (b"\xdd" + struct.pack(">I", 50_000)) * 500 + bytes(50_000)
    frame = bytearray(format_1.PREFIX.pack(layout.MAGIC, 1, len(header)) + header)
    with memory_under(MIB), pytest.raises(rt.CodecError, match="malformed"):
        decode(frame)


@pytest.mark.parametrize("dtype", ["|S0", "<U0"])
def test_elements_of_no_size_take_no_memory_in_a_large_frame(dtype):
    tree = [layout.LIST, [[layout.ARRAY, dtype, [10**8]], [layout.BYTES, MIB]]]
    frame = with_header(tree, bytes(MIB))
    with memory_under(2 * MIB):
        assert decode(frame)[0].nbytes == 0


@pytest.mark.parametrize(
    ("dtype", "count", "size"),
    [
        ("|V0", 2**50, 0),
        (fields(["a", "<f8", [layout.TUPLE, [0]]]), 2**50, 0),
        (fields(["a", "|u1"], ["b", fields(["c", "|V0"]), [layout.TUPLE, [2**30]]]), 2**16, 2**16),
    ],
    ids=["void", "empty field", "within a field"],
)
@pytest.mark.slow
def test_countless_elements_of_no_size_do_not_hang_the_reader(spawn, dtype, count, size):
    tree = [layout.LIST, [[layout.ARRAY, dtype, [count]], [layout.BYTES, MIB]]]
    assert spawn(decode_in_child, with_header(tree, bytes(size + MIB))).receive() == (count,)


@pytest.mark.parametrize("dtype", [fields(["a", "<M8[s/0]"]), "<M8[0s]"], ids=["divisor", "unit"])
def test_a_time_unit_that_divides_by_zero_does_not_crash_the_reader(spawn, dtype):
    frame = with_header([layout.LIST, [[layout.ARRAY, dtype, [1]]]], bytes(8))
    assert "no valid dtype" in spawn(decode_in_child, frame).receive()


def test_a_structured_array_in_a_large_frame_is_copied_whole():
    dtype = [("a", ("<f4", (2,)), (3,)), ("b", [("c", "M8[3D]")], (2,))]
    value = [np.frombuffer(bytes(range(80)), dtype), bytes(MIB)]
    back = round_trip(value)
    assert fingerprint(back) == fingerprint(value)
    assert back[0].flags.writeable
    assert back[0].base.nbytes == 80


def test_a_huge_field_name_is_not_quoted_in_the_error():
    state = [layout.DICT, [[layout.BYTES, MIB]], [0]]
    frame = with_header([layout.REGISTERED, "tests.Span", state], bytes(MIB))
    with memory_under(2 * MIB), pytest.raises(rt.CodecError, match=Span._fields[0]) as refusal:
        decode(frame)
    assert len(str(refusal.value)) < 200


def test_keys_that_all_collide_are_rejected():
    assert len(round_trip({2**70 + n: 0 for n in range(1001)})) == 1001
    with pytest.raises(rt.CodecError, match="same hash"):
        round_trip({2**70 + n * (2**61 - 1): 0 for n in range(1001)})


@pytest.mark.parametrize(
    "tree",
    [
        [layout.BYTES, layout.MAX_FRAME],
        [layout.TEXT, layout.MAX_FRAME + 1],
        [layout.ARRAY, "<f8", [layout.MAX_FRAME]],
        [layout.ARRAY, "|u1", [1] * 65],
        [layout.SCALAR, "|V999999999", b""],
    ],
)
def test_a_size_that_the_frame_does_not_have_gets_no_memory(tree):
    frame = with_header(tree, b"\0")
    with memory_under(MIB), pytest.raises(rt.CodecError):
        decode(frame)


def test_a_header_past_the_limit_is_not_read():
    frame = np.zeros(layout.MAX_HEADER + MIB, np.uint8)  # untouched pages cost nothing
    format_1.PREFIX.pack_into(frame, 0, layout.MAGIC, 1, layout.MAX_HEADER + 1)
    with memory_under(MIB), pytest.raises(rt.CodecError, match="header"):
        decode(frame)


def test_an_array_past_the_limit_is_refused_before_it_is_copied():
    huge = np.broadcast_to(np.uint8(0), layout.MAX_FRAME + 1)
    with memory_under(4 * MIB), pytest.raises(rt.CodecError, match="the limit is"):
        encode({"obs": huge})


def test_a_tensor_past_the_limit_is_refused_before_it_is_copied():
    with pytest.raises(rt.CodecError, match=r"value\['obs'\].*the limit is"):
        encode({"obs": torch.zeros(1).expand(2**50)})


@pytest.mark.parametrize(
    "record",
    [
        b"\xdd\xff\xff\xff\xff",
        b"\x95\x00\x00\x00\x01\xc6\xff\xff\xff\xff",
        b"\x95" * 100_000,
        msgpack.packb([0] * 100_000),
        pack_record(Labels(), f"redis:{'a' * 20}-1:{layout.MAX_FRAME + 1}:{'a' * 20}:0:0"),
    ],
    ids=["array length", "bytes length", "depth", "fields", "payload size"],
)
def test_a_record_past_a_limit_gets_no_memory(record):
    with memory_under(MIB), pytest.raises(rt.CodecError):
        unpack_record(record)
