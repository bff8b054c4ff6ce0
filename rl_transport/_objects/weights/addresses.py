"""Recognizing a target by its memory, since the container around that may be new at each read."""

import enum
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from rl_transport._objects.weights.fill.leaves import is_dense
from rl_transport._objects.weights.fill.modules import is_module
from rl_transport._objects.weights.shards import is_dtensor
from rl_transport._values.containers import fields_of, is_jax_array, is_tensor, is_written_in_python


def addresses_in(target: Any, outer: tuple[int, ...] = ()) -> Iterator[int]:
    """Where the target's arrays and tensors lie, and other objects that are filled in place.

    `outer` has the ids of the containers around it, since a target may contain itself.
    """
    if target is None or is_jax_array(target) or id(target) in outer:
        return
    if isinstance(target, np.ndarray):
        yield target.ctypes.data
    elif is_tensor(target):
        local = target.detach().to_local() if is_dtensor(target) else target
        yield (is_dense(local) and local.data_ptr()) or id(target)
    elif is_module(target):
        yield id(target)  # which stays the same if the module moves to another device
        for parameter in target.parameters():
            yield from addresses_in(parameter)
    elif (children := _children_of(target)) is not None:
        for child in children:
            yield from addresses_in(child, (*outer, id(target)))
    elif _is_mutable_object(target):
        yield id(target)


def _is_mutable_object(target: Any) -> bool:
    """Constants, such as a dtype or the member of an enum, may be in several targets at once."""
    has_state = hasattr(target, "__dict__") and not isinstance(target, enum.Enum)
    return has_state and is_written_in_python(type(target))


def _children_of(target: Any) -> Any:
    if isinstance(target, list):
        return target
    if "tensordicts" in getattr(target, "__dict__", ()):
        return target.tensordicts  # the entries of a lazy stack would be copies
    fields = vars(target) if isinstance(target, SimpleNamespace) else fields_of(target)
    return None if fields is None else fields.values()
