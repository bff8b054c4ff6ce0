import numpy as np
import pytest

import rl_transport as rt
from tests.payload.tools import bytes_used, chunk_keys
from tests.support import eventually
from tests.table.support import TRAIN, cells, consume, counters, ready, tokens


@pytest.mark.core
@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize(
    ("via", "used"), [("inline", "inline"), ("redis", "redis"), ("shm", "shm"), ("auto", "shm")]
)
def test_cells_arrive_by_each_carrier_and_never_change(open_table, via, used, copy):
    reader, writer = open_table(stages=TRAIN), open_table(via=via)
    batches = []
    for row in range(3):
        cell = tokens(row, 20_000)
        writer.write([row], {"x": [cell]})
        cell[:] = -1
        with reader.take("train", 1, copy=copy, timeout=10) as batch:
            batches.append(batch)
    for row, (item,) in enumerate(batches):
        assert item.via == used
        assert np.array_equal(item.value["x"], tokens(row, 20_000))
        assert item.value["x"].flags.writeable or not copy


def test_changing_one_rows_cell_leaves_the_other_rows_alone(open_table):
    table = open_table(stages=TRAIN, via="auto")
    table.write(range(8), {"x": np.zeros((8, 4000))})
    found = cells(ready(table, "train"), "x")
    found[3][:] = 1
    assert [cell.any() for cell in found] == [row == 3 for row in range(8)]


def test_columns_may_be_a_tensordict_with_jagged_tensors(open_table):
    torch, tensordict = pytest.importorskip("torch"), pytest.importorskip("tensordict")
    ragged = [torch.arange(2), torch.arange(5)]
    columns = {"x": torch.nested.as_nested_tensor(ragged, layout=torch.jagged), "y": torch.eye(2)}
    table = open_table(stages={"train": ["x", "y"]})
    table.write(np.arange(2), tensordict.TensorDict(columns, 2))
    batch = ready(table, "train", device="cpu")
    assert all(map(torch.equal, cells(batch, "x"), ragged))
    assert torch.equal(torch.stack(cells(batch, "y")), columns["y"])


def remote_reader(pipe, url, name):
    with rt.connect(url, name) as run:
        batch = rt.Table(run, "samples").take("train", 2, timeout=30)
        pipe.send([(item.via, int(item.value["x"].sum())) for item in batch])


def test_cells_in_shared_memory_reach_a_reader_on_another_host(open_table, spawn, server, run_name):
    open_table(stages=TRAIN)
    writer = open_table(via="shm")
    writer.write([0, 1], {"x": [tokens(1, 20_000), tokens(2, 20_000)]})
    reader = spawn(remote_reader, server.url, run_name, remote=True)
    assert reader.receive() == [("redis", 20_000), ("redis", 40_000)]


def test_a_group_whose_bytes_are_lost_is_counted_and_the_next_is_given(
    open_table, server, run_name
):
    table = open_table(stages=TRAIN, group_size=2)
    table.write([0, 1], {"x": [0, tokens(1, 20_000)]})
    server.client.delete(*chunk_keys(server, run_name))
    table.write([2, 3], {"x": [2, 3]})
    assert table.take("train", 2, timeout=10).keys == [2, 3]
    assert counters(table, "dropped_lost", "items") == (2, 2)


def footprint(server, run_name):
    """How many keys the run has, and how many entries they hold."""
    client = server.client
    sizes = {
        b"hash": client.hlen,
        b"zset": client.zcard,
        b"set": client.scard,
        b"list": client.llen,
    }
    bounded = (b":freed", b":drops")
    keys = [key for key in client.keys(f"rlt:*{run_name}*") if not key.endswith(bounded)]
    return len(keys), sum(sizes.get(client.type(key), client.exists)(key) for key in keys)


@pytest.mark.parametrize("via", ["redis", "shm"])
def test_nothing_grows_in_a_long_run(join, server, run_name, shm, via):
    run = join()
    stages = {"rollout": ["prompt"], "train": ["response"]}
    table = rt.Table(run, "samples", stages=stages, group_size=2, via=via)
    large = [tokens(0, 2000)] * 6

    def go_round(times):
        for number in range(times):
            rows = table.allocate(6)
            table.write(rows, {}, shared={"prompt": large[:3]})
            table.write(rows, {"response": large}, partial=True, completes=ready(table, "rollout"))
            ready(table, "rollout").release()
            table.write(rows, {"response": large}, completes=ready(table, "rollout"))
            table.drop([rows[2]])
            table.log(f"loss {number}", 1.0, append=True)
            table.metrics(reset=True)
            assert len(consume(table, "train", 2)) == 2
            if number % 5 == 0:
                table.clear()
            consume(table, "train")
        eventually(lambda: not chunk_keys(server, run_name))
        assert server.client.zcard(f"rlt:{{{run_name}}}:table:samples:freed") == 1
        return *footprint(server, run_name), bytes_used(shm)

    keys, entries, used = go_round(10)
    later = go_round(40)
    assert later[0] <= keys + 2
    assert later[1] <= entries + 10
    assert later[2] <= 2 * used
    run.delete()
    assert not server.client.keys(f"rlt:*{run_name}*")
    assert not bytes_used(shm)
