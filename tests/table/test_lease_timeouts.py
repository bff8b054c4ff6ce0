"""Leases that run out, and seeing who holds one."""

import os
import re

import pytest
from click.testing import CliRunner

import rl_transport as rt
from rl_transport._tools.cli import main
from tests.support import eventually
from tests.table.support import STAGES, TRAIN, add, counters, ready


@pytest.mark.core
def test_a_batch_that_is_held_too_long_goes_to_a_waiting_reader(open_table):
    slow = open_table(stages=TRAIN, lease_timeout=0.1)
    add(slow, 2)
    held = slow.take("train", 2)
    other = open_table()
    batch = other.take("train", 2, timeout=20)
    other.configure(lease_timeout=None)
    assert [(item.key, item.attempt) for item in batch] == [(0, 2), (1, 2)]
    with pytest.raises(rt.LeaseLost, match="lease_timeout"):
        slow.write(held.keys, {"y": [0, 0]}, completes=held)
    assert counters(slow, "lease_timeouts", "consumed") == (1, 0)


def test_a_late_holder_loses_its_lease_though_nobody_has_asked_for_it(open_table):
    table = open_table(stages=TRAIN)
    add(table, 3000)
    batch = table.take("train", 3000)
    table.configure(lease_timeout=0.001)
    with pytest.raises(rt.LeaseLost):
        batch.ack()
    eventually(lambda: counters(table, "waiting:train", "in_flight") == (3000, 0))


def test_each_stage_may_have_its_own(open_table):
    table = open_table(stages={"a": ["x"], "b c": ["x"]}, lease_timeout={"b c": 0.01, "a": None})
    add(table, 1)
    kept, _ = ready(table, "a"), ready(table, "b c")
    eventually(lambda: table.stats()["waiting:b c"])
    kept.ack()


@pytest.mark.parametrize(
    ("timeout", "words"),
    [
        (0, "lease_timeout"),
        ("soon", "lease_timeout"),
        ({"rolout": 5}, "rolout, which is not among"),
    ],
)
def test_bad_timeouts(open_table, timeout, words):
    with pytest.raises((ValueError, TypeError), match=words):
        open_table(stages=STAGES, lease_timeout=timeout)


@pytest.mark.parametrize("ranks", [{}, {"rank": 0, "world_size": 1, "reader": "named"}])
def test_status_names_the_holder_of_the_oldest_lease_and_stages_without_a_reader(join, ranks):
    watcher = join()
    table = rt.Table(watcher, "samples", stages={"rollout": ["x"], "train": ["x"]})
    add(table, 3)
    first, second = (
        rt.Table(join(role=role), "samples", **ranks if role == "old" else {})
        for role in ("old", "new")
    )
    held = [first.take("rollout", 2), second.take("rollout", 1)]
    status = watcher.status()
    stages = status["objects"][0]["stages"]
    assert (stages["train"]["readers"], stages["train"]["oldest_lease"]) == (0, None)
    assert "stage train of table samples has no reader for its 3 rows" in status["diagnosis"]
    lease = stages["rollout"]["oldest_lease"]
    assert (lease["role"], lease["pid"], lease["rows"], lease["first_row"]) == (
        "old",
        os.getpid(),
        2,
        0,
    )
    assert 0 < lease["seconds"] < 20 and stages["rollout"]["readers"] == 2
    held[0].ack()
    assert watcher.status()["objects"][0]["stages"]["rollout"]["oldest_lease"]["role"] == "new"


def test_the_commands_show_the_holder_and_a_stage_without_a_reader(join, server, run_name):
    table = rt.Table(join(role="sampler"), "samples", stages={"rollout": ["x"], "train": ["x"]})
    add(table, 2)

    def output(*words):
        wide = {"COLUMNS": "160"}  # on a narrow terminal, top leaves out the notes
        result = CliRunner(env=wide).invoke(main, [*words, "--url", server.url, "--run", run_name])
        assert result.exit_code == 0, result.output
        return result.output

    with table.take("rollout", 1):
        pages = output("status"), output("top", "--count", "1")
        metrics = output("metrics", "--once")
    for page in pages:
        assert f"held by sampler {os.getpid()}@" in page and "no reader" in page
    lease = rf'_oldest_lease_seconds{{.*pid="{os.getpid()}",role="sampler",.*stage="rollout"}}'
    assert re.search(lease, metrics)
    assert re.search(r'_readers{.*stage="train"} 0\.0', metrics)
