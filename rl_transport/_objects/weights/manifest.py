"""The manifest of a version that travels in pieces: its names, and where their bytes are.

docs/format.md describes the bytes.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgpack
import xxhash

from rl_transport._base.errors import Damaged
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._values import zstd
from rl_transport._values.codec.frame import MAX_HEADER

ARRAY, TENSOR, PARAMETER, FROZEN_PARAMETER = range(4)
"""The types that a leaf can have."""
DICT, LEAF, OUTLINE, LONG_OUTLINE = range(4)
"""The forms of a field. A long outline travels in pieces itself, as the field's last leaf."""


class Box(NamedTuple):
    """A region of a leaf, whose elements lie in row-major order from `offset` on in a piece."""

    piece: int
    offset: int
    corner: tuple[int, ...]
    shape: tuple[int, ...]


class Leaf(NamedTuple):
    """An array or a tensor."""

    type: int
    dtype: str | bytes
    """A name, or for a NumPy dtype with fields, its encoded description."""
    item_size: int
    shape: tuple[int, ...]
    gpu: str | None
    boxes: list[Box]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.item_size


class Field(NamedTuple):
    """What stands under one name. A dict has a field of its own, before those of its entries."""

    path: bytes
    """The encoded list of keys that leads to it."""
    form: int
    outline: bytes
    leaves: list[Leaf]


class Piece(NamedTuple):
    """One part of large weights, and the places from which a reader can get it."""

    checksum: bytes
    """Of its bytes. It is empty for a piece that has stayed on a GPU."""
    size: int
    upload: bytes
    shortcut: bytes = b""
    """If `upload` is the whole piece: a patch for readers that have the version before."""
    slot: str = ""
    """Its location in the writer's shared memory or GPU memory."""
    host: str = ""
    """The tag of the host on which the writer has left it."""
    is_patched: bool = False
    """Whether later versions may build on it."""


class Manifest(NamedTuple):
    """A version's names, and the pieces that hold their bytes."""

    fields: list[Field]
    pieces: list[Piece]


def checksum_of(parts: Iterable[Any]) -> bytes:
    hasher = xxhash.xxh3_128()
    for part in parts:
        hasher.update(part)
    return hasher.digest()


def pack(message: Any) -> bytes:
    return zstd.compress_with_checksum(msgpack.packb(message))


def unpack(data: Any) -> Any:
    """Lists come back as tuples."""
    message = zstd.decompress(data, 0, MAX_HEADER, "its manifest")
    try:
        return msgpack.unpackb(message, use_list=False)
    except unless_interrupt(ValueError) as error:
        raise Damaged(f"its manifest is damaged: {error}") from None


def manifest_from(plain: Any) -> Manifest:
    fields, pieces = plain
    return Manifest(
        [Field(*head, list(map(_leaf_from, leaves))) for *head, leaves in fields],  # type: ignore[call-arg]
        list(map(Piece._make, pieces)),
    )


def _leaf_from(plain: Any) -> Leaf:
    return Leaf._make((*plain[:-1], list(map(Box._make, plain[-1]))))


def united(shares: list[Manifest]) -> Manifest:
    """One manifest with the names of all shares, which lists equal pieces once."""
    fields: dict[bytes, Field] = {}
    pieces: list[Piece] = []
    known: dict[bytes, int] = {}
    for share in shares:
        numbers = []
        for piece in share.pieces:
            numbers.append(known.setdefault(piece.checksum or piece.upload, len(pieces)))
            if numbers[-1] == len(pieces):
                pieces.append(piece)
        for field in share.fields:
            if field.path not in fields:
                leaves = [leaf._replace(boxes=[]) for leaf in field.leaves]
                fields[field.path] = field._replace(leaves=leaves)
            for whole, leaf in zip(fields[field.path].leaves, field.leaves, strict=True):
                whole.boxes.extend([Box(numbers[box[0]], *box[1:]) for box in leaf.boxes])
    return Manifest(list(fields.values()), pieces)


def size_of(manifest: Manifest) -> int:
    """The bytes of the version's values, with tied tensors counted once."""
    tensors = {tuple(leaf.boxes): leaf.size for field in manifest.fields for leaf in field.leaves}
    return sum(tensors.values()) + sum(len(field.outline) for field in manifest.fields)
