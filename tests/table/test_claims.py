import pytest

import rl_transport as rt
from tests.table.support import add, consume, counters, ready

pytestmark = pytest.mark.core
STAGES = {"rollout": ["prompt"], "train": ["response"]}


def test_rows_follows_every_change(open_table):
    table, observer = open_table(stages=STAGES), open_table()
    add(table, 3, "prompt")
    assert [row.whole for row in observer.rows().values()] == [{"prompt"}] * 3
    batch = table.take("rollout", 2)
    assert observer.rows()[1].leased == {"rollout"}
    table.write([0, 1], {"response": [0, 1]}, partial=[False, True], completes=batch)
    ready(table, "train").release()
    rows = observer.rows()
    assert (rows[0].done, rows[0].returns) == ({"rollout"}, {"train": 1})
    assert (rows[1].partial, rows[1].leased) == ({"response"}, set())
    table.drop([2])
    assert set(observer.rows()) == {0, 1}
    table.clear()
    assert next(observer.watch()) == {}


def test_a_claim_is_all_or_nothing_and_ends_with_its_handle(open_table):
    table, other = open_table(stages=STAGES), open_table()
    add(table, 4, "prompt")
    assert other.claim("rollout", [1, 3])
    for stage, rows in [("rollout", [0, 1]), ("rollout", [0, 9]), ("train", [0])]:
        assert not table.claim(stage, rows)
    assert not table.claim("rollout", [0], below=2)
    assert consume(table, "rollout") == [0, 2]
    other.complete("rollout", [1])
    other.close()
    assert consume(table, "rollout") == [3]
    assert table.stats()["in_flight"] == 0


def test_redo_and_erase_send_a_row_through_its_stages_again(open_table):
    table = open_table(stages=STAGES)
    rows = add(table, 1, "prompt")
    before = table.stats()["bytes"]
    table.write(rows, {"response": ["wrong"]}, completes=ready(table, "rollout"))
    table.erase(rows, ["response"])
    table.redo("rollout", rows)
    assert table.stats()["bytes"] == before
    assert not ready(table, "train")
    table.write(rows, {"response": ["right"]}, completes=ready(table, "rollout"))
    with ready(table, "train") as batch:
        assert batch.values == [{"response": "right"}]
    assert counters(table, "consumed", "items", "bytes") == (1, 0, 0)


def test_a_batch_whose_row_was_redone_cannot_complete_it_for_its_new_reader(open_table):
    table, old = open_table(stages=STAGES), open_table()
    rows = add(table, 1, "prompt")
    batch = old.take("rollout", 1)
    table.redo("rollout", rows)
    table.write(rows, {"response": ["new"]}, completes=table.take("rollout", 1, timeout=10))
    with pytest.raises(rt.LeaseLost):
        old.write(rows, {"response": ["old"]}, completes=batch)
