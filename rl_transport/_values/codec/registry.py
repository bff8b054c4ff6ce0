"""Users' own types, known to writer and reader by a name."""

import dataclasses
from collections.abc import Callable
from typing import Any

from rl_transport._base.arguments import text
from rl_transport._values.codec.classes import other_fields
from rl_transport._values.codec.composites import Composite

by_type: dict[type, Composite] = {}
by_name: dict[str, Composite] = {}
_class_named: dict[str, type] = {}


def register_type(
    cls: type,
    name: str,
    encode: Callable[[Any], Any] | None = None,
    decode: Callable[[Any], Any] | None = None,
) -> None:
    """Let instances of exactly `cls` travel without pickle. Call it in writer and reader.

    `encode` turns an instance into anything that can already travel, and `decode` turns that back.
    Dataclasses and named tuples need neither, and need registering only if writer and reader do
    not have them in the same module.
    """
    if not isinstance(cls, type):
        raise TypeError(f"cls must be a class, not {type(cls).__name__}")
    taken = _class_named.get(text("name", name))
    # A class that is defined again, as in a notebook, may keep its name.
    home = cls.__module__, cls.__qualname__
    if taken is not None and (taken.__module__, taken.__qualname__) != home:
        raise ValueError(f"the name {name!r} already stands for {taken.__qualname__}")
    if encode is None and decode is None:
        encode, decode = _by_fields(cls)
    if not callable(encode) or not callable(decode):
        raise TypeError("give both encode and decode as functions, or neither")
    _class_named[name] = cls
    by_type[cls] = by_name[name] = Composite(name, encode, decode)


def _by_fields(cls: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    is_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    if not is_tuple and not dataclasses.is_dataclass(cls):
        raise TypeError(
            f"{cls.__qualname__} is no dataclass or named tuple, so it needs encode and decode"
        )
    names = list(cls._fields) if is_tuple else [field.name for field in dataclasses.fields(cls)]

    def encode(instance: Any) -> dict[str, Any]:
        return {name: getattr(instance, name) for name in names}

    def decode(fields: dict[str, Any]) -> Any:
        if set(fields) != set(names):
            raise other_fields(fields, names)
        if is_tuple:
            return cls(**fields)
        instance = object.__new__(cls)  # __post_init__ has already run, in the writer
        for name, value in fields.items():
            object.__setattr__(instance, name, value)
        return instance

    return encode, decode
