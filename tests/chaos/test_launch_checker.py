"""Launch 1 begins at 0 and launch 2 at 10. Each call lasts 1, unless a test says otherwise."""

import pytest

from rl_transport._server.topology import SLOTS, slot_of
from scripts.chaos_run.checker import check
from scripts.chaos_run.history import LAUNCHES, OK, REFUSED, UNKNOWN, Call, History
from scripts.chaos_run.server import LAUNCHED_RUN, RUN


def call(op, launch, at, outcome=OK, lasts=1, **fields):
    times = {"started": at, "ended": 0 if outcome == UNKNOWN else at + lasts}
    return Call("client", op, LAUNCHES, launch=launch, outcome=outcome, **times, **fields)


def publish(launch, at, outcome=OK):
    """A publication's identity is its time, and so is a load's."""
    return call("publish", launch, at, outcome, ids=[at])


def load(launch, at, published, **how):
    return call("load", launch, at, ids=[at], parts=[published], **how)


def take(launch, at, loaded, made_by):
    return call("take", launch, at, ids=[loaded], parts=[made_by])


FIRST = (call("begin", 1, 0), publish(1, 2), load(1, 4, published=2), take(1, 6, 4, made_by=1))
SECOND = (call("begin", 2, 10), publish(2, 20), load(2, 22, published=20))


def found(*calls):
    return [(f.kind, f.detail) for f in check(History(list(calls), faults={"client killed": 1}))]


def kinds(*calls):
    return [kind for kind, _ in found(*FIRST, *SECOND, *calls)]


@pytest.mark.parametrize(
    "calls",
    [
        [],
        [take(2, 12, loaded=4, made_by=1)],  # a new launch keeps the stored data
        [load(1, 10.5, published=2, lasts=5), take(2, 16, loaded=10.5, made_by=1)],
        [load(0, 12, published=0, outcome=REFUSED)],
        [publish(1, 10.5)],
        [publish(1, 12, UNKNOWN), call("take", 1, 14, UNKNOWN)],
        [call("begin", 3, 3, REFUSED), call("begin", 4, 3, UNKNOWN)],
        [call("begin", 3, 8, lasts=13)],  # its trainer was paused before it saw the reply
    ],
)
def test_what_races_and_faults_may_cause_is_no_finding(calls):
    assert kinds(*calls) == []


@pytest.mark.parametrize("at", [12, 24], ids=["before its first publication", "after it"])
def test_a_read_in_a_later_launch_gives_earlier_weights(at):
    what = f"1 reads that left a worker with an earlier launch's weights, such as [{at}]"
    assert found(*FIRST, *SECOND, load(1, at, published=2)) == [("earlier weights", what)]


def test_earlier_weights_reach_a_later_launchs_data():
    _, in_data = found(*FIRST, *SECOND, load(1, 12, published=2), take(2, 14, 12, made_by=1))
    what = "1 rollouts in a later launch's data, made after such a read, such as [12]"
    assert in_data == ("earlier weights", what)


def test_a_launch_that_publishes_nothing_supersedes_too():
    calls = (*FIRST, call("begin", 2, 10), load(1, 12, published=2))
    assert [kind for kind, _ in found(*calls)] == ["earlier weights"]


def test_a_superseded_trainer_publishes():
    assert kinds(publish(1, 12)) == ["superseded trainer", "two launches"]


def test_a_superseded_trainers_unconfirmed_publication_is_read():
    calls = (publish(1, 12, UNKNOWN), load(1, 14, published=12))
    assert kinds(*calls) == ["earlier weights", "superseded trainer"]


def test_an_earlier_launch_goes_on_taking_data():
    what = "1 pairs of launches that were live at once, such as [(1, 2)]"
    assert found(*FIRST, *SECOND, call("take", 1, 12)) == [("two launches", what)]


def test_two_trainers_begin_together_and_both_go_on():
    assert kinds(call("begin", 3, 10.5), publish(3, 14)) == ["two launches"]


def test_a_run_in_which_no_launch_begins_proves_nothing():
    assert found(call("begin", 1, 0, UNKNOWN)) == [("idle", "no launch has begun")]


def test_both_runs_are_on_the_shard_that_faults_look_at():
    assert len({slot_of(name.encode()) * 3 // SLOTS for name in (RUN, LAUNCHED_RUN)}) == 1
