import pytest

import rl_transport as rt
from rl_transport._objects.table import scripts
from tests.proxy import AFTER, BEFORE, LATE, Proxy, calls
from tests.table.support import STAGES, add, cells, consume, counters, ready, tokens

pytestmark = pytest.mark.parametrize("where", [BEFORE, AFTER, LATE])


@pytest.fixture
def table(proxy, join):
    return rt.Table(join(proxy.url), "samples", stages=STAGES, group_size=2)


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
def cut(proxy, where):
    """Makes a call whose script is cut off once."""

    def call(script, function, *arguments, **options):
        before = proxy.cuts
        proxy.cut_once(where, calls(script))
        result = function(*arguments, **options)
        assert proxy.cuts == before + 1
        proxy.deliver_late()
        return result

    return call


@pytest.mark.parametrize("length", [1, 5000])
def test_a_cut_write_stores_and_completes_once(table, cut, length, server, run_name):
    made = [tokens(row, length) for row in range(2)]
    cut(scripts.WRITE, table.write, [0, 1], {"prompt": made})
    batch = table.take("rollout", 2, timeout=10)
    cut(scripts.WRITE, table.write, [0, 1], {"response": made, "reward": made}, completes=batch)
    assert table.done("rollout")
    assert consume(table, "reward") == [0, 1]
    with ready(table, "train") as batch:
        assert [cell.tolist() for cell in cells(batch, "response")] == [[0] * length, [1] * length]
    assert counters(table, "produced", "consumed", "bytes") == (2, 2, 0)
    assert not server.client.keys(f"rlt:{run_name}:chunk:*")


def test_a_cut_take_or_acknowledgement_loses_nothing(table, cut):
    add(table, 4, "prompt")
    batch = cut(scripts.LEASES.take, table.take, "rollout", 2, timeout=30)
    assert [(item.value, item.attempt) for item in batch] == [({"prompt": n}, 1) for n in (0, 1)]
    cut(scripts.LEASES.end_lease, batch.ack)
    assert counters(table, "in_flight", "waiting:rollout") == (0, 2)


def test_other_cut_calls_happen_once(table, cut):
    assert cut(scripts.ALLOCATE, table.allocate, 2) == range(2)
    assert add(table, 2, "prompt") == [2, 3]
    cut(scripts.LOG, table.log, "length", 3, append=True)
    assert cut(scripts.FORGET, table.metrics, reset=True) == {"length": [3]}
    table.take("rollout", 2)
    assert cut(scripts.REISSUE, table.reissue, [2]) == 2
    cut(scripts.DROP, table.drop, table.rows())
    add(table, 2, "prompt")
    cut(scripts.CLEAR, table.clear)
    assert counters(table, "dropped_discarded", "items") == (4, 0)
