"""Finds a reply that is not its caller's own, and a call that never ends.

A call's `parts` are the identity and the checksum that its reply bears, or the identity alone if
its server has refused it. `asked` is 0 if its caller meant to give it up early.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from scripts.chaos_run.history import DROPPED, OK, Call

_TIMEOUTS = ("Timeout", "Overdue")


def check_calls(
    calls: Sequence[Call], stats: dict[str, Any] | None
) -> Iterator[tuple[str, set[Any], str]]:
    """Yields each kind of finding, its cases and what those are."""
    answered = [call for call in calls if call.parts]
    foreign = {call.ids[0] for call in answered if call.parts[0] != call.ids[0]}
    yield "wrong reply", foreign, "calls that got the answer to another"

    changed = {call.ids[0] for call in answered if call.parts[1:] not in ([], call.sums)}
    yield "corrupt", changed - foreign, "replies with another checksum than their request"

    endless = {call.ids[0] for call in calls if call.asked and call.error in _TIMEOUTS}
    yield "hang", endless, "calls that outlasted every fault"

    dropped = {call.ids[0] for call in calls if call.error == DROPPED}
    yield "lost", dropped, "calls said to be dropped, though the servers answer all they get"

    left = {name for name in ("servers", "unanswered") if stats is None or stats[name]}
    yield "left over", left, "counts that are not 0 once all ends have gone"

    vias = {via for call in calls if call.outcome == OK for via in call.vias}
    yield "idle", {"shm", "redis"} - vias, "carriers that brought no reply"
