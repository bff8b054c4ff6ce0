"""Lua scripts: one file each, joined on first use with the modules that it requires.

The script "queue.put" is the file lua/put.lua in the queue's folder, and the module "queue.stream"
is lua/lib/stream.lua there. A module fills in the table that it gets as its argument.
"""

import hashlib
import re
from collections.abc import Sequence
from importlib import resources
from types import SimpleNamespace
from typing import Any

from rl_transport._base.interrupts import ignoring

_REQUIRE = re.compile(r"require\('([\w.]+)'\)")
_SHARED = {
    "run": "_run",
    "payload": "_payload",
    "delivery": "_delivery",
    "observe": "_tools/observe",
}


class Reply(SimpleNamespace):
    """What a script has answered. It has the fields that the script declares for its status."""

    status: bytes


class ReplyFields:
    """Names the parts of a reply that follow its status, as in "ok: #count *ids | gone: #number".

    "#" makes a part an integer, and "*" gathers the rest. The status "any" stands for all others.
    """

    def __init__(self, declaration: str) -> None:
        self._names: dict[bytes, tuple[list[str], list[str], str]] = {}
        for alternative in filter(None, declaration.split("|")):
            statuses, _, listed = alternative.partition(":")
            fields = listed.split()
            rest = fields.pop()[1:] if fields and fields[-1].startswith("*") else ""
            names = ["status", *(field.lstrip("#") for field in fields)]
            numbers = [field[1:] for field in fields if field.startswith("#")]
            self._names.update((s.encode(), (names, numbers, rest)) for s in statuses.split())
        self._otherwise = self._names.get(b"any", (["status"], [], ""))

    def read(self, parts: Sequence[Any]) -> Reply:
        """Fields that the reply leaves out at its end are None."""
        names, numbers, rest = self._names.get(parts[0], self._otherwise)
        reply = Reply()
        fields = reply.__dict__
        if len(parts) < len(names):
            fields.update(dict.fromkeys(names))
        fields.update(zip(names, parts))  # noqa: B905 (the lengths may differ)
        for name in numbers:
            if fields[name] is not None:
                fields[name] = int(fields[name])
        if rest:
            fields[rest] = parts[len(names) :]
        return reply


def _word(value: Any) -> bytes:
    if value is None:
        return b""
    return b"%d" % value if isinstance(value, int) else str(value).encode()


def folder_of(package: str) -> str:
    """Where the `lua` folder lies for the first part of a script's or a module's name."""
    return _SHARED.get(package, f"_objects/{package}")


def _text_of(name: str, folder: str = "lua") -> str | None:
    package, _, stem = name.partition(".")
    path = resources.files("rl_transport").joinpath(f"{folder_of(package)}/{folder}/{stem}.lua")
    with ignoring(FileNotFoundError):  # `is_file` would swallow a signal handler's ValueError.
        return path.read_text(encoding="utf-8")
    return None


class Script:
    """In `arguments`, "#name" is a number, or nil if None was passed. The script finds them in its
    table `args`, and any further ones from ARGV[REST] on.

    `entry` is the Lua expression that runs the script, which it sees as the function `main`. For a
    script that objects share, `kind` says whose modules `require('kind.items')` and so on mean.
    """

    CONTEXT = 5  # leading arguments that every call has; see Member.call
    stores = False
    """Whether its effect must last, and so be as safe as the caller has asked."""

    def __init__(self, name: str, arguments: str, replies: str, entry: str, kind: str = "") -> None:
        self.name = name
        self.replies = ReplyFields(replies)
        self._declared = arguments.split()
        self._entry = entry
        self._kind = kind
        self._names = [name.lstrip("#") for name in self._declared]
        # Not cached_property, whose lock a forked child can inherit locked before Python 3.12.
        self._source = self._sha = b""

    @property
    def source(self) -> bytes:
        self._source = self._source or self.join_files()
        return self._source

    @property
    def sha(self) -> bytes:
        if not self._sha:
            self._sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest().encode()
        return self._sha

    def _main(self) -> str:
        main = f"local function main()\n{_text_of(self.name)}end\nreturn {self._entry}"
        return main.replace("require('kind.", f"require('{self._kind}.")

    def modules(self) -> dict[str, str]:
        """The text of each module that the script requires, directly or not."""
        found: dict[str, str] = {}
        unread = [self._main()]
        while unread:
            for name in set(_REQUIRE.findall(unread.pop())) - found.keys():
                # A shared module may name a part that this kind of object neither has nor needs.
                if not name.startswith(".") and (text := _text_of(name, "lua/lib")) is not None:
                    found[name] = text.replace("require('kind.", f"require('{self._kind}.")
                    unread.append(found[name])
        return dict(sorted(found.items()))

    def join_files(self) -> bytes:
        fields = [
            f"{name[1:]} = tonumber(ARGV[{at}])" if name[0] == "#" else f"{name} = ARGV[{at}]"
            for at, name in enumerate(self._declared, self.CONTEXT + 1)
        ]
        modules = [
            f"['{name}'] = lazy(function(...)\n{text}end)," for name, text in self.modules().items()
        ]
        lines = (
            f"local REST, args = {self.CONTEXT + len(fields) + 1}, {{{', '.join(fields)}}}",
            *self._short_path(),
            _text_of("run.prelude"),
            "local modules",
            "local function require(name) return modules[name] end",
            "modules = {",
            *modules,
            "}",
            self._main(),
        )
        return "\n".join(map(str, lines)).encode()

    def _short_path(self) -> tuple[str, ...]:
        """A script may have a file NAME_short.lua, which runs first. See short_write.lua."""
        if (text := _text_of(f"{self.name}_short")) is None:
            return ()
        (shared,) = (_text_of(name, "lua/lib") for name in _REQUIRE.findall(text))
        return (
            f"local function fill(...)\n{shared}end",
            "local function require() local M = {} fill(M) return M end",
            f"local reply = (function()\n{text}end)()",
            "if reply then return reply end",
        )

    def ordered(self, named: dict[str, Any]) -> list[bytes]:
        return [
            value if type(value) is bytes else _word(value)
            for value in map(named.__getitem__, self._names)
        ]
