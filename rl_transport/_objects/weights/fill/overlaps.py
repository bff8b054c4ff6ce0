"""Parts of a target that share memory, as tied weights do, must be given the same values."""

import itertools
import sys
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from rl_transport._base.interrupts import unless_interrupt
from rl_transport._objects.weights.fill.leaves import copy_regions
from rl_transport._objects.weights.fill.misfits import Misfit, blame
from rl_transport._objects.weights.fill.plan import Write
from rl_transport._objects.weights.shards import Region, is_dense, is_dtensor, local_regions, slabs
from rl_transport._values.containers import is_tensor


class _Extent(NamedTuple):
    """The memory of one region of the target. Addresses and strides are in bytes."""

    low: int
    high: int
    address: int
    strides: tuple[int, ...]
    region: Region
    write: Write


def _own_their_memory(writes: list[Write]) -> bool:
    """A quick proof, for most targets, that no part overlaps itself or another."""
    targets = [write.target for write in writes]
    if all(type(each) is np.ndarray for each in targets):
        are_plain = all(each.flags.owndata and each.flags.forc for each in targets)
        return are_plain and len(set(map(id, targets))) == len(targets)
    if not all(is_tensor(each) and is_dense(each) and each.is_contiguous() for each in targets):
        return False
    spans = sorted((each.data_ptr(), each.nbytes) for each in targets)
    return all(start + size <= end for (start, size), (end, _) in itertools.pairwise(spans))


def check_overlaps(writes: list[Write]) -> None:
    if _own_their_memory(writes):
        return
    by_device: dict[Any, list[_Extent]] = defaultdict(list)
    for write in writes:
        target = write.target
        if not is_tensor(target) or is_dense(target) or is_dtensor(target):
            try:
                regions = local_regions(target)
            except unless_interrupt(Exception) as error:
                blame(write.path, error)
            for region in regions:
                if region[1].nbytes:
                    is_on_host = not is_tensor(region[1]) or region[1].is_cpu
                    by_device[is_on_host or region[1].device].append(_extent(region, write))
    for extents in by_device.values():
        group: list[_Extent] = []
        end = 0
        for extent in sorted(extents, key=lambda extent: extent.low):
            if extent.low >= end:
                _check_group(group)
                group = []
            group.append(extent)
            end = max(end, extent.high)
        _check_group(group)


def _extent(region: Region, write: Write) -> _Extent:
    elements = region[1]
    if isinstance(elements, np.ndarray):
        address, strides = elements.__array_interface__["data"][0], elements.strides
        is_contiguous = elements.flags.c_contiguous
    else:
        address, is_contiguous = elements.data_ptr(), elements.is_contiguous()
        strides = tuple([stride * elements.itemsize for stride in elements.stride()])
    if is_contiguous:
        return _Extent(address, address + elements.nbytes, address, strides, region, write)
    reaches = [stride * (size - 1) for stride, size in zip(strides, elements.shape, strict=True)]
    low = address + sum(reach for reach in reaches if reach < 0)
    high = address + sum(reach for reach in reaches if reach > 0) + elements.itemsize
    return _Extent(low, high, address, strides, region, write)


def _may_overlap_itself(extent: _Extent) -> bool:
    elements = extent.region[1]
    if isinstance(elements, np.ndarray) and elements.flags.forc:
        return False
    covered = elements.itemsize
    for stride, size in sorted(zip(map(abs, extent.strides), elements.shape, strict=True)):
        if size > 1 and stride < covered:
            return True
        covered += stride * (size - 1)
    return False


def _check_group(group: list[_Extent]) -> None:
    """The extents are sorted, and each starts before those in front of it have ended."""
    are_repeats = all(_is_repeat(group[0], other) for other in group[1:])
    if not group or (are_repeats and not _may_overlap_itself(group[0])):
        return
    # Views can interleave in any way. So the fill is rehearsed in other memory, to see whether
    # one write spoils another.
    low = group[0].low
    memory = np.empty(max(extent.high for extent in group) - low, np.uint8)
    rehearsed = []
    for extent in group:
        wanted = _bytes_to_write(extent.region, extent.write)
        view = np.ndarray(
            wanted.shape, np.uint8, memory, extent.address - low, (*extent.strides, 1)
        )
        view[...] = wanted
        rehearsed.append((extent.write.path, view, wanted))
    for path, view, wanted in rehearsed:
        if not np.array_equal(view, wanted):
            others = [
                other
                for other, its, _ in rehearsed
                if its is not view and np.may_share_memory(its, view)
            ]
            raise Misfit(
                f"{path} shares its memory with {others[-1] if others else 'itself'}, as tied "
                "weights do, but the weights for them differ"
            )


def _is_repeat(first: _Extent, other: _Extent) -> bool:
    """Whether the second writes the very same thing to the same place."""
    if _view_of(first) != _view_of(other):
        return False
    return first.write.source is other.write.source or all(
        np.array_equal(*(_bytes_to_write(slab, each.write) for each in (first, other)))
        for slab in slabs(first.region)
    )


def _view_of(extent: _Extent) -> tuple[Any, ...]:
    corner, elements = extent.region
    return extent.address, extent.strides, corner, tuple(elements.shape), str(elements.dtype)


def _bytes_to_write(region: Region, write: Write) -> Any:
    """The region's new content, with one more axis for the bytes of each element."""
    corner, elements = region
    if is_tensor(elements):
        torch = sys.modules["torch"]
        tensor = torch.empty(elements.shape, dtype=elements.dtype, device="cpu")
        copy_regions([(corner, tensor)], write.source)
        flat = tensor.reshape(-1).view(torch.uint8).numpy()
    else:
        array = np.zeros(elements.shape, elements.dtype)
        copy_regions([(corner, array)], write.source)
        flat = np.frombuffer(array.tobytes(), np.uint8)
    return flat.reshape(*elements.shape, elements.itemsize)
