"""Regions of arrays and tensors: those of a DTensor in this process, and cutting them up."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from rl_transport._codec.outline import Deferred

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


def is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def has_replicas(tensor: Any) -> bool:
    """Whether other ranks of a DTensor have the same regions as this one."""
    mesh = tensor.device_mesh
    return any(
        placement.is_replicate() and mesh.size(axis) > 1
        for axis, placement in enumerate(tensor.placements)
    )


def local_regions(tensor: Any) -> list[Region]:
    """Views of this rank's memory. It talks to no other rank."""
    mesh, local = tensor.device_mesh, tensor.detach().to_local()
    if (coordinate := mesh.get_coordinate()) is None or not local.numel():
        return []
    torch = sys.modules["torch"]
    indices: dict[int, Any] = {}
    for mesh_axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "_split_tensor"):
            raise ValueError(
                f"it is a DTensor with the placement {placement}, so no rank has its values; "
                "redistribute it first"
            )
        # The placement cuts a list of indices just as it has cut the tensor.
        axis = placement.dim % tensor.ndim
        held = indices.get(axis, torch.arange(tensor.shape[axis], device="cpu"))
        held = held.reshape([-1 if each == axis else 1 for each in range(tensor.ndim)])
        shares, _ = placement._split_tensor(held, mesh.size(mesh_axis), with_padding=False)
        indices[axis] = shares[coordinate[mesh_axis]].reshape(-1)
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
