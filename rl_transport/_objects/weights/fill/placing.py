"""Where weights are best decoded before they are copied into a target."""

from typing import Any

import numpy as np

from rl_transport._objects.weights.fill.modules import is_module, runs_code_to_load
from rl_transport._values.codec import gpu
from rl_transport._values.containers import fields_of, is_jax_array, is_tensor

_COPIED = (np.ndarray, np.generic, bool, int, float, str, bytes)


def device_for(target: Any, asked: Any) -> Any:
    """The device on which to decode weights for `target`, if the caller has asked for `asked`.

    Filling copies each tensor to wherever its own part of the target is. Moving it first, to the
    writer's GPU or to any other device, would only add a detour and a second copy of the model.
    """
    if asked is not None:
        return gpu.UNMOVED if _takes_only_copies(target, set()) else asked
    answers: list[Any] = []

    def device() -> Any:  # Looking through the target takes time, and most weights need no answer.
        answers[:] = answers or [gpu.UNMOVED if _takes_only_copies(target, set()) else None]
        return answers[0]

    return device


def _takes_only_copies(target: Any, seen: set[int]) -> bool:
    """False if a part may keep the tensors that it is given, which must then be placed."""
    if isinstance(target, _COPIED) or is_tensor(target) or is_jax_array(target):
        return True
    if is_module(target):
        return not runs_code_to_load(target)
    if id(target) in seen:
        return True
    fields = dict(enumerate(target)) if isinstance(target, list) else fields_of(target)
    seen = seen | {id(target)}
    return fields is not None and all(_takes_only_copies(each, seen) for each in fields.values())
