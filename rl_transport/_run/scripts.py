"""The ways in which a script can be run, and the scripts of runs, members and seats."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from rl_transport._server.script import Reply, Script

T = TypeVar("T")

PAGE = 1024
"""About how many items one script handles. Also in prelude.lua."""

_ENTRY = "require('run.entry')"


class Call(Script):
    """A script, and whether it needs a lane because it must not run twice."""

    needs_lane = grows = takes_long_input = False
    is_counted = False
    """Whether it adds to the member's count of calls, by which a rollback is noticed."""


class Scripts:
    """Declares the scripts of one package. Each gets a name, its arguments and its replies."""

    def __init__(self, package: str, kind: str = "") -> None:
        self._package = package
        self._kind = kind

    def _call(self, name: str, arguments: str, replies: str, entry: str) -> Call:
        return Call(f"{self._package}.{name}", arguments, replies, entry, self._kind)

    def repeatable(self, name: str, arguments: str = "", replies: str = "") -> Call:
        """Safe to repeat by its nature. Runs only for a live caller, even over maxmemory."""
        return self._call(name, arguments, replies, f"{_ENTRY}.guarded(main)")

    def unguarded(self, name: str, arguments: str = "", replies: str = "") -> Call:
        """Safe to repeat, and open to callers that are not, or no longer, members."""
        return self._call(name, arguments, replies, f"{_ENTRY}.conclude(main())")

    def read_only(self, name: str, arguments: str = "", replies: str = "") -> Call:
        """Without the saving that follows all other scripts, and so without any write."""
        return self._call(name, arguments, replies, f"{_ENTRY}.unsaved(main())")

    def once(
        self,
        name: str,
        arguments: str = "",
        replies: str = "",
        *,
        grows: bool = False,
        details: str = "",
        long_input: bool = False,
    ) -> Call:
        """Runs at most once however often it is sent. If it `grows`, a full server refuses it.

        `details` names the Lua function whose result becomes the reply's field of that name. With
        `long_input`, the script is a job whose input may have any length; see jobs.lua.
        """
        module, _, function = details.rpartition(".")
        more = (
            f"function(words) return require('{module}').{function}(words) end"
            if details
            else "nil"
        )
        entry = f"{_ENTRY}.once(main, {str(grows).lower()}, {more})"
        call = self._call(name, arguments, replies, entry)
        call.needs_lane = call.stores = True
        call.grows, call.takes_long_input = grows, long_input
        return call

    def job(self, name: str, arguments: str = "", replies: str = "") -> Call:
        return self.once(name, arguments, replies, long_input=True)

    def write(self, name: str, arguments: str, replies: str, *, long_input: bool = False) -> Call:
        """A script that stores entries for a `Writer`. payloads.lua has the contract."""
        arguments += " readers_version sent_along reclaimed"
        details = "payload.payloads.write_details"
        return self.once(
            name, arguments, replies, grows=True, details=details, long_input=long_input
        )


class Kind(Scripts):
    """A kind of object: its own scripts, and the common ones joined with its modules."""

    def __init__(self, name: str) -> None:
        super().__init__(name, name)
        self.name = name
        common, refusals = Scripts("run", name), "mismatch frozen: setting *stored | conflict: *why"
        self.open = common.unguarded(
            "open", "settings fields previous #forked #reads #last_seat", f"ok: fields | {refusals}"
        )
        self.close = common.repeatable("close", "state message")
        self.configure = common.once("configure", "settings", refusals)
        self.delete = common.once("delete")
        self.inspect = common.unguarded(
            "inspect", "#with_waits", "ok: #now stats settings waits contents #members"
        )
        self.review = common.unguarded("review")
        KINDS[name] = self


KINDS: dict[str, Kind] = {}

_run = Scripts("run")
JOIN = _run.unguarded(
    "join",
    "known_epoch new_epoch format replaces #joined #confirmed #timeout #uptime host pid "
    "#process_age #watches role replacement_timeout",
    "ok: epoch #joined is_rolled_back | format: format",
)
UPGRADE = _run.unguarded("upgrade", "#since", "more: since | in_use: pid host")
BEAT = _run.repeatable(
    "beat", "#timeout #credit #confirmed #watches", "ok: next_due members news neighbours"
)
AUDIT = _run.repeatable("audit", "#confirmed")
LEAVE = _run.repeatable("leave", "state message")
RESOLVE = _run.unguarded("resolve", "object lane #serial", "ran: words")
SEND_AHEAD = _run.unguarded("send_ahead", "lane serial #offset #grows")
FENCE_ALL = _run.unguarded("fence_all")
ROLL_CALL = _run.unguarded("roll_call", "cursor", "ok: #now cursor scopes members")
SEATS = _run.unguarded("seats", "cursor", "ok: #now cursor seats")
READERS = _run.repeatable("readers", "#reads", "ok: version seats")


def pages(values: Sequence[T]) -> Iterator[Sequence[T]]:
    """For calls that need not take all their values in one step."""
    return (values[start : start + PAGE] for start in range(0, len(values), PAGE))


def scan(call: Callable[..., Reply], script: Call, **named: Any) -> Iterator[Reply]:
    """Each page of a script that takes and returns a `cursor`, as Redis's SCAN does."""
    cursor = b"0"
    while True:
        yield (page := call(script, cursor=cursor, **named))
        if (cursor := page.cursor) == b"0":
            return


def fields_of(flat: list[Any]) -> dict[str, str]:
    """A hash as HGETALL lists it."""
    words = [word.decode(errors="replace") for word in flat]
    return dict(zip(words[::2], words[1::2], strict=True))
