"""Several ranks publish one version: with mistakes, and across relaunches."""

import numpy as np
import pytest

import rl_transport as rt
from rl_transport._objects.weights import meeting, publishing
from tests.episodes.support import crash
from tests.support import cut_off, eventually
from tests.weights.models import PATIENCE, PIECE, holds_nothing, stored_bytes


@pytest.fixture
def launch(join):
    def open_ranks(size=2, only=None, **options):
        ranks = range(size) if only is None else only
        return [rt.Weights(join(), rank=rank, world_size=size, **options) for rank in ranks]

    return open_ranks


@pytest.fixture
def together(background):
    """Each rank's result or error."""

    def publish(ranks, values, labels=None, timeout=PATIENCE):
        calls = [
            background(rank.publish, value, version=label, timeout=timeout)
            for rank, value, label in zip(ranks, values, labels or [None] * len(ranks), strict=True)
        ]
        return [call.exception(2 * PATIENCE) or call.result() for call in calls]

    return publish


def arrived(server, run_name):
    return server.client.hlen(f"rlt:{{{run_name}}}:weights:policy:meeting")


@pytest.mark.core
def test_names_are_united_and_shared_tensors_stored_once(launch, together, worker):
    shared = np.arange(PIECE)
    values = [{"shared": shared, "step": 3, "stage": {rank: np.full(4, rank)}} for rank in range(3)]
    ranks = launch(3, via="redis")
    assert [together(ranks, values) for _ in range(2)] == [[1] * 3, [2] * 3]
    value = worker.poll().value
    assert (list(value), value["step"]) == (["shared", "step", "stage"], 3)
    assert {key: each[0] for key, each in value["stage"].items()} == {0: 0, 1: 1, 2: 2}
    assert np.array_equal(value["shared"], shared)
    assert worker.stats()["bytes"] < 2.1 * shared.nbytes


@pytest.mark.parametrize(
    ("second", "labels", "cause"),
    [
        ({"w": np.arange(1, PIECE + 1)}, None, r"value\['w'\] differs between ranks 0 and 1"),
        ({"w": np.arange(PIECE).view(float)}, None, "dtype"),
        ({"w": {"inner": 1}}, None, "differs"),
        ({"step": 2}, None, r"value\['step'\] differs"),
        ({}, [4, 5], "rank 0 gives version=4, and rank 1 gives 5"),
        ({}, [None, 1], "version=None"),
    ],
)
def test_ranks_that_disagree_all_raise(server, run_name, launch, together, second, labels, cause):
    ranks, first = launch(via="redis"), {"w": np.arange(PIECE), "step": 1}
    for error in together(ranks, [first, second], labels):
        with pytest.raises(ValueError, match=cause):
            raise error
    holds_nothing(server, run_name, ranks[0])
    assert together(ranks, [first, first]) == [1, 1]


@pytest.mark.parametrize("is_waiting", [True, False])
def test_one_ranks_error_reaches_the_others(
    server, run_name, launch, together, background, is_waiting
):
    first, second = ranks = launch()
    waiting = background(first.publish, {"a": 1}, timeout=PATIENCE) if is_waiting else None
    eventually(lambda: arrived(server, run_name) == is_waiting)
    with pytest.raises(rt.CodecError):
        second.publish({"b": object()})
    with pytest.raises(rt.WorkerFailed, match=r"rank 1 could not.*value\['b'\]"):
        waiting.result() if is_waiting else first.publish({"a": 1}, timeout=PATIENCE)
    assert together(ranks, [{"a": 1}, {"b": 2}]) == [1, 1]


def test_a_timeout_names_the_missing_ranks_and_may_be_repeated(launch, together, worker):
    ranks, values = launch(3), [{rank: rank} for rank in range(3)]
    with pytest.raises(rt.Timeout, match="share of ranks 0, 2"):
        ranks[1].publish(values[1], timeout=0.2)
    assert worker.poll() is None
    assert [together(ranks, values) for _ in range(2)] == [[1] * 3, [2] * 3]


@pytest.mark.parametrize("lost", ["verdict", "proposals", "arrivals"])
def test_ranks_meet_again_if_a_failover_undoes_their_last_steps(
    server, run_name, launch, together, worker, monkeypatch, lost
):
    """The meeting's keys are set back to what a replica that was behind would have."""
    rule, prefix = meeting.Meeting.rule, f"rlt:{{{run_name}}}:weights:policy:"
    ranks, shared = launch(via="redis"), np.arange(PIECE)
    assert together(ranks, [{"step": 0}] * 2) == [1, 1]
    before = {name: server.client.hgetall(prefix + name) for name in ("ranks", "outcomes")}

    def lose_verdict(self, verdict):
        monkeypatch.setattr(meeting.Meeting, "rule", rule)
        with server.client.pipeline() as step:
            if lost != "verdict":
                step.delete(prefix + "posts")
            if lost == "arrivals":
                step.delete(prefix + "meeting").hset(prefix + "state", "stage", meeting.ARRIVING)
                for name, fields in before.items():
                    step.hset(prefix + name, mapping=fields)
            step.execute()

    monkeypatch.setattr(meeting.Meeting, "rule", lose_verdict)
    values = [{"shared": shared, rank: np.full(PIECE, rank)} for rank in range(2)]
    assert together(ranks, values) == [2, 2]
    np.testing.assert_equal(worker.poll().value, values[0] | values[1])


def test_a_late_call_is_not_joined_with_the_next_of_another_rank(launch, background, worker):
    first, second = launch()
    with pytest.raises(rt.Timeout):
        first.publish({"a": "step 1"}, timeout=0.1)
    waiting = background(first.publish, {"a": "step 2"}, timeout=PATIENCE)
    with pytest.raises(rt.Timeout, match="have given up waiting"):
        second.publish({"b": "step 1"}, timeout=PATIENCE)
    assert second.publish({"b": "step 2"}, timeout=PATIENCE) == waiting.result() == 1
    assert worker.poll().value == {"a": "step 2", "b": "step 2"}


@pytest.mark.parametrize("has_published", [True, False])
@pytest.mark.parametrize(
    ("end", "error"), [(crash, rt.WorkerFailed), (rt.Weights.close, rt.Finished)]
)
def test_nobody_waits_for_a_rank_that_has_ended(
    server, run_name, launch, together, background, has_published, end, error
):
    first, second = ranks = launch()
    if has_published:
        together(ranks, [{}, {}])
    waiting = background(first.publish, {"a": 1})
    eventually(lambda: arrived(server, run_name))
    end(second)
    with pytest.raises(error, match="rank 1"):
        waiting.result(PATIENCE)
    with pytest.raises(error, match="rank 1"):
        first.publish({"a": 1})


def test_reading_ignores_rank(launch, together):
    trainers, readers = launch(), launch() + launch(4)
    for label in (1, 2):
        assert together(trainers, [{"a": label}, {"b": label}]) == [label] * 2
        assert all(each.poll().value == {"a": label, "b": label} for each in readers)
        readers.pop(0).close()


@pytest.mark.parametrize("size", [2, 3])
def test_a_relaunch_displaces_ranks_that_are_still_waiting(
    server, run_name, launch, together, background, worker, size
):
    old = launch()
    together(old, [{0: "old"}, {1: "old"}])
    waiting = background(old[0].publish, {0: "old"}, version=2)
    eventually(lambda: arrived(server, run_name))
    new = launch(size)
    last = background(new[1].publish, {1: "new"}, version=2)
    with pytest.raises(rt.LeaseLost, match="later launch"):
        waiting.result(PATIENCE)
    others = [rank for rank in range(size) if rank != 1]
    together([new[n] for n in others], [{n: "new"} for n in others], [2] * len(others))
    assert (last.result(), worker.poll().value) == (2, dict.fromkeys(range(size), "new"))
    for rank in old:
        with pytest.raises(rt.LeaseLost):
            rank.publish({})


def test_ranks_must_agree_on_the_world_size(server, run_name, launch, background):
    (first,), (second,) = launch(2, [0]), launch(3, [1])
    waiting = background(first.publish, {})
    eventually(lambda: arrived(server, run_name))
    with pytest.raises(rt.Timeout, match="ranks 0, 2"):
        second.publish({}, timeout=0.2)
    with pytest.raises(rt.ConfigMismatch, match="world_size=3, not 2"):
        waiting.result(PATIENCE)


@pytest.mark.parametrize("options", [{"rank": 0}, {"world_size": 2}, {"rank": 2, "world_size": 2}])
def test_bad_ranks_are_refused(join, options):
    with pytest.raises(ValueError, match="rank"):
        rt.Weights(join(), **options)


def publish_as(pipe, url, name, rank, launch, halts_in=None):
    if halts_in:
        owner = publishing.Publisher if halts_in == "_commit" else meeting.Meeting
        setattr(owner, halts_in, lambda *arguments: (pipe.send("halted"), pipe.recv()))
    with rt.connect(url, name) as run:
        weights = rt.Weights(run, rank=rank, world_size=2, via="redis")
        value = {"shared": np.full(3, launch), rank: np.full(PIECE, launch + rank / 2)}
        pipe.send(weights.publish(value, version=5, timeout=PATIENCE))


@pytest.mark.parametrize("is_noticed", [True, False])
@pytest.mark.parametrize(
    ("old_ranks", "halts_in"),
    [([0], None), ([1], None), ([0, 1], "_commit"), ([1, 0], "await_verdict")],
)
@pytest.mark.parametrize("first", [0, 1])
def test_a_version_never_has_shards_of_two_launches(
    server, run_name, spawn, worker, old_ranks, halts_in, is_noticed, first
):
    place = server.url, run_name
    old = [spawn(publish_as, *place, rank, 1, halts_in) for rank in old_ranks]
    eventually(lambda: arrived(server, run_name) == len(old))
    assert not halts_in or old[0].receive() == "halted"
    for process in old:  # the server learns late of a death on another host
        process.kill() if is_noticed else cut_off(server.url, process.pid)
    new = [spawn(publish_as, *place, first, 2)]
    prefix = f"rlt:{{{run_name}}}:weights:policy:"
    eventually(
        lambda: f" {new[0].pid}".encode() in (server.client.hget(prefix + "ranks", first) or b"")
    )
    new.append(spawn(publish_as, *place, 1 - first, 2))
    assert [process.receive() for process in new] == [5, 5]
    value = worker.poll().value
    assert (value["shared"][0], value[0][-1], value[1][-1]) == (2, 2, 2.5)
    if is_noticed:
        eventually(lambda: worker.stats()["bytes"] < 17 * PIECE)
        assert stored_bytes(server, run_name) < 17 * PIECE


@pytest.mark.parametrize("before", ["a launch", "a resume"])
def test_a_rank_that_dies_before_its_first_call_ends_its_launch(
    server, run_name, launch, together, background, worker, before
):
    together(earlier := launch(), [{0: "first"}, {1: "first"}])
    for rank in earlier if before == "a launch" else ():
        crash(rank)
    old = launch()
    if before == "a resume":
        old[1].latest()
    waiting = background(old[0].publish, {0: "old"}, timeout=PATIENCE)
    eventually(lambda: arrived(server, run_name))
    crash(old[1])
    new = launch()
    last = background(new[1].publish, {1: "new"}, timeout=PATIENCE)
    with pytest.raises((rt.LeaseLost, rt.WorkerFailed)):
        waiting.result(PATIENCE)
    assert new[0].publish({0: "new"}, timeout=PATIENCE) == last.result()
    assert worker.poll().value == {0: "new", 1: "new"}


@pytest.mark.parametrize("end", [crash, rt.Weights.close])
def test_the_end_of_other_handles_does_not_fail_a_launch(
    server, run_name, launch, together, background, end
):
    together(old := launch(), [{}, {}])
    new, (spare,) = launch(), launch(only=[1])
    waiting = background(new[0].publish, {0: "new"}, timeout=PATIENCE)
    eventually(lambda: arrived(server, run_name))
    end(old[1])
    spare.close()
    assert new[1].publish({1: "new"}, timeout=PATIENCE) == waiting.result() == 2


def test_each_step_may_have_handles_of_its_own(join, background):
    def train(run, rank):
        for step in range(1, 31):
            with rt.Weights(run, rank=rank, world_size=3) as weights:
                assert weights.publish({rank: step}, timeout=PATIENCE) == step

    for training in [background(train, join(), rank) for rank in range(3)]:
        training.result(2 * PATIENCE)
