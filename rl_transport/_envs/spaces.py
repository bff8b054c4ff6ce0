"""Gymnasium's spaces as registered types, so that they travel without pickle."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from rl_transport._codec import register_type, registry

# The arguments that build each kind of space again.
_ARGUMENTS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "Box": lambda s: {
        "low": s.low,
        "high": s.high,
        "shape": s.shape,
        "dtype": s.dtype.name,
        "bounded": (s.bounded_below, s.bounded_above),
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


def _build(cls: type, arguments: dict[str, Any]) -> Any:
    bounded = arguments.pop("bounded", None)
    space = cls(**arguments)
    if bounded is not None:  # the limits of an integer Box do not show that they were infinite
        space.bounded_below, space.bounded_above = bounded
    return space


def register_spaces() -> None:
    """Does nothing in a process that has not imported Gymnasium."""
    spaces = sys.modules.get("gymnasium.spaces")
    if spaces is None or spaces.GraphInstance in registry.by_type:
        return
    for name, arguments in _ARGUMENTS.items():
        if (cls := getattr(spaces, name)) not in registry.by_type:
            register_type(cls, f"gymnasium.{name}", arguments, functools.partial(_build, cls))
    # Gymnasium 1.1's own vector environments leave this in the metadata of an environment's class.
    if mode := getattr(sys.modules["gymnasium"].vector, "AutoresetMode", None):
        register_type(mode, "gymnasium.AutoresetMode", lambda member: member.value, mode)
    register_type(spaces.GraphInstance, "gymnasium.GraphInstance")
