"""Putting a value together from the pieces of a version."""

import copy
import enum
import functools
import heapq
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import starmap
from typing import Any

import numpy as np

from rl_transport._objects.weights import manifest as m
from rl_transport._objects.weights.cutting import PIECE_BYTES, start_of
from rl_transport._objects.weights.downloading import Download
from rl_transport._objects.weights.mapping import Mapped, OverlaidMemory
from rl_transport._objects.weights.parallel import in_parallel
from rl_transport._objects.weights.shards import Incomplete, Region, Scattered, meets
from rl_transport._values.codec import Bytes, buffers, gpu, loads
from rl_transport._values.codec.builder import dtype_of, placed, torch_dtype
from rl_transport._values.codec.frame import SECTION_ALIGNMENT
from rl_transport._values.codec.outline import value_of
from rl_transport._values.containers import is_tensor, tensor_dict_in

_SMALL_BYTES = 2**16
"""Such a tensor gets memory of its own: whoever keeps it should not thereby keep much more."""


class Use(enum.Enum):
    """What the value is for, which decides what may be left uncopied."""

    KEEP = enum.auto()
    VIEW = enum.auto()
    """It may view shared memory, but tied tensors arrive apart."""
    FILL = enum.auto()
    """It is only copied from, so a tensor may also stay in its regions."""
    STREAM = enum.auto()
    """Like KEEP, but each tensor has memory of its own, and a large one is copied on write."""


class _OnPeer(Scattered):
    """A tensor on a peer GPU. Each region is copied when its turn comes, and is not kept."""

    def __init__(self, leaf: m.Leaf, fetch: Callable[[m.Box], Any], join: Callable[[bool], Any]):
        self.shape, self.dtype = leaf.shape, _dtype_of(leaf)
        self._leaf, self._fetch, self._join, self._whole = leaf, fetch, join, None

    @property
    def regions(self) -> Iterator[Region]:  # type: ignore[override]
        for box in self._leaf.boxes:
            yield box.corner, _typed(self._leaf, self._fetch(box), box.shape)


class _PartlyHere(Incomplete):
    """A leaf with boxes in pieces that this read has not brought. It notes which are asked for."""

    def __init__(
        self, leaf: m.Leaf, fetch: Callable[[m.Box], Any], absent: set[int], lacking: set[int]
    ) -> None:
        self.shape, self.dtype = leaf.shape, _dtype_of(leaf)
        self._leaf, self._fetch, self._absent, self._lacking = leaf, fetch, absent, lacking

    @property
    def regions(self) -> Iterator[Region]:  # type: ignore[override]
        for box in self._leaf.boxes:
            if box.piece not in self._absent:
                yield box.corner, _typed(self._leaf, self._fetch(box), box.shape)

    def ask_for(self, targets: list[Region]) -> None:
        for box in self._leaf.boxes:
            is_absent = box.piece in self._absent
            if is_absent and any(meets(target, box.corner, box.shape) for target in targets):
                self._lacking.add(box.piece)

    def resolve(self) -> Any:
        """It stands in for the whole, so that one pass over the target finds all that it lacks."""
        self._lacking.update(self._absent)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.resolve()


class Assembler:
    """Makes the values of a manifest's fields from downloaded pieces, with few copies."""

    def __init__(self, download: Download, use: Use, device: Any, allow_pickle: bool) -> None:
        self._download, self._use, self._device = download, use, device
        self._allow_pickle = allow_pickle
        self.lacking: set[int] = set()
        """The pieces that a fill has asked for, and that the download has not brought."""
        self._made: dict[Any, Any] = {}
        self._room: Bytes | None = None

    def value(self, fields: list[m.Field]) -> Any:
        if self._use is Use.KEEP:
            leaves = [leaf for field in fields for leaf in field.leaves]
            self._copy_whole_pieces(leaves)
            # One large allocation is far faster to touch than many.
            sizes = [leaf.size + SECTION_ALIGNMENT for leaf in leaves if not self._is_own(leaf)]
            self._room = buffers.allocate(sum(sizes))
        elif self._use is Use.FILL:
            self._try_copying_from_peers(fields)
        dicts: dict[tuple[Any, ...], Any] = {}
        for field in fields:
            keys, value = self.keys(field), self.field(field)
            if not keys:
                whole = value
            else:
                dicts[keys[:-1]][keys[-1]] = value
            if field.form == m.DICT:
                dicts[keys] = value
        return whole

    def _try_copying_from_peers(self, fields: list[m.Field]) -> list[Any]:
        """A fill holds two regions at a time. If the GPU has no room for them, that must show
        before the target changes."""
        leaves = [leaf for field in fields for leaf in field.leaves if self._peer_device(leaf)]
        here = self._download.pieces
        boxes = [(leaf, box) for leaf in leaves for box in leaf.boxes if box.piece in here]
        return list(starmap(self._bytes, heapq.nlargest(2, boxes, lambda each: _size_of(*each))))

    def _peer_device(self, leaf: m.Leaf) -> Any:
        devices = (self._download.peer_device(box.piece) for box in leaf.boxes)
        return next(filter(None, devices), None) if leaf.gpu else None

    def _copy_whole_pieces(self, leaves: list[m.Leaf]) -> None:
        """Where the leaves can then view them. One long copy bypasses the CPU's cache, which
        makes it much faster than a copy for each leaf."""
        pieces, private = self._download.pieces, self._download.private
        viewable: Counter[int] = Counter()
        for box, size in {leaf.boxes[0]: leaf.size for leaf in leaves if _can_view(leaf)}.items():
            viewable[box.piece] += size

        def make_private(number: int) -> None:
            pieces[number] = Mapped(buffers.copy_of(pieces[number].data))
            private.add(number)

        on_host = (n for n in viewable.keys() - private if isinstance(pieces[n].data, np.ndarray))
        in_parallel(make_private, [n for n in on_host if viewable[n] > 0.9 * len(pieces[n].data)])

    def keys(self, field: m.Field) -> tuple[Any, ...]:
        return tuple(loads(field.path, allow_pickle=self._allow_pickle))

    def field(self, field: m.Field) -> Any:
        if field.form == m.LEAF:
            return self._leaf(field.leaves[0])
        outline = self._joined(field.leaves[-1]) if field.form == m.LONG_OUTLINE else field.outline
        return value_of(
            outline, lambda at: self._leaf(field.leaves[at]), self._allow_pickle, self._device
        )

    def _is_own(self, leaf: m.Leaf) -> bool:
        """Whether it lies whole in a piece that this reader may keep."""
        return _can_view(leaf) and leaf.boxes[0].piece in self._download.private

    def _leaf(self, leaf: m.Leaf) -> Any:
        use, key = self._use, (*leaf[:-1], *leaf.boxes)
        if use is Use.FILL:
            if key not in self._made:  # A target's ties are checked at once if their source is one.
                self._made[key] = self._to_fill_from(leaf)
            return self._made[key]
        places = {box[:2] for box in leaf.boxes}
        is_first = self._made.keys().isdisjoint(places)
        self._made.update(dict.fromkeys(places))
        if use is Use.STREAM:
            return self._whole(leaf, self._device, copy=True, maps=True)
        may_view = is_first and (use is Use.VIEW or self._is_own(leaf))
        return self._whole(leaf, self._device, copy=not may_view, maps=use is Use.VIEW)

    def _to_fill_from(self, leaf: m.Leaf) -> Any:
        device = (leaf.gpu and self._device()) if callable(self._device) else self._device
        is_unmoved = leaf.type == m.ARRAY or device is gpu.UNMOVED
        is_unmoved |= not leaf.gpu and (device is None or str(device) == "cpu")
        is_on_peer = self._peer_device(leaf) is not None
        absent = {box.piece for box in leaf.boxes if box.piece not in self._download.pieces}
        if not absent and (not is_unmoved or (len(leaf.boxes) < 2 and not is_on_peer)):
            return self._whole(leaf, device, copy=False, maps=True)
        # This assembler will keep the result, so the result must not refer back to it.
        other = Assembler(self._download, Use.VIEW, device, self._allow_pickle)
        fetch, join = functools.partial(other._bytes, leaf), functools.partial(other._join, leaf)
        if absent:
            return _PartlyHere(leaf, fetch, absent, self.lacking)
        if is_on_peer:
            return _OnPeer(leaf, fetch, join)
        regions = [
            (box.corner, _typed(leaf, self._bytes(leaf, box), box.shape)) for box in leaf.boxes
        ]
        return Scattered(leaf.shape, regions, join)

    def _join(self, leaf: m.Leaf, is_kept: bool) -> Any:
        # Joined tensors last until the fill ends. From a peer, they would add up to a second model.
        device = "cpu" if self._peer_device(leaf) else gpu.UNMOVED
        return self._whole(leaf, device, copy=True, maps=not is_kept)

    def _bytes(self, leaf: m.Leaf, box: m.Box) -> Any:
        return self._download.bytes_of(box.piece, box.offset, _size_of(leaf, box))

    def _whole(self, leaf: m.Leaf, device: Any, *, copy: bool, maps: bool) -> Any:
        """With `maps`, a large tensor is made of the pages of its pieces, and not of copies."""
        peer = self._peer_device(leaf)
        parts = [] if peer else [self._bytes(leaf, box) for box in leaf.boxes]
        on_gpu = [part for part in parts if not isinstance(part, np.ndarray)]
        is_view = len(parts) == 1 and not copy
        if peer:
            flat = _joined_on_gpu(leaf, (self._bytes(leaf, box) for box in leaf.boxes), peer)
        elif is_view:
            flat = parts[0]
        elif on_gpu:
            flat = _joined_on_gpu(leaf, parts, gpu.device_of(on_gpu[0]))
        else:
            flat = self._joined(leaf, maps)
        whole = _typed(leaf, flat, leaf.shape)
        if leaf.type == m.ARRAY:
            whole.flags.writeable = not is_view or self._is_own(leaf)
            return whole
        whole = placed(whole, leaf.gpu, device)
        if leaf.type == m.TENSOR:
            return whole
        return sys.modules["torch"].nn.Parameter(whole, leaf.type == m.PARAMETER)

    def _joined(self, leaf: m.Leaf, maps: bool = False) -> Bytes:
        if maps and leaf.size > PIECE_BYTES and all(_is_stretch(leaf, box) for box in leaf.boxes):
            memory = OverlaidMemory(leaf.size)
            for box in leaf.boxes:
                piece, size = self._download.pieces[box.piece], len(self._bytes(leaf, box))
                memory.place(start_of(leaf, box.corner), piece, box.offset, size)
            return memory.data
        flat = self._allocate(leaf.size)
        for box in leaf.boxes:
            _region(leaf, flat, box)[...] = self._bytes(leaf, box).reshape(*box.shape, -1)
        return flat

    def _allocate(self, size: int) -> Bytes:
        if self._room is None or not _SMALL_BYTES < size <= len(self._room):
            return np.empty(size, np.uint8)
        flat, self._room = self._room[:size], self._room[size + -size % SECTION_ALIGNMENT :]
        return flat


def _size_of(leaf: m.Leaf, box: m.Box) -> int:
    return math.prod(box.shape) * leaf.item_size


def _can_view(leaf: m.Leaf) -> bool:
    return len(leaf.boxes) == 1 and leaf.size > _SMALL_BYTES


def _is_stretch(leaf: m.Leaf, box: m.Box) -> bool:
    """Whether the elements of a box follow one another in the whole leaf too."""
    last = tuple(start + size - 1 for start, size in zip(box.corner, box.shape, strict=True))
    span = start_of(leaf, last) - start_of(leaf, box.corner)
    return span == (math.prod(box.shape) - 1) * leaf.item_size


def _region(leaf: m.Leaf, flat: Any, box: m.Box) -> Any:
    """The bytes of a box within those of its leaf, with one more axis for each element's."""
    slices = [slice(start, start + size) for start, size in zip(box.corner, box.shape, strict=True)]
    return flat.reshape(*leaf.shape, leaf.item_size)[(*slices, ...)]


def _joined_on_gpu(leaf: m.Leaf, parts: Iterable[Any], device: Any) -> Any:
    torch = sys.modules["torch"]
    with gpu.sparing_captures():
        flat = torch.empty(leaf.size, dtype=torch.uint8, device=device)
        for box, part in zip(leaf.boxes, parts, strict=True):
            source = torch.from_numpy(part) if isinstance(part, np.ndarray) else part
            _region(leaf, flat, box).copy_(source.reshape(*box.shape, -1))
    return flat


def _dtype_of(leaf: m.Leaf) -> Any:
    if leaf.type != m.ARRAY:
        return torch_dtype(str(leaf.dtype))
    return dtype_of(loads(leaf.dtype) if isinstance(leaf.dtype, bytes) else leaf.dtype)


def _typed(leaf: m.Leaf, flat: Any, shape: tuple[int, ...]) -> Any:
    dtype = _dtype_of(leaf)
    if leaf.type == m.ARRAY:
        return np.ndarray(shape, dtype, flat)
    torch = sys.modules["torch"]
    if not len(flat):
        return torch.empty(shape, dtype=dtype, device="cpu")
    tensor = torch.from_numpy(flat) if isinstance(flat, np.ndarray) else flat
    return tensor.view(dtype).reshape(shape)


def own_copy(name: str, part: Any) -> tuple[str, Any]:
    """A tensor that is larger than a piece is copied on write already."""
    is_large = (isinstance(part, np.ndarray) or is_tensor(part)) and part.nbytes > PIECE_BYTES
    return name, part if is_large else copy.deepcopy(part)


def named_parts(keys: tuple[Any, ...], value: Any) -> Iterator[tuple[str, Any]]:
    """What lies in a field's value, under names such as "layers.0.weight"."""
    entries = value if isinstance(value, Mapping) else tensor_dict_in(value)
    if entries is None and not keys and type(value) in (list, tuple):
        entries = dict(enumerate(value))
    if entries is not None:
        for key, child in entries.items():
            yield from named_parts((*keys, key), child)
    elif keys:
        yield ".".join(map(str, keys)), value
    else:
        raise ValueError(f"these weights are a {type(value).__name__}, which has no names")
