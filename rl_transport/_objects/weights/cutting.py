"""Cutting a value into named fields, and their leaves into pieces, without a copy of the whole."""

import math
import sys
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rl_transport._base.errors import CodecError
from rl_transport._objects.weights import manifest as m
from rl_transport._objects.weights.shards import (
    Region,
    is_dense,
    is_dtensor,
    local_regions,
    may_have_replicas,
    slabs,
)
from rl_transport._values.codec import Frame, dumps, gpu
from rl_transport._values.codec.encoder import dtype_description, flat_tensor
from rl_transport._values.codec.frame import MAX_DEPTH, SECTION_ALIGNMENT, SMALL_BUFFER
from rl_transport._values.codec.outline import outline_of
from rl_transport._values.paths import shown_path

PAGE_BYTES = 4096
PIECE_BYTES = 32 * 2**20 - 2 * PAGE_BYTES  # with its padding, it fits in a slot of 32 MiB
_ALONE_BYTES = 8 * 2**20
"""A larger region shares no piece with others. Equal ones then give equal pieces, which are sent
once even if they are not tied, as after `to(torch.bfloat16)`."""
_WORTH_COMPARING_BYTES = 2**20
_DICTS = (dict, OrderedDict)
_LONGEST_OUTLINE = 16 * 2**10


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


def estimated_size(value: Any) -> int:
    """The bytes of the arrays and tensors in dicts and lists, for less than encoding costs."""
    size, level = 0, [value]
    for _ in range(4):
        below: list[Any] = []
        for each in level:
            if type(each) in _DICTS:
                below += each.values()
            elif type(each) is list and each and type(each[0]) not in (int, float):
                below += each
            elif type(each) is np.ndarray or _is_plain_tensor(each):
                size += each.nbytes
        if not (level := below):
            break
    return size


def _is_plain_tensor(value: Any) -> bool:
    return "torch" in sys.modules and is_dense(value) and not value.is_meta


class _Splitter:
    """Lists the fields of a value that is being published."""

    def __init__(self, allow_pickle: bool, takes_shards: bool) -> None:
        self._allow_pickle = allow_pickle
        self._takes_shards = takes_shards

    def fields(self, value: Any) -> Iterator[tuple[m.Field, list[Any]]]:
        """Each field, whose leaves have no boxes yet, and the arrays and tensors of those."""
        if not isinstance(value, Iterator):
            yield from self._below([], value)
            return
        yield from self._below([], {})
        names = set()
        for pair in value:
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and type(pair[0]) is str):
                raise TypeError(
                    "an iterator of weights must yield pairs of a name and a tensor, as "
                    f"named_parameters() does, not a {type(pair).__name__}"
                )
            if pair[0] in names:
                raise ValueError(f"the iterator of weights has yielded {pair[0]!r} twice")
            names.add(pair[0])
            yield from self._below([pair[0]], pair[1])

    def _below(self, keys: list[Any], value: Any) -> Iterator[tuple[m.Field, list[Any]]]:
        is_dict = type(value) in _DICTS and len(keys) < MAX_DEPTH // 2
        try:
            path = dumps(keys, allow_pickle=self._allow_pickle)
            form, outline, parts = (
                (m.DICT, dumps(type(value)()), []) if is_dict else self._of(value)
            )
            field = m.Field(path, form, outline, list(map(_leaf, parts)))
        except CodecError as error:
            where = f"cannot send {shown_path(keys)}"
            error.args = (str(error).replace("cannot send value", where, 1),)
            raise
        yield field, parts
        for key, child in list(value.items()) if is_dict else ():
            yield from self._below([*keys, key], child)

    def _of(self, value: Any) -> tuple[int, bytes, list[Any]]:
        if self._is_leaf(value):
            return m.LEAF, b"", [value]
        outline, parts = outline_of(value, self._is_left_out, self._allow_pickle)
        if len(outline) <= _LONGEST_OUTLINE:
            return m.OUTLINE, outline, parts
        return m.LONG_OUTLINE, b"", [*parts, np.frombuffer(outline, np.uint8)]

    def _is_leaf(self, value: Any) -> bool:
        if type(value) is np.ndarray:
            return dtype_description(value.dtype) is not None and value.ndim < 32
        return _is_plain_tensor(value) or (self._takes_shards and is_dtensor(value))

    def _is_left_out(self, value: Any) -> bool:
        if not self._is_leaf(value):
            return False
        is_on_gpu = type(value) is not np.ndarray and (is_dtensor(value) or gpu.uuid_of(value))
        return bool(is_on_gpu) or value.nbytes >= SMALL_BUFFER


def _leaf(value: Any) -> m.Leaf:
    shape = tuple(value.shape)
    if type(value) is np.ndarray:
        description = dtype_description(value.dtype)
        dtype = description if type(description) is str else dumps(description)
        return m.Leaf(m.ARRAY, dtype, value.itemsize, shape, None, [])
    kind = m.TENSOR
    if isinstance(value, sys.modules["torch"].nn.Parameter):
        kind = m.PARAMETER if value.requires_grad else m.FROZEN_PARAMETER
    uuid = gpu.uuid_of(value.detach().to_local() if is_dtensor(value) else value)
    return m.Leaf(kind, str(value.dtype).removeprefix("torch."), value.itemsize, shape, uuid, [])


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
        self._splitter = _Splitter(allow_pickle, takes_shards=world_size is not None)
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
                is_offered = self._world_size > 1 and (
                    not is_dtensor(part) or may_have_replicas(part, self._world_size)
                )
                for region in local_regions(part):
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
