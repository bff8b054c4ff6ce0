"""Gymnasium's spaces, specs and generators as registered types, which travel without pickle."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from rl_transport._base.errors import CodecError
from rl_transport._values.codec import encode, register_type, registry

# The arguments that build each kind of space again.
_ARGUMENTS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "Box": lambda s: {
        "low": s.low,
        "high": s.high,
        "shape": s.shape,
        "dtype": s.dtype.name,
    },
    "Discrete": lambda s: (
        {"n": int(s.n), "start": int(s.start)}
        | ({} if s.dtype.name == "int64" else {"dtype": s.dtype.name})
    ),
    "MultiDiscrete": lambda s: {"nvec": s.nvec, "start": s.start, "dtype": s.dtype.name},
    "MultiBinary": lambda s: {"n": s.n},
    "Text": lambda s: {
        "max_length": s.max_length,
        "min_length": s.min_length,
        "charset": "".join(s.character_list),
    },
    "Dict": lambda s: {"spaces": list(s.spaces.items())},
    "Tuple": lambda s: {"spaces": s.spaces},
    "OneOf": lambda s: {"spaces": s.spaces},
    "Sequence": lambda s: {"space": s.feature_space, "stack": s.stack},
    "Graph": lambda s: {"node_space": s.node_space, "edge_space": s.edge_space},
}


# What those arguments do not restore. For one, the limits of an integer Box do not show that they
# were infinite. A space that `make_env` has seeded must also sample alike in the trainer.
_ATTRIBUTES = ("bounded_below", "bounded_above", "sort_keys", "_np_random")


def _describe(arguments: Callable[[Any], dict[str, Any]], space: Any) -> dict[str, Any]:
    found = {name: portable(vars(space)[name]) for name in _ATTRIBUTES if name in vars(space)}
    kept = {name: each for name, each in found.items() if not isinstance(each, np.random.Generator)}
    return arguments(space) | {"attributes": kept}


def _build(cls: type, arguments: dict[str, Any]) -> Any:
    attributes = arguments.pop("attributes", {})
    if bounded := arguments.pop("bounded", None):  # as a Box in an older archive has them
        attributes = dict(zip(_ATTRIBUTES, bounded, strict=False))
    space = cls(**arguments)
    vars(space).update({name: attributes[name] for name in _ATTRIBUTES if name in attributes})
    return space


@dataclasses.dataclass
class _Generator:
    """A NumPy generator in the form in which it travels."""

    state: Any


@dataclasses.dataclass
class _Spec:
    """A Gymnasium `EnvSpec` in the form in which it travels."""

    fields: dict[str, Any]


def portable(value: Any) -> Any:
    """A stand-in that arrives as a copy of a generator or an `EnvSpec`. Other values are returned.

    Registering those two types would change how they travel in all the rest of the user's program.
    """
    if type(value) is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
        return _Generator(value.bit_generator.state)
    if type(value) is getattr(sys.modules.get("gymnasium.envs.registration"), "EnvSpec", None):
        return _Spec(_spec_fields(value))
    return value


def _build_generator(state: Any) -> np.random.Generator:
    bits = np.random.PCG64()
    bits.state = state
    return np.random.Generator(bits)


def _spec_fields(spec: Any) -> dict[str, Any]:
    """Code cannot travel, so this uses the forms that Gymnasium has for doing without it."""
    fields = {each.name: getattr(spec, each.name) for each in dataclasses.fields(spec) if each.init}
    for name in ("entry_point", "vector_entry_point"):
        if callable(maker := fields[name]):
            is_named = hasattr(maker, "__qualname__")
            fields[name] = f"{maker.__module__}:{maker.__qualname__}" if is_named else None
    fields["additional_wrappers"] = [
        (each.name, each.entry_point, each.kwargs if _travels(each.kwargs) else None)
        for each in spec.additional_wrappers
    ]
    return fields


def _travels(value: Any) -> bool:
    try:
        encode(value)
    except CodecError:
        return False
    return True


def _build_spec(fields: dict[str, Any]) -> Any:
    registration = sys.modules["gymnasium.envs.registration"]
    wrappers = tuple(registration.WrapperSpec(*each) for each in fields.pop("additional_wrappers"))
    return registration.EnvSpec(**fields, additional_wrappers=wrappers)


def register_spaces() -> None:
    """Does nothing in a process that has not imported Gymnasium."""
    spaces = sys.modules.get("gymnasium.spaces")
    if spaces is None or spaces.GraphInstance in registry.by_type:
        return
    for name, arguments in _ARGUMENTS.items():
        if (cls := getattr(spaces, name)) not in registry.by_type:
            describe = functools.partial(_describe, arguments)
            register_type(cls, f"gymnasium.{name}", describe, functools.partial(_build, cls))
    register_type(_Generator, "gymnasium.np_random", lambda each: each.state, _build_generator)
    register_type(_Spec, "gymnasium.EnvSpec", lambda each: each.fields, _build_spec)
    # Gymnasium 1.1's own vector environments leave this in the metadata of an environment's class.
    if mode := getattr(sys.modules["gymnasium"].vector, "AutoresetMode", None):
        register_type(mode, "gymnasium.AutoresetMode", lambda member: member.value, mode)
    register_type(spaces.GraphInstance, "gymnasium.GraphInstance")
