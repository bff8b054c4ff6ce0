"""Families of scripts, each of which shares a set of Lua helpers."""

from typing import Any

from rl_transport._server.script import Script, lua

BASE = lua(__package__, "base")
MEMBERS = lua(__package__, "members")
_SETTINGS = lua(__package__, "settings")


class Call(Script):
    """A script, and whether it needs a lane because it must not run twice."""

    needs_lane = False


class Scripts:
    def __init__(self, package: str | None, *helpers: str) -> None:
        self.package = package
        self.helpers = (BASE, *helpers)

    def repeatable(self, name: str, arguments: str = "") -> Call:
        """Safe to repeat by its nature. Runs only for a live caller, even over maxmemory."""
        return Call(self.helpers, lua(self.package, name), arguments, "guarded(main)")

    def once(
        self, name: str, arguments: str = "", *, grows: bool = False, details: str = "nil"
    ) -> Call:
        """Runs at most once however often it is sent. If it `grows`, a full server refuses it."""
        entry = f"once(main, {str(grows).lower()}, {details})"
        call = Call(self.helpers, lua(self.package, name), arguments, entry)
        call.needs_lane = call.stores = True
        return call

    def unguarded(self, name: str, arguments: str = "") -> Call:
        """Safe to repeat, and open to callers that are not, or no longer, members."""
        return Call(self.helpers, lua(self.package, name), arguments, "conclude(main())")


class Kind(Scripts):
    """A kind of object: its own scripts, and the common ones joined with its helpers."""

    def __init__(self, name: str, package: str | None, *helpers: str) -> None:
        super().__init__(package, *helpers)
        self.name = name
        common = Scripts(__package__, MEMBERS, _SETTINGS, *helpers)
        self.open = common.unguarded("open", "settings fields previous #forked #reads")
        self.close = common.repeatable("close", "state message")
        self.configure = common.repeatable("configure", "settings")
        self.inspect = common.unguarded("inspect", "#with_seats")
        self.review = common.unguarded("review")
        KINDS[name] = self


KINDS: dict[str, Kind] = {}

_run = Scripts(__package__, MEMBERS)
JOIN = _run.unguarded(
    "join", "known_epoch new_epoch format replaces #joined #confirmed #timeout #uptime host pid"
)
BEAT = _run.repeatable("beat", "#timeout #credit #confirmed")
LEAVE = _run.repeatable("leave", "state message")
SETTLE = _run.unguarded("settle", "lane #serial")
FENCE_ALL = _run.unguarded("fence_all")
ROLL_CALL = _run.unguarded("roll_call")


def fields_of(flat: list[Any]) -> dict[str, str]:
    """A hash as HGETALL lists it."""
    words = [word.decode(errors="replace") for word in flat]
    return dict(zip(words[::2], words[1::2], strict=True))
