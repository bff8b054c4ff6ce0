"""The edits behind `--without` must keep up with the library's Lua."""

import pytest

import rl_transport as rt
from scripts.chaos_run import sabotage
from tests.proxy import AFTER, Proxy


@pytest.mark.parametrize("safeguard", sabotage.EDITS)
def test_each_edit_finds_its_passage(safeguard):
    assert sabotage.unmatched(safeguard) == []


def put_without_repeat_guard(pipe, url, name):
    sabotage.take_out("repeat-guard")
    with rt.connect(url, name) as run:
        queue = rt.Queue(run, "queue")
        queue.put("put once")
        pipe.send(queue.stats()["produced"])


def test_without_the_repeat_guard_a_lost_reply_doubles_a_write(server, run_name, spawn):
    with Proxy(server.port) as proxy:
        proxy.cut_once(AFTER, lambda command: b"put once" in b"".join(command))
        assert spawn(put_without_repeat_guard, proxy.url, run_name).receive() == 2


def write_late_without_guard(pipe, url, name):
    sabotage.take_out("late-write-guard")
    with rt.connect(url, name) as run:
        table = rt.Table(run, "table", stages={"rollout": ["prompt"]})
        table.add_groups([0], {"prompt": ["p"]})
        batch = table.take("rollout", 1)
        rt.Table(run, "table").reissue([0])
        table.write(batch.keys, {"response": ["late"]})
        pipe.send(table.read([0], ["response"], timeout=20).values)


def test_without_its_guard_a_late_write_is_stored(server, run_name, spawn):
    assert spawn(write_late_without_guard, server.url, run_name).receive() == [{"response": "late"}]


def relaunch_without_guard(pipe, url, name):
    sabotage.take_out("launch-guard")
    with rt.connect(url, name) as earlier, rt.connect(url, name) as later:
        earlier.begin()
        (weights := rt.Weights(earlier)).publish("old")
        later.begin()
        with rt.connect(url, name) as run:
            worker = rt.Weights(run)
            first = worker.latest(timeout=20).value
            weights.publish("late")
            pipe.send([first, worker.latest(timeout=20).value])


def test_without_its_guard_an_earlier_launch_reaches_into_a_later_one(server, run_name, spawn):
    assert spawn(relaunch_without_guard, server.url, run_name).receive() == ["old", "late"]


def pass_one_item(pipe, url, name, safeguard):
    sabotage.take_out(safeguard)
    with rt.connect(url, name) as run:
        queue = rt.Queue(run, "queue")
        queue.put("item")
        queue.get(timeout=20).ack()
        pipe.send(queue.stats()["consumed"])


@pytest.mark.parametrize("safeguard", sabotage.EDITS)
def test_an_edit_breaks_nothing_where_no_fault_strikes(server, run_name, spawn, safeguard):
    """Otherwise the chaos run would fail for a broken script, and prove nothing of its checker."""
    assert spawn(pass_one_item, server.url, run_name, safeguard).receive() == 1
