"""`max_bytes` bounds the memory that Redis spends, however small the cells are."""

import contextlib
import itertools

import pytest

import rl_transport as rt
from tests.support import eventually
from tests.table.support import STAGES, consume, counters, ready

BUDGET = 500_000


def fill(table, size, columns=("prompt",), first=0):
    """Adds groups until the table holds them back. Returns how many it has taken."""
    step = max(1, 16 // size)
    with contextlib.suppress(rt.Timeout):
        for start in itertools.count(first, step):
            cells = dict.fromkeys(columns, ["1 + 1"] * step * size)
            table.add_groups(range(start, start + step), cells, version=1, timeout=0)
    return start - first


def memory(server, run_name):
    keys = server.client.scan_iter(f"*{run_name}*samples*")
    return sum(server.client.memory_usage(key, samples=0) for key in keys)


@pytest.mark.parametrize(
    ("size", "stages", "columns"), [(1, 1, 1), (16, 3, 1), (1, 12, 1), (8, 12, 1), (4, 2, 20)]
)
def test_a_full_table_takes_about_its_budget(open_table, server, run_name, size, stages, columns):
    names = [f"column_{number}" for number in range(columns)]
    needs = {f"stage_{number}": names for number in range(stages)}
    table = open_table(stages=needs, group_size=size, max_bytes=BUDGET)
    groups = fill(table, size, names)
    assert memory(server, run_name) < 1.3 * BUDGET
    table.erase(range(0, groups * size, 2), ["none"])  # so that each row is booked by itself
    assert 0.25 * BUDGET < memory(server, run_name) < 1.3 * BUDGET


def test_the_rows_of_a_full_table_are_finished_and_leave_all_the_room(open_table, background):
    table = open_table(stages=STAGES, group_size=4, max_bytes=BUDGET)
    groups = fill(table, 4)
    waiting = background(open_table().add_groups, range(10**6, 10**6 + 8), timeout=60)
    eventually(lambda: table.stats()["blocked_writers"])
    for stage, column in (("rollout", "response"), ("reward", "reward")):
        batch = ready(table, stage, 4 * groups)
        table.write(batch.keys, {column: ["draft"] * len(batch)}, timeout=0)
        table.erase(batch.keys[:5], [column])
        table.write(batch.keys, {column: ["final"] * len(batch)}, completes=batch, timeout=0)
    assert consume(table, "train", 4 * groups) == list(range(4 * groups))
    table.drop([4 * group for group in waiting.result(20)])
    assert fill(table, 4, first=groups) == groups
    table.clear()
    assert fill(table, 4, first=2 * groups) == groups


def test_one_write_whose_bookkeeping_can_never_fit_raises_full(open_table):
    table = open_table(stages=STAGES, group_size=64, max_bytes=BUDGET)
    with pytest.raises(rt.Full, match="can ever hold"):
        table.add_groups(range(500), shared={"prompt": ["p"] * 500}, timeout=20)
    assert counters(table, "produced") == (0,)
