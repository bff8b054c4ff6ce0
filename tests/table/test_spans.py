"""Rows that fare alike are booked together, and apart from the moment that they differ."""

import numpy as np
import pytest

import rl_transport as rt
from tests.table.support import TRAIN, add, cells, consume, counters, ready, tokens

TWO = {"a": ["x"], "b": ["x", "y"]}


def entries(server, run_name):
    (key,) = server.client.scan_iter(f"*{run_name}*samples:rows")
    return sorted(field.decode() for field in server.client.hkeys(key))


@pytest.mark.parametrize("make", [float, tokens, str], ids=["numbers", "arrays", "unbundled"])
def test_a_group_stays_one_span_through_its_stages(open_table, server, run_name, make):
    table = open_table(stages=TWO, group_size=8)
    table.write(rows := table.allocate(16), {"x": list(map(make, rows))}, version=1)
    ready(table, "a", 16).release()
    batch = ready(table, "a", 16, whole_groups=False)
    table.write(batch.keys, {"y": list(map(make, rows))}, completes=batch, version=2)
    assert table.read([11, 3], ["y"]).keys == [11, 3]
    assert entries(server, run_name) == ["0", "8", "g0", "g1"]
    np.testing.assert_equal(cells(ready(table, "b"), "y"), list(map(make, rows)))


def test_a_large_group_costs_no_more_commands_than_a_small_one(join, server):
    def commands(size):
        table, least = rt.Table(join(), f"of {size}", stages=TWO, group_size=size), []
        for _ in range(5):  # a heartbeat may fall into a round
            before = server.client.info("stats")["total_commands_processed"]
            table.write(table.allocate(size), {"x": [tokens(0)] * size})
            batch = table.take("a", size)
            table.write(batch.keys, {"y": [1.0] * size}, completes=batch)
            table.take("b", size).ack()
            least.append(server.client.info("stats")["total_commands_processed"] - before)
        return min(least)

    assert commands(64) <= commands(2) + 5


def test_only_the_rows_that_differ_are_cut_out(open_table, server, run_name):
    table = open_table(stages=TWO, group_size=8)
    table.write(table.allocate(8), {"x": [tokens(row) for row in range(8)]})
    before = table.stats()["bytes"]
    table.write([3, 4], {"y": [3.0, 4.0]}, version=7)
    assert entries(server, run_name) == ["0", "3", "5", "g0"]
    assert consume(table, "b", whole_groups=False) == [3, 4]
    table.erase([3, 4], ["y"])
    assert table.stats()["bytes"] == before
    batch = ready(table, "a", 8)
    assert [item.version for item in batch] == [None] * 3 + [7, 7] + [None] * 3
    np.testing.assert_equal(cells(batch, "x"), [tokens(row) for row in range(8)])


def test_a_span_that_is_cut_keeps_what_its_stages_have_done(open_table):
    table = open_table(stages={"a": ["x"], "b": ["x"]}, group_size=4)
    rows, named = add(table, 4), open_table(reader="trainer")
    consume(table, "a")
    consume(named, "b")
    kept = table.stats()["kept_bytes"]
    table.redo("a", rows[1:2])
    assert counters(table, "items", "consumed", "kept_bytes") == (1, 3, kept * 3 // 4)
    assert consume(table, "a") == rows[1:2]
    named.state_dict()
    named.commit()
    assert counters(table, "items", "consumed", "bytes", "kept_bytes") == (0, 4, 0, 0)


def test_a_survey_follows_spans_that_are_cut_and_freed(open_table):
    table = open_table(stages=TRAIN, group_size=8)
    add(table, 16)
    assert sorted(table.rows()) == list(range(16))
    table.complete("train", [2, 3, 7, 8])
    assert table.claim("train", [5])
    found = table.rows()
    assert sorted(found) == [0, 1, 4, 5, 6, *range(9, 16)]
    assert [row for row in found if found[row].leased] == [5]
    table.drop([15])
    assert sorted(table.rows()) == [0, 1, 4, 5, 6]


def test_a_group_of_several_spans_is_taken_whole(open_table):
    table = open_table(stages=TWO, group_size=150)
    table.write(rows := table.allocate(300), {"x": list(rows)}, shared={"y": [["p"], ["q"]]})
    batch = ready(table, "b", 300)
    assert batch.values == [{"x": row, "y": ["pq"[row // 150]]} for row in rows]
    assert len({id(cell) for cell in cells(batch, "y")}) == 2


def test_a_row_that_is_named_twice_gets_its_last_cell(open_table):
    table = open_table(stages=TRAIN, group_size=4)
    table.write([0, 1, 1, 2, 3, 0], {"x": ["a", "b", "c", "d", "e", "f"]})
    with ready(table, "train") as batch:
        assert cells(batch, "x") == ["f", "c", "d", "e"]
    assert counters(table, "items", "bytes") == (0, 0)


def test_numbers_keep_their_types_in_a_bundle(open_table, server, run_name):
    numbers = [1, 2.5, True, np.float32(0.5), np.int64(-3), np.bool_(False), 2**70, -(2**63), 7]
    table = open_table(stages=TRAIN)
    table.write(table.allocate(len(numbers)), {"x": numbers})
    with rt.Observer(server.url) as observer:
        (part,) = observer.peek(run_name, "samples", 1)["parts"]
    assert part["structure"] == {"type": "float", "value": "2.5"}
    found = cells(ready(table, "train"), "x")
    assert [(type(each), each) for each in found] == [(type(each), each) for each in numbers]
