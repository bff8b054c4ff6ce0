"""A sound history of calls passes, and each way of spoiling it is found."""

import pytest

from scripts.chaos_run.checker import check
from scripts.chaos_run.history import DROPPED, OK, REFUSED, SERVICE, UNKNOWN, Call, History


def call(number, outcome=OK, parts=None, via="shm", asked=45, **fields):
    """A request's checksum is 10 times its identity."""
    if outcome == OK:
        fields |= {"vias": {via: 1}}
        parts = parts or [number, 10 * number]
    fields |= {"outcome": outcome, "parts": parts or [], "asked": asked}
    return Call("caller", "call", SERVICE, [number], [10 * number], **fields)


def kinds(*calls, leftovers=(), **stats):
    counters = {SERVICE: {"servers": 0, "unanswered": 0, **stats}}
    history = History([*calls], faults={"client killed": 1}, stats=counters)
    history.leftovers += leftovers
    return {finding.kind for finding in check(history)}


SOUND = call(1), call(2, via="redis")


@pytest.mark.parametrize(
    ("last", "found"),
    [
        (call(3, UNKNOWN), None),
        (call(3, UNKNOWN, error="Unavailable"), None),
        (call(3, REFUSED, [3]), None),
        (call(3, REFUSED, error="WorkerFailed"), None),
        (call(3, REFUSED, error="Timeout", asked=0), None),
        (call(3, OK, [2, 20]), "wrong reply"),
        (call(3, REFUSED, [2]), "wrong reply"),
        (call(3, OK, [3, 31]), "corrupt"),
        (call(3, REFUSED, error="Timeout"), "hang"),
        (call(3, UNKNOWN, error="Overdue"), "hang"),
        (call(3, REFUSED, error=DROPPED), "lost"),
    ],
)
def test_only_what_no_fault_explains_is_found(last, found):
    assert kinds(*SOUND, last) == {found} - {None}


@pytest.mark.parametrize(
    "left", [{"servers": 1}, {"unanswered": 1}, {"leftovers": ["service:echo:replies:1.2"]}]
)
def test_what_is_left_behind_is_found(left):
    assert kinds(*SOUND, **left) == {"left over"}


def test_both_carriers_must_have_been_used():
    assert kinds(call(1), call(2, REFUSED, error="WorkerFailed")) == {"idle"}
