"""The ways in which a script can be run, and the scripts of runs, members and seats."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from rl_transport._run import replies
from rl_transport._server.replies import Reply
from rl_transport._server.script import Script

T = TypeVar("T")
P = TypeVar("P", bound=replies.Page)

PAGE = 1024
"""About how many items one script handles. Also in prelude.lua."""

_ENTRY = "local Entry = require('run.entry')\n"


class Scripts:
    """Declares the scripts of one package. Each gets a name and its arguments."""

    def __init__(self, package: str, kind: str = "") -> None:
        self._package = package
        self._kind = kind

    def _script(self, name: str, arguments: str, entry: str, first: str = "") -> Script[Reply]:
        entry = f"{_ENTRY}{first}return Entry.{entry}"
        return Script(f"{self._package}.{name}", arguments, entry, self._kind)

    def add_common_case(self, script: Script[Any]) -> None:
        """It lies in this package, in the file NAME_common.lua."""
        gate = "once_if_common" if script.needs_lane else "read_if_common"
        name = f"{self._package}.{script.name.partition('.')[2]}_common"
        script.with_common_case(name, f"local Gate = require('run.gate')\nreturn Gate.{gate}(main)")

    def repeatable(self, name: str, arguments: str = "") -> Script[Reply]:
        """Safe to repeat by its nature. Runs only for a live caller, even over maxmemory."""
        return self._script(name, arguments, "conclude(Entry.guarded(main))")

    def unguarded(self, name: str, arguments: str = "") -> Script[Reply]:
        """Safe to repeat, and open to callers that are not, or no longer, members."""
        return self._script(name, arguments, "conclude(main())")

    def read_only(self, name: str, arguments: str = "") -> Script[Reply]:
        """Without the saving that follows all other scripts, and so without any write."""
        return self._script(name, arguments, "unsaved(main())")

    def once(
        self,
        name: str,
        arguments: str = "",
        *,
        grows: bool = False,
        details: str = "",
        long_input: bool = False,
    ) -> Script[Reply]:
        """Runs at most once however often it is sent. If it `grows`, a full server refuses it.

        `details` names the Lua function whose result becomes the reply's field of that name. With
        `long_input`, the script is a job whose input may have any length; see jobs.lua.
        """
        module, _, function = details.rpartition(".")
        more = f"function(words) return Details.{function}(words) end" if details else "nil"
        entry = f"conclude(Entry.once(main, {str(grows).lower()}, {more}))"
        call = self._script(
            name, arguments, entry, f"local Details = require('{module}')\n" * bool(details)
        )
        call.needs_lane = call.stores = True
        call.grows, call.takes_long_input = grows, long_input
        return call

    def job(self, name: str, arguments: str = "") -> Script[Reply]:
        return self.once(name, arguments, long_input=True)

    def write(self, name: str, arguments: str, *, long_input: bool = False) -> Script[Reply]:
        """A script that stores entries for a `Writer`. payloads.lua has the contract."""
        arguments += " readers_version sent_along reclaimed #is_first"
        details = "payload.payloads.write_details"
        return self.once(name, arguments, grows=True, details=details, long_input=long_input)


class Kind(Scripts):
    """A kind of object: its own scripts, and the common ones joined with its modules."""

    def __init__(self, name: str, *, before_move: Callable[..., None] | None = None) -> None:
        super().__init__(name, name)
        self.name = name
        self.before_move = before_move
        """Called before one of its payloads is moved from a slot into Redis. It gets the member,
        the scope, the payload's location and frame, and whether a reader has asked for the move."""
        common = Scripts("run", name)
        self.open = common.unguarded(
            "open", "settings fields previous #forked #reads #last_seat"
        ).replying(replies.Opened)
        self.close = common.repeatable("close", "state message")
        self.configure = common.once("configure", "settings").replying(replies.Configured)
        self.delete = common.once("delete")
        self.inspect = common.unguarded("inspect", "#with_waits").replying(replies.Inspected)
        self.review = common.unguarded("review")
        KINDS[name] = self


KINDS: dict[str, Kind] = {}

_run = Scripts("run")
JOIN = _run.unguarded(
    "join",
    "known_epoch new_epoch format replaces #joined #confirmed #timeout #uptime host pid "
    "#process_age #watches role replacement_timeout token #trains",
).replying(replies.Joined)
UPGRADE = _run.unguarded("upgrade", "#since").replying(replies.Upgraded)
BEAT = _run.repeatable("beat", "#timeout #credit #confirmed #watches").replying(replies.Heartbeat)
AUDIT = _run.repeatable("audit", "#confirmed")
LEAVE = _run.repeatable("leave", "state message")
RESOLVE = _run.unguarded("resolve", "object lane #serial").replying(replies.Resolved)
SEND_AHEAD = _run.unguarded("send_ahead", "lane serial #offset #grows")
FENCE_ALL = _run.unguarded("fence_all")
ROLL_CALL = _run.unguarded("roll_call", "cursor").replying(replies.RollCall)
SEATS = _run.unguarded("seats", "cursor").replying(replies.Seats)
READERS = _run.repeatable("readers", "#reads").replying(replies.Readers)
NOTE_READ = _run.repeatable("note_read")
BEGIN = _run.repeatable("begin", "token process #since").replying(replies.Begun)
LAUNCH = _run.read_only("launch", "#asks token").replying(replies.LaunchRead)
LOSE = _run.repeatable("lose", "role total cause")


def pages(values: Sequence[T]) -> Iterator[Sequence[T]]:
    """For calls that need not take all their values in one step."""
    return (values[start : start + PAGE] for start in range(0, len(values), PAGE))


def scan(call: Callable[..., Any], script: Script[P], **named: Any) -> Iterator[P]:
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
