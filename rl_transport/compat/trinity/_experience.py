"""Lets the host's Experience travel without pickle."""

import functools
import numbers
import operator
import sys
from typing import Any

import rl_transport as rt
from rl_transport.compat._host import host_module, restored

MODULE = "trinity.common.experience"


def register_experience_types() -> None:
    if (module := host_module(MODULE)) is not None:
        _register(module)


@functools.cache
def _register(module: Any) -> None:
    restore = functools.partial(restored, module.Experience)
    rt.register_type(module.Experience, "trinity.Experience", vars, restore)
    rt.register_type(module.EID, "trinity.EID")
    if kind := getattr(module, "ExperienceType", None):
        rt.register_type(kind, "trinity.ExperienceType", operator.attrgetter("value"), kind)
    if field := getattr(module, "CustomField", None):
        torch = sys.modules["torch"]  # the host has loaded it. An empty tensor carries the dtype
        rt.register_type(
            field,
            "trinity.CustomField",
            lambda f: (f.source_field, f.destination_field, torch.empty(0, dtype=f.data_type)),
            lambda state: field(state[0], state[1], state[2].dtype),
        )


def model_version(experience: Any) -> int | None:
    version = (getattr(experience, "info", None) or {}).get("model_version")
    return int(version) if isinstance(version, numbers.Real) else None  # type: ignore[call-overload]


def is_stale(experience: Any, min_version: int | None) -> bool:
    version = model_version(experience)
    return min_version is not None and version is not None and version < min_version
