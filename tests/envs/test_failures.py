"""Environments that raise, processes that die, and connections that break."""

import os
import signal
import time

import pytest

import rl_transport as rt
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
from tests.proxy import AFTER, BEFORE, LATE
from tests.support import cut_off, eventually


def failure_of(call, *arguments, **keywords):
    with pytest.raises(rt.WorkerFailed) as caught:
        call(*arguments, **keywords)
    return caught.value


def pushes(command):
    return command[0] == b"RPUSH"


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
        play(older, {0: "a"})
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


@pytest.mark.parametrize(("side", "where"), [("pool", BEFORE), ("pool", AFTER), ("server", BEFORE)])
def test_a_cut_connection_applies_no_step_twice(proxy, started, join, background, side, where):
    background(rt.serve_env, join(proxy.url if side == "server" else None), Counter, [0, 1])
    pool = started(2, join(proxy.url if side == "pool" else None), via="redis")
    proxy.cut_once(where, pushes)
    assert play(pool, {0: "a", 1: "b"}) == {0: ["a"], 1: ["b"]}
    assert proxy.cuts == 1 and pool.call("steps_ever") == [1, 1]


def test_orders_are_carried_out_in_turn_and_a_late_copy_is_not(proxy, started, join, background):
    background(rt.serve_env, join(), Counter, [0, 1])
    pool = started(2, join(proxy.url), via="redis")
    proxy.cut_once(LATE, pushes)
    pool.send({0: "abandoned", 1: "a"})
    eventually(lambda: proxy.cuts)
    assert restart(pool, [0]) == {0: [], 1: ["a"]}
    proxy.deliver_late()
    assert play(pool, {0: "b", 1: "b"}) == {0: ["b"], 1: ["a", "b"]}
    assert pool.call("steps_ever") == [2, 2]


def test_on_one_host_stepping_needs_no_redis(proxy, started, join):
    pool = started(2, join(proxy.url), threads=2)
    proxy.go_down()
    assert play(pool, {0: "a", 1: "b"}) == {0: ["a"], 1: ["b"]}
    proxy.come_up()


def test_a_send_resets_what_has_failed_and_starts_its_process(started):
    pool = started(2, processes=2)
    kill(pool.call("pid")[1])
    assert failure_of(play, pool, {1: "a"}).lost == [1]
    assert failure_of(play, pool, {0: "raise"}).ids == [0]
    pool.send({}, reset=[0, 1])
    assert by_id(pool.receive(at_least=None, timeout=30)) == {0: [], 1: []}


def test_a_reset_in_a_send_is_held_until_there_is_a_server(join, background):
    pool = rt.EnvPool(join(), 2)
    background(rt.serve_env, join(), Counter, [0])
    restart(pool, [0])
    pool.send({0: "a"}, reset=[1], timeout=0)
    assert by_id(pool.receive(timeout=30)) == {0: ["a"]}
    assert "Nobody serves 1" in str(timeout_of(pool))
    background(rt.serve_env, join(), Counter, [1])
    assert by_id(pool.receive(timeout=30)) == {1: []}


def test_stepping_goes_on_after_redis_restarts(start_redis, started, join, background, gate):
    redis = start_redis("--appendonly", "yes", "--appendfsync", "always")
    run = join(redis.url)
    background(rt.serve_env, join(redis.url), Counter, [0])
    pool = started(1, run, via="redis")
    pool.send({0: str(gate)})
    await_arrival(gate)
    redis.kill()
    gate.touch()
    redis.start()
    assert by_id(pool.receive(timeout=30)) == {0: [str(gate)]}
    assert pool.call("steps_ever") == [1] and "dead" not in states(run)
