"""Filling an object that has `state_dict` and `load_state_dict`, such as an optimizer."""

import copy
import functools
import sys
from collections.abc import Mapping
from typing import Any

from rl_transport._base.interrupts import ignoring
from rl_transport._objects.weights.fill.casts import check_cast, check_small_floats
from rl_transport._objects.weights.fill.leaves import owned, regions_of
from rl_transport._objects.weights.fill.misfits import Misfit, wrong_kind
from rl_transport._objects.weights.fill.names import unpaired
from rl_transport._objects.weights.fill.plan import Load, Plan, Step
from rl_transport._values.containers import is_tensor, tensor_dict_in


def is_stateful(value: Any) -> bool:
    kind = type(value)
    has_methods = hasattr(kind, "load_state_dict") and hasattr(kind, "state_dict")
    return has_methods and tensor_dict_in(value) is None


def plan_stateful(plan: Plan, path: str, target: Any, source: Any) -> None:
    state = owned(source.state_dict() if is_stateful(source) else source)
    if isinstance(present := target.state_dict(), Mapping):
        if not isinstance(state, Mapping):
            raise wrong_kind(path, "takes a state dict", state)
        # Many such objects load whatever they are given, and would keep part of their old state.
        if missing := unpaired(present, state):
            plan.unmatched.check(path, missing, unpaired(state, present))
            state = {**present, **state}
        _check_dtypes(path, present, state)
    if isinstance(target, getattr(sys.modules.get("torch.optim"), "Optimizer", ())):
        _check_optimizer(path, target, state)
    plan.leaves += 1
    load = functools.partial(target.load_state_dict, state)
    plan.loads.append(Load(path, load, functools.partial(_back_up, target)))


def _check_dtypes(path: str, ours: Any, theirs: Any) -> None:
    """Such an object may hand its state on to a module, which would cast anything."""
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        for name in ours.keys() & theirs.keys():
            _check_dtypes(f"{path}[{name!r}]", ours[name], theirs[name])
    elif hasattr(ours, "dtype") and hasattr(theirs, "dtype"):
        check_small_floats(path, ours.dtype, theirs.dtype)


def _check_optimizer(path: str, optimizer: Any, state: Any) -> None:
    """An optimizer counts the parameters, but takes moments of any shape and casts them."""
    ours = [each for group in optimizer.param_groups for each in group["params"]]
    theirs = [each for group in state["param_groups"] for each in group["params"]]
    flat = (sum(parameter.numel() for parameter in ours),)  # as L-BFGS keeps its state
    for parameter, key in zip(ours, theirs, strict=False):
        where, entries = f"{path}['state'][{key!r}]", state["state"].get(key, {})
        moments = {name: each for name, each in entries.items() if is_tensor(each) and each.ndim}
        shapes = [tuple(moment.shape) for moment in moments.values()]
        if shapes and not any(shape == flat or _spans(shape, parameter.shape) for shape in shapes):
            raise Misfit(
                f"{where} is for a parameter of the shape {tuple(parameter.shape)}; the weights "
                f"there have {shapes[0]}"
            )
        for name, moment in moments.items():
            if parameter.is_floating_point():
                check_cast(f"{where}[{name!r}]", parameter.dtype, moment.dtype, regions_of(moment))


def _spans(shape: tuple[int, ...], whole: Any) -> bool:
    """Whether it is that shape, perhaps reduced over some axes, as Adafactor's moments are."""
    sizes = iter(whole)
    return all(size == 1 or size in sizes for size in shape)


def _back_up(target: Any) -> Step:
    state, attributes = copy.deepcopy(target.state_dict()), dict(getattr(target, "__dict__", {}))

    def restore() -> None:
        getattr(target, "__dict__", {}).update(attributes)
        with ignoring(Exception):  # the code that has failed may fail again
            target.load_state_dict(copy.deepcopy(state))

    return restore
