"""What a vector environment can ask about an environment's attributes, and how a server answers."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rl_transport._objects.envs.spaces import portable

CALL, GET, SET, HAS, IS_WRAPPED = "call", "get", "set", "has", "is_wrapped"
VALUE, METHOD, LAYER, MISSING = range(4)
"""What an answer holds. A method, or a layer of a wrapped environment, stays where it is."""

_LAYER_NAMES = ("env", "unwrapped")


def look_up(env: Any, name: str) -> Any:
    return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)


def class_name(cls: type) -> str:
    """A script is `__main__` in the trainer, and `__mp_main__` in a process that it spawns."""
    return f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__qualname__}"


def answer(
    env: Any,
    question: str,
    path: Sequence[str],
    name: str,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
) -> tuple[int, Any]:
    """`path` leads from the outermost wrapper to the layer that is meant."""
    if name.startswith("__") or not set(path).issubset(_LAYER_NAMES):
        return MISSING, f"{name!r} is out of reach from another process"
    layer = functools.reduce(look_up, path, env)
    if question == IS_WRAPPED:
        return VALUE, name in map(class_name, _wrapper_classes(layer))
    if question == SET:
        setattr(layer, name, *arguments)
        return VALUE, None
    try:
        found = look_up(layer, name)
    except AttributeError as error:
        return (VALUE, False) if question == HAS else (MISSING, str(error))
    if question == HAS:
        return VALUE, True
    if name in _LAYER_NAMES and hasattr(found, "step"):
        return LAYER, None
    if not callable(found):
        return VALUE, portable(found)
    return (VALUE, portable(found(*arguments, **keywords))) if question == CALL else (METHOD, None)


def _wrapper_classes(env: Any) -> Iterator[type]:
    while env is not env.unwrapped and hasattr(env, "env"):
        yield from type(env).__mro__
        env = env.env
