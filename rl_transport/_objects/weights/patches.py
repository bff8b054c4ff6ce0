"""A patch turns one piece into its successor, bit for bit.

It sees a piece as unsigned integers of one width, in blocks. For each block it has the gaps between
the changed positions, and the differences of the bit patterns there. Both are mostly small numbers,
so their high bytes are zero and compress to almost nothing when each byte has a plane of its own.
"""

from typing import Any

import msgpack
import numpy as np

from rl_transport._base.errors import Damaged
from rl_transport._objects.weights.manifest import checksum_of
from rl_transport._values import zstd
from rl_transport._values.codec import Bytes

_BLOCK = 2**20
_CHECKSUM_BYTES = 16


def make_patch(old: Bytes, new: Bytes, width: int, most_bytes: int) -> bytes | None:
    """None if it would take more than `most_bytes`."""
    before, after = _integers(old, width), _integers(new, width)
    blocks, size = [], 0
    for start in range(0, len(after), _BLOCK):
        first, second = before[start : start + _BLOCK], after[start : start + _BLOCK]
        changed = first != second
        if not (count := int(np.count_nonzero(changed))):
            continue
        if count > len(changed) * 3 // 4:  # then zeros for the rest cost less than positions
            count, numbers = len(changed), [_fold(second - first)]
        else:
            at = np.flatnonzero(changed)
            numbers = [_fold(second[at] - first[at]), np.diff(at, prepend=0).astype("<u4")]
        planes = [zstd.compress(plane) for each in numbers for plane in _planes(each)]
        blocks.append((start, count, planes))
        if (size := size + sum(map(len, planes))) > most_bytes:
            return None
    body = msgpack.packb((width, blocks, new[after.nbytes :].tobytes()))
    return checksum_of([body]) + body if _CHECKSUM_BYTES + len(body) <= most_bytes else None


def apply_patch(patch: Any, piece: Bytes) -> None:
    body = memoryview(patch)[_CHECKSUM_BYTES:]
    if checksum_of([body]) != bytes(patch[:_CHECKSUM_BYTES]):
        raise Damaged("a patch does not match its checksum")
    width, blocks, tail = msgpack.unpackb(body)
    integers = _integers(piece, width)
    for start, count, planes in blocks:
        differences = _unfold(_numbers(planes[:width], count))
        if gaps := planes[width:]:
            integers[start:][np.cumsum(_numbers(gaps, count), dtype=np.intp)] += differences
        else:
            integers[start : start + count] += differences
    piece[integers.nbytes :] = np.frombuffer(tail, np.uint8)


def _integers(piece: Bytes, width: int) -> Any:
    return piece[: len(piece) // width * width].view(f"<u{width}")


def _fold(differences: Any) -> Any:
    """Makes small negative differences small too: 0, -1, 1, -2 become 0, 1, 2, 3."""
    signed = differences.view(f"<i{differences.itemsize}")
    return ((signed << 1) ^ (signed >> 8 * signed.itemsize - 1)).view(differences.dtype)


def _unfold(folded: Any) -> Any:
    return (folded >> 1) ^ -(folded & 1)


def _planes(numbers: Any) -> list[bytes]:
    raw, width = numbers.view(np.uint8), numbers.itemsize
    return [raw[byte::width].tobytes() for byte in range(width)]


def _numbers(planes: list[bytes], count: int) -> Any:
    raw = np.empty((count, len(planes)), np.uint8)
    for byte, plane in enumerate(planes):
        raw[:, byte] = np.frombuffer(zstd.decompress(plane, count, count, "a patch"), np.uint8)
    return raw.reshape(-1).view(f"<u{len(planes)}")
