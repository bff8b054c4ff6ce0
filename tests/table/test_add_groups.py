"""Groups that are numbered by their prompt's index."""

import pytest

import rl_transport as rt
from tests.table.support import cells, consume, counters, ready

STAGES = {"train": ["prompt"]}


def feed(table, indices, **options):
    return table.add_groups(indices, shared={"prompt": [f"p{n}" for n in indices]}, **options)


@pytest.mark.core
def test_a_feeder_that_starts_again_adds_only_what_is_new(open_table):
    table = open_table(stages=STAGES, group_size=2)
    assert feed(table, [5, 1, 3]) == [5, 1, 3]
    assert consume(table, "train", 2) == [2, 3]
    table.drop([6])
    assert table.add_groups([3, 0, 5, 1], shared={"prompt": ["again"] * 4}) == [0]
    assert cells(ready(table, "train"), "prompt") == ["again", "again", "p5", "p5"]
    assert counters(table, "produced", "consumed", "dropped") == (8, 2, 2)
    assert not table.stats().get("late_cells")


def test_columns_have_a_cell_for_each_row(open_table):
    table = open_table(stages={"train": ["prompt", "seed"]}, group_size=2)
    table.add_groups([7, 2], {"seed": [1, 2, 3, 4]}, shared={"prompt": ["a", "b"]}, version=3)
    batch = ready(table, "train")
    assert (batch.keys, cells(batch, "seed")) == ([4, 5, 14, 15], [3, 4, 1, 2])
    assert {item.version for item in batch} == {3}


def test_an_index_alone_makes_a_group(open_table):
    table = open_table(stages={"rollout": []}, group_size=2)
    assert table.add_groups([1]) == [1] and table.add_groups([]) == []
    assert consume(table, "rollout") == [2, 3] and counters(table, "items", "bytes") == (0, 0)


def test_clear_forgets_no_index_and_uses_up_none(open_table):
    table = open_table(stages=STAGES)
    odd = range(1, 6000, 2)
    feed(table, odd)
    consume(table, "train", 10)
    table.clear()
    assert feed(table, range(6000)) == list(range(0, 6000, 2))


def test_only_new_groups_need_room_or_an_open_table(open_table):
    table = open_table(stages=STAGES, max_rows=2)
    feed(table, [0, 1])
    assert feed(table, [0, 1], timeout=0) == []
    with pytest.raises(rt.Timeout):
        feed(table, [1, 2], timeout=0)
    table.finish()
    assert feed(table, [0, 1]) == []
    with pytest.raises(rt.Finished):
        feed(table, [2])


def test_feeders_side_by_side_add_each_group_once(open_table, background):
    tables = [open_table(stages=STAGES, group_size=4) for _ in range(3)]

    def feed_all(table):
        return [n for start in range(0, 900, 300) for n in feed(table, range(start, start + 300))]

    added = [future.result() for future in [background(feed_all, table) for table in tables]]
    assert sorted(n for each in added for n in each) == list(range(900))


def test_it_cannot_be_mixed_with_allocate(join):
    run = join()
    indexed, allocated = (rt.Table(run, name, stages=STAGES) for name in "ab")
    feed(indexed, [0])
    allocated.allocate(1)
    with pytest.raises(ValueError, match="numbered by add_groups"):
        indexed.allocate(1)
    with pytest.raises(ValueError, match="numbered by allocate"):
        feed(allocated, [9])
    assert allocated.stats()["produced"] == 0


@pytest.mark.parametrize(
    ("indices", "options", "words"),
    [
        ([1, 1], {}, "1 more than once"),
        ([-1], {}, "indices"),
        ([10**15 - 1], {}, "indices"),
        ([0], {"columns": {"seed": [1]}}, "1 cells for 2 rows"),
        ([0], {"shared": {"prompt": [1, 2]}}, "2 cells for 1 groups"),
    ],
)
def test_bad_arguments(open_table, indices, options, words):
    table = open_table(stages=STAGES, group_size=2)
    with pytest.raises(ValueError, match=words):
        table.add_groups(indices, **options)
    assert table.stats()["produced"] == 0
