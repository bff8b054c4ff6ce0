"""A reader that has lost its lease cannot change those rows."""

import asyncio

import pytest

import rl_transport as rt
from rl_transport import aio
from rl_transport._objects.table import holds
from tests.support import eventually
from tests.table.support import add, cells, counters, ready

STAGES = {"rollout": ["x"], "train": ["response"]}
CHANGES = {
    "write": lambda table, rows: table.write(rows, {"response": ["late"] * len(rows)}),
    "partial": lambda t, rows: t.write(rows, {"response": ["late"] * len(rows)}, partial=True),
    "shared": lambda table, rows: table.write(rows[:1], shared={"note": ["late"]}),
    "drop": lambda table, rows: table.drop(rows),
    "erase": lambda table, rows: table.erase(rows, ["response"]),
    "complete": lambda table, rows: table.complete("rollout", rows),
    "redo": lambda table, rows: table.redo("rollout", rows),
    "reissue": lambda table, rows: table.reissue(rows),
}


def run_out(table):
    table.configure(lease_timeout=0.001)
    eventually(lambda: not table.stats()["leased:rollout"])
    table.configure(lease_timeout=None)


LOSSES = {
    "timeout": run_out,
    "reissue": lambda table: table.reissue([0]),
    "redo": lambda table: table.redo("rollout", [0, 1]),
}


def answer(table, batch):
    table.write(batch.keys, {"response": ["answer"] * len(batch)}, completes=batch)


def assert_refused(late, rows, other):
    before = other.rows()
    for change in CHANGES.values():
        with pytest.raises(rt.LeaseLost):
            change(late, rows)
    assert other.rows() == before


@pytest.fixture
def pair(open_table):
    slow = open_table(stages=STAGES, group_size=2)
    add(slow, 2)
    return slow, open_table()


@pytest.mark.core
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("claims", [False, True])
def test_no_call_changes_lost_rows_before_during_or_after_the_next_attempt(pair, loss, claims):
    slow, fast = pair
    assert slow.claim("rollout", [0, 1]) if claims else slow.take("rollout", 2)
    LOSSES[loss](fast)
    assert_refused(slow, [0, 1], fast)
    batch = fast.take("rollout", 2)
    assert_refused(slow, [1], fast)
    answer(fast, batch)
    assert_refused(slow, [0, 1], fast)
    assert cells(ready(fast, "train"), "response") == ["answer"] * 2


def test_learning_of_the_loss_does_not_lift_the_ban(pair):
    slow, fast = pair
    batch = slow.take("rollout", 2)
    fast.reissue([0])
    with pytest.raises(rt.LeaseLost), batch:
        pass
    batch.release()
    assert_refused(slow, batch.keys, fast)
    slow.drop(slow.rows())
    assert counters(fast, "dropped_discarded") == (2,)


@pytest.mark.parametrize("name", ["drop", "erase", "complete", "redo", "reissue"])
def test_a_dict_of_lost_rows_does_not_pass_for_a_look_at_the_table(pair, name):
    slow, fast = pair
    old = slow.take("rollout", 2)
    fast.reissue([0])
    missing = slow.missing("train")
    answer(fast, fast.take("rollout", 2))
    for reasons in (dict.fromkeys(old.keys, "tool failed"), dict(missing), dict(slow.rows())):
        with pytest.raises(rt.LeaseLost):
            CHANGES[name](slow, reasons)
    assert cells(ready(fast, "train"), "response") == ["answer"] * 2


def test_a_dict_may_name_rows_that_are_still_held(pair):
    table, _ = pair
    table.drop(dict.fromkeys(table.take("rollout", 2).keys, "tool failed"))
    assert counters(table, "dropped_discarded") == (2,)


@pytest.mark.parametrize(
    "look", [lambda t: t.rows(), lambda t: next(t.watch()), lambda t: t.missing("train")]
)
def test_a_look_at_the_table_may_name_lost_rows(pair, look):
    slow, fast = pair
    slow.take("rollout", 2)
    fast.reissue([0])
    slow.drop(look(slow))
    assert counters(fast, "dropped_discarded") == (2,)


def test_the_missing_columns_can_be_logged(pair):
    table, _ = pair
    table.log("missing", table.missing("train"))
    assert table.metrics() == {"missing": {0: ["response"], 1: ["response"]}}


def test_an_overdue_lease_is_lost_though_nobody_has_asked_for_its_rows(pair):
    slow, _ = pair
    batch = slow.take("rollout", 2)
    slow.configure(lease_timeout=0.001)
    eventually(lambda: slow.stats()["lease_timeouts"])
    with pytest.raises(rt.LeaseLost):
        CHANGES["partial"](slow, batch.keys)


def hang_and_write(pipe, url, name):
    with rt.connect(url, name, heartbeat_timeout=0.5) as run:
        table = rt.Table(run, "samples")
        pipe.send((batch := table.take("rollout", 2)).keys)
        pipe.recv()
        with pytest.raises(rt.LeaseLost):
            CHANGES["partial"](table, batch.keys)
        pipe.send("refused")


def test_a_reader_that_was_paused_past_its_heartbeat(pair, spawn, server, run_name):
    _, fast = pair
    child = spawn(hang_and_write, server.url, run_name)
    assert child.receive() == [0, 1]
    child.pause()
    answer(fast, fast.take("rollout", 2, timeout=30))
    child.resume()
    child.send("go on")
    assert child.receive() == "refused"
    assert cells(ready(fast, "train"), "response") == ["answer"] * 2


def test_two_attempts_through_one_handle_are_told_apart(pair):
    table, other = pair
    old = table.take("rollout", 2)
    other.reissue([0])
    new = table.take("rollout", 2)
    for late in (old.keys, old[:1]):
        assert_refused(table, late, other)
    with pytest.raises(rt.LeaseLost, match=r"pass the batch's items or batch\.keys"):
        CHANGES["partial"](table, [0])
    table.write(new.keys, {"response": ["turn", "turn"]}, partial=True)
    table.write([new[1]], {"response": ["turn 2"]}, partial=True)
    assert cells(other.read([0, 1], ["response"], partial=True), "response") == ["turn", "turn 2"]
    table.write([0, 1], {"response": ["answer"] * 2}, completes=new)
    assert_refused(table, [0], other)
    old.release()
    assert_refused(table, list(old), other)
    assert cells(ready(other, "train"), "response") == ["answer"] * 2


@pytest.mark.parametrize("releases", [False, True])
def test_a_reader_that_has_moved_on_may_write_rows_that_it_takes_again(pair, releases):
    table, other = pair
    batch = table.take("rollout", 2)
    other.reissue([0])
    if releases:
        (old := batch).release()
        assert old.keys == [0, 1]
    batch = table.take("rollout", 2)
    table.write([0, 1], {"response": ["a", "b"]})
    batch.ack()
    table.write([0], {"response": ["c"]})
    assert cells(ready(other, "train"), "response") == ["c", "b"]


def test_released_rows_may_be_written_until_another_takes_them_and_dropped_at_any_time(pair):
    table, other = pair
    table.take("rollout", 2).release()
    table.write([0], {"x": ["mended"]})
    assert cells(other.take("rollout", 2), "x") == ["mended", 1]
    for name in ("write", "partial", "erase"):
        with pytest.raises(rt.LeaseLost):
            CHANGES[name](table, [0])
    table.drop([0])
    assert counters(table, "items") == (0,)


def test_a_batch_that_has_lost_one_row_is_refused_and_its_others_are_offered_again(open_table):
    slow, other = open_table(stages=STAGES), open_table()
    add(slow, 3000)
    batch = slow.take("rollout", 3000)
    other.write([2999], {"response": ["by hand"]})
    other.complete("rollout", [2999])
    slow.write(range(2999), {"note": range(2999)})
    with pytest.raises(rt.LeaseLost):
        answer(slow, batch)
    assert cells(ready(other, "train"), "response") == ["by hand"]
    assert counters(other, "waiting:rollout", "in_flight") == (2999, 1)


def test_completing_one_batch_does_not_carry_a_lost_row_along(open_table):
    table = open_table(stages=STAGES)
    add(table, 2)
    _, kept = table.take("rollout", 1), table.take("rollout", 1)
    open_table().reissue([0])
    with pytest.raises(rt.LeaseLost):
        table.write([0, 1], {"response": ["late", "answer"]}, completes=kept)
    answer(table, kept)
    assert ready(table, "train").keys == [1]


def test_a_rank_that_has_been_replaced(open_table):
    old = open_table(stages=STAGES, reader="r", rank=0, world_size=1)
    add(old, 1)
    batch = old.take("rollout", 1)
    new = open_table(reader="r", rank=0, world_size=1)
    assert new.take("rollout", 1).keys == batch.keys
    assert_refused(old, batch.keys, new)


def test_progress_belongs_to_the_stage_of_its_batch_though_the_handle_took_another_since(pair):
    table, other = pair
    batch = table.take("rollout", 2)
    ready(table, "train")
    table.write(batch.keys, {"response": ["turn", "turn"]}, partial=True)
    batch.release()
    assert cells(other.take("rollout", 2), "response") == ["turn"] * 2


def test_awaited_calls(pair):
    async def late():
        table = aio.wrap(slow)
        batch = await table.take("rollout", 2)
        fast.reissue([0])
        again = await table.take("rollout", 2)
        for change in CHANGES.values():
            with pytest.raises(rt.LeaseLost):
                await change(table, batch.keys)
        await table.write(again.keys, {"response": ["answer"] * 2})
        await again.ack()

    slow, fast = pair
    asyncio.run(late())
    assert cells(ready(fast, "train"), "response") == ["answer"] * 2


def test_a_handle_forgets_freed_rows_and_keeps_the_lost_ones_that_are_stored(
    open_table, monkeypatch
):
    monkeypatch.setattr(holds, "_LEAST_TO_SWEEP", 8)
    table, other = open_table(stages=STAGES), open_table()
    add(other, 1)
    table.take("rollout", 1)
    other.complete("rollout", [0])
    for number in range(20):
        rows = add(other, 4)
        batch = table.take("rollout", 4)
        batch.ack() if number % 2 else other.drop(rows)
    assert len(table._holds.here._by_row) <= 12
    assert_refused(table, [0], other)
