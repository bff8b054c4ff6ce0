"""Going through a target and the weights side by side, to check them and plan the changes."""

import dataclasses
import enum
import functools
import numbers
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np

from rl_transport._base.interrupts import unless_interrupt
from rl_transport._objects.weights.fill import leaves
from rl_transport._objects.weights.fill.casts import check_unscaled
from rl_transport._objects.weights.fill.misfits import Misfit, Unfillable, blame, wrong_kind
from rl_transport._objects.weights.fill.modules import is_module, plan_module
from rl_transport._objects.weights.fill.names import dotted, pair_names, unpaired
from rl_transport._objects.weights.fill.overlaps import check_overlaps
from rl_transport._objects.weights.fill.plan import Change, Plan
from rl_transport._objects.weights.fill.stateful import is_stateful, plan_stateful
from rl_transport._objects.weights.shards import Incomplete, local_regions
from rl_transport._values.containers import (
    attributes_of,
    declared_fields,
    is_jax_array,
    is_non_tensor,
    is_tensor,
    is_written_in_python,
    rebuild,
    tensor_dict_in,
)
from rl_transport._values.paths import subscript

_NUMBERS = (numbers.Number, np.number, np.bool_)
_CONSTANTS = (enum.Enum, type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


def may_take_a_part(strict: bool) -> bool:
    """Whether a target could do without some of the weights. Only a DTensor can, if `strict`."""
    return not strict or "torch.distributed.tensor" in sys.modules


def fill(
    target: Any, source: Any, strict: bool, check_downloaded: Change, when_filled: Change
) -> Any:
    """Returns the target or, if JAX arrays make that immutable, a new tree like it.

    `check_downloaded` is called before any change, once each `Incomplete` has been asked for all
    that the target needs of it. `when_filled` is called if the target has taken the weights, even
    if an interrupt is raised.
    """
    if _is_value(target):
        raise Unfillable(f"into is a {type(target).__name__}, which cannot be filled in place")
    walk = _Walk(plan := Plan(strict))
    filled = walk.visit("into", target, source)
    if filled is not target and not walk.jax_arrays:
        raise Unfillable(
            f"{walk.last_replaced} cannot be changed in place, and neither can the "
            f"{type(target).__name__} that holds it; use a list or a dict"
        )
    if not (strict or plan.leaves):
        raise Misfit("into has no name in common with the weights")
    if plan.unmatched.surplus or plan.may_skip_weights:
        for write in plan.writes:
            check_unscaled(write.path, write.target.dtype, write.source.dtype)
    for write in plan.writes:
        if isinstance(write.source, Incomplete):
            try:
                write.source.ask_for(local_regions(write.target))
            except unless_interrupt(Exception) as error:
                blame(write.path, error)
    check_downloaded()
    check_overlaps(plan.writes)
    plan.changes.append(("into", when_filled))
    plan.carry_out()
    return filled


def _is_value(target: Any) -> bool:
    """Whether it is immutable and holds nothing that could be filled, so that it is replaced."""
    if isinstance(target, np.ndarray) or is_tensor(target):
        return False
    if target is None or isinstance(target, (*_NUMBERS, str, bytes, np.generic, *_CONSTANTS)):
        return True
    if isinstance(target, getattr(sys.modules.get("torch"), "dtype", ())):
        return True
    kind = type(target)
    if isinstance(target, tuple | Mapping) or dataclasses.is_dataclass(kind):
        return False
    # By Python's convention, only immutable objects are hashed by their value.
    hashing: object = kind.__hash__
    return hashing not in (None, object.__hash__) and not hasattr(target, "__dict__")


class _Walk:
    """Each method returns what is to stand in the target's place: itself if it is changed there."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._seen: dict[tuple[int, int], tuple[Any, Any, Any]] = {}
        self._assigned: dict[tuple[int, Any], tuple[str, Any]] = {}
        self.jax_arrays = 0
        self.last_replaced = ""

    def visit(self, path: str, target: Any, source: Any) -> Any:
        try:
            if isinstance(target, np.ndarray):
                leaves.plan_array(self._plan, path, target, source)
            elif is_tensor(target):
                leaves.plan_tensor(self._plan, path, target, source)
            elif is_jax_array(target):
                self.jax_arrays += 1
                target = leaves.new_jax_array(path, target, source)
            elif _is_value(target):
                target = self._value(path, target, source)
            else:
                return self._once(path, target, source)
        except unless_interrupt(Exception) as error:
            blame(path, error)
        self._plan.leaves += 1
        return target

    def _once(self, path: str, target: Any, source: Any) -> Any:
        """An object may be reached by several paths, or contain itself."""
        if (key := (id(target), id(source))) not in self._seen:
            # Keeping both objects here keeps their ids from being reused.
            self._seen[key] = target, source, target
            self._seen[key] = target, source, self._container(path, target, source)
        return self._seen[key][2]

    def _container(self, path: str, target: Any, source: Any) -> Any:
        if is_module(target) and tensor_dict_in(target) is None:
            plan_module(self._plan, path, target, source)
        elif is_non_tensor(target):
            self._non_tensor(path, target, source)
        elif (entries := tensor_dict_in(target)) is not None:
            self._tensor_dict(path, entries, source)
        elif isinstance(target, Mapping):
            return self._mapping(path, target, source)
        elif isinstance(target, list | tuple):
            return self._sequence(path, target, source)
        elif isinstance(target, set | deque | bytearray):
            self._collection(path, target, source)
        elif is_stateful(target) and not _has_same_fields(target, source):
            plan_stateful(self._plan, path, target, source)
        elif is_written_in_python(type(target)) or isinstance(target, types.SimpleNamespace):
            return self._object(path, target, source)
        else:
            raise Unfillable(
                f"{path} is a {type(target).__name__}, which cannot be filled in place; put None "
                "there to have it replaced"
            )
        return target

    def _value(self, path: str, target: Any, source: Any) -> Any:
        if isinstance(target, _NUMBERS) and not isinstance(target, enum.Enum):
            fits = isinstance(source, _NUMBERS) or getattr(source, "shape", None) == ()
        else:
            fits = isinstance(source, type(target)) or isinstance(target, type(source))
        if not (fits or target is None or source is None):
            raise wrong_kind(path, f"is a {type(target).__name__}", source)
        if _are_equal(target, source):
            return target
        self.last_replaced = path
        return leaves.owned(source)

    def _children(
        self,
        path: str,
        target: Any,
        ours: Mapping[Any, Any],
        theirs: Mapping[Any, Any],
        path_of: Callable[[str, Any], str] = subscript,
    ) -> dict[Any, Any]:
        """Returns those that must be replaced, each with its replacement."""
        pairs = pair_names(ours, theirs)
        if not len(ours) == len(pairs) == len(theirs):
            self._plan.unmatched.check(
                path, unpaired(ours, pairs), unpaired(theirs, pairs.values())
            )
        replaced = {}
        for name, their_name in pairs.items():
            child = ours[name]
            new = self.visit(path_of(path, name), child, theirs[their_name])
            if new is not child:
                replaced[name] = new
            if _is_value(child):
                earlier, value = self._assigned.setdefault((id(target), name), (path, new))
                if value is not new and not _are_equal(value, new):
                    raise Misfit(f"{path} is also {earlier}, but the weights for {name!r} differ")
        return replaced

    def _assign(
        self, path: str, assign: Callable[..., object], target: Any, replaced: dict[Any, Any]
    ) -> None:
        for name, value in replaced.items():
            self._plan.changes.append((path, functools.partial(assign, target, name, value)))

    def _mapping(self, path: str, target: Any, source: Any) -> Any:
        if tensor_dict_in(source) is not None or is_module(source):
            source = source.state_dict() if is_module(source) else tensor_dict_in(source)
            is_nested = any(
                isinstance(child, Mapping) or is_module(child) for child in target.values()
            )
            source = dict(source.items()) if is_nested else dotted(path, source, target)
        if not isinstance(source, Mapping):
            raise wrong_kind(path, "has keys", source)
        replaced = self._children(path, target, target, source)
        if replaced and not isinstance(target, MutableMapping):
            return rebuild(target, {**target, **replaced})
        self._assign(path, operator.setitem, target, replaced)
        return target

    def _sequence(self, path: str, target: Any, source: Any) -> Any:
        if not isinstance(source, list | tuple) or len(source) != len(target):
            raise Misfit(f"{path} has {len(target)} elements, and the weights there do not")
        names = [getattr(each, "_fields", None) for each in (target, source)]
        if None not in names and names[0] != names[1]:
            raise Misfit(f"{path} has the fields {names[0]}; the weights there have {names[1]}")
        ours = dict(enumerate(target))
        replaced = self._children(path, target, ours, dict(enumerate(source)))
        if replaced and isinstance(target, tuple):
            return rebuild(target, ours | replaced)
        self._assign(path, operator.setitem, target, replaced)
        return target

    def _collection(self, path: str, target: Any, source: Any) -> None:
        """Its elements have no places of their own, so all of them are exchanged."""
        kinds: Any = bytes | bytearray if isinstance(target, bytearray) else set | deque | list
        if not isinstance(source, kinds):
            raise wrong_kind(path, f"is a {type(target).__name__}", source)
        if len(source) > (getattr(target, "maxlen", None) or len(source)):
            raise Misfit(f"{path} holds {target.maxlen} elements; the weights there have more")
        elements = (set if isinstance(target, set) else list)(leaves.owned(source))

        def exchange() -> None:
            target.clear()
            (target.update if isinstance(target, set) else target.extend)(elements)

        self._plan.leaves += 1
        self._plan.changes.append((path, exchange))

    def _object(self, path: str, target: Any, source: Any) -> Any:
        attributes: Any = declared_fields if dataclasses.is_dataclass(target) else attributes_of
        if isinstance(target, types.SimpleNamespace):
            attributes = vars
        ours = dict(attributes(target))
        if type(source) is type(target):
            theirs = dict(attributes(source))
            # A dataclass may have more than its fields, such as what `__post_init__` derives.
            held, sent = attributes_of(target), attributes_of(source)
            for name in held:
                if name in sent and not name.startswith("__"):
                    ours[name], theirs[name] = held[name], sent[name]
        elif isinstance(source, Mapping):
            theirs = dict(source)
        else:
            raise wrong_kind(path, f"is a {type(target).__name__}", source)
        jax_arrays = self.jax_arrays
        replaced = self._children(path, target, ours, theirs, "{}.{}".format)
        is_frozen = getattr(getattr(target, "__dataclass_params__", None), "frozen", False)
        if is_frozen and self.jax_arrays > jax_arrays:  # JAX's own code counts on it not changing
            return rebuild(target, replaced)
        self._assign(path, object.__setattr__, target, replaced)
        return target

    def _tensor_dict(self, path: str, target: Any, source: Any) -> None:
        tensordict = sys.modules["tensordict"]
        if isinstance(target, tensordict.LazyStackedTensorDict):
            # Its entries are made anew whenever they are asked for, so its members are filled.
            members, axis = target.tensordicts, target.stack_dim
            if tensor_dict_in(source) is None:
                source = tensordict.TensorDict(leaves.owned(source), target.batch_size)
            self._sequence(path, members, source.unbind(axis))
            return
        if not isinstance(target, tensordict.TensorDict | tensordict.nn.TensorDictParams):
            raise Unfillable(f"{path} is a {type(target).__name__}, which hands out only copies")
        stacks = [
            ".".join(key) if isinstance(key, tuple) else key
            for key, entry in target.items(include_nested=True)
            if isinstance(entry, tensordict.LazyStackedTensorDict)
        ]
        ours = dotted(path, target, stacks)
        self._children(path, target, ours, dotted(path, source, ours))

    def _non_tensor(self, path: str, target: Any, source: Any) -> None:
        if hasattr(target, "tensordicts"):
            stacked = source.tolist() if is_non_tensor(source) else source
            self._sequence(path, target.tensordicts, stacked)
            return
        source = source.data if is_non_tensor(source) else source
        if (new := self.visit(path, target.data, source)) is not target.data:
            self._assign(path, _set_wrapped, target, {"data": new})


def _set_wrapped(wrapper: Any, name: str, value: Any) -> None:
    wrapper._non_tensordict[name] = value  # which also works in a locked TensorDict


def _has_same_fields(target: Any, source: Any) -> bool:
    return dataclasses.is_dataclass(target) and type(source) is type(target)


def _are_equal(first: Any, second: Any) -> bool:
    """For values. Zeros of different signs differ, and NaN equals itself."""
    if type(first) is not type(second) or not _is_value(first):
        return False
    return repr(first) == repr(second) if isinstance(first, float) else bool(first == second)
