"""Filling an object that has `state_dict` and `load_state_dict`, such as an optimizer."""

import copy
import functools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rl_transport._base.interrupts import ignoring
from rl_transport._objects.weights.fill.casts import check_cast, check_small_floats, check_unscaled
from rl_transport._objects.weights.fill.leaves import owned
from rl_transport._objects.weights.fill.misfits import Misfit, wrong_kind
from rl_transport._objects.weights.fill.names import pair_names, unpaired
from rl_transport._objects.weights.fill.plan import Change, Load, Plan
from rl_transport._values.containers import is_tensor, tensor_dict_in
from rl_transport._values.paths import shown_path, subscript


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
        has_more = _match_names_inside(plan, path, present, state)
        may_skip = bool(has_more or plan.unmatched.surplus or unpaired(state, present))
        _check_dtypes(path, present, state, may_skip)
    if isinstance(target, getattr(sys.modules.get("torch.optim"), "Optimizer", ())):
        _check_optimizer(path, target, state)
    plan.leaves += 1
    load = functools.partial(target.load_state_dict, state)
    plan.loads.append(Load(path, load, functools.partial(_back_up, target)))


def _shared_parts(path: str, ours: Any, theirs: Any) -> list[tuple[str, Any, Any]]:
    """The path and both sides of each entry that two states have in common."""
    names: Iterable[Any] = ()
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        names = ours.keys() & theirs.keys()
    elif isinstance(ours, list | tuple) and isinstance(theirs, list | tuple) and _has_arrays(ours):
        names = range(min(len(ours), len(theirs)))
    return [(subscript(path, name), ours[name], theirs[name]) for name in names]


def _has_arrays(state: Any) -> bool:
    if isinstance(state, Mapping | list | tuple):
        return any(map(_has_arrays, state.values() if isinstance(state, Mapping) else state))
    return hasattr(state, "dtype") and not isinstance(state, np.generic)


def _match_names_inside(plan: Plan, path: str, present: Any, state: Any) -> bool:
    """The object may hand a part of its state to a module that skips the names it does not know.

    Names in `state` that differ only by wrappers become the target's. Returns whether it has more.
    """
    # An optimizer's state gains and loses keys in use, and so does plain data, such as counts.
    if isinstance(state, dict) and "param_groups" in state:
        return False
    has_more = False
    for where, ours, theirs in _shared_parts(path, present, state):
        if isinstance(ours, dict) and isinstance(theirs, dict) and _has_arrays(ours):
            pairs = pair_names(ours, theirs)
            missing, surplus = unpaired(ours, pairs), unpaired(theirs, pairs.values())
            # With `strict`, the object itself decides whether one side may be a part of the other.
            if not plan.unmatched.strict or not pairs or (missing and surplus):
                plan.unmatched.check(where, missing, surplus)
            theirs.update({name: theirs.pop(old) for name, old in pairs.items() if name != old})
            has_more |= bool(surplus)
        has_more |= _match_names_inside(plan, where, ours, theirs)
    return has_more


def _check_dtypes(path: str, ours: Any, theirs: Any, may_skip: bool) -> None:
    """Such an object may hand its state on to a module, which would cast anything."""
    if isinstance(ours, Mapping | list | tuple):
        for part in _shared_parts(path, ours, theirs):
            _check_dtypes(*part, may_skip)
    elif hasattr(ours, "dtype") and hasattr(theirs, "dtype"):
        check_small_floats(path, ours.dtype, theirs.dtype)
        if may_skip:
            check_unscaled(path, ours.dtype, theirs.dtype)


def _check_optimizer(path: str, optimizer: Any, state: Any) -> None:
    """An optimizer counts the parameters, but takes moments of any shape and casts them."""
    ours = [each for group in optimizer.param_groups for each in group["params"]]
    theirs = [each for group in state["param_groups"] for each in group["params"]]
    flat = (sum(parameter.numel() for parameter in ours),)  # as L-BFGS keeps its state
    for parameter, key in zip(ours, theirs, strict=False):
        where, entries = shown_path(("state", key), path), state["state"].get(key, {})
        moments = {name: each for name, each in entries.items() if is_tensor(each) and each.ndim}
        shapes = [tuple(moment.shape) for moment in moments.values()]
        if shapes and not any(shape == flat or _spans(shape, parameter.shape) for shape in shapes):
            raise Misfit(
                f"{where} is for a parameter of the shape {tuple(parameter.shape)}; the weights "
                f"there have {shapes[0]}"
            )
        if parameter.is_floating_point():
            for name, moment in moments.items():
                check_cast(subscript(where, name), parameter.dtype, moment)


def _spans(shape: tuple[int, ...], whole: Any) -> bool:
    """Whether it is that shape, perhaps reduced over some axes, as Adafactor's moments are."""
    sizes = iter(whole)
    return all(size == 1 or size in sizes for size in shape)


def _back_up(target: Any) -> Change:
    state, attributes = copy.deepcopy(target.state_dict()), dict(getattr(target, "__dict__", {}))

    def restore() -> None:
        getattr(target, "__dict__", {}).update(attributes)
        with ignoring(Exception):  # the code that has failed may fail again
            target.load_state_dict(copy.deepcopy(state))

    return restore
