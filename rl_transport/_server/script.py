"""Lua scripts: one file each, joined on first use with the modules that it requires.

The script "queue.put" is the file lua/put.lua in the queue's folder, and the module "queue.stream"
is lua/lib/stream.lua there. A module fills in the table that it gets as its argument.
"""

import copy
import functools
import hashlib
import re
from importlib import resources
from typing import Any, Generic, TypeVar, cast

from rl_transport._base.interrupts import ignoring
from rl_transport._server.linking import Linked
from rl_transport._server.replies import R, Reply

R_co = TypeVar("R_co", bound=Reply, covariant=True)

_SHARED = {
    "run": "_run",
    "payload": "_payload",
    "delivery": "_delivery",
    "channel": "_channel",
    "observe": "_tools/observe",
}
_NOT_COMMON = re.compile(r"^ .* -- not in common scripts\n", re.MULTILINE)
"""Marks a line that does nothing in a common script, so that what it names need not be linked."""
_GLOBALS = "ARGV, math, string, tonumber, type, unpack"
"""Redis guards Lua's globals with a metatable, so the busiest are looked up only once."""
RARE = [b"rare"]
"""What a common script answers if it has left the call to the whole one."""
PRELUDES = "run.prelude", "run.whole", "run.common", "run.state"
"""Each script starts with these, but with only one of "whole" and "common"."""


def _word(value: Any) -> bytes:
    if value is None:
        return b""
    return b"%d" % value if isinstance(value, int) else str(value).encode()


def folder_of(package: str) -> str:
    """Where the `lua` folder lies for the first part of a script's or a module's name."""
    return _SHARED.get(package, f"_objects/{package}")


@functools.cache
def _text_of(name: str, folder: str = "lua") -> str | None:
    package, _, stem = name.partition(".")
    path = resources.files("rl_transport").joinpath(f"{folder_of(package)}/{folder}/{stem}.lua")
    with ignoring(FileNotFoundError):  # `is_file` would swallow a signal handler's ValueError.
        return path.read_text(encoding="utf-8")
    return None


class Script(Generic[R_co]):
    """In `arguments`, "#name" is a number, or nil if None was passed. The script finds them in its
    table `args`, and any further ones from ARGV[REST] on.

    `entry` is the Lua that runs the script, which it sees as the function `main`. For a script that
    objects share, `kind` says whose modules `require('kind.items')` and so on mean.
    """

    CONTEXT = 5  # leading arguments that every call has; see Member.call
    stores = False
    """Whether its effect must last, and so be as safe as the caller has asked."""
    needs_lane = False
    """Whether it must not run twice."""
    grows = takes_long_input = False
    is_counted = False
    """Whether it adds to the member's count of calls, by which a rollback is noticed."""

    common: "Script[R_co] | None" = None

    def __init__(self, name: str, arguments: str, entry: str, kind: str = "") -> None:
        self.name = name
        self.reply = cast(type[R_co], Reply)
        self._declared = arguments.split()
        self._entry = entry
        self._is_common = False
        self._kind = kind
        self._names = [name.lstrip("#") for name in self._declared]
        # Not cached_property, whose lock a forked child can inherit locked before Python 3.12.
        self._source = self._sha = b""

    def replying(self, reply: type[R]) -> "Script[R]":
        """Name the class of its replies, if they have more than a status."""
        typed = cast(Script[R], self)
        typed.reply = reply
        return typed

    @property
    def source(self) -> bytes:
        self._source = self._source or self.join_files()
        return self._source

    @property
    def sha(self) -> bytes:
        if not self._sha:
            self._sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest().encode()
        return self._sha

    def with_common_case(self, name: str, entry: str) -> None:
        """Give it a small twin of that name, which is tried first. See common.lua."""
        self.common = copy.copy(self)
        self.common.name, self.common._entry, self.common._is_common = name, entry, True

    def _read(self, name: str, folder: str = "lua/lib") -> str | None:
        text = None if name.startswith(".") else _text_of(name, folder)
        if text and self._is_common:
            text = _NOT_COMMON.sub("", text)
        return text and text.replace("require('kind.", f"require('{self._kind}.")

    def join_files(self) -> bytes:
        fields = [
            f"{name[1:]} = tonumber(ARGV[{at}])" if name[0] == "#" else f"{name} = ARGV[{at}]"
            for at, name in enumerate(self._declared, self.CONTEXT + 1)
        ]
        head = f"local {_GLOBALS} = {_GLOBALS}\n"
        head += f"local REST, args = {self.CONTEXT + len(fields) + 1}, {{{', '.join(fields)}}}\n"
        linked = self.linked()
        return (head + (linked.flat() if self._is_common else linked.with_lazy_modules())).encode()

    def linked(self) -> Linked:
        left_out = "run.whole" if self._is_common else "run.common"
        prelude = "".join(str(_text_of(name)) for name in PRELUDES if name != left_out)
        body = f"local function main()\n{self._read(self.name, 'lua')}end\n{self._entry}"
        return Linked(body, prelude, self._read)

    def ordered(self, named: dict[str, Any]) -> list[bytes]:
        return [
            value if type(value) is bytes else _word(value)
            for value in map(named.__getitem__, self._names)
        ]
