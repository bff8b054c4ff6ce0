import concurrent.futures

import pytest

import rl_transport as rt
from tests.table.support import TRAIN, add, consume, counters, ready

ODD = ["", " ", "a b", "*", "-", "=", "1", "g0", "@", "%", "a:b/c,d", '{"}\n\0', "é🙂", "\udc80"]


@pytest.mark.core
def test_odd_names_stay_text(join):
    table = rt.Table(join(), "a: {b}*", stages={name: [name] for name in ODD})
    for name in ODD:
        assert table.missing(name) == ({0: [name]} if name != ODD[0] else {})
        table.write([0], {name: [name]})
        table.log(name, name)
        assert not table.done(name)
        with table.take(name, 1, timeout=10) as batch:
            assert batch.values == [{name: name}]
        assert table.done(name)
    assert table.metrics() == {name: name for name in ODD}
    assert counters(table, "consumed", "bytes") == (1, 0)


@pytest.mark.core
@pytest.mark.parametrize("stage", ["", "@", "a b"])
def test_a_stage_with_an_odd_name_gets_its_partial_cells(open_table, stage):
    table = open_table(stages={stage: ["x"]})
    table.write(add(table, 1), {"y": [1]}, partial=True, completes=ready(table, stage))
    assert ready(table, stage).values == [{"x": 0, "y": 1}]


@pytest.mark.core
def test_the_largest_row_numbers_and_versions_are_exact(open_table):
    table = open_table(stages=TRAIN, group_size=2)
    rows = [10**15 - 2, 10**15 - 1]
    table.write(rows, {"x": rows}, version=-rows[1])
    with ready(table, "train", min_version=-rows[1]) as batch:
        assert [(item.key, item.version) for item in batch] == [(row, -rows[1]) for row in rows]
    with pytest.raises(rt.Gone):
        table.write(rows, {"x": rows})


def test_one_write_and_one_take_hold_ten_thousand_rows(open_table):
    table = open_table(stages=TRAIN, group_size=2000)
    assert add(table, 10_000) == consume(table, "train", 10_000)
    assert counters(table, "items", "bytes") == (0, 0)


BAD_CALLS = [
    (TypeError, "rows", lambda t: t.write(0, {"x": [0]})),
    (TypeError, "rows", lambda t: t.write([0.5], {"x": [0]})),
    (ValueError, "rows", lambda t: t.write([-1], {"x": [0]})),
    (TypeError, "columns", lambda t: t.write([0], [0])),
    (TypeError, "column's name", lambda t: t.write([0], {1: [0]})),
    (TypeError, "must be a list", lambda t: t.write([0, 1], {"x": "ab"})),
    (ValueError, "1 cells for 2 rows", lambda t: t.write([0, 1], {"x": [0]})),
    (ValueError, "2 cells for 1 groups", lambda t: t.write([0, 1], {}, shared={"x": [0, 1]})),
    (ValueError, "flags", lambda t: t.write([0], {"x": [0]}, partial=[True, False])),
    (TypeError, "version", lambda t: t.write([0], {"x": [0]}, version="3")),
    (ValueError, "at most", lambda t: t.write(range(50_001), {"x": range(50_001)})),
    (ValueError, "no stage 'trian'.*train", lambda t: t.take("trian", 2, timeout=5)),
    (ValueError, "no stage", lambda t: t.done("trian")),
    (ValueError, "no stage", lambda t: t.missing("trian")),
    (TypeError, "stage", lambda t: t.take(None, 2)),
    (ValueError, "multiple of group_size", lambda t: t.take("train", 3, timeout=5)),
    (ValueError, "count", lambda t: t.take("train", 0)),
    (ValueError, "at_least", lambda t: t.take("train", 2, at_least=3)),
    (ValueError, "not among", lambda t: t.take("train", 2, columns=["y"], timeout=5)),
    (TypeError, "balance", lambda t: t.take("train", 2, balance="x")),
    (ValueError, "timeout", lambda t: t.take("train", 2, timeout=-1)),
    (TypeError, "columns", lambda t: t.read([0], "x")),
    (TypeError, "rows", lambda t: t.drop(0)),
    (ValueError, "count", lambda t: t.allocate(-1)),
    (ValueError, "at most", lambda t: t.log("big", bytes(2**20))),
    (ValueError, "named reader", lambda t: t.state_dict()),
]


def test_bad_calls_name_their_cause_and_change_nothing(open_table):
    table = open_table(stages=TRAIN, group_size=2)
    for error, words, call in BAD_CALLS:
        with pytest.raises(error, match=words):
            call(table)
    assert counters(table, "produced", "bytes") == (0, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"stages": ["train"]},
        {"stages": {"train": "x"}},
        {"group_size": 0},
        {"max_rows": 0},
        {"max_bytes": "much"},
        {"via": "post"},
        {"rank": 0},
        {"rank": 2, "world_size": 2},
        {"replica_rank": 1},
    ],
    ids=str,
)
def test_bad_settings_are_refused_by_name(open_table, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        open_table(**options)


def test_completes_must_be_a_batch_taken_from_this_table(join, run_name):
    run = join()
    table, sibling, namesake = (
        rt.Table(where, name, stages=TRAIN, reader="trainer")
        for where, name in [(run, "a"), (run, "b"), (join(run=f"{run_name}-other"), "a")]
    )
    for each in (table, sibling, namesake):
        add(each, 1)
    held = table.take("train", 1)
    for batch in (table.read([0], ["x"]), sibling.take("train", 1), namesake.take("train", 1)):
        with pytest.raises(ValueError, match="completes"):
            table.write([0], {"y": [0]}, completes=batch)
    held.ack()


@pytest.mark.core
def test_settings_are_stored_and_those_that_shape_rows_freeze(open_table):
    table = open_table(stages={"a": ["x"], "b": ["x"]}, group_size=2)
    open_table(stages={"b": ("x",), "a": ["x"]})
    for other in ({"stages": TRAIN}, {"group_size": 4}):
        with pytest.raises(rt.ConfigMismatch):
            open_table(**other)
    add(table, 2)
    for other in ({"stages": TRAIN}, {"group_size": 4}):
        with pytest.raises(rt.ConfigMismatch, match="first write"):
            table.configure(**other)


@pytest.mark.core
def test_a_worker_may_start_before_the_stages_are_declared(open_table, background):
    taking = background(open_table().take, "train", 2, timeout=30)
    with pytest.raises(concurrent.futures.TimeoutError):
        taking.result(0.3)
    rows = add(open_table(stages=TRAIN, group_size=2), 2)
    assert taking.result(30).keys == rows
