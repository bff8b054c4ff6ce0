"""A table's state says which groups have been trained, to a table that has never seen them."""

import json

import pytest

import rl_transport as rt
from tests.queue.support import counters

STAGES = {"train": ["prompt"], "archive": ["prompt"]}


@pytest.fixture
def open_table(join, run_name):
    def open_table(place, **options):
        options = {"stages": STAGES, "group_size": 2, "reader": "trainer", **options}
        return rt.Table(join(run=f"{run_name}-{place}"), "t", **options)

    return open_table


def feed(table, count=8):
    return table.add_groups(range(count), shared={"prompt": list(range(count))})


def train(table, groups):
    with table.take("train", 2 * groups) as batch:
        return sorted({value["prompt"] for value in batch.values})


def checkpoint(table):
    state = json.loads(json.dumps(table.state_dict()))
    table.commit()
    return state


@pytest.mark.core
@pytest.mark.parametrize("feeds_first", [False, True])
def test_every_prompt_is_trained_once_over_three_servers(open_table, caplog, feeds_first):
    state, trained = {}, []
    for place in range(3):
        table = open_table(place)
        for step in ("feed", "load") if feeds_first else ("load", "feed"):
            feed(table) if step == "feed" else table.load_state_dict(state)
        for _ in range(2):  # the other stage still holds what is committed
            trained += train(table, 1)
            state = checkpoint(table)
        train(table, 1)  # and the trainer crashes
    assert trained == list(range(6))
    assert counters(table, "dropped_duplicate") == (8 * feeds_first,)
    assert caplog.messages == []


def test_dropped_groups_stay_dropped_and_half_trained_ones_come_again(open_table):
    feed(table := open_table(0))
    table.drop([10])
    table.take("train", 3, whole_groups=False).ack()
    (successor := open_table(1)).load_state_dict(checkpoint(table))
    assert feed(successor) == [1, 2, 3, 4, 6, 7]


def test_on_the_same_server_later_stages_still_get_their_rows(open_table):
    feed(table := open_table(0))
    train(table, 2)
    (successor := open_table(0)).load_state_dict(checkpoint(table))
    assert successor.stats()["waiting:archive"] == 16


def test_a_table_of_the_same_name_is_another_table(open_table):
    table = open_table(0)
    table.write(table.allocate(2), {"prompt": [0, 0]})
    train(table, 1)
    state = checkpoint(table)
    table.delete()
    table = open_table(0)
    table.write(table.allocate(2), {"prompt": [5, 5]})
    table.load_state_dict(state)
    assert train(table, 1) == [5]


def test_an_old_servers_state_is_refused_after_a_later_commit(open_table):
    feed(table := open_table(0))
    train(table, 1)
    (successor := open_table(1)).load_state_dict(state := checkpoint(table))
    feed(successor)
    train(successor, 1)
    checkpoint(successor)
    with pytest.raises(rt.Gone, match="later commit"):
        successor.load_state_dict(state)


def test_a_state_that_does_not_fit_is_refused(open_table):
    feed(table := open_table(0))
    train(table, 1)
    state = checkpoint(table)
    with pytest.raises(ValueError, match=r"groups of 2 rows, .* of 4"):
        open_table(1, group_size=4).load_state_dict(state)
    with pytest.raises(ValueError, match="damaged"):
        open_table(2).load_state_dict({**state, "used": {"group_size": 2, "groups": [[3, 1]]}})


@pytest.mark.parametrize("worker", ["comes late", "has come and gone"])
def test_a_new_launch_keeps_stale_groups_for_workers_that_are_still_starting(join, worker):
    stages = {"rollout": ["prompt"], "reward": ["text"], "train": ["reward"]}

    def work(version):
        with rt.Table(join(), "t") as table:
            for stage, column in (("rollout", "text"), ("reward", "reward")):
                if batch := table.take(stage, 1, at_least=0):
                    table.write(batch.keys, {column: [0]}, completes=batch, version=version)

    def launch():
        (run := join()).begin()
        feed(table := rt.Table(run, "t", stages=stages), 1)
        table.finish()
        return run, table

    def take():
        return table.take("train", 1, max_version=1, redo="rollout", timeout=0.1)

    with launch()[0]:
        work(version=2)
    _, table = launch()
    if worker == "comes late":
        with pytest.raises(rt.Timeout):
            take()
        work(version=1)
        assert take()[0].version == 1
    else:
        with pytest.raises(rt.Finished), rt.Table(join(), "t") as other:
            other.take("rollout", 1, timeout=0.1)
        with pytest.raises(rt.Finished):
            take()
        assert counters(table, "dropped_stale") == (1,)
