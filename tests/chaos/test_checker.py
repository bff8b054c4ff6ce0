"""A sound history passes, and each way of spoiling it is found."""

import dataclasses
import logging

import pytest

import rl_transport as rt
from scripts.chaos_run.checker import REJOINED, ROLLED_BACK, check
from scripts.chaos_run.client import verdict
from scripts.chaos_run.history import (
    DAMAGE,
    DAMAGED,
    OK,
    REFUSED,
    UNKNOWN,
    Call,
    History,
    Journal,
    Note,
    read_journals,
)
from tests.signals import Interrupted


def call(op, ids, outcome=OK, *, at=None, **fields):
    """An item's checksum is 10 times its identity, and its key 100 times."""
    at = {"write": 0, "read": 2, "ack": 4}[op] if at is None else at
    known = {"sums": [10 * each for each in ids], "keys": [100 * each for each in ids], **fields}
    return Call("client", op, "", ids, outcome=outcome, started=at, ended=at + 1, **known)


def history(*calls, stream="queue", produced=2, **stats):
    counters = {"produced": produced, "consumed": produced, "items": 0, "bytes": 0}
    counters |= {"dropped": 0, "dropped_duplicate": 0, **stats}
    named = [dataclasses.replace(each, stream=stream) for each in calls]
    return History(named, faults={"client killed": 1}, stats={stream: counters})


def kinds(spoiled):
    return {finding.kind for finding in check(spoiled)}


WRITE, READ, ACK = call("write", [1, 2]), call("read", [1, 2]), call("ack", [1, 2])
READ_AND_ACK_3 = (call("read", [3]), call("ack", [3]))


@pytest.mark.parametrize(
    "sound",
    [
        history(WRITE, READ, ACK),
        history(WRITE, READ, call("ack", [1, 2], UNKNOWN)),
        history(WRITE, READ, call("ack", [1, 2], REFUSED), READ, ACK),
        history(WRITE, READ, call("ack", [1, 2], UNKNOWN), call("read", [1, 2], at=3), ACK),
        history(WRITE, READ, ACK, call("write", [3], UNKNOWN)),
        history(WRITE, READ, ACK, call("write", [3], UNKNOWN), *READ_AND_ACK_3, produced=3),
        history(call("write", [1, 2, 3], REFUSED, stored=2), READ, ACK),
    ],
)
def test_what_faults_may_cause_is_no_finding(sound):
    assert check(sound) == []


@pytest.mark.parametrize("outcome", [OK, REFUSED, UNKNOWN])
def test_a_late_write_must_not_be_confirmed(outcome):
    found = kinds(history(WRITE, READ, ACK, call("late write", [1], outcome, at=3)))
    assert found == ({"late write"} if outcome == OK else set())


@pytest.mark.parametrize(
    ("calls", "produced", "expected"),
    [
        ([WRITE, call("read", [1]), call("ack", [1])], 2, {"lost", "counters"}),
        ([WRITE, READ, call("ack", [1, 2], REFUSED)], 2, {"lost"}),
        ([call("write", [1, 2, 3], UNKNOWN, stored=3), READ, ACK], 2, {"lost", "counters"}),
        ([WRITE, call("read", [1, 2], sums=[10, 21]), ACK], 2, {"corrupt"}),
        ([call("write", [1, 2], keys=[]), call("read", [1, 2], keys=[5, 5]), ACK], 2, {"corrupt"}),
        ([WRITE, READ, ACK, *READ_AND_ACK_3], 3, {"unexpected", "counters"}),
        (
            [WRITE, READ, ACK, call("write", [3], REFUSED), *READ_AND_ACK_3],
            3,
            {"unexpected", "counters"},
        ),
        ([WRITE, READ, ACK, call("ack", [2])], 2, {"acknowledged twice"}),
        ([WRITE, READ, ACK, call("read", [2], at=6)], 2, {"duplicated"}),
        ([WRITE, READ, call("read", [2], keys=[300]), ACK], 2, {"duplicated"}),
        ([call("write", [1, 2], UNKNOWN), READ, ACK], 2, {"idle"}),
    ],
)
def test_a_bad_delivery_is_found(calls, produced, expected):
    assert kinds(history(*calls, produced=produced)) == expected


@pytest.mark.parametrize(
    "stats",
    [
        {"produced": 3},
        {"produced": 1},
        {"consumed": 3},
        {"bytes": 8},
        {"in_flight": 1},
        {"produced": 3, "consumed": 2, "dropped": 1, "dropped_duplicate": 1},
    ],
)
def test_counters_must_add_up(stats):
    assert kinds(history(WRITE, READ, ACK, **stats)) == {"counters"}


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"faults": {"client killed": 0}}, "idle"),
        ({"hangs": ["a reader"]}, "hang"),
        ({"leftovers": ["a chunk"]}, "left over"),
        ({"stats": {}}, "counters"),
        ({"notes": [Note("client", "CRASH", "Traceback")]}, "error"),
        ({"notes": [Note("client", "WARNING", f"the server {ROLLED_BACK}")]}, "error"),
    ],
)
def test_a_bad_run_is_found(change, kind):
    assert kinds(dataclasses.replace(history(WRITE, READ, ACK), **change)) == {kind}


def test_a_requested_episode_may_lose_only_to_one_of_the_same_number():
    def with_third(key):
        counters = {"produced": 3, "consumed": 2, "dropped": 1, "dropped_duplicate": 1}
        third = call("write", [3], keys=[key])
        return history(WRITE, third, READ, ACK, stream="requested", **counters)

    assert kinds(with_third(200)) == set()
    assert kinds(with_third(300)) == {"lost"}


def test_a_kill_or_a_rejoin_explains_items_that_were_never_sampled():
    calls = (call("write", [1, 2, 3]), call("read", [1], asked=2))
    unexplained = history(*calls, stream="replay", produced=3)
    assert kinds(unexplained) == {"lost", "counters"}
    for asked, expected in ((2, set()), (1, {"lost", "counters"})):
        killed = call("read", [], UNKNOWN, asked=asked)
        assert kinds(history(*calls, killed, stream="replay", produced=3)) == expected
    unexplained.notes.append(Note("client", "WARNING", REJOINED))
    assert kinds(unexplained) == set()


@pytest.mark.parametrize(
    ("message", "failure", "expected"),
    [
        ("while closing a writer: %s", rt.Unavailable("cannot reach Redis"), set()),
        ("while closing a writer: %s", rt.Full("Redis has reached its maxmemory"), set()),
        ("while closing a writer: %s", rt.Unavailable(f"the server {ROLLED_BACK}"), {"error"}),
        ("while closing queue 'items': %s", rt.Unavailable("cannot reach Redis"), {"error"}),
        ("while closing a writer: %s", rt.Gone("it has been deleted"), {"error"}),
        ("the upkeep has failed: %s", rt.Unavailable("cannot reach Redis"), {"error"}),
    ],
)
def test_a_fault_explains_only_a_failure_to_close(tmp_path, message, failure, expected):
    record = logging.makeLogRecord({"levelname": "ERROR", "msg": message, "args": (failure,)})
    Journal(tmp_path / "client.jsonl").handle(record)
    read_journals(tmp_path, found := history(WRITE, READ, ACK))
    assert kinds(found) == expected


def test_an_interrupted_sample_explains_no_loss():
    interrupted = call("read", [], asked=2, **verdict(Interrupted()))
    calls = (call("write", [1, 2, 3]), call("read", [1], asked=2), interrupted)
    assert kinds(history(*calls, stream="replay", produced=3)) == {"lost", "counters"}


@pytest.mark.parametrize(
    ("pauses", "rejoins", "is_explained"),
    [
        (["client"] * 2, 0, True),
        (["client"], 0, False),
        (["client"], 1, False),
        (["client", "another"], 0, False),
    ],
)
def test_each_pause_of_a_sampler_explains_one_sample(pauses, rejoins, is_explained):
    paused = history(
        call("write", [1, 2, 3]), call("read", [1], asked=1), stream="replay", produced=3
    )
    paused.pauses, paused.notes = pauses, [Note("client", "WARNING", REJOINED)] * rejoins
    assert kinds(paused) == (set() if is_explained else {"lost", "counters"})


def test_a_sample_past_max_uses_is_found():
    assert kinds(history(WRITE, READ, call("read", [2]), stream="replay")) == {"duplicated"}


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (call("read", [2], parts=[2, 2], at=5), set()),
        (call("read", [1], parts=[1, 1], at=2.5), set()),
        (call("read", [1], parts=[1, 1], at=5), {"lost"}),
        (call("read", [2], parts=[2, 1], at=5), {"mixed weights"}),
        (call("read", [2], parts=[2, 2], sums=[0], at=5), {"corrupt"}),
        (call("write", [3], keys=[200], at=5), {"lost", "counters"}),
    ],
)
def test_weights_are_whole_and_the_newest(last, expected):
    published = (call("write", [1]), call("write", [2], at=2))
    assert kinds(history(*published, last, stream="weights")) == expected


@pytest.mark.parametrize(
    ("faults", "damaged", "dropped", "expected"),
    [
        (1, [200], 1, set()),
        (0, [200], 1, {"corrupt"}),
        (1, [200, 200], 1, {"corrupt"}),
        (1, [100], 1, {"lost"}),
        (1, [], 1, {"lost", "counters"}),
        (1, [200], 2, {"counters"}),
    ],
)
def test_a_damaged_piece_explains_only_the_loss_of_its_version(faults, damaged, dropped, expected):
    calls = (call("write", [1]), call("write", [2], at=2), call("read", [1], parts=[1], at=5))
    counters = {"consumed": 2 - dropped, "dropped": dropped, "dropped_corrupt": dropped}
    struck = history(*calls, stream="deltas", **counters)
    struck.faults[DAMAGE] = faults
    struck.notes = [Note("client", DAMAGED, str(label)) for label in damaged]
    assert kinds(struck) == expected


def test_a_journal_that_was_cut_short_leaves_its_last_call_in_doubt(tmp_path):
    journal = Journal(tmp_path / "scorer.jsonl")
    journal.attempt("ack", "prompts", ids=[1])
    journal.attempt("write", "scores", ids=[2], sums=[20])
    journal.note("WARNING", "two\nlines")
    journal.outcome(OK, calls=2)
    journal.attempt("read", "prompts")
    with (tmp_path / "scorer.jsonl").open("a") as file:
        file.write('{"outcome":"o')
    read_journals(tmp_path, found := History())
    outcomes = [(each.op, each.outcome) for each in found.calls]
    assert outcomes == [("ack", OK), ("write", OK), ("read", UNKNOWN)]
    assert [note.text for note in found.notes] == ["two\nlines"]
