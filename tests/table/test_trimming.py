"""Groups of varying size."""

import pytest

import rl_transport as rt
from tests.table.support import STAGES, cells, consume, counters, ready


@pytest.fixture
def table(open_table):
    """Two groups of four, with a prompt in each row."""
    table = open_table(stages=STAGES, group_size=4)
    table.add_groups([0, 1], {"prompt": [f"p{row}" for row in range(8)]})
    return table


def roll_out(table, kept, **options):
    batch = ready(table, "rollout")
    table.write(kept, {"response": list(kept)}, completes=batch, trim=True, **options)
    return batch


def score(table):
    batch = ready(table, "reward")
    table.write(batch.keys, {"reward": [1.0] * len(batch)}, completes=batch)
    return batch.keys


@pytest.mark.core
def test_unwritten_rows_leave_and_the_others_go_on_as_whole_groups(table):
    roll_out(table, [0, 2, 4, 5, 6])

    assert counters(table, "items", "dropped_unused") == (5, 3)
    assert table.recent_drops() == []
    with pytest.raises(rt.Gone):
        table.read([1], ["prompt"], timeout=5)
    assert score(table) == [0, 2, 4, 5, 6]
    assert consume(table, "train", 4) == [0, 2]
    assert consume(table, "train", 4) == [4, 5, 6]
    assert counters(table, "items", "bytes", "produced", "consumed") == (0, 0, 8, 5)
    assert table.add_groups([0, 1]) == []


def test_nothing_of_a_trimmed_group_stays_stored(table, server, run_name):
    roll_out(table, [3, 4])
    score(table)
    table.drop([3])
    consume(table, "train")

    keys = {key.decode().rpartition(":")[2] for key in server.client.keys(f"*{run_name}*samples*")}
    assert "state" in keys and not keys & {"rows", "records", "sources", "marks"}


def test_earlier_writes_count_but_not_those_of_an_earlier_attempt(table):
    failed = table.take("rollout", 4)
    table.write([3], {"response": ["of the first attempt"]})
    failed.release()
    batch = table.take("rollout", 4)
    table.write([0], {"response": ["early"]})
    table.write([1], {"response": ["unfinished"]}, partial=True)
    table.write([], completes=batch, trim=True)

    assert sorted(table.rows()) == [0, 1, 4, 5, 6, 7]
    assert table.take("rollout", 4).values == [{"prompt": "p1", "response": "unfinished"}]


@pytest.mark.parametrize("has_acknowledged", [False, True])
def test_a_row_that_is_being_trained_on_is_not_trimmed(open_table, has_acknowledged):
    table = open_table(stages={"rollout": ["prompt"], "train": ["response"]}, group_size=2)
    trainer = open_table(reader="trainer")
    table.add_groups([0], shared={"prompt": ["p"]})
    failed = table.take("rollout", 2)
    table.write([0, 1], {"response": ["early"] * 2})
    failed.release()
    again, trained = table.take("rollout", 2), trainer.take("train", 2, timeout=20)
    if has_acknowledged:
        trained.ack()
    table.write([0], {"response": ["late"]}, completes=again, trim=True)
    trained.ack()
    trainer.commit(trainer.state_dict())
    assert counters(table, "consumed", "dropped", "items") == (2, 0, 0)


def test_a_group_without_any_written_row_is_dropped_by_name(table):
    roll_out(table, [4])

    assert {(drop["group"], drop["reason"]) for drop in table.recent_drops()} == {(0, "unused")}
    assert counters(table, "items", "dropped_unused") == (1, 7)


def test_a_waiting_reader_gets_small_groups(table, open_table, background):
    taking = background(open_table().take, "reward", 8, timeout=20)
    roll_out(table, [0, 4])
    assert taking.result().keys == [0, 4]


def test_the_rows_are_back_when_a_stale_group_is_redone(open_table):
    table = open_table(stages={"check": ["prompt"], **STAGES}, group_size=4)
    table.add_groups([0], {"prompt": list("abcd")})
    consume(table, "check")
    roll_out(table, [1], version=0)
    score(table)

    assert not ready(table, "train", min_version=1, redo="rollout")
    assert not ready(table, "check")
    assert cells(roll_out(table, [0, 1, 3], version=1), "prompt") == list("abcd")
    assert score(table) == consume(table, "train", min_version=1) == [0, 1, 3]
    stats = table.stats()
    assert (stats["items"], stats["bytes"], stats["consumed"]) == (0, 0, 3)
    assert stats["produced"] == stats["consumed"] + stats["dropped"]


def test_they_are_back_only_if_the_stage_that_trimmed_them_is_redone(table):
    roll_out(table, [0, 4], version=0)
    score(table)
    assert not ready(table, "train", min_version=1, redo="reward")
    assert score(table) == [0, 4]

    table.redo("rollout", [4])
    assert ready(table, "rollout").keys == [4, 5, 6, 7]


def test_a_checkpoint_covers_a_trimmed_group(table, open_table):
    trainer = open_table(reader="trainer")
    roll_out(table, [1, 4])
    score(table)
    consume(trainer, "train", 4)
    assert trainer.state_dict()["used"]["groups"] == [[0, 0]]


def test_a_rank_with_only_fillers_trims_nothing(open_table):
    ranks = [open_table(stages=STAGES, group_size=2, rank=rank, world_size=2) for rank in (0, 1)]
    ranks[0].add_groups([0], shared={"prompt": ["p"]})
    ranks[0].finish()
    own, fillers = (rank.take("rollout", 2, pad=True, timeout=20) for rank in ranks)
    ranks[1].write(fillers.keys, {"response": [0, 0]}, completes=fillers, trim=True)
    ranks[0].write([0], {"response": [1]}, completes=own, trim=True)
    assert sorted(ranks[0].rows()) == [0]


def test_mistakes_and_lost_leases_trim_nothing(table, open_table):
    batch = table.take("rollout", 4)
    with pytest.raises(ValueError, match="trim needs completes"):
        table.write([0], {"response": [0]}, trim=True)
    with pytest.raises(TypeError, match="True or False"):
        table.write([0], {"response": [0]}, completes=batch, trim="no")
    open_table().reissue([0])
    with pytest.raises(rt.LeaseLost):
        table.write([0], {"response": [0]}, completes=batch, trim=True)
    assert counters(table, "items", "dropped") == (8, 0)
