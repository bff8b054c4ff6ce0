import collections
import os
import signal

import pytest

import rl_transport as rt
from tests.table.support import STAGES, TRAIN, add, cells, counters, tokens

OUTPUT = {"rollout": "response", "reward": "reward"}


def stage_process(pipe, url, name, stage, doomed):
    """With `doomed`, it is killed in its second batch, after writing a wrong cell elsewhere."""
    trained = []
    with rt.connect(url, name, heartbeat_timeout=1 if doomed else 30) as run:
        table = rt.Table(run, "samples")
        pipe.send("open")
        pipe.recv()
        for number, batch in enumerate(table.batches(stage, 4, timeout=60)):
            if doomed and number == 1:
                table.write(batch.keys, {"scratch": [tokens(0, 5000)] * len(batch)})
                pipe.send((trained, batch.keys))
                os.kill(os.getpid(), signal.SIGKILL)
            if stage in OUTPUT:
                made = [tokens(row, 2000) for row in batch.keys]
                table.write(batch.keys, {OUTPUT[stage]: made}, completes=batch)
                continue
            with batch:
                for item in batch:
                    assert item.value["response"][-1] == item.value["reward"][0] == item.key
                    trained.append((item.key, item.attempt))
        pipe.send(trained)


def test_every_row_is_trained_once_though_a_worker_of_each_stage_is_killed(
    open_table, spawn, server, run_name
):
    table = open_table(stages=STAGES, group_size=4)
    rows = add(table, 40, "prompt")
    table.finish()
    workers = {
        (stage, doomed): spawn(stage_process, server.url, run_name, stage, doomed)
        for stage in STAGES
        for doomed in (True, False)
    }
    assert all(worker.receive() == "open" for worker in workers.values())
    for stage in STAGES:
        workers[stage, True].send()
        trained, lost = workers[stage, True].receive()
        assert workers[stage, True].join() == -signal.SIGKILL
        workers[stage, False].send()
    trained += workers["train", False].receive()
    assert collections.Counter(row for row, _ in trained) == dict.fromkeys(rows, 1)
    assert {attempt for row, attempt in trained if row in lost} == {2}
    assert counters(table, "consumed", "dropped", "items", "bytes") == (40, 0, 0, 0)
    assert not server.client.keys(f"rlt:{run_name}:chunk:*")


def slow_worker(pipe, url, name):
    table = rt.Table(rt.connect(url, name, heartbeat_timeout=1), "samples")
    batch = table.take("rollout", 1, timeout=30)
    pipe.send("taken")
    pipe.recv()
    try:
        table.write(batch.keys, {"response": ["late"]}, completes=batch)
    except rt.LeaseLost:
        pipe.send("lost")
    else:
        pipe.send("stored")


def test_a_worker_taken_for_dead_cannot_overwrite_its_successor(
    open_table, spawn, server, run_name
):
    table = open_table(stages=STAGES)
    add(table, 1, "prompt")
    worker = spawn(slow_worker, server.url, run_name)
    worker.receive()
    worker.pause()
    table.write([0], {"response": ["redone"]}, completes=table.take("rollout", 1, timeout=60))
    worker.resume()
    worker.send()
    assert worker.receive() == "lost"
    assert cells(table.read([0], ["response"]), "response") == ["redone"]


def fail(table, doing):
    with pytest.raises(RuntimeError), table:
        doing(table)
        raise RuntimeError("out of memory")


@pytest.mark.core
def test_a_reader_is_told_when_its_only_writer_has_failed(open_table):
    trainer = open_table(stages=TRAIN)
    fail(open_table(), lambda writer: add(writer, 1))
    assert trainer.take("train", 2, timeout=10).keys == [0]
    with pytest.raises(rt.WorkerFailed, match="out of memory"):
        trainer.take("train", 2, timeout=10)


def test_ranks_are_told_when_their_only_writer_has_failed(open_table):
    ranks = [open_table(stages=TRAIN, rank=rank, world_size=2) for rank in range(2)]
    writer = open_table()
    for order in (ranks, ranks[::-1]):
        add(writer, 2)
        for rank in order:
            rank.take("train", 1, timeout=10).ack()
    fail(writer, lambda writer: None)
    for rank in ranks:
        with pytest.raises(rt.WorkerFailed, match="out of memory"):
            rank.take("train", 1, timeout=2)


def test_a_worker_outlives_the_crash_of_a_stage_that_comes_after_it(open_table):
    worker = open_table(stages={"rollout": ["prompt"], "train": ["prompt", "response"]})
    with open_table() as source:
        rows = add(source, 1, "prompt")
    worker.write(rows, {"response": rows}, completes=worker.take("rollout", 1))
    fail(open_table(), lambda trainer: trainer.take("train", 1))
    with pytest.raises(rt.Timeout):
        worker.take("rollout", 1, timeout=0.2)
