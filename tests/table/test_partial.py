import concurrent.futures

import pytest

import rl_transport as rt
from rl_transport._run import waiting
from tests.support import eventually
from tests.table.support import add, cells, consume, ready

pytestmark = pytest.mark.core
STAGES = {"rollout": ["prompt"], "train": ["response"]}


def test_a_partial_cell_returns_to_its_stage_with_its_age(open_table):
    table = open_table(stages=STAGES)
    add(table, 1, "prompt")
    for age in range(3):
        assert not table.done("rollout")
        assert not ready(table, "train")
        batch = open_table().take("rollout", 1, timeout=10)
        assert (batch[0].age, batch[0].attempt) == (age, 1)
        so_far = batch[0].value.get("response", [])
        table.write(
            [0], {"response": [[*so_far, age]]}, partial=age < 2, completes=batch, version=age + 5
        )
    item = table.take("train", 1, timeout=10)[0]
    assert (item.value, item.version, item.age) == ({"response": [0, 1, 2]}, 5, 2)


def test_others_see_a_partial_cell_only_on_request(open_table):
    table = open_table(stages=STAGES)
    add(table, 1, "prompt")
    with table.take("rollout", 1):
        table.write([0], {"response": ["half"]}, partial=True)
    with pytest.raises(rt.Timeout):
        table.read([0], ["response"], timeout=0.05)
    assert table.read([0], ["response"], partial=True).values == [{"response": "half"}]
    assert table.missing("train") == {0: ["response"]}
    assert ready(table, "rollout").values == [{"prompt": 0, "response": "half"}]


def test_partial_rows_come_before_fresh_ones_oldest_first(open_table):
    table = open_table(stages=STAGES)
    for row, rounds in [(2, 2), (1, 1)]:
        held = ready(table, "rollout")
        table.write([row], {"prompt": [row]})
        for _ in range(rounds):
            table.write(
                [row], {"response": ["..."]}, partial=True, completes=ready(table, "rollout")
            )
        held.release()
    table.write([0], {"prompt": [0]})
    assert [(item.key, item.age) for item in ready(table, "rollout")] == [(2, 2), (1, 1), (0, 0)]


@pytest.mark.parametrize("flags", [[True, False], [False, True]], ids=["first", "last"])
def test_a_group_with_a_partial_row_comes_before_a_fresh_one(open_table, flags):
    table = open_table(stages=STAGES, group_size=2)
    table.write([2, 3], {"prompt": [2, 3]})
    table.write([2, 3], {"response": ["a", "b"]}, partial=flags, completes=ready(table, "rollout"))
    table.write([0, 1], {"prompt": [0, 1]})
    batch = table.take("rollout", 2, timeout=10)
    assert batch.keys == [2 + flags.index(True)]
    assert not ready(table, "train")
    table.write(batch.keys, {"response": ["whole"]}, completes=batch)
    assert consume(table, "train") == [2, 3]


def test_the_rest_of_a_group_wakes_a_waiting_take(open_table, background, monkeypatch):
    monkeypatch.setattr(waiting, "POLL_SECONDS", 100)
    table = open_table(stages=STAGES, group_size=2)
    rows = add(table, 2, "prompt")
    batch = table.take("rollout", 2)
    taking = background(open_table().take, "rollout", 2, timeout=60)
    eventually(lambda: table.stats()["writers"] == 2)
    with pytest.raises(concurrent.futures.TimeoutError):
        taking.result(0.3)
    table.write(rows, {"response": rows}, partial=[False, True], completes=batch)
    assert taking.result(10).keys == [1]


def test_progress_saved_by_a_worker_reaches_its_successor(open_table):
    table, worker = open_table(stages=STAGES), open_table()
    add(table, 1, "prompt")
    batch = worker.take("rollout", 1)
    worker.write(batch.keys, {"response": ["half"]}, partial=True)
    worker.close()
    assert table.take("rollout", 1, timeout=10).values == [{"prompt": 0, "response": "half"}]


@pytest.mark.parametrize("writer_is_last", [True, False])
def test_replicas_get_a_partial_row_again_whoever_acknowledges_last(open_table, writer_is_last):
    add(open_table(stages=STAGES), 1, "prompt")
    replicas = [open_table(replica_rank=place, replica_size=2) for place in range(2)]
    own, other = (replica.take("rollout", 1, timeout=10) for replica in replicas)
    if writer_is_last:
        other.ack()
    replicas[0].write([0], {"response": ["half"]}, partial=True, completes=own)
    other.ack()
    assert [cells(ready(replica, "rollout"), "response") for replica in replicas] == [["half"]] * 2
