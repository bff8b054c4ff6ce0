"""What the fuzzer starts from, and how it changes a header without breaking its msgpack."""

import random
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgpack
import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict

import rl_transport as rt
from rl_transport._codec import encode
from rl_transport._codec import frame as layout
from rl_transport._payload.record import Labels, pack_record

# An input's first byte says what the rest is. A HEADER is given a prefix and a body that fit it.
FRAME, RECORD, HEADER = range(3)

_SIZES = [-1, 0, 1, 2, 3, 8, 64, 2**16, 10**8, 2**31 - 1, 2**31, 2**40, 2**62, 2**64 - 1]
_DTYPES = "|b1 >i2 <f8 <c32 |S0 |S3 <U0 <U1 >U2 |V0 |V4 |O <M8 <m8[0s] <M8[3D] |V999999999"
_WORDS = [
    *_DTYPES.split(),
    "<M8[s/0]",
    "f4,f4",
    "(9,9)u1",
    "T",
    "",
    "a",
    "bfloat16",
    "bits8",
    "uint4",
    "bool",
]
_LEAVES = [*_SIZES, *_WORDS, None, True, 0.5, float("nan"), b"", b"\xff" * 4, b"\xff" * 8]


class Pair(NamedTuple):
    first: Any
    second: Any


rt.register_type(Pair, "Pair")


def _values() -> list[Any]:
    fields = np.zeros(2, [("a", "U1"), ("b", ">i2", (2,)), ("c", [("d", "M8[s]")])])
    return [
        [None, True, 1, 0.5, "text", b"bytes", 2**70],
        (1, {"a": [0.5] * 9}, OrderedDict({np.int8(1): 2, (1, 2): 3})),
        {"obs": np.arange(6, dtype="f4").reshape(2, 3), "none": np.zeros((0, 2), "S2")},
        fields,
        fields[0],
        np.zeros(1, np.dtype([(("title", "a"), "u1"), ("b", "f8")], align=True)),
        [np.str_("é"), np.timedelta64(3, "ms"), np.bytes_(b"ab"), np.float16(1)],
        [torch.ones(2, dtype=torch.bfloat16), torch.zeros(0, 3), torch.tensor(True)],
        torch.nn.Parameter(torch.ones(2)),
        ["t" * 1025, b"b" * 1025],
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
        TensorDict({"a": {"b": torch.ones(2)}, "note": "text"}, [2], names=["row"]),
        TensorDict({"texts": NonTensorStack("a", "b")}, [2]),
        Pair(1, np.ones(1)),
        {"pickled": {1}},
    ]


def seeds() -> list[bytes]:
    """Valid frames with every kind of node, their headers alone, and records."""
    inputs = [bytes([HEADER]) + msgpack.packb([layout.TENSOR, "int16", [2, 2], "GPU-0"])]
    large = [[layout.ARRAY, "<f4", [3]], [layout.BYTES, 2**20]]
    inputs.append(bytes([HEADER]) + msgpack.packb([layout.LIST, large]))
    for value in _values():
        frame = encode(value, allow_pickle=True).to_bytes()
        header = frame[layout.PREFIX.size :][: layout.PREFIX.unpack_from(frame)[2]]
        inputs += [bytes([FRAME]) + frame, bytes([HEADER]) + header]
    places = [f"{via}:{'a' * 20}-7:4096:{'b' * 20}:1:2" for via in ("redis", "shm", "cuda")]
    for place in [*places, encode({"reward": np.ones(2)}).to_bytes()]:
        inputs.append(bytes([RECORD]) + pack_record(Labels(1, -2, None, 1), place))
    return inputs


def _lists(node: Any) -> Iterator[list[Any]]:
    if isinstance(node, list):
        yield node
        for child in node:
            yield from _lists(child)


def mutate_header(header: bytes, donor: bytes, choose: random.Random) -> bytes:
    """Replace, repeat, wrap or drop one node. Raises if either is not msgpack."""
    root, parts = ([msgpack.unpackb(data)] for data in (header, donor))
    parent = choose.choice([node for node in _lists(root) if node])
    at = choose.randrange(len(parent))
    node, leaf, tag = parent[at], choose.choice(_LEAVES), choose.randrange(16)
    graft = choose.choice(list(_lists(parts)))
    options = [[leaf], [leaf], [graft], [node, graft], [node, leaf], [node] * 8, [], [tag]]
    options += [[[tag, node]], [[tag, [node]]], [[tag, node, leaf]], [[layout.DICT, [node], [0]]]]
    parent[at : at + 1] = choose.choice(options)
    return msgpack.packb(root[0])
