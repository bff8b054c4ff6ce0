"""The layout of a frame: a prefix, a msgpack header, host buffers, then GPU buffers."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rl_transport._values.codec import buffers, gpu

Bytes: TypeAlias = NDArray[np.uint8]

MAGIC = b"RLT"
FORMAT = 2
PREFIX = struct.Struct("<3sBIBQ")  # magic, format, header length, flags, size without GPU buffers
HAS_TAGS, HAS_GPU_BUFFERS = 1, 2
SECTION_ALIGNMENT = 64
SMALL_BUFFER = 4096
MAX_DEPTH = 100
MAX_HEADER = 256 * 2**20
MAX_FRAME = 64 * 2**30

_JOINED_BELOW = 2**17  # where one copy of everything costs less than one for each part

# The header is the value in msgpack, with extension types for what msgpack lacks. Their codes are
# negative, which msgpack.ExtType refuses, so no value of a user's can be mistaken for one.
COMMON_DTYPES = [
    np.dtype(name)
    for name in "|b1 |i1 <i2 <i4 <i8 |u1 <u2 <u4 <u8 <f2 <f4 <f8 <c8 <c16".split()  # noqa: SIM905
]
FIRST_ARRAY_CODE, FIRST_SCALAR_CODE, TAG_CODE = -128, -96, -64
SHAPES = [struct.Struct(f"<{axes}Q") for axes in range(9)]

# Any other value is a msgpack array that starts with one of these tags. Format 1 has them too.
LIST, TUPLE, DICT, ORDERED_DICT, PLAIN_LIST = range(5)
ARRAY, SCALAR, TENSOR, PARAMETER = range(5, 9)
BYTES, TEXT, BIG_INTEGER, REGISTERED, PICKLE = range(9, 14)
INSTANCE = 14  # not in format 1


def padding(offset: int, size: int) -> int:
    """Zero bytes that go before a buffer of `size` bytes. Small buffers are packed closer."""
    return -offset % (16 if size < SMALL_BUFFER else SECTION_ALIGNMENT)


@dataclass(slots=True, eq=False, repr=False)
class Frame:
    """An encoded value whose buffers have not been copied anywhere yet.

    `parts` are flat bytes that make up the first `host_size` bytes. `gpu_parts` are flat uint8 GPU
    tensors, each with its offset in the frame.
    """

    parts: list[Any]
    host_size: int
    gpu_parts: list[tuple[int, Any]]
    size: int

    @classmethod
    def of(cls, data: Any) -> "Frame":
        """A frame from bytes that are already laid out."""
        return cls([data], len(data), [], len(data))

    def host_buffers(self) -> Iterator[Any]:
        """All its bytes, in order. Use each buffer before taking the next, which may reuse it."""
        yield from self.parts
        position = self.host_size
        for offset, tensor in self.gpu_parts:
            yield bytes(offset - position)
            yield from gpu.download(tensor)
            position = offset + len(tensor)

    def to_bytes(self) -> bytes:
        return b"".join(map(bytes, self.host_buffers()) if self.gpu_parts else self.parts)

    def write_into(self, target: Bytes) -> None:
        view = target.data
        position = 0
        for buffer in self.host_buffers() if self.gpu_parts else self.parts:
            end = position + len(buffer)
            if end - position > 2**20:  # NumPy lets other threads run while it copies
                target[position:end] = np.frombuffer(buffer, np.uint8)
            else:
                view[position:end] = buffer
            position = end

    def detach(self) -> None:
        """Copy what still belongs to the caller, who may then change it."""
        if self.size < _JOINED_BELOW and not self.gpu_parts:
            self.parts = [b"".join(self.parts)]
            return
        self.parts = [
            buffers.copy_of(part) if isinstance(part, np.ndarray) else part for part in self.parts
        ]
        self.gpu_parts = [(offset, gpu.snapshot(tensor)) for offset, tensor in self.gpu_parts]
