"""Taking apart the containers that values are made of, and making others of the same type."""

import copy
import dataclasses
import sys
import types
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from rl_transport._base.interrupts import unless_interrupt

Path: TypeAlias = tuple[Any, ...]


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_jax_array(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def is_non_tensor(value: Any) -> bool:
    """Whether it is tensordict's wrapper around other data, such as text."""
    return bool(getattr(type(value), "_is_non_tensor", False))


def tensor_dict_in(value: Any) -> Any:
    """The value if it is a TensorDict, the one inside it if it is a tensorclass, or else None."""
    if is_non_tensor(value):
        return None
    if getattr(type(value), "_is_tensorclass", False):
        return value.__getstate__()["tensordict"]
    base = getattr(sys.modules.get("tensordict"), "TensorDictBase", ())
    return value if isinstance(value, base) else None


def is_uneven(value: Any) -> bool:
    """Whether it is a lazy stack whose members differ in keys or shapes, as unlike agents do.

    Its own entries would leave out what only some members have, so its members are its children.
    """
    lazy = getattr(sys.modules.get("tensordict"), "LazyStackedTensorDict", ())
    if not isinstance(value, lazy) or is_non_tensor(value):
        return False
    first, *others = map(_outline, value.tensordicts or [None])
    return any(other != first for other in others) or any(map(is_uneven, value.tensordicts))


def _outline(value: Any) -> Any:
    if (entries := tensor_dict_in(value)) is None:
        return getattr(value, "shape", None)
    children = dict(enumerate(entries.tensordicts)) if hasattr(entries, "tensordicts") else entries
    return {name: _outline(child) for name, child in children.items()}


def is_written_in_python(cls: Any) -> bool:
    """Whether the attributes of its instances are all the state that they have."""
    return not any(
        isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        for base in cls.__mro__[:-1]
    )


def slots_of(cls: type) -> dict[str, Any]:
    return {
        name: slot
        for base in reversed(cls.__mro__)
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType)
    }


def attributes_of(instance: Any) -> dict[str, Any]:
    in_slots = [name for name in slots_of(type(instance)) if hasattr(instance, name)]
    return {name: getattr(instance, name) for name in in_slots} | getattr(instance, "__dict__", {})


def fields_of(value: Any) -> dict[Any, Any] | None:
    """The named children of a container, or None for a leaf. A list is a leaf."""
    if isinstance(value, dict):
        return value
    if isinstance(value, tuple):
        return dict(enumerate(value))
    if is_non_tensor(value):
        return None
    if (entries := tensor_dict_in(value)) is not None:
        return dict(enumerate(entries.tensordicts) if is_uneven(entries) else entries.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # What `__post_init__` or a cached property has added belongs to this instance too.
        added = {name: each for name, each in attributes_of(value).items() if name[:2] != "__"}
        return declared_fields(value) | added
    return dict(value) if isinstance(value, Mapping) else None


def declared_fields(instance: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(instance)]
    return {name: getattr(instance, name) for name in names if hasattr(instance, name)}


def rebuild(like: Any, fields: dict[Any, Any], batch_size: Sequence[int] | None = None) -> Any:
    """A container of the same type with other children.

    `batch_size` is for a TensorDict whose children have been stacked along a new first axis.
    """
    if type(like) is dict:
        return fields
    if isinstance(like, tuple):
        if hasattr(like, "n_sequence_fields"):  # a named tuple that is written in C
            return type(like)(tuple(fields.values()))
        return getattr(like, "_make", tuple)(fields.values())
    if (entries := tensor_dict_in(like)) is not None:
        rebuilt = _tensor_dict(entries, fields, batch_size)
        return rebuilt if entries is like else type(like).from_tensordict(rebuilt)
    if isinstance(like, defaultdict):
        return defaultdict(like.default_factory, fields)
    if dataclasses.is_dataclass(like) and not isinstance(like, dict):
        rebuilt = copy.copy(like)
        for name, value in fields.items():
            object.__setattr__(rebuilt, name, value)
        return rebuilt
    try:
        return type(like)(fields)
    except unless_interrupt(TypeError):  # a mapping whose constructor takes something else
        return fields


def _tensor_dict(like: Any, fields: dict[Any, Any], batch_size: Sequence[int] | None) -> Any:
    if is_uneven(like):
        members, axis = list(fields.values()), like.stack_dim
        if batch_size is not None:
            axis = min(axis + 1, members[0].batch_dims)
        return type(like)(*members, stack_dim=axis)
    size = like.batch_size if batch_size is None else batch_size
    # The names of the axes still hold if no axis was lost. New axes come in front.
    new_axes = len(size) - like.batch_dims
    names = [None] * new_axes + like.names if new_axes >= 0 and any(like.names) else None
    return sys.modules["tensordict"].TensorDict(fields, size, device=like.device, names=names)
