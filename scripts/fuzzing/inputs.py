"""What the fuzzer starts from, and how it changes a header without breaking its msgpack."""

import dataclasses
import enum
import random
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import ml_dtypes
import msgpack
import numpy as np
import torch
from PIL import Image
from tensordict import NonTensorStack, TensorDict

import rl_transport as rt
from rl_transport._payload.record import Labels, pack_record
from rl_transport._values.codec import encode
from rl_transport._values.codec import frame as layout
from tests.codec import frames

# An input's first byte says what the rest is. A header is given a prefix and a body that fit it.
FRAME, RECORD, HEADER_1, HEADER_2 = range(4)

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
_EXTENSIONS = [
    *map(frames.tag, range(16)),
    *(frames.array(size) for size in _SIZES[1:]),
    frames.array(0, 2**62),
    frames.extension(layout.FIRST_SCALAR_CODE + 13, struct.pack("<dd", 1, 2)),
    msgpack.ExtType(1, b"a"),
    msgpack.Timestamp(1, 2),
]


class Pair(NamedTuple):
    first: Any
    second: Any


rt.register_type(Pair, "Pair")


class Span(NamedTuple):
    start: Any


@dataclasses.dataclass(frozen=True)
class Step:
    obs: Any


class Sensors(enum.Flag):
    CAMERA = 1
    LIDAR = 2


def _values_of_format_2() -> list[Any]:
    return [
        [{1, (2, 3)}, frozenset("a"), deque([1j], 2), Counter("aab"), defaultdict(list, a=[])],
        {Step(Span(1)): Sensors.CAMERA, "both": Sensors(3)},
        [np.array([[None, "a"]]), np.ones(2, [("a", "O"), ("b", "u1", (2,))])],
        [np.ones(3, ml_dtypes.bfloat16), ml_dtypes.int4(1)],
        [Image.new("RGB", (2, 3)), Image.new("RGB", (2, 1)).quantize(2)],
        [torch.Size([1]), torch.int8, torch.device("cpu"), torch.ones(2).max(0)],
    ]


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
        {"pickled": range(2)},
        {"reward": np.float32(1), "done": np.True_, "\ud800": [np.zeros(3, "u1"), np.zeros(0)]},
        ["\u0700" * 1100, {"x": [0.5]}],  # long, and full of a byte that starts long lists
    ]


def seeds() -> list[bytes]:
    """Valid frames of both formats with every kind of node, their headers alone, and records."""
    on_gpu = ["int16", [2, 2], "GPU-0"]
    inputs = [
        bytes([kind]) + msgpack.packb(tree)
        for kind, tree in [
            (HEADER_1, [layout.TENSOR, *on_gpu]),
            (HEADER_1, [layout.LIST, [[layout.ARRAY, "<f4", [3]], [layout.BYTES, 2**20]]]),
            (HEADER_2, [frames.array(1), [frames.tag(layout.TENSOR), *on_gpu]]),
            (HEADER_2, [frames.array(3), frames.array(5000), [frames.tag(layout.BYTES), 2**20]]),
        ]
    ]
    for value in (*_values(), *_values_of_format_2()):
        frame = encode(value, allow_pickle=True).to_bytes()
        header = frame[layout.PREFIX.size :][: layout.PREFIX.unpack_from(frame)[2]]
        inputs += [bytes([FRAME]) + frame, bytes([HEADER_2]) + header]
    for value in _values():
        frame = bytes(frames.in_format_1(value))
        header = frame[8:][: int.from_bytes(frame[4:8], "little")]
        inputs += [bytes([FRAME]) + frame, bytes([HEADER_1]) + header]
    places = [f"{via}:{'a' * 20}-7:4096:{'b' * 20}:1:2" for via in ("redis", "shm", "cuda")]
    for place in [*places, encode({"reward": np.ones(2)}).to_bytes()]:
        inputs.append(bytes([RECORD]) + pack_record(Labels(1, -2, None, 1), place))
    return inputs


def _lists(node: Any) -> Iterator[list[Any]]:
    if isinstance(node, list):
        yield node
        for child in node:
            yield from _lists(child)


def _tree(header: bytes) -> Any:
    """Maps become the tagged lists that mean the same, so that all nodes lie in lists."""
    return msgpack.unpackb(
        header,
        ext_hook=frames.extension,
        strict_map_key=False,
        object_pairs_hook=lambda pairs: [frames.tag(layout.DICT), *chain(*pairs)],
    )


def mutate_header(kind: int, header: bytes, donor: bytes, choose: random.Random) -> bytes:
    """Replace, repeat, wrap or drop one node. Raises if either is not msgpack."""
    root, parts = ([_tree(data)] for data in (header, donor))
    parent = choose.choice([node for node in _lists(root) if node])
    at = choose.randrange(len(parent))
    node, leaf, tag = parent[at], choose.choice(_LEAVES), choose.randrange(16)
    graft = choose.choice(list(_lists(parts)))
    options = [[leaf], [leaf], [graft], [node, graft], [node, leaf], [node] * 8, [], [tag]]
    if kind == HEADER_1:
        options += [[[layout.DICT, [node], [0]]]]
    else:
        tag, extension = frames.tag(tag), choose.choice(_EXTENSIONS)
        options += [[tag], [extension], [{extension: node}], [[frames.tag(layout.DICT), node, 0]]]
    options += [[[tag, node]], [[tag, [node]]], [[tag, node, leaf]]]
    parent[at : at + 1] = choose.choice(options)
    return msgpack.packb(root[0])
