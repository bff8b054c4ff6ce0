"""Renewing a lease, the limit on attempts, and the times that rows spend at a stage."""

import time

import pytest

import rl_transport as rt
from tests.cli.support import command, line_with
from tests.support import eventually
from tests.table.support import STAGES, TRAIN, add, counters, ready


def held_for(run):
    (entry,) = run.status()["objects"]
    return entry["stages"]["train"]["oldest_lease"]["seconds"]


@pytest.mark.parametrize("how", ["renew", "write", "large write"])
def test_renewing_and_writing_restart_a_lease(join, how):
    run = join()
    table = rt.Table(run, "samples", stages=TRAIN, lease_timeout=60)
    batch = table.take("train", len(add(table, 1500 if how == "large write" else 2)))
    eventually(lambda: held_for(run) > 0.1)

    before = time.monotonic()
    if how == "renew":
        batch.renew()
    else:
        table.write(batch.keys[1:], {"progress": batch.keys[1:]})
    assert held_for(run) <= time.monotonic() - before
    batch.ack()
    batch.renew()
    assert counters(table, "items") == (0,)


def test_a_write_by_another_handle_renews_nothing(join, open_table):
    run = join()
    table = rt.Table(run, "samples", stages=TRAIN, lease_timeout=60)
    batch = table.take("train", len(add(table, 1)))
    eventually(lambda: held_for(run) > 0.1)
    open_table().write(list(batch.keys), {"note": ["hurry"]})
    assert held_for(run) > 0.1


@pytest.mark.core
def test_a_lease_that_has_run_out_cannot_be_renewed(open_table):
    table = open_table(stages=TRAIN, lease_timeout=0.01)
    batch = table.take("train", len(add(table, 1)))
    eventually(lambda: table.stats()["lease_timeouts"])
    with pytest.raises(rt.LeaseLost):
        batch.renew()
    assert ready(table, "train")[0].attempt == 2


@pytest.mark.core
def test_a_group_that_keeps_failing_at_one_stage_is_dropped_by_name(open_table):
    table = open_table(stages=STAGES, group_size=2, max_attempts=2)
    add(table, 4, "prompt")
    table.take("rollout", 4).release()
    table.take("rollout", 4).put_back()
    failing, batch = table.take("rollout", 2), table.take("rollout", 2)
    table.write(batch.keys, {"response": [0, 0]}, completes=batch)
    table.take("reward", 2).release()
    failing.release()

    drops = [(drop["key"], drop["reason"]) for drop in table.recent_drops()]
    assert drops == [(0, "failed"), (1, "failed")]
    assert counters(table, "dropped_failed", "leased:rollout", "waiting:reward") == (2, 0, 2)


def hold_a_row(pipe, url, run_name):
    table = rt.Table(rt.connect(url, run=run_name), "samples")
    pipe.send(table.take("train", 1).keys)
    pipe.recv()


def test_deaths_and_hangs_use_attempts_up(open_table, spawn, server, run_name):
    table = open_table(stages=TRAIN, max_attempts=2)
    add(table, 1)
    table.finish()
    reader = spawn(hold_a_row, server.url, run_name)
    assert reader.receive() == [0]
    reader.kill()
    hanging = table.take("train", 1, timeout=60)
    table.configure(lease_timeout=0.01)

    with pytest.raises(rt.Finished):
        open_table().take("train", 1, timeout=20)
    assert hanging[0].attempt == 2 and counters(table, "dropped_failed") == (1,)


def test_waits_and_work_are_timed_for_items_status_and_metrics(join, server, run_name):
    run, started = join(), time.monotonic()
    table = rt.Table(run, "samples", stages={**TRAIN, "idle": ["y"]}, group_size=2)
    add(table, 4)
    written = time.monotonic()
    eventually(lambda: time.monotonic() - written > 0.05)
    with table.take("train", 2) as batch:
        assert 0.049 <= batch[0].waited <= time.monotonic() - started
        eventually(lambda: held_for(run) > 0.1)
    with table.take("train", 2) as dropped:
        table.drop(dropped.keys)

    stats, stages = table.stats(), run.status()["objects"][0]["stages"]
    assert (stats["taken:train"], stats["completed:train"]) == (4, 2)
    assert stages["train"]["mean_waited_seconds"] == pytest.approx(
        stats["waited_seconds:train"] / 4
    )
    assert 0.099 <= stages["train"]["mean_worked_seconds"] <= time.monotonic() - started
    assert 2 / (time.monotonic() - started) <= stages["train"]["rows_per_second"] <= 21
    assert stages["idle"]["rows_per_second"] is None
    for words in (["status"], ["top", "--count", 1]):
        output = command(server.url, *words, "--run", run_name, COLUMNS="200")
        assert {"OUT/S", "WAIT", "WORK"} <= set(line_with("OBJECT", output).split())
        assert sum(word in ("ms", "s") for word in line_with("train", output).split()) == 2
    metrics = command(server.url, "metrics", "--once", "--run", run_name)
    labels = f'{{kind="table",name="samples",run="{run_name}",stage="train"}}'
    assert f"rl_transport_completed_total{labels} 2.0" in metrics
    for name in ("waited_seconds_total", "worked_seconds_total", "rows_per_second"):
        assert f"rl_transport_{name}{labels}" in metrics
