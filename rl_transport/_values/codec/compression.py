"""Compressing bytes with Zstandard, where that pays. docs/format.md describes a packed frame."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from rl_transport._values import zstd
from rl_transport._values.codec import buffers
from rl_transport._values.codec.blame import malformed
from rl_transport._values.codec.frame import MAX_FRAME, Bytes, Frame

_MAGIC = b"RLZ\x02"
_PREFIX = struct.Struct("<4sIQ")  # magic and format, sections, size of the frame
_SECTION = struct.Struct("<II")  # its size in the frame, and as it is stored
_SMALLEST_FRAME = 512
_SECTION_BYTES = 4 * 2**20
_JOINED_BELOW = 16 * 2**10
_PROBE_BYTES, _PROBED_SHARE = 2**10, 32


def compress(data: Any) -> Any:
    """Flat bytes in a smaller form, or else themselves. The length tells the two apart."""
    packed = zstd.compress(data)
    return packed if len(packed) < len(data) * 7 // 8 else data


def decompress(packed: Any, size: int) -> Any:
    """The `size` bytes that `compress` was given. Nothing larger is ever made room for."""
    if len(packed) == size:
        return packed
    return zstd.decompress(packed, size, size, "a compressed section")


def _sections(frame: Frame) -> Iterator[Any]:
    """Each large buffer by itself, so that one which does not shrink can be left as it is."""
    small: list[Any] = []
    for part in [frame.to_bytes()] if frame.gpu_parts else frame.parts:
        if 0 < len(part) < _JOINED_BELOW:
            small.append(part)
        if small and (len(part) >= _JOINED_BELOW or len(small) == 256):
            yield b"".join(small)
            small = []
        for start in range(0, len(part) if len(part) >= _JOINED_BELOW else 0, _SECTION_BYTES):
            yield memoryview(part)[start : start + _SECTION_BYTES]
    yield from [b"".join(small)] if small else []


def may_shrink(section: Any) -> bool:
    """Judged by a few stretches from all over it, for a small share of the cost of trying."""
    if len(section) < _JOINED_BELOW:
        return True
    stride = max(_PROBE_BYTES * 8, len(section) // 8)
    length = max(_PROBE_BYTES, stride // _PROBED_SHARE)
    probe = b"".join([section[start : start + length] for start in range(0, len(section), stride)])
    return compress(probe) is not probe


def packed(frame: Frame) -> Frame:
    """The frame itself, unless packing saves an eighth."""
    if frame.size < _SMALLEST_FRAME:
        return frame
    sections = list(_sections(frame))
    parts = [compress(each) if may_shrink(each) else each for each in sections]
    table = b"".join(map(_SECTION.pack, map(len, sections), map(len, parts)))
    parts.insert(0, _PREFIX.pack(_MAGIC, len(sections), frame.size) + table)
    size = sum(map(len, parts))
    return Frame(parts, size, [], size) if size < frame.size * 7 // 8 else frame


def is_packed(data: Any) -> bool:
    return len(data) >= _PREFIX.size and data[2] == _MAGIC[2] and bytes(data[:4]) == _MAGIC


def unpacked(data: Any) -> Bytes:
    """The frame that `packed` was given, in private memory."""
    view = memoryview(data)
    _, count, size = _PREFIX.unpack_from(view)
    position = _PREFIX.size + count * _SECTION.size
    if position > len(view) or size > MAX_FRAME:
        raise malformed("its prefix describes no possible packed frame")
    sizes = list(_SECTION.iter_unpack(view[_PREFIX.size : position]))
    if (
        sum(whole for whole, _ in sizes) != size
        or position + sum(stored for _, stored in sizes) != len(view)
        or any(not 0 < stored <= whole <= _SECTION_BYTES for whole, stored in sizes)
    ):
        raise malformed("its sections do not add up to the size that it states")
    frame, end = buffers.allocate(size), 0
    for whole, stored in sizes:
        section = decompress(view[position : position + stored], whole)
        frame[end : end + whole] = np.frombuffer(section, np.uint8)
        position, end = position + stored, end + whole
    return frame
