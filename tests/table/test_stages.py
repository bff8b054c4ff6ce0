import numpy as np
import pytest

import rl_transport as rt
from rl_transport._run import waiting
from tests.support import eventually
from tests.table.support import STAGES, TRAIN, add, cells, consume, counters, ready, tokens

pytestmark = pytest.mark.core


def test_rows_pass_each_stage_once_and_are_freed_after_the_last(open_table):
    table = open_table(stages=STAGES)
    assert not table.done("rollout")
    rows = add(table, 3, "prompt")
    for stage, column in [("rollout", "response"), ("reward", "reward")]:
        assert not ready(table, "train")
        batch = table.take(stage, 3, timeout=10)
        assert batch.keys == rows
        assert not ready(table, stage)
        assert not table.done(stage)
        table.write(batch.keys, {column: [f"{column} {row}" for row in rows]}, completes=batch)
        assert table.done(stage)
        assert not ready(table, stage)
    with table.take("train", 3, timeout=10) as batch:
        assert batch[1].value == {"prompt": 1, "response": "response 1", "reward": "reward 1"}
        assert counters(table, "items", "in_flight") == (3, 3)
    assert counters(table, "produced", "consumed", "items", "bytes") == (3, 3, 0, 0)
    assert table.done("train")


def test_a_row_stays_until_stages_that_run_side_by_side_are_all_done(open_table):
    table = open_table(stages={"left": ["x"], "right": ["x"]})
    add(table, 2)
    assert consume(table, "right") == [0, 1]
    assert consume(table, "left", 1) == [0]
    assert counters(table, "items", "consumed") == (1, 1)


def test_a_reader_gets_only_the_columns_that_it_asks_for(open_table):
    table = open_table(stages={"one": ["a", "b"], "two": ["a", "b"]})
    table.write([0], {"a": [1], "b": [2], "c": [3]})
    assert ready(table, "one").values == [{"a": 1, "b": 2}]
    assert ready(table, "two", columns=["b"]).values == [{"b": 2}]
    assert table.read([0], ["c", "a"]).values == [{"c": 3, "a": 1}]


def test_a_stage_without_declared_columns_needs_what_its_reader_says(open_table):
    table = open_table(stages={"train": None})
    table.write([0, 1], {"a": [0, 1]})
    table.write([1], {"b": [2]})
    with pytest.raises(ValueError, match="columns="):
        ready(table, "train")
    assert consume(table, "train", columns=["a", "b"]) == [1]
    assert consume(table, "train", columns=["a"]) == [0]


@pytest.mark.parametrize("lengths", [[5, 9], [7, 7], [7]])
def test_ragged_cells_come_back_alike_whatever_their_lengths(open_table, lengths):
    table = open_table(stages=TRAIN)
    written = [np.arange(4 * n, dtype=np.float32).reshape(4, n) for n in lengths]
    table.write(range(len(lengths)), {"x": written})
    found = cells(ready(table, "train"), "x")
    assert [(type(cell), cell.shape) for cell in found] == [(np.ndarray, (4, n)) for n in lengths]
    assert all(np.array_equal(a, b) for a, b in zip(found, written, strict=True))
    padded, told = rt.collate(found, axis=1)
    assert (padded.shape, list(told)) == ((len(lengths), 4, max(lengths)), lengths)


def test_cells_hold_any_value_and_are_stored_unpadded(open_table):
    table = open_table(stages=TRAIN)
    values = [None, "text", b"\0", {"a": (1, [2.5])}, [], False]
    table.write(range(6), {"x": values})
    with ready(table, "train") as batch:
        assert cells(batch, "x") == values
    table.write(range(6, 16), {"x": [tokens(0, 10_000)] + [tokens(0, 1)] * 9})
    assert 80_000 < table.stats()["bytes"] < 82_000


def test_a_take_is_woken_and_does_not_poll(open_table, background, monkeypatch):
    monkeypatch.setattr(waiting, "POLL_SECONDS", 100)
    table, reader = open_table(stages=STAGES), open_table()
    taking = background(reader.take, "reward", 2)
    reading = background(reader.read, [1], ["response"])
    rows = add(table, 2, "prompt")
    eventually(lambda: table.stats()["writers"] == 2)
    table.write(rows, {"response": ["a", "b"]})
    assert cells(taking.result(20), "response") == ["a", "b"]
    assert reading.result(20).values == [{"response": "b"}]


def test_readers_of_one_stage_split_its_rows(open_table, background):
    table = open_table(stages=TRAIN)

    def drain(reader):
        seen = []
        for batch in reader.batches("train", 3, timeout=30):
            with batch:
                seen += batch.keys
        return seen

    shared = open_table()
    draining = [background(drain, reader) for reader in (shared, shared, open_table())]
    for _ in range(5):
        add(table, 10)
    table.finish()
    assert sorted(row for each in draining for row in each.result(60)) == list(range(50))


def test_a_timeout_consumes_nothing_and_at_least_takes_what_there_is(open_table):
    table = open_table(stages=TRAIN)
    add(table, 3)
    with pytest.raises(rt.Timeout, match="3 of 4 rows"):
        table.take("train", 4, timeout=0.05)
    assert [(item.key, item.attempt) for item in table.take("train", 4, at_least=2)] == [
        (0, 1),
        (1, 1),
        (2, 1),
    ]


def test_a_released_batch_comes_back_as_a_second_attempt(open_table):
    table = open_table(stages=TRAIN)
    add(table, 2)
    with pytest.raises(ZeroDivisionError), table.take("train", 1):
        _ = 1 / 0
    assert [(item.key, item.attempt) for item in ready(table, "train")] == [(0, 2), (1, 1)]


@pytest.mark.parametrize("ending", ["release", "ack", "reissue", "close"])
def test_nothing_is_stored_for_a_lease_that_has_ended(open_table, ending):
    table, worker = open_table(stages=STAGES), open_table()
    rows = add(table, 2, "prompt")
    batch = worker.take("rollout", 2)
    before = table.stats()["bytes"]
    if ending == "reissue":
        assert table.reissue([1]) == 2
    else:
        getattr(worker if ending == "close" else batch, ending)()
    with pytest.raises(rt.LeaseLost):
        table.write(rows, {"response": [tokens(0, 5000)] * 2}, completes=batch)
    assert table.missing("reward") == {0: ["response"], 1: ["response"]}
    assert table.stats()["bytes"] == before


def test_a_write_that_cannot_be_encoded_stores_nothing_and_keeps_the_lease(open_table):
    table = open_table(stages=STAGES)
    rows = add(table, 2, "prompt")
    batch = table.take("rollout", 2)
    with pytest.raises(rt.CodecError, match="'response' of row 1"):
        table.write(rows, {"response": ["fine", object()]}, completes=batch)
    assert not ready(table, "reward")
    table.write(rows, {"response": ["a", "b"]}, completes=batch)
    assert table.done("rollout")


def test_read_takes_nothing_and_says_why_it_cannot_return(open_table):
    table = open_table(stages=TRAIN)
    add(table, 3)
    with table.read([2, 0], ["x"]) as batch:
        assert cells(batch, "x") == batch.keys == [2, 0]
    assert len(table.read([], ["x"])) == 0
    with pytest.raises(rt.Timeout, match="'y' is missing in rows 1"):
        table.read([1], ["x", "y"], timeout=0.05)
    assert consume(table, "train", 1) == [0]
    with pytest.raises(rt.Gone, match="row 0"):
        table.read([1, 0], ["x"])
    table.finish()
    with pytest.raises(rt.Finished):
        table.read([7], ["x"], timeout=10)


def test_finish_stops_new_rows_and_lets_every_stage_drain(open_table, background):
    table = open_table(stages={"rollout": ["prompt"], "train": ["response"]})
    rows = add(table, 3, "prompt")
    table.finish()
    with pytest.raises(rt.Finished):
        table.allocate(1)
    with pytest.raises(rt.Finished):
        table.write([3], {"prompt": [3]})
    training = background(open_table().take, "train", 8, timeout=30)
    for batch in table.batches("rollout", 2, timeout=10):
        table.write(batch.keys, {"response": batch.keys}, completes=batch)
    with training.result(30) as batch:
        assert batch.keys == rows
    with pytest.raises(rt.Finished):
        table.take("train", 1, timeout=10)


def test_a_late_write_cannot_land_in_the_round_after_clear(open_table):
    table, slow = open_table(stages=STAGES, group_size=2), open_table()
    old = add(table, 2, "prompt")
    unwritten = slow.allocate(1)
    batch = slow.take("rollout", 2)
    table.log("loss", 1.0)
    table.finish()
    table.clear()
    assert counters(table, "items", "bytes", "in_flight", "dropped_discarded") == (0, 0, 0, 2)
    assert table.metrics() == {}
    assert not table.done("rollout")
    assert add(table, 2, "prompt") == [4, 5]
    with pytest.raises(rt.LeaseLost):
        slow.write(old, {"response": old}, completes=batch)
    for rows in (old, unwritten):
        with pytest.raises(rt.Gone, match="allocate"):
            slow.write(rows, {"response": rows})
    assert table.missing("reward") == {4: ["response"], 5: ["response"]}
    assert table.stats()["items"] == 2


def test_metrics_are_set_or_appended_to(open_table):
    stage, trainer = open_table(), open_table()
    stage.log("rate", 1)
    stage.log("rate", {"rows": 2.5})
    for length in (3, 4):
        stage.log("length", length, append=True)
    assert trainer.metrics(reset=True) == {"rate": {"rows": 2.5}, "length": [3, 4]}
    assert trainer.metrics() == {"rate": {"rows": 2.5}}
    stage.log("length", 5, append=True)
    assert trainer.metrics()["length"] == [5]
