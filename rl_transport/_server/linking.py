"""Linking a script with just those parts of its modules that it can reach.

Redis runs all of a script's text at every call, and even defining a function costs time. The linker
relies on the source's layout: a top-level statement starts in the first column.
"""

import functools
import graphlib
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from rl_transport._server.flattening import defined_by, flattened

_ALIAS = re.compile(r"^local (\w+) = require\('([\w.]+)'\)\n|^local M = \.\.\.\n", re.MULTILINE)
_COMMENT = re.compile(r"(?:^|\s)--.*", re.MULTILINE)
_STATEMENT_START = re.compile(r"^(?!end\b|else|until\b|[\s}])", re.MULTILINE)
_NAME = re.compile(r"'[^']*'|(?<![\w.])(\w+)")
_WORD = re.compile(r"\w+")
_QUALIFIER = re.compile(r"(?<![\w.])(\w+)\.")
_FUNCTION = "function ", "local function "
_PRELUDE = ""


class _Statement(NamedTuple):
    """A top-level statement. `flat` has `queue_stream__name` for `Stream.name` or `M.name`."""

    module: str
    text: str
    flat: str
    names: frozenset[str]
    """Those that it mentions, as in `flat`."""


class _Module(NamedTuple):
    """A file, taken apart."""

    aliases: dict[str, str]
    statements: list[_Statement]
    definitions: dict[str, list[_Statement]]
    """By name. Those under "" define nothing, such as one that fills `at_end`."""


def _prefix(module: str) -> str:
    return f"{module.replace('.', '_')}__"


@functools.cache
def _parsed(name: str, text: str) -> _Module:
    text = _COMMENT.sub("", text)
    aliases = {alias: module for alias, module in _ALIAS.findall(text) if alias}
    prefixes = {alias: _prefix(module) for alias, module in {**aliases, "M": name}.items()}
    module = _Module(aliases, [], {})
    assert "require('" not in _ALIAS.sub("", text), f"{name} must give each module a local name"
    for each in filter(str.strip, _STATEMENT_START.split(_ALIAS.sub("", text))):
        flat = _QUALIFIER.sub(lambda match: prefixes.get(match[1], match[0]), each)
        module.statements.append(_Statement(name, each, flat, frozenset(_NAME.findall(flat))))
        for key in defined_by(flat) or [""]:
            module.definitions.setdefault(key, []).append(module.statements[-1])
    return module


class Linked:
    """A script's `body`, and what that needs of the `prelude` and of the modules.

    `read` gives a module's text, or None if this kind of object has none of that name.
    """

    def __init__(self, body: str, prelude: str, read: Callable[[str], str | None]) -> None:
        self._read = read
        self._body = _parsed("script", body)
        self._modules = {_PRELUDE: _parsed(_PRELUDE, prelude), "script": self._body}
        self._needed = set(self._body.statements)
        unread = [*self._needed]
        while unread:
            unread += (new := set(self._used_by(unread.pop())) - self._needed)
            self._needed |= new
        self._kept = {
            name: kept
            for name, module in sorted(self._modules.items())
            if name != "script" and (kept := [s for s in module.statements if s in self._needed])
        }

    @property
    def modules(self) -> set[str]:
        """Those of which it needs something."""
        return self._kept.keys() - {_PRELUDE}

    def _module(self, name: str) -> _Module:
        if name not in self._modules:
            self._modules[name] = _parsed(name, self._read(name) or "")
        return self._modules[name]

    def _used_by(self, statement: _Statement) -> Iterable[_Statement]:
        own, prelude = self._modules[statement.module], self._modules[_PRELUDE]
        yield from own.definitions.get("", ())
        for name in statement.names:
            yield from own.definitions.get(name) or prelude.definitions.get(name) or ()
        for alias, name in own.aliases.items():
            prefix = _prefix(name)
            for used in (each for each in statement.names if each.startswith(prefix)):
                yield from self._module(name).definitions.get(used, ())
            if alias in statement.names:  # a stored job's step is looked up in a module by name
                steps = self._module(name).definitions.items()
                yield from (each for key, found in steps if key.endswith("_step") for each in found)

    def with_lazy_modules(self) -> str:
        """A module's body runs only when one of its names is first used. whole.lua does that."""
        bodies = [
            f"if name == '{name}' then local M = ...\n{self._with_aliases(name, kept)}else"
            for name, kept in self._kept.items()
            if name != _PRELUDE
        ]
        prelude = "".join(each.text for each in self._modules[_PRELUDE].statements)
        body = self._with_aliases("script", self._body.statements)
        return f"{prelude}function fill_module(name, ...)\n{''.join(bodies)} end end\n{body}"

    def _with_aliases(self, name: str, kept: list[_Statement]) -> str:
        text = "".join(each.text for each in kept)
        aliases, words = self._modules[name].aliases.items(), set(_WORD.findall(text))
        used = [(alias, module) for alias, module in aliases if alias in words]
        return "".join(f"local {alias} = require('{module}')\n" for alias, module in used) + text

    def flat(self) -> str:
        """All is defined at once, in one scope. That costs less for a small script."""
        order: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
        for name, kept in self._kept.items():
            eager = "".join(s.flat for s in kept if not s.flat.startswith(_FUNCTION))
            order.add(name, *(its for its in self._kept if its != name and _prefix(its) in eager))
        modules = [_PRELUDE, *(name for name in order.static_order() if name != _PRELUDE)]
        statements = [each.flat for name in modules for each in self._kept[name]]
        return flattened(statements, "".join(each.flat for each in self._body.statements))
