"""Cutting a value into pieces, one after the other, without a copy of the whole."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rl_transport._objects.weights import manifest as m
from rl_transport._objects.weights.leaves import Splitter
from rl_transport._objects.weights.shards import (
    Region,
    is_dtensor,
    local_regions,
    may_have_replicas,
    slabs,
)
from rl_transport._values.codec import Frame, gpu
from rl_transport._values.codec.encoder import flat_tensor
from rl_transport._values.codec.frame import SECTION_ALIGNMENT

PAGE_BYTES = 4096
PIECE_BYTES = 32 * 2**20 - 2 * PAGE_BYTES  # with its padding, it fits in a slot of 32 MiB
_ALONE_BYTES = 8 * 2**20
"""A larger region shares no piece with others. Equal ones then give equal pieces, which are sent
once even if they are not tied, as after `to(torch.bfloat16)`."""
_WORTH_COMPARING_BYTES = 2**20


class Cut(NamedTuple):
    """A piece that has yet to be sent. Its bytes lie all on the host, or all on one GPU."""

    number: int
    frame: Frame
    width: int
    """The bytes in an element, for most of its bytes."""


class Offer(NamedTuple):
    """A region that other ranks may have too. It is sent only if this rank is chosen for that."""

    field: int
    leaf: int
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    checksum: bytes


class _OpenPiece:
    """A piece to which regions are still being added."""

    def __init__(self, number: int, padding: int = 0) -> None:
        self.number = number
        self.frame = Frame([bytes(padding)], padding, [], padding)
        self._widths: Counter[int] = Counter()

    def add(self, flat: Any, width: int, alignment: int = SECTION_ALIGNMENT) -> int:
        """Returns the offset at which the bytes lie."""
        frame = self.frame
        offset = frame.size + -frame.size % alignment
        if isinstance(flat, np.ndarray):
            frame.parts += bytes(offset - frame.size), flat
            frame.host_size = offset + len(flat)
        else:
            frame.gpu_parts.append((offset, flat))
        frame.size = offset + len(flat)
        self._widths[math.gcd(width, 8)] += len(flat)
        return offset

    def closed(self) -> Cut:
        return Cut(self.number, self.frame, self._widths.most_common(1)[0][0])


class Cutter:
    """Cuts one process's share of a version. `fields` is complete once all cuts have been taken."""

    def __init__(self, allow_pickle: bool, world_size: int | None) -> None:
        self.fields: list[m.Field] = []
        self.offers: list[Offer] = []
        self.count = 0
        self._splitter = Splitter(allow_pickle, takes_shards=world_size is not None)
        self._world_size = world_size or 1
        self._is_streamed = False
        self._offered: list[Region] = []
        self._open: dict[str | None, _OpenPiece] = {}
        self._seen: dict[Any, tuple[list[m.Box], Any]] = {}

    def cuts(self, value: Any) -> Iterator[Cut]:
        """The pieces of all that only this process has."""
        # An iterator may hand out its next tensor in the memory of the last, so those are copied.
        self._is_streamed = isinstance(value, Iterator)
        for field, parts in self._splitter.fields(value):
            self.fields.append(field)
            for at, (leaf, part) in enumerate(zip(field.leaves, parts, strict=True)):
                is_shard = is_dtensor(part)
                is_offered = self._world_size > 1 and (
                    not is_shard or may_have_replicas(part, self._world_size)
                )
                for region in local_regions(part) if is_shard else [((0,) * part.ndim, part)]:
                    if is_offered:
                        self._offer(at, leaf, region)
                    else:
                        yield from self._add(leaf, region)
        yield from self._close_all()

    def cuts_of_offers(self, chosen: list[int]) -> Iterator[Cut]:
        """It may be called again with another choice, if a meeting of the ranks begins anew."""
        for offer in self.offers:
            self.fields[offer.field].leaves[offer.leaf].boxes.clear()
        for number in chosen:
            offer = self.offers[number]
            yield from self._add(self.fields[offer.field].leaves[offer.leaf], self._offered[number])
        yield from self._close_all()

    def _offer(self, at: int, leaf: m.Leaf, region: Region) -> None:
        corner, elements = region
        if self._is_streamed:
            elements = elements.copy() if leaf.type == m.ARRAY else elements.detach().clone()
        shape, checksum = tuple(elements.shape), _checksum(leaf, elements)
        self.offers.append(Offer(len(self.fields) - 1, at, corner, shape, checksum))
        self._offered.append((corner, elements))

    def _add(self, leaf: m.Leaf, region: Region) -> Iterator[Cut]:
        elements = region[1]
        if not (size := math.prod(elements.shape) * leaf.item_size):
            return
        identity = self._identity(leaf, region, size)
        if identity in self._seen:
            leaf.boxes.extend(self._seen[identity][0])
            return
        first = len(leaf.boxes)
        for corner, slab in slabs(region, max(1, PIECE_BYTES // leaf.item_size)):
            flat = _flat(slab, self._is_streamed)
            if size > _ALONE_BYTES:
                # The bytes lie in their pages as they do in the whole tensor's. A reader can then
                # map the pieces of a large tensor side by side, and need not copy them.
                padding = 0 if leaf.gpu else start_of(leaf, corner) % PAGE_BYTES
                piece = self._new_piece(padding)
                offset = piece.add(flat, leaf.item_size, alignment=1)
                yield piece.closed()
            else:
                if leaf.gpu in self._open and self._open[leaf.gpu].frame.size + size > PIECE_BYTES:
                    yield self._open.pop(leaf.gpu).closed()
                piece = self._open[leaf.gpu] = self._open.get(leaf.gpu) or self._new_piece()
                offset = piece.add(flat, leaf.item_size)
            leaf.boxes.append(m.Box(piece.number, offset, corner, tuple(slab.shape)))
        # Keeping the elements keeps their address from being reused.
        self._seen[identity] = leaf.boxes[first:], None if self._is_streamed else elements

    def _identity(self, leaf: m.Leaf, region: Region, size: int) -> Any:
        """Equal for tied tensors."""
        corner, elements = region
        if leaf.type == m.ARRAY:
            view = elements.__array_interface__["data"][0], elements.strides
        else:
            view = elements.data_ptr(), (elements.stride(), elements.is_conj(), elements.is_neg())
        identity = leaf.gpu, leaf.dtype, leaf.shape, corner, tuple(elements.shape), view
        if not self._is_streamed:
            return identity
        is_comparable = size >= _WORTH_COMPARING_BYTES and not leaf.gpu
        return identity, _checksum(leaf, elements) if is_comparable else object()

    def _new_piece(self, padding: int = 0) -> _OpenPiece:
        self.count += 1
        return _OpenPiece(self.count - 1, padding)

    def _close_all(self) -> Iterator[Cut]:
        while self._open:
            yield self._open.popitem()[1].closed()


def start_of(leaf: m.Leaf, corner: tuple[int, ...]) -> int:
    """The offset of an element in the bytes of the whole leaf."""
    position = 0
    for size, index in zip(leaf.shape, corner, strict=True):
        position = position * size + index
    return position * leaf.item_size


def _flat(elements: Any, copy: bool) -> Any:
    """The bytes, as an array or, if they lie on a GPU, as a tensor."""
    if isinstance(elements, np.ndarray):
        return (elements.flatten() if copy else elements.ravel()).view(np.uint8)
    flat = flat_tensor(elements)
    if gpu.uuid_of(elements):
        return flat.clone() if copy else flat
    return flat.cpu().numpy().copy() if copy else flat.cpu().numpy()


def _checksum(leaf: m.Leaf, elements: Any) -> bytes:
    whole = (0,) * elements.ndim, elements
    boxes = slabs(whole, max(1, PIECE_BYTES // leaf.item_size)) if leaf.item_size else ()
    flats = (_flat(slab, copy=False) for _, slab in boxes)
    return m.checksum_of(
        part for flat in flats for part in (gpu.download(flat) if leaf.gpu else [flat])
    )
