"""Checks of the arguments that many calls share."""

import math
import numbers
import operator
import re
from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from typing import Any

# Scripts count in doubles, which hold every whole number of 15 digits exactly.
MAX_INTEGER = 10**15 - 1
MAX_BATCH = 100_000

_SIZE = re.compile(r"\s*(\d{1,15}(?:\.\d{1,15})?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


class _Stored:
    """The default of a stored setting, which means: take the value that the object has."""

    def __repr__(self) -> str:
        return "<stored setting>"


STORED: Any = _Stored()
"""Default of a stored setting: take the value that the object already has."""


def integer(name: str, value: Any, low: int = 0, high: int = MAX_INTEGER) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
        value = operator.index(value)
    if not low <= value <= high:
        raise ValueError(f"{name} must be between {low} and {high}, not {value}")
    return value  # type: ignore[no-any-return]


def integers(name: str, values: Iterable[Any]) -> list[int]:
    """At most MAX_BATCH non-negative integers."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list or range of integers, not {type(values).__name__}")
    checked = [integer(name, value) for value in islice(values, MAX_BATCH + 1)]
    if len(checked) > MAX_BATCH:
        raise ValueError(f"one call takes at most {MAX_BATCH:,} {name}")
    return checked


def version_label(value: Any, name: str = "version") -> int | None:
    return None if value is None else integer(name, value, -MAX_INTEGER)


def real(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float:
    if type(value) is not float:
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not low <= value <= high:
        bounds = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise ValueError(f"{name} must be {bounds}, not {value}")
    return float(value)


def seconds(name: str, value: Any, low: float = 0.0) -> float:
    return real(f"{name}, in seconds,", value, low)


def byte_size(name: str, value: Any) -> int:
    """A number of bytes, given as such or as text such as "4GB" or "512MiB"."""
    if isinstance(value, str):
        match = _SIZE.fullmatch(value)
        if match is None:
            raise ValueError(f'{name} must be bytes or text like "4GB" or "512MiB", not {value!r}')
        amount, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        value = round(float(amount) * (1024 if binary else 1000) ** power)
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return integer(name, value, 1)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}")
    return value


def texts(name: str, values: Any) -> list[str]:
    """One or more different names."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of str, not {type(values).__name__}")
    checked = [text(f"each of {name}", value) for value in values]
    if not checked or len(set(checked)) < len(checked):
        raise ValueError(f"{name} must hold at least one name and none twice, not {checked!r}")
    return checked


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):  # "false" from a configuration file would be true
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if text(name, value) not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return str(value)


def several(name: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, not {type(values).__name__}")
    listed = list(islice(values, MAX_BATCH + 1))
    if len(listed) > MAX_BATCH:
        raise ValueError(f"one call takes at most {MAX_BATCH:,} {name}")
    return listed
