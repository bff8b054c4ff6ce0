"""Lua scripts: one file each, joined on first use with the helpers that they need."""

import functools
import hashlib
from importlib import resources
from typing import Any


def lua(package: str | None, name: str) -> str:
    """The text of `lua/<name>.lua` in a package."""
    return (resources.files(str(package)) / "lua" / f"{name}.lua").read_text(encoding="utf-8")


class Script:
    """A body that sees its arguments as locals, with the names that are declared here alone.

    In `arguments`, "#name" is a number, nil if None was passed. Arguments after the named ones
    start at ARGV[REST]. The body is run by the Lua expression `entry`, which sees it as `main`.
    """

    CONTEXT = 5  # leading arguments that every call has; the first helper reads them
    stores = False
    """Whether it adds data, which must then be as safe as the caller has asked."""

    def __init__(self, helpers: tuple[str, ...], body: str, arguments: str, entry: str) -> None:
        self._helpers = helpers
        self._body = body
        self._declared = arguments.split()
        self._entry = entry
        self._names = [name.lstrip("#") for name in self._declared]

    @functools.cached_property
    def source(self) -> bytes:
        declarations = [
            f"local {name[1:]} = tonumber(ARGV[{at}])"
            if name.startswith("#")
            else f"local {name} = ARGV[{at}]"
            for at, name in enumerate(self._declared, self.CONTEXT + 1)
        ]
        rest = f"local REST = {self.CONTEXT + len(declarations) + 1}"
        main = ("local function main()", *declarations, self._body, "end")
        return "\n".join((rest, *self._helpers, *main, f"return {self._entry}")).encode()

    @functools.cached_property
    def sha(self) -> bytes:
        return hashlib.sha1(self.source, usedforsecurity=False).hexdigest().encode()

    def ordered(self, named: dict[str, Any]) -> list[Any]:
        values = [named[name] for name in self._names]
        return [
            b"" if value is None else int(value) if isinstance(value, bool) else value
            for value in values
        ]
