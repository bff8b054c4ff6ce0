"""Lua scripts: one file each, joined on first use with the helpers that they need."""

import functools
import hashlib
import re
from importlib import resources
from typing import Any


def lua(package: str | None, name: str) -> str:
    """The text of `lua/<name>.lua` in a package."""
    return (resources.files(str(package)) / "lua" / f"{name}.lua").read_text(encoding="utf-8")


_STRING_OR_COMMENT = re.compile(r"'[^'\n]*'|--.*")
_STATEMENT_START = re.compile(r"\n(?=\S)(?!end\b)")
_DEFINED = re.compile(r"(?:local )?function ([\w.]+)|(?:local )?([\w., ]+)")
_NAME = re.compile(r"(?<![\w.])\w+(?:\.\w+)?")


def _needed(helpers: str, main: str) -> list[str]:
    """The top-level statements that `main` depends on.

    Redis runs all of a script at each call, and defining unused helpers would double its cost.
    """
    statements = _STATEMENT_START.split(re.sub(r"(?m)^--.*", "", helpers))
    definers: dict[str, list[int]] = {}
    for index, statement in enumerate(statements):
        if found := _DEFINED.match(statement):
            for name in (found[1] or found[2]).split(","):
                definers.setdefault(name.strip(), []).append(index)
    kept: set[int] = set()
    unread = [main]
    while unread:
        for name in _NAME.findall(_STRING_OR_COMMENT.sub(" ", unread.pop())):
            for index in definers.pop(name, []) + definers.pop(name.partition(".")[0], []):
                kept.add(index)
                unread.append(statements[index])
    return [statements[index] for index in sorted(kept)]


class Script:
    """A body that sees its arguments as locals, with the names that are declared here alone.

    In `arguments`, "#name" is a number, nil if None was passed. Arguments after the named ones
    start at ARGV[REST]. The body is run by the Lua expression `entry`, which sees it as `main`.
    """

    CONTEXT = 5  # leading arguments that every call has; the first helper reads them
    stores = False
    """Whether its effect must last, and so be as safe as the caller has asked."""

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
        lines = ("local function main()", *declarations, self._body, "end", f"return {self._entry}")
        main = "\n".join(lines)
        return "\n".join((rest, *_needed("\n".join(self._helpers), main), main)).encode()

    @functools.cached_property
    def sha(self) -> bytes:
        return hashlib.sha1(self.source, usedforsecurity=False).hexdigest().encode()

    def ordered(self, named: dict[str, Any]) -> list[Any]:
        values = [named[name] for name in self._names]
        return [
            b"" if value is None else int(value) if isinstance(value, bool) else value
            for value in values
        ]
