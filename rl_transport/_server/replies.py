"""What scripts answer. Lua returns a list that starts with a status, and a class names the rest."""

import typing
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

R = TypeVar("R", bound="Reply")

_CONVERSIONS: dict[Any, Callable[[Any], Any]] = {
    int: int,
    int | None: int,
    bool: lambda part: bool(int(part)),
}


class _Order(NamedTuple):
    """The fields that come with one status."""

    names: list[str]
    conversions: list[tuple[str, Callable[[Any], Any]]]
    rest: str
    """The field that gathers all further parts, if there is one."""


class Reply:
    """A subclass annotates its fields, and says in which order they follow each status:

        class Found(Reply, ok="count *ids", gone="number"):
            count: int
            ids: list[bytes]
            number: int

    "*" gathers the rest, and the status `any` stands for all that are not named. A reply has only
    the fields of its status, and those that the script leaves out at the end are None.
    """

    status: bytes
    details: Any
    """For a script that runs once: what is too large to be kept for a repeat of the call."""
    _orders: ClassVar[dict[bytes, _Order]] = {b"any": _Order(["status"], [], "")}

    def __init_subclass__(cls, **orders: str) -> None:
        types = typing.get_type_hints(cls)
        inherited = [getattr(base, "_orders", {}) for base in reversed(cls.__bases__)]
        cls._orders = {status: order for each in inherited for status, order in each.items()}
        for status, listed in orders.items():
            names = listed.split()
            rest = names.pop()[1:] if names[-1].startswith("*") else ""
            conversions = [(n, _CONVERSIONS[types[n]]) for n in names if types[n] in _CONVERSIONS]
            cls._orders[status.encode()] = _Order(["status", *names], conversions, rest)

    @classmethod
    def read(cls: type[R], parts: Sequence[Any]) -> R:
        names, conversions, rest = cls._orders.get(parts[0]) or cls._orders[b"any"]
        reply = cls()
        fields = reply.__dict__
        if len(parts) < len(names):
            fields.update(dict.fromkeys(names))
        fields.update(zip(names, parts))  # noqa: B905 (the lengths may differ)
        for name, convert in conversions:
            if fields[name] is not None:
                fields[name] = convert(fields[name])
        if rest:
            fields[rest] = parts[len(names) :]
        return reply

    def as_list(self) -> list[Any]:
        """What `read` would make it from."""
        return list(vars(self).values())
