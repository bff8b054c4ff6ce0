"""Seeing every row of a table, and claiming rows by number."""

import pytest

import rl_transport as rt
from tests.support import eventually

pytestmark = pytest.mark.core
STAGES = {"score": ["text"], "any": None}


@pytest.fixture
def table(join):
    table = rt.Table(join(), "rows", stages=STAGES)
    table.write(range(4), {"text": ["a", "b", "c", "d"]})
    return table


def test_rows_follow_every_kind_of_change(join):
    table = rt.Table(join(), "rows", stages=STAGES, group_size=2)
    other = rt.Table(join(), "rows")
    assert other.rows() == {}
    table.write(range(4), {"text": list("abcd")}, partial=[False, False, False, True])
    assert [row.partial for _, row in sorted(other.rows().items())] == [set()] * 3 + [{"text"}]
    table.write([0], {}, shared={"odd name=\n": [1]})
    assert other.rows()[1].whole == {"text", "odd name=\n"}
    batch = table.take("score", 2)
    assert other.rows()[0].leased == {"score"}
    batch.release()
    assert other.rows()[0].returns == {"score": 1}
    table.take("score", 2).ack()
    assert (other.rows()[0].leased, other.rows()[0].done) == (set(), {"score"})
    table.drop([0])
    assert other.rows().keys() == {2, 3}
    table.clear()
    assert other.rows() == {}


def test_watch_sees_a_write_and_then_times_out(table, join, background):
    other = rt.Table(join(), "rows")
    seen = background(lambda: next(rows for rows in other.watch(timeout=30) if 4 in rows))
    table.write([4], {"text": ["e"]})
    assert seen.result()[4].whole == {"text"}
    with pytest.raises(rt.Timeout, match="watched"):
        list(other.watch(timeout=0))


def test_a_claim_gets_all_its_rows_or_none(table):
    table.write([4], {"other": [0]})
    assert table.claim("score", [1, 2])
    assert not any(table.claim("score", [0, row]) for row in (2, 4, 99))
    assert not table.claim("score", [0], below=2)
    assert table.claim("score", [0], below=3)
    assert table.claim("any", [4])
    assert table.take("score", 4, at_least=1).keys == [3]


def test_rows_that_were_not_completed_come_back(table, join):
    other = rt.Table(join(), "rows")
    other.claim("score", [0, 1, 2])
    table.complete("score", [1])
    table.redo("score", [2])
    assert table.claim("score", [2])
    other.close()
    eventually(lambda: table.rows()[0].returns == {"score": 1})
    assert table.take("score", 4, at_least=1).keys == [0, 3]
    assert table.stats()["in_flight"] == 3


def test_completing_every_stage_frees_a_row_and_redo_prevents_it(table):
    table.complete("score", [0, 1, 1])
    table.redo("score", [1])
    table.complete("any", [0, 1])
    assert table.rows().keys() == {1, 2, 3}
    assert table.stats()["consumed"] == 1


def test_erased_cells_are_freed_and_waited_for(table):
    before = table.stats()["bytes"]
    table.write([0], {"large": [bytes(100_000)]})
    table.erase([0, 99], ["large"])
    assert table.stats()["bytes"] == before
    table.erase([0], ["text"])
    assert table.missing("score") == {0: ["text"]}


def test_bad_arguments_are_named(table):
    for call in (table.claim, table.complete, table.redo):
        with pytest.raises(ValueError, match="no stage 'nobody'"):
            call("nobody", [0])
    with pytest.raises(ValueError, match="empty"):
        table.claim("score", [])
