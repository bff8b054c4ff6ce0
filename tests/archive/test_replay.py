"""Snapshots of a replay buffer."""

import os
import signal
import threading

import numpy as np
import pytest

import rl_transport as rt
from tests.archive.support import records, values


def contents(buffer):
    return [
        (item.value["obs"].tolist(), item.version, priority, uses)
        for page in buffer.scan()
        for item, priority, uses in zip(page, page.priorities, page.uses, strict=True)
    ]


def test_a_snapshot_keeps_order_versions_and_priorities(run, target):
    saved, restored = (rt.ReplayBuffer(run, name, sampler="prioritized") for name in "ab")
    items = [{"obs": np.full(2, n)} for n in range(1200)]
    saved.add_many(items, priorities=np.arange(1200) / 7, version=range(1200))
    assert rt.archive(saved, target) == rt.load(target, restored) == 1200
    assert contents(restored) == contents(saved) == [([n, n], n, n / 7, 0) for n in range(1200)]


def test_a_snapshot_replaces_only_its_own_earlier_one(run, queue, target):
    buffer = rt.ReplayBuffer(run, "rollouts", max_items=2)
    keys = buffer.add_many(["evicted", "kept"], priorities=[1, 1])
    rt.archive(buffer, target)
    queue.put("queued")
    rt.archive(queue, target, drain=True)
    buffer.set_priorities(keys[1:], [5])
    buffer.add("new", priority=2, confirm=False)
    assert rt.archive(buffer, target) == 2
    found = [(record["value"], record["priority"]) for record in records(target)]
    assert found == [("queued", None), ("kept", 5), ("new", 2)]


def die_in_a_snapshot(pipe, url, run_name, target):
    scan = rt.ReplayBuffer.scan

    def fatal(*arguments):
        yield from scan(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    rt.ReplayBuffer.scan = fatal
    rt.archive(rt.ReplayBuffer(rt.connect(url, run_name), "buffer"), target)


def test_an_unfinished_snapshot_leaves_the_last_one(run, target, spawn, server, run_name):
    buffer, stop = rt.ReplayBuffer(run, "buffer"), threading.Event()
    buffer.add("first")
    rt.archive(buffer, target)
    buffer.add_many(range(1100))
    assert spawn(die_in_a_snapshot, server.url, run_name, target).join() == -9
    stop.set()
    with pytest.raises(rt.TransportError, match="stopped"):
        rt.archive(buffer, target, stop=stop)
    assert values(target) == ["first"]


def test_the_commands_take_a_buffer(run, path, invoke):
    rt.ReplayBuffer(run, "buffer").add({"obs": np.ones(1)}, priority=3, version=4)
    assert "add --replay" in invoke("archive", "buffer", str(path)).output
    assert invoke("archive", "buffer", str(path), "--replay").output == "Archived 1 item.\n"
    assert invoke("load", str(path), "copy", "--replay").output == "Loaded 1 item.\n"
    assert contents(rt.ReplayBuffer(run, "copy")) == [([1.0], 4, 3.0, 0)]
