"""Reaching into a host, which need not be installed."""

import importlib
import sys
from types import ModuleType
from typing import Any


def host_module(name: str) -> ModuleType | None:
    """The module, or None if it does not exist. One that exists and fails to import raises."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise


def patch(module_name: str, **replacements: Any) -> bool:
    """Replace attributes of a host's module. Returns False if there is no such module.

    Loaded modules of the same package that took an original with `from ... import` follow.
    """
    module = host_module(module_name)
    if module is None:
        return False
    package = module_name.partition(".")[0]
    loaded = [each for name, each in list(sys.modules.items()) if name.partition(".")[0] == package]
    for name, replacement in replacements.items():
        original = getattr(module, name, None)
        setattr(module, name, replacement)
        for other in loaded:
            if original is not None and getattr(other, "__dict__", {}).get(name) is original:
                setattr(other, name, replacement)
    return True


def restored(kind: type, fields: dict[str, Any]) -> Any:
    """An instance made without its constructor, which would redo the writer's work."""
    made: Any = object.__new__(kind)
    vars(made).update(fields)
    return made
