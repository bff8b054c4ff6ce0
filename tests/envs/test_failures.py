"""Environments that raise, processes that die, and connections that break."""

import os
import signal
import time

import pytest

import rl_transport as rt
from rl_transport._base.operations import limit_time, operation
from rl_transport._objects.envs.mail import COLLECT, POOL, POST, message_for, open_mail
from rl_transport._payload.destination import Destination
from rl_transport._payload.reader import Reading
from rl_transport._payload.record import NO_LABELS, pack_record
from rl_transport._payload.writer import Writer
from tests.envs.support import (
    Counter,
    Echo,
    await_arrival,
    by_id,
    is_running,
    play,
    restart,
    serve,
)
from tests.payload.tools import states
from tests.proxy import AFTER, BEFORE, LATE, calls
from tests.support import cut_off, eventually


def failure_of(call, *arguments, **keywords):
    with pytest.raises(rt.WorkerFailed) as caught:
        call(*arguments, **keywords)
    return caught.value


def produced(run):
    return run.status()["objects"][0]["stats"]["produced"]


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_running(pid))


@pytest.mark.core
def test_an_exception_arrives_with_its_traceback_and_spares_the_others(started):
    pool = started(3, threads=1)
    error = failure_of(play, pool, {0: "a", 1: "raise", 2: "b"})
    assert (error.ids, error.lost) == ([1], [])
    assert "in step" in str(error) and "ZeroDivisionError: the simulator broke" in str(error)
    assert "\x1b" not in str(error)
    assert by_id(pool.receive(at_least=None, timeout=30)) == {0: ["a"], 2: ["b"]}
    with pytest.raises(ValueError, match=r"reset\(\) it first"):
        pool.send({1: "c"})
    restart(pool, error.ids)
    assert play(pool, {0: "d", 1: "c"}) == {0: ["a", "d"], 1: ["c"]}


def test_a_call_does_not_hide_a_failed_step(started):
    pool = started(1, threads=1)
    pool.send({0: "raise"})
    assert pool.call("number") == pool.call("number") == [0]
    assert failure_of(pool.receive, timeout=30).ids == [0]


def test_a_reply_that_cannot_travel_fails_its_environment_alone(started):
    pool = started(2, threads=1)
    error = failure_of(play, pool, {0: "unsendable", 1: "a"})
    assert error.ids == [0] and "builtins.object is not supported" in str(error)
    assert by_id(pool.receive(timeout=30)) == {1: ["a"]}


class Unregistered:
    pass


class Pickling(Echo):
    def step(self, action):
        return Unregistered(), 0.0, False, False, {}


@pytest.mark.parametrize("unread", ["request", "reply"])
def test_an_unreadable_message_is_a_failure_and_no_hang(started, join, background, unread):
    background(rt.serve_env, join(allow_pickle=unread == "reply"), Pickling, [0])
    pool = started(1, join(allow_pickle=unread == "request"))
    error = failure_of(play, pool, {0: Unregistered() if unread == "request" else 1})
    assert error.ids == [0] and unread in str(error) and "allow_pickle" in str(error)
    assert restart(pool) == {0: None}


def broken():
    raise FileNotFoundError("no such ROM")


@pytest.mark.parametrize("place", ["threads", "processes"])
def test_a_failure_to_make_an_environment_is_reported(join, place):
    pool = rt.EnvPool(join(), 2, make_env=broken, **{place: 1})
    for _ in range(2):
        error = failure_of(restart, pool)
        assert error.lost == [0, 1] and "no such ROM" in str(error)


def test_an_outside_failure_is_reported_while_others_are_awaited(join, background):
    pool = rt.EnvPool(join(), 2)
    served = background(rt.serve_env, join(), broken, [0])
    assert "in broken" in str(failure_of(pool.reset, timeout=30))
    assert isinstance(served.exception(30), FileNotFoundError)


def test_a_killed_process_is_reported_and_started_again(started, gate):
    pool = started(4, processes=2)
    before = pool.call("pid")
    pool.send({0: str(gate), 1: "a"})
    await_arrival(gate)
    kill(before[0])
    error = failure_of(pool.receive, at_least=None, timeout=30)
    assert error.ids == error.lost == [0, 2] and "exit code -9" in str(error)
    assert restart(pool, error.ids) == {0: [], 1: ["a"], 2: []}
    assert play(pool, {0: "b", 1: "b"}) == {0: ["b"], 1: ["a", "b"]}
    assert [old == new for old, new in zip(before, pool.call("pid"), strict=True)] == [0, 1, 0, 1]


def test_a_reset_makes_up_for_a_death_and_reports_the_neighbour(started, caplog):
    pool = started(2, processes=1)
    kill(pool.call("pid")[0])
    assert failure_of(restart, pool, [0]).ids == [1]
    assert by_id(pool.receive(timeout=30)) == {0: []}
    assert "exit code -9" in caplog.text


def timeout_of(pool):
    with pytest.raises(rt.Timeout) as raised:
        pool.receive(timeout=0.1)
    return raised.value


def test_a_frozen_process_is_replaced_by_a_reset(started, join):
    pool = started(1, join(heartbeat_timeout=2.0), processes=1)
    (frozen,) = pool.call("pid")
    os.kill(frozen, signal.SIGSTOP)
    pool.send({0: "a"})
    eventually(lambda: "0 sends no heartbeat" in str(timeout_of(pool)))
    assert restart(pool) == {0: []}
    assert not is_running(frozen)


def test_a_killed_outside_server_is_reported_and_replaced(started, spawn, server, run_name):
    victim = spawn(serve, server.url, run_name, [0, 1], Counter, 1.5)
    pool = started(2)
    victim.kill()
    error = failure_of(play, pool, {0: "a"})
    assert error.lost == [0, 1] and "dead" in str(error)
    spawn(serve, server.url, run_name, [0, 1])
    restart(pool)
    assert play(pool, {0: "b"}) == {0: ["b"]}


def test_a_successor_gets_the_reset_that_was_sent_to_a_silent_server(
    started, spawn, server, run_name
):
    victim = spawn(serve, server.url, run_name, [0, 1])
    pool = started(2)
    victim.pause()  # A killed server might be found dead before its successor has started.
    pool.send({1: "never applied"})
    pool.reset([0], seeds=[5])
    spawn(serve, server.url, run_name, [0, 1])
    assert failure_of(pool.receive, timeout=30).ids == [1]
    assert [step.info["seed"] for step in pool.receive(timeout=30)] == [5]
    assert pool.call("steps_ever") == [0, 0]


def test_a_second_server_takes_over_and_is_never_stepped_unreset(started, join, background):
    first = background(rt.serve_env, join(), Counter, [0])
    pool = started(1)
    background(rt.serve_env, join(), Counter, [0])
    assert isinstance(first.exception(30), rt.LeaseLost)
    assert "taken its place" in str(failure_of(play, pool, {0: "a"}))
    assert restart(pool) == {0: []}
    assert pool.call("steps_ever") == [0]


def test_a_server_that_was_taken_for_dead_serves_again(started, spawn, server, run_name):
    paused = spawn(serve, server.url, run_name, [0], Counter, 1.5)
    pool = started(1)
    cut_off(server.url, paused.pid)
    assert failure_of(play, pool, {0: "a"}).lost == [0]
    paused.resume()
    assert restart(pool) == {0: []}
    assert pool.call("pid") == [paused.pid]


def step_and_stay(pipe, url, name, action, options):
    pool = rt.EnvPool(rt.connect(url, name), 1, **options)
    restart(pool)
    pids = pool.call("pid")
    pool.send({0: action})
    pipe.send(pids)
    time.sleep(600)


def test_servers_outlive_a_killed_pool_and_its_replies_reach_no_other(
    join, spawn, server, run_name, gate
):
    worker = spawn(serve, server.url, run_name, [0])
    trainer = spawn(step_and_stay, server.url, run_name, str(gate), {})
    await_arrival(gate)
    trainer.kill()
    with rt.EnvPool(join(), 1) as pool:
        pool.reset(timeout=30)
        gate.touch()
        assert [step.is_reset for step in pool.receive(timeout=30)] == [True]
        assert play(pool, {0: "a"}) == {0: ["a"]}
    assert worker.join() == 0


def test_a_killed_pool_takes_its_processes_along(started, spawn, server, run_name):
    trainer = spawn(step_and_stay, server.url, run_name, 1, {"make_env": Counter, "processes": 1})
    (pid,) = trainer.receive()
    trainer.kill()
    eventually(lambda: not is_running(pid))
    assert play(started(1, processes=1), {0: "a"}) == {0: ["a"]}


@pytest.mark.core
def test_servers_outlive_a_pool_that_fails_or_is_displaced(started, join, background):
    served = background(rt.serve_env, join(), Counter, [0])
    with pytest.raises(KeyError), started(1):
        raise KeyError
    older, newer = started(1), started(1)
    with pytest.raises(rt.LeaseLost):
        older.send({0: "a"})
    older.close()
    assert play(newer, {0: "b"}) == {0: ["b"]}
    newer.close()
    assert served.result(30) is None


def test_a_new_pool_does_not_count_on_the_servers_of_a_closed_one(started, join, background, gate):
    leaving = background(rt.serve_env, join(), Counter, [0])
    with started(1) as pool:
        pool.send({0: str(gate)})
        await_arrival(gate)
    with pytest.raises(rt.Timeout, match="nobody serves"):
        rt.EnvPool(join(), 1).reset(timeout=0.05)
    gate.touch()
    assert leaving.result(30) is None


@pytest.mark.parametrize("where", [BEFORE, AFTER])
@pytest.mark.parametrize("side", ["pool", "server"])
def test_a_cut_call_applies_no_step_twice(proxy, started, join, background, side, where):
    background(rt.serve_env, join(proxy.url if side == "server" else None), Counter, [0, 1])
    pool = started(2, join(proxy.url if side == "pool" else None))
    for turn in range(3):
        proxy.cut_once(where, calls(POST))
        so_far = list(range(turn + 1))
        assert play(pool, {0: turn, 1: turn}) == {0: so_far, 1: so_far}
    assert proxy.cuts == 3 and pool.call("steps_ever") == [3, 3]


@pytest.mark.parametrize("side", ["pool", "server"])
def test_a_message_that_was_announced_during_an_outage_arrives(
    proxy, started, join, background, gate, side
):
    direct = join()
    background(rt.serve_env, join(proxy.url) if side == "server" else direct, Counter, [0])
    pool = started(1, join(proxy.url) if side == "pool" else direct)
    if side == "server":
        proxy.go_down()
    pool.send({0: str(gate)})
    if side == "pool":
        proxy.go_down()
    gate.touch()
    eventually(lambda: produced(direct) == (3 if side == "server" else 4))
    proxy.cut_once(AFTER, calls(COLLECT))
    proxy.come_up()
    assert by_id(pool.receive(timeout=30)) == {0: [str(gate)]}
    assert proxy.cuts == 1 and pool.call("steps_ever") == [1]


def test_a_step_that_arrives_after_its_reset_is_not_applied(proxy, started, join, background):
    background(rt.serve_env, join(), Counter, [0])
    pool = started(1, join(proxy.url))
    proxy.rule = lambda command: (
        LATE if calls(POST)(command) and b"late action" in b"".join(command) else None
    )
    with pytest.raises(rt.Unavailable):
        pool.send({0: "late action"}, timeout=0.1)
    with pytest.raises(ValueError, match=r"reset\(\) it first"):
        pool.send({0: "late action"})
    restart(pool)
    before = pool.stats()["produced"]
    proxy.deliver_late()
    assert pool.stats()["produced"] == before
    assert play(pool, {0: "a"}) == {0: ["a"]}


def test_stepping_goes_on_after_redis_restarts(start_redis, started, join, background, gate):
    redis = start_redis("--appendonly", "yes", "--appendfsync", "always")
    run = join(redis.url)
    background(rt.serve_env, join(redis.url), Counter, [0])
    pool = started(1, run)
    pool.send({0: str(gate)})
    await_arrival(gate)
    redis.kill()
    gate.touch()
    redis.start()
    assert by_id(pool.receive(timeout=30)) == {0: [str(gate)]}
    assert pool.call("steps_ever") == [1] and "dead" not in states(run)


@operation
def test_a_reply_that_a_failover_has_undone_is_awaited_again(join, server):
    run = join()
    connection, inbox, _ = open_mail(run, "envs", {"role": POOL}, "redis")
    bell = inbox.open_signal(POOL)
    limit_time(20)
    channel = connection.channel(f"mail:{POOL}")
    inbox.collect(bell, Reading())
    eventually(lambda: server.client.pubsub_shardnumsub(channel)[0][1])
    eventually(lambda: inbox.collect(bell, Reading()).news)
    member = connection.seat().member.id
    undone = pack_record(NO_LABELS, f"redis:{member}-7:100000:{member}:7:0")
    announcement = b"5 100000 %b-7 ticket %b" % (member.encode(), undone)
    seen = bell.rings
    server.client.spublish(channel, announcement)
    bell.wait(seen, 20)
    assert inbox.collect(bell, Reading()).messages == []

    writer = Writer(connection, Destination(POST, lambda seat, _: inbox.mark(seat)), "redis")
    writer.write_now([message_for(POOL, b"ticket", writer.encode("again"))])
    ((ticket, item),) = eventually(lambda: inbox.collect(bell, Reading()).messages)
    assert (ticket, item.value) == (b"ticket", "again")
