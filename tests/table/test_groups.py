import pytest

import rl_transport as rt
from tests.support import eventually
from tests.table.support import STAGES, TRAIN, add, cells, consume, counters, ready, tokens

pytestmark = pytest.mark.core


def test_a_group_is_taken_only_when_whole_unless_single_rows_are_asked_for(open_table):
    table = open_table(stages=TRAIN, group_size=2)
    table.write([5, 0, 4, 3], {"x": [5, 0, 4, 3]})
    assert consume(table, "train") == [4, 5]
    assert table.missing("train") == {1: ["x"], 2: ["x"]}
    assert consume(table, "train", 1, whole_groups=False) == [0]
    table.write([1, 2], {"x": [1, 2]})
    assert consume(table, "train") == [1, 2, 3]
    assert counters(table, "items", "bytes") == (0, 0)


@pytest.mark.parametrize("remedy", ["reissue", "skip", "take the rest"])
def test_one_member_of_64_groups_never_arrives(open_table, remedy):
    trainer = open_table(stages={"rollout": ["prompt"], "train": ["response"]}, group_size=8)
    stuck, other = open_table(), open_table()
    rows = add(trainer, 512, "prompt")
    before = stuck.take("rollout", 77, whole_groups=False)
    held = stuck.take("rollout", 1, whole_groups=False)
    for batch in (before, ready(other, "rollout", whole_groups=False)):
        other.write(batch.keys, {"response": batch.keys}, completes=batch)
    with pytest.raises(rt.Timeout, match="'response' is missing in rows 77"):
        trainer.take("train", 512, timeout=0.1)
    assert trainer.missing("train") == {77: ["response"]}
    whole = [row for row in rows if row // 8 != 9]

    if remedy == "reissue":
        assert trainer.reissue([77], stage="reward of another name") == 0
        assert trainer.reissue([77], stage="rollout") == 1
        again = other.take("rollout", 1, whole_groups=False, timeout=10)
        assert (again[0].key, again[0].attempt) == (77, 2)
        other.write([77], {"response": [77]}, completes=again)
        with pytest.raises(rt.LeaseLost):
            stuck.write([77], {"response": ["late"]}, completes=held)
        assert cells(trainer.take("train", 512, timeout=30), "response") == rows
    elif remedy == "skip":
        trainer.drop([77])
        stuck.write([77], {"response": ["late"]}, completes=held)
        assert consume(trainer, "train") == whole
        assert counters(trainer, "items", "bytes", "dropped_discarded") == (0, 0, 8)
    else:
        assert trainer.take("train", 512, at_least=8).keys == whole


def test_a_stage_filters_out_a_group_of_its_own_batch(open_table):
    table = open_table(stages={"filter": ["x"], "train": ["advantage"]}, group_size=2)
    rows = add(table, 4)
    batch = table.take("filter", 4)
    table.drop([1])
    table.drop([0, 1])
    table.write(rows, {"advantage": rows}, completes=batch)
    assert consume(table, "train") == [2, 3]
    assert counters(table, "consumed", "dropped", "items", "bytes") == (2, 2, 0, 0)


def test_a_shared_cell_is_stored_once_and_lasts_as_long_as_any_of_its_rows(open_table):
    table = open_table(stages={"train": ["image", "x"]}, group_size=4)
    rows = [4, 5, 6, 7, 0, 1, 2, 3]
    table.write(rows, {"x": rows}, shared={"image": [tokens(1, 10_000), tokens(0, 10_000)]})
    assert 160_000 < table.stats()["bytes"] < 162_000
    assert consume(table, "train", 3, whole_groups=False) == [0, 1, 2]
    assert table.stats()["bytes"] > 160_000
    with ready(table, "train") as batch:
        assert [image[-1] for image in cells(batch, "image")] == [0, 1, 1, 1, 1]
    assert counters(table, "items", "bytes") == (0, 0)


def test_a_shared_cell_alone_makes_its_whole_group_ready(open_table):
    table = open_table(stages=STAGES, group_size=3)
    table.write([0], {}, shared={"prompt": ["why?"]})
    assert ready(table, "rollout", 3).values == [{"prompt": "why?"}] * 3
    assert table.allocate(3) == range(3, 6)


def test_allocate_does_not_go_into_a_group_that_was_begun_by_number(open_table):
    table = open_table(stages=TRAIN, group_size=4)
    table.write([0], {"x": [0]})
    assert table.allocate(4) == range(4, 8)


def test_allocate_does_not_hand_out_dropped_rows(open_table):
    table = open_table(stages=TRAIN, group_size=4)
    table.drop([0])
    assert add(table, 4) == consume(table, "train")


def test_a_group_with_one_stale_row_is_dropped_and_counted(open_table):
    table = open_table(stages=TRAIN, group_size=2)
    for row, version in enumerate([5, 3, 5, 6, None, None]):
        table.write([row], {"x": [row]}, version=version)
    table.write([2], {"y": [0]}, version=9)
    batch = ready(table, "train", min_version=5)
    assert [(item.key, item.version) for item in batch] == [(2, 5), (3, 6), (4, None), (5, None)]
    assert counters(table, "dropped_stale", "items") == (2, 4)


def test_a_timeout_says_that_rows_were_stale(open_table):
    table = open_table(stages=TRAIN)
    add(table, 3, version=1)
    with pytest.raises(rt.Timeout, match="3 rows were dropped as stale"):
        table.take("train", 1, min_version=2, timeout=0.5)


@pytest.mark.parametrize("limit", [{"max_rows": 2}, {"max_bytes": 12_000}], ids=str)
def test_limits_hold_back_only_the_first_write_of_a_group(open_table, background, limit):
    table = open_table(stages={"train": ["x", "y"]}, group_size=2, **limit)
    table.write([0], {"x": [tokens(0, 1000)]})
    with pytest.raises(rt.Timeout, match="no room"):
        table.write([2], {"x": [tokens(2, 1000)]}, timeout=0.3)
    table.write([1], {"x": [tokens(1, 1000)]}, timeout=10)
    table.write([0, 1], {"y": [tokens(0, 50_000)] * 2}, timeout=10)
    assert table.stats()["items"] == 2
    writing = background(open_table().write, [2], {"x": [tokens(2, 1000)]})
    eventually(lambda: table.stats()["blocked_writers"])
    assert consume(table, "train") == [0, 1]
    writing.result(20)
    assert table.missing("train") == {2: ["y"], 3: ["x", "y"]}


def test_what_can_never_fit_raises_full(open_table):
    table = open_table(stages=TRAIN, max_rows=4, max_bytes=10_000)
    with pytest.raises(rt.Full):
        table.write(range(5), {"x": range(5)}, timeout=10)
    with pytest.raises(rt.Full):
        table.write([0], {"x": [tokens(0, 2000)]}, timeout=10)
    with pytest.raises(rt.Full):
        table.take("train", 5, timeout=10)
    assert counters(table, "produced", "bytes") == (0, 0)


@pytest.mark.parametrize("relief", ["configure", "clear", "drop"])
def test_a_blocked_writer_goes_on_when_there_is_room(open_table, background, relief):
    table = open_table(stages=TRAIN, max_rows=1)
    add(table, 1)
    writing = background(open_table().write, [1], {"x": [1]})
    eventually(lambda: table.stats()["blocked_writers"])
    {
        "configure": lambda: table.configure(max_rows=2),
        "clear": table.clear,
        "drop": lambda: table.drop([0]),
    }[relief]()
    writing.result(20)
    assert 1 in consume(table, "train")
