"""Regions of arrays and tensors: those of a DTensor in this process, and cutting them up."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from rl_transport._values.codec.outline import Deferred

Corner: TypeAlias = tuple[int, ...]
Region: TypeAlias = tuple[Corner, Any]
"""Where a box starts in a whole array or tensor, and its elements."""


class Scattered(Deferred):
    """An array or a tensor whose regions lie in several places. A copy of it is a whole one."""

    def __init__(self, shape: Corner, regions: list[Region], join: Callable[[bool], Any]) -> None:
        """`join` makes the whole. It gets whether that must share nothing with the regions."""
        self.shape, self.dtype, self.regions = shape, regions[0][1].dtype, regions
        self._join = join
        self._whole: Any = None

    def resolve(self) -> Any:
        if self._whole is None:
            self._whole = self._join(False)
        return self._whole

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._join(True)


class Incomplete(Scattered):
    """One with regions that have not been downloaded. `regions` has only the others.

    Whatever needs its elements must `ask_for` them, and is of no use if that has found any lacking.
    """

    def ask_for(self, targets: list[Region]) -> None:
        raise NotImplementedError


def is_dense(tensor: Any) -> bool:
    """Whether it is nothing but elements in memory."""
    torch = sys.modules["torch"]
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
    )


def is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def may_have_replicas(tensor: Any, world_size: int) -> bool:
    """Whether other publishing ranks may have the same regions of a DTensor as this one.

    Its placements speak only of its own mesh. Ranks outside that may have a copy, as those of
    tensor parallelism do of a layer that only FSDP has cut.
    """
    mesh = tensor.device_mesh
    return mesh.size() != world_size or any(
        placement.is_replicate() and mesh.size(axis) > 1
        for axis, placement in enumerate(tensor.placements)
    )


def _cuts_in_order(tensor: Any) -> dict[int, list[tuple[int, Any]]]:
    """For each sharded axis of a DTensor, the axes of the mesh that cut it, with their placements.

    The mesh's axes cut from left to right, except that FSDP cuts what tensor parallelism has left.
    It says so with a strided placement, whose split factor is the number of shards that it found.
    Taken as a real stride, that gives other rows whenever the sizes do not divide evenly.
    """
    mesh, plain = tensor.device_mesh, sys.modules["torch.distributed.tensor"].Shard
    cuts: dict[int, list[tuple[int, Any]]] = {}
    for mesh_axis, placement in reversed(list(enumerate(tensor.placements))):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "_split_tensor"):
            raise ValueError(
                f"it is a DTensor with the placement {placement}, so no rank has its values; "
                "redistribute it first"
            )
        axis = placement.dim % tensor.ndim
        order = cuts.setdefault(axis, [])
        sizes = [mesh.size(each) for each, _ in order]
        shards_after = [math.prod(sizes[:count]) for count in range(len(order) + 1)]
        if (found := getattr(placement, "split_factor", 1)) in shards_after:
            order.insert(shards_after.index(found), (mesh_axis, plain(axis)))
        else:  # a real stride, as in a layer that packs several matrices
            order.insert(0, (mesh_axis, placement))
    return cuts


def regions_of(source: Any) -> Iterator[Region]:
    yield from source.regions if isinstance(source, Scattered) else [((0,) * source.ndim, source)]


def local_regions(tensor: Any) -> list[Region]:
    """Views of this rank's memory: all of it, unless it is a DTensor. It talks to no other rank."""
    if not is_dtensor(tensor):
        return [((0,) * tensor.ndim, tensor)]
    mesh, local = tensor.device_mesh, tensor.detach().to_local()
    if (coordinate := mesh.get_coordinate()) is None or not local.numel():
        return []
    indices: dict[int, Any] = {}
    for axis, cuts in _cuts_in_order(tensor).items():
        # The placements cut a list of indices just as they have cut the tensor.
        held = sys.modules["torch"].arange(tensor.shape[axis], device="cpu")
        held = held.reshape([-1 if each == axis else 1 for each in range(tensor.ndim)])
        for mesh_axis, placement in cuts:
            shares, _ = placement._split_tensor(held, mesh.size(mesh_axis), with_padding=False)
            held = shares[coordinate[mesh_axis]]
        indices[axis] = held.reshape(-1)
    if any(len(held) != local.shape[axis] for axis, held in indices.items()):
        raise ValueError("it is a DTensor whose shard is not of the size that its placements say")
    runs = [
        list(_runs(indices[axis].numpy())) if axis in indices else [(0, slice(None))]
        for axis in range(tensor.ndim)
    ]
    return [
        (tuple(start for start, _ in box), local[tuple(part for _, part in box)])
        for box in itertools.product(*runs)
    ]


def _runs(indices: Any) -> Iterator[tuple[int, slice]]:
    """Each stretch of consecutive indices, as its first index and its place in the list."""
    breaks = ((indices[1:] != indices[:-1] + 1).nonzero()[0] + 1).tolist()
    for start, end in itertools.pairwise([0, *breaks, len(indices)]):
        yield int(indices[start]), slice(start, end)


def slabs(region: Region, most_elements: int = 2**21) -> Iterator[Region]:
    """A region in boxes of about equal size. By default, converting one takes little memory."""
    corner, elements = region
    if (count := math.prod(elements.shape)) <= most_elements:
        yield from [region] if count else []
        return
    axis = next(axis for axis, size in enumerate(elements.shape) if size > 1)
    length = elements.shape[axis]
    rows = math.ceil(length / math.ceil(length / max(1, most_elements * length // count)))
    for start in range(0, length, rows):
        moved = (*corner[:axis], corner[axis] + start, *corner[axis + 1 :])
        part = elements[(slice(None),) * axis + (slice(start, start + rows),)]
        yield from slabs((moved, part), most_elements)


def meets(region: Region, corner: Corner, shape: Corner) -> bool:
    """Whether a region has elements in the box of that corner and shape."""
    return all(
        max(start, other_start) < min(start + size, other_start + other_size)
        for start, size, other_start, other_size in zip(
            region[0], region[1].shape, corner, shape, strict=True
        )
    )


def common_part(first: Region, second: Region) -> tuple[Any, Any] | None:
    """Views of the elements that both regions have, or None if there are none."""
    (corner, elements), (other_corner, others) = first, second
    if corner == other_corner and elements.shape == others.shape:
        return elements, others
    here, there = [], []
    for start, size, other_start, other_size in zip(
        corner, elements.shape, other_corner, others.shape, strict=True
    ):
        low, high = max(start, other_start), min(start + size, other_start + other_size)
        if low >= high:
            return None
        here.append(slice(low - start, high - start))
        there.append(slice(low - other_start, high - other_start))
    return elements[tuple(here)], others[tuple(there)]
