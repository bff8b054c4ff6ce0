"""Filling one array or tensor."""

import copy
import functools
import sys
from typing import Any

import numpy as np

from rl_transport._objects.weights.fill.casts import as_array, as_tensor, check_cast
from rl_transport._objects.weights.fill.misfits import Misfit, wrong_kind
from rl_transport._objects.weights.fill.plan import Change, Load, Plan, Write
from rl_transport._objects.weights.shards import (
    Incomplete,
    Region,
    Scattered,
    common_part,
    is_dense,
    is_dtensor,
    local_regions,
    regions_of,
    slabs,
)
from rl_transport._values.containers import is_jax_array, is_tensor
from rl_transport._values.paths import subscript


def owned(source: Any) -> Any:
    """A copy for the target to keep, since the weights may be views of shared memory."""
    return copy.deepcopy(source)


def as_elements(path: str, source: Any) -> Any:
    """The weights for an array or a dense tensor."""
    if is_tensor(source):
        if source.is_meta or source.is_quantized or source.is_nested:
            raise Misfit(f"{path} is dense, but the weights there are meta, quantized or nested")
        return source if source.layout is sys.modules["torch"].strided else source.to_dense()
    if isinstance(source, np.ndarray | Scattered):
        return source
    if is_jax_array(source) or isinstance(source, np.generic | int | float | complex):
        return np.asarray(source)
    raise wrong_kind(path, "is an array or a tensor", source)


def _checked(path: str, target: Any, source: Any) -> Any:
    source = as_elements(path, source)
    if source.shape != target.shape:
        raise Misfit(
            f"{path} has the shape {tuple(target.shape)}; the weights there have "
            f"{tuple(source.shape)}"
        )
    check_cast(path, target.dtype, source)
    return source


def plan_array(plan: Plan, path: str, target: Any, source: Any) -> None:
    source = _checked(path, target, source)
    if not target.flags.writeable:
        raise Misfit(f"{path} is read-only")
    if source.dtype == object:
        source = owned(source)
    plan.writes.append(Write(path, target, source))
    plan.changes.append((path, functools.partial(copy_into, target, source)))


def check_tensor(path: str, target: Any) -> None:
    """Refuse a tensor that would not keep what is written to it."""
    if target.is_meta:
        raise Misfit(f"{path} is on the meta device, where it has no memory; call to_empty first")
    if not (target.is_leaf or (target._base is not None and target._base.is_leaf)):
        raise Misfit(f"{path} is computed from other tensors; pass those, or their module")
    if is_dense(target) and 0 in (strides := target.stride()):
        sizes = [size for size, stride in zip(target.shape, strides, strict=True) if not stride]
        if max(sizes) > 1 and target.numel():
            raise Misfit(f"{path} is an expanded tensor, whose elements share their memory")


def plan_tensor(plan: Plan, path: str, target: Any, source: Any) -> None:
    if sys.modules["torch"].nn.parameter.is_lazy(target):
        raise Misfit(f"{path} is lazy and has no shape yet; pass its module, or run that once")
    check_tensor(path, target)
    if is_dense(target) or is_dtensor(target):
        source = _checked(path, target, source)
        plan.writes.append(Write(path, target, source))
        plan.changes.append((path, functools.partial(copy_into, target, source)))
    else:
        _plan_special_tensor(plan, path, target, source)


def _plan_special_tensor(plan: Plan, path: str, target: Any, source: Any) -> None:
    """A sparse, quantized or nested tensor, or one of a subclass. Only trying shows if it fits."""
    torch = sys.modules["torch"]
    if target.is_nested:
        if not (is_tensor(source) and source.is_nested):
            raise wrong_kind(path, "is a nested tensor", source)
        if len(rows := target.detach().unbind()) != source.size(0):
            raise Misfit(f"{path} has {len(rows)} rows; the weights there have {source.size(0)}")
        for index, (row, theirs) in enumerate(zip(rows, source.unbind(), strict=True)):
            plan_tensor(plan, subscript(path, index), row, theirs)
        return
    if target.is_quantized:
        if not is_tensor(source) or (source.dtype, source.shape) != (target.dtype, target.shape):
            raise Misfit(f"{path} is quantized, and the weights there differ in dtype or shape")
    elif type(source) is not type(target) or source.layout is not target.layout:
        source = as_tensor(owned(_checked(path, target, source)))
        if target.layout is not torch.strided:
            source = source.to_sparse(layout=target.layout)
    elif source.shape != target.shape or source.dtype != target.dtype:
        _checked(path, target, source)

    def write(elements: Any) -> None:
        with writing_to([target]):
            target.copy_(elements)

    def back_up() -> Change:
        return functools.partial(write, target.detach().clone())

    plan.writes.append(Write(path, target, source))
    plan.loads.append(Load(path, functools.partial(write, source), back_up))


def writing_to(tensors: list[Any]) -> Any:
    """The mode in which torch lets all these tensors be changed."""
    torch = sys.modules["torch"]
    return torch.inference_mode() if any(map(torch.is_inference, tensors)) else torch.no_grad()


def copy_into(target: Any, source: Any) -> None:
    if isinstance(target, np.ndarray):
        if type(source) is np.ndarray:
            np.copyto(target, source, "unsafe")
        else:
            copy_regions(local_regions(target), source)
    elif is_tensor(source) and is_dense(target) and not target.is_inference():
        target.detach().copy_(source.detach())
    else:
        with writing_to([target]):
            copy_regions(local_regions(target.detach()), source)


def copy_regions(targets: list[Region], source: Any) -> None:
    if isinstance(source, Incomplete):
        source.ask_for(targets)
    for target in targets:
        to_array = isinstance(target[1], np.ndarray)
        for region in regions_of(source):
            is_converted = to_array != isinstance(region[1], np.ndarray)
            for part in slabs(region) if is_converted else [region]:
                if (views := common_part(target, part)) is None:
                    continue
                if to_array:
                    np.copyto(views[0], as_array(views[1]), "unsafe")
                else:
                    views[0].copy_(as_tensor(views[1]))


def new_jax_array(path: str, target: Any, source: Any) -> Any:
    """The weights with the dtype and on the devices of `target`, which cannot be changed."""
    jax = sys.modules["jax"]
    is_alike = is_jax_array(source) and (source.dtype, source.shape) == (target.dtype, target.shape)
    is_numeric = isinstance(target.dtype, np.dtype)
    # NumPy can hold neither random keys nor a weak type, which gives way to other dtypes.
    if is_alike and (source.weak_type or not is_numeric):
        new = owned(source)
    elif is_numeric:
        source, new = _checked(path, target, source), np.empty(target.shape, target.dtype)
        copy_into(new, source)
    else:
        raise Misfit(f"{path} holds random keys, and the weights there do not hold the same kind")
    return jax.device_put(new, target.sharding if target.committed else None)
