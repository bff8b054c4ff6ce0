"""Finds a priority function by name: in the host's registry, or else among its built-in ones."""

import functools
import random
from collections.abc import Mapping
from typing import Any

from rl_transport.compat._host import host_module
from rl_transport.compat.trinity._stores import Group, Priority


def _linear_decay(group: Group, decay: float) -> tuple[float, bool]:
    info = group[0].info
    return info["model_version"] - decay * info["use_count"], True


def _limited_decay(
    group: Group, decay: float, use_count_limit: int = 3, sigma: float = 0.0
) -> tuple[float, bool]:
    priority = _linear_decay(group, decay)[0] + random.gauss(0.0, sigma)
    return priority, use_count_limit <= 0 or group[0].info["use_count"] < use_count_limit


_BUILT_IN: dict[str, Any] = {
    "linear_decay": _linear_decay,
    "decay_limit_randomization": _limited_decay,
}


def priority_function(name: str, arguments: Mapping[str, Any], default_decay: float) -> Priority:
    found = _registered(name)
    if isinstance(found, type):  # as in 0.6
        function = found(**{**found.default_config(), **arguments})  # type: ignore[attr-defined]
        return lambda group: function(item=group)
    if found is not None:  # as in 0.2
        return lambda group: (found(item=group, **arguments), True)
    if name not in _BUILT_IN:
        raise ValueError(f"no priority function is called {name!r}")
    return functools.partial(_BUILT_IN[name], **{"decay": default_decay, **arguments})


def _registered(name: str) -> Any:
    for module in ("trinity.buffer.storage", "trinity.buffer.queue"):
        if (registry := getattr(host_module(module), "PRIORITY_FUNC", None)) is not None:
            return registry.get(name)
    return None
