"""Groups whose version is out of bounds: dropped by name, or sent back to a stage."""

import pytest

import rl_transport as rt
from tests.table.support import STAGES, cells, consume, counters, ready


def feed(table, *indices):
    table.add_groups(indices, shared={"prompt": [f"p{n}" for n in indices]})


def work(table, stage, column, value, version=None, count=1024):
    batch = ready(table, stage, count)
    table.write(batch.keys, {column: [value] * len(batch)}, completes=batch, version=version)
    return batch.keys


def play(table, version, count=1024):
    rows = work(table, "rollout", "response", f"of v{version}", version, count)
    work(table, "reward", "reward", version)
    return rows


@pytest.fixture
def table(open_table):
    return open_table(stages=STAGES, group_size=2)


@pytest.mark.core
def test_groups_out_of_bounds_are_dropped_by_name(table):
    for index, version in enumerate([1, 5, 9]):
        feed(table, index)
        play(table, version)
    assert consume(table, "train", min_version=2, max_version=8) == [2, 3]
    assert sorted(
        (d["group"], d["key"], d["version"], d["reason"]) for d in table.recent_drops()
    ) == [
        (0, 0, 1, "stale"),
        (0, 1, 1, "stale"),
        (2, 4, 9, "stale"),
        (2, 5, 9, "stale"),
    ]
    feed(table, 3)
    table.drop([6, 100])
    assert table.recent_drops()[-1] == {
        "key": 7,
        "group": 3,
        "version": None,
        "reason": "discarded",
    }


@pytest.mark.core
@pytest.mark.parametrize("bound", [{"min_version": 4}, {"max_version": 2}])
def test_a_stale_group_goes_through_its_stages_again(table, bound):
    feed(table, 0)
    size = table.stats()["bytes"]
    play(table, 3)
    assert not ready(table, "train", redo="rollout", **bound)
    assert counters(table, "redone", "dropped", "items", "bytes") == (2, 0, 2, size)
    assert table.missing("train") == {row: ["response", "reward"] for row in (0, 1)}
    (version,) = bound.values()
    assert play(table, version) == [0, 1]
    with ready(table, "train", redo="rollout", **bound) as batch:
        assert (
            batch.values == [{"prompt": "p0", "response": f"of v{version}", "reward": version}] * 2
        )
        assert [item.version for item in batch] == [version] * 2
    assert counters(table, "produced", "consumed", "bytes") == (2, 2, 0)


def test_what_came_before_the_stage_stays(open_table):
    stages = {"encode": ["text"], **STAGES}
    table = open_table(stages=stages, group_size=2)
    table.add_groups([0], shared={"text": ["hello"]})
    work(table, "encode", "prompt", "first")
    batch = ready(table, "rollout")
    table.write(batch.keys, {"response": [1, 2], "prompt": ["cut"] * 2}, completes=batch, version=0)
    work(table, "reward", "reward", 1)
    ready(table, "train", min_version=1, redo="rollout")
    assert not ready(table, "encode")
    assert cells(ready(table, "rollout"), "prompt") == ["cut", "cut"]


def test_abandoned_versions_go_back_wherever_they_are(table, open_table):
    """The trainer will use these versions' numbers again, so it could not tell them later."""
    feed(table, *range(600))
    play(table, 3, count=1000)
    play(table, 7, count=100)
    work(table, "rollout", "response", "abandoned", 7)
    scorer = open_table()
    scoring = ready(scorer, "reward", 20)
    assert consume(table, "train", 2, max_version=5, redo="rollout") == [0, 1]
    assert counters(table, "redone", "waiting:rollout", "leased:reward") == (200, 200, 0)
    with pytest.raises(rt.LeaseLost):
        scorer.write(scoring.keys, {"reward": [0] * 20}, completes=scoring)


def test_the_other_groups_of_an_ended_lease_are_offered_again(table):
    feed(table, 0, 1)
    work(table, "rollout", "response", "new", 9, count=2)
    work(table, "rollout", "response", "fine", 1)
    assert len(ready(table, "reward")) == 4
    ready(table, "train", max_version=5, redo="rollout")
    assert [(item.key, item.attempt) for item in ready(table, "reward")] == [(2, 1), (3, 1)]


def test_rows_that_were_trained_on_are_not_done_again(table):
    feed(table, 0)
    play(table, 1)
    assert consume(table, "train", 1, whole_groups=False) == [0]
    ready(table, "train", min_version=2, redo="rollout")
    assert play(table, 2) == [1] and consume(table, "train", min_version=2) == [1]


def test_a_stage_can_restart_its_own_partial_rollouts(table):
    feed(table, 0)
    batch = ready(table, "rollout")
    table.write(batch.keys, {"response": ["a", "b"]}, partial=True, completes=batch, version=1)
    batch = ready(table, "rollout", min_version=2, redo="rollout")
    assert [(item.value, item.age, item.version) for item in batch] == [
        ({"prompt": "p0"}, 0, None)
    ] * 2


def test_a_group_that_redo_would_not_change_is_dropped(open_table):
    table = open_table(stages={"log": ["x"], "train": ["x"]})
    table.write([0], {"x": [0]}, version=1)
    consume(table, "log")
    assert not ready(table, "train", min_version=2, redo="log")
    assert counters(table, "dropped_stale", "redone") == (1, 0)


def test_workers_stay_until_nothing_can_come_back(table, open_table):
    trainer = open_table(reader="trainer")
    ready(trainer, "train", redo="rollout")
    feed(table, 0)
    table.finish()
    play(table, 1)
    for stage in ("rollout", "reward"):
        with pytest.raises(rt.Timeout, match="rows may still come back"):
            table.take(stage, 8, timeout=0)
    ready(trainer, "train", min_version=2, redo="rollout")
    batch = table.take("rollout", 8, timeout=0)
    assert len(batch) == 2
    batch.put_back()
    play(table, 2)
    consume(trainer, "train", min_version=2, redo="rollout")
    with pytest.raises(rt.Finished):
        table.take("reward", 8, timeout=0)
    with pytest.raises(rt.Timeout, match="wait for commit"):
        table.take("rollout", 8, timeout=0)
    trainer.commit(trainer.state_dict())
    with pytest.raises(rt.Finished):
        table.take("rollout", 8, timeout=0)


@pytest.mark.parametrize("leaves", ["before", "after"])
@pytest.mark.parametrize("stage", ["rollout", "reward"])
def test_without_a_reader_after_finish_the_group_is_dropped(table, open_table, stage, leaves):
    workers = {"rollout": open_table(), "reward": open_table()}
    feed(table, 0)
    work(workers["rollout"], "rollout", "response", "old", 1)
    work(workers["reward"], "reward", "reward", 1)
    table.finish()
    if leaves == "after":
        ready(table, "train", min_version=2, redo="rollout")
    workers[stage].close()
    if stage == "reward":
        if leaves == "before":
            ready(table, "train", min_version=2, redo="rollout")
        work(workers["rollout"], "rollout", "response", "new", 2)
    with pytest.raises(rt.Finished):
        table.take("train", 2, min_version=2, redo="rollout", timeout=5)
    assert [drop["key"] for drop in table.recent_drops()] == [0, 1]


def test_in_a_full_table_a_group_that_is_sent_back_needs_no_company(open_table):
    table = open_table(stages=STAGES, group_size=2, max_rows=4)
    feed(table, 0, 1)
    play(table, 1, count=2)
    play(table, 2)
    with pytest.raises(rt.Timeout):
        table.take("train", 4, min_version=2, redo="rollout", timeout=0)
    assert table.take("rollout", 4, timeout=5).keys == [0, 1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"redo": "rolout"}, "no stage 'rolout'"),
        ({"min_version": 3, "max_version": 2}, "above max_version"),
        ({"max_version": 10**16}, "max_version"),
        ({"max_tokens": 0, "token_columns": ["prompt"]}, "max_tokens"),
        ({"max_tokens": 10}, "needs token_columns"),
        ({"max_tokens": 10, "token_columns": ["reponse"]}, "'reponse' is not among"),
        ({"max_tokens": 10, "token_columns": ["prompt"], "balance": ["response"]}, "balance"),
    ],
)
def test_bad_arguments(table, options, words):
    with pytest.raises(ValueError, match=words):
        table.take("train", 2, timeout=0, **options)


def test_a_stage_that_names_itself_gets_no_stale_rows(table):
    feed(table, 0)
    play(table, 0)
    assert not ready(table, "train", min_version=5, redo="train")
    assert counters(table, "dropped_stale", "redone") == (2, 0)


def test_nobody_waits_for_rows_that_ranks_cannot_share(table, open_table):
    ranks = [open_table(rank=rank, world_size=2) for rank in range(2)]
    feed(table, 0, 1, 2)
    play(table, 0)
    table.finish()
    for rank in ranks:
        rank.take("train", 2, redo="rollout").ack()
    with pytest.raises(rt.Finished) as end:
        ranks[0].take("train", 2, redo="rollout")
    assert end.value.remainder == 2
    for stage in ("rollout", "reward"):
        with pytest.raises(rt.Finished):
            table.take(stage, 2, timeout=0)


def test_finishing_and_dropping_all_rows_stops_every_stage(table, open_table, background):
    feed(table, 0, 1)
    play(table, 1)
    table.take("train", 2, min_version=0, redo="rollout").ack()
    takes = [background(open_table().take, stage, 2, timeout=60) for stage in ("rollout", "reward")]
    table.finish()
    table.drop(table.rows())
    assert all(isinstance(take.exception(60), rt.Finished) for take in takes)


@pytest.mark.parametrize("versions", [(4, 7), (7, 4), (4, 7, 5)], ids=str)
def test_a_rollout_in_which_abandoned_weights_had_a_turn_is_sent_back(open_table, versions):
    table = open_table(stages={"rollout": ["prompt"], "train": ["response"]})
    table.add_groups([0], {"prompt": ["p"]})
    for version in versions:
        batch = table.take("rollout", 1)
        table.write(
            batch.keys, {"response": ["turn"]}, partial=True, completes=batch, version=version
        )
    assert not ready(table, "train", max_version=5, redo="rollout")
    batch = table.take("rollout", 1)
    assert batch.values == [{"prompt": "p"}]
    table.write(batch.keys, {"response": ["again"]}, completes=batch, version=5)
    assert consume(table, "train", max_version=5, redo="rollout") == [0]
