"""Requests and replies, while nothing fails."""

import asyncio
import enum
import os

import numpy as np
import pytest
import torch

import rl_transport as rt
from rl_transport import aio
from tests.cluster import Cluster
from tests.envs.support import Counter, Echo, await_arrival, by_id, play, restart, serve


@pytest.mark.core
@pytest.mark.parametrize("place", ["threads", "processes"])
def test_the_last_observation_and_reward_arrive(started, place):
    pool = started(3, **{place: 2})
    for turn in range(5):
        pool.send({number: 10 * number + turn for number in range(3)})
        steps = pool.receive(at_least=None, timeout=30)
        assert [step.terminated for step in steps] == [turn == 4] * 3
    assert by_id(steps) == {n: list(range(10 * n, 10 * n + 5)) for n in range(3)}
    assert {(step.reward, step.truncated, step.is_reset) for step in steps} == {(7.5, False, False)}
    pids = set(pool.call("pid"))
    assert pids == {os.getpid()} if place == "threads" else len(pids - {os.getpid()}) == 2


@pytest.mark.parametrize("pool_first", [True, False])
def test_outside_servers_start_in_any_order_and_end_with_the_pool(
    join, spawn, server, run_name, pool_first
):
    run = join()
    pool = rt.EnvPool(run, 3) if pool_first else None
    servers = [spawn(serve, server.url, run_name, ids) for ids in ([0, 2], [1])]
    with pool or rt.EnvPool(run, 3) as pool:
        assert restart(pool) == {0: [], 1: [], 2: []}
        assert pool.call("pid") == [servers[0].pid, servers[1].pid, servers[0].pid]
    assert [child.join() for child in servers] == [0, 0]


@pytest.mark.parametrize(("remote", "via"), [(False, "shm"), (True, "redis")])
def test_large_values_take_the_way_that_reaches(started, spawn, server, run_name, remote, via):
    spawn(serve, server.url, run_name, [0], Echo, remote=remote)
    pool = started(1)
    frames = [play(pool, {0: np.full(300_000, turn, np.uint8)})[0] for turn in range(4)]
    assert [set(frame) for frame in frames] == [{0}, {1}, {2}, {3}]
    assert pool.stats()[f"via_{via}"] == 10


@pytest.mark.core
@pytest.mark.parametrize(
    ("seeds", "expected"),
    [
        (np.int64(40), {2: 42, 0: 40}),
        ([7, None], {2: 7, 0: None}),
        ({0: 2**63}, {2: None, 0: 2**63}),
        (None, {2: None, 0: None}),
    ],
)
def test_each_environment_gets_its_own_seed(started, seeds, expected):
    pool = started(3, threads=1)
    pool.reset([2, 0], seeds=seeds, options={"level": 3})
    steps = pool.receive(at_least=None, timeout=30)
    assert {step.info["id"]: step.info["seed"] for step in steps} == expected
    assert all(step.is_reset and step.info["options"] == {"level": 3} for step in steps)


@pytest.mark.core
def test_at_most_leaves_the_later_replies_for_the_next_call(started, gate):
    pool = started(5, threads=5)
    pool.send({4: str(gate)})
    for number in (2, 0, 3, 1):
        pool.send({number: "a"})
        pool.call("number", ids=[number])
    assert [step.id for step in pool.receive(at_least=2, at_most=2, timeout=30)] == [2, 0]
    with pytest.raises(ValueError, match="last reply of environment 3"):
        pool.send({3: "b"})
    assert [step.id for step in pool.receive(at_least=None, at_most=1, timeout=30)] == [3]
    gate.touch()
    assert [step.id for step in pool.receive(at_least=None, at_most=5, timeout=30)] == [1, 4]


@pytest.mark.core
def test_replies_come_in_completion_order_and_a_timeout_loses_none(started, gate):
    pool = started(3, threads=3)
    pool.send({0: str(gate), 1: "a"})
    assert by_id(pool.receive(timeout=30)) == {1: ["a"]}
    assert pool.receive(at_least=0) == []
    pool.send({2: "b"})
    assert pool.call("actions", ids=[2]) == [["b"]]
    with pytest.raises(rt.Timeout, match=r"has 1 replies .* environments 0 have yet to answer"):
        pool.receive(at_least=None, timeout=0.05)
    gate.touch()
    assert [step.id for step in pool.receive(at_least=2, timeout=30)] == [2, 0]


@pytest.mark.core
def test_a_reset_discards_replies_in_flight(started, gate):
    pool = started(3, threads=3)
    pool.send({0: str(gate), 1: "has arrived", 2: "stays"})
    await_arrival(gate)
    pool.call("number", ids=[1])
    pool.reset([0, 1])
    gate.touch()
    assert by_id(pool.receive(at_least=None, timeout=30)) == {0: [], 1: [], 2: ["stays"]}
    assert play(pool, {0: "x", 1: "y"}) == {0: ["x"], 1: ["y"]}


def test_a_step_is_one_message_each_way_for_each_server(started):
    pool = started(16, threads=2)
    before = pool.stats()["produced"]
    pool.send(dict.fromkeys(range(12), "go"), reset=range(12, 16))
    steps = pool.receive(at_least=None, timeout=30)
    assert sorted(step.id for step in steps if step.is_reset) == [12, 13, 14, 15]
    assert pool.stats()["produced"] - before == 4


class Wide(np.float64):
    pass


class Move(enum.IntEnum):
    LEFT = 0


def test_values_keep_their_types_beside_their_neighbours(started):
    rt.register_type(Wide, "tests.Wide", float, Wide)
    rt.register_type(Move, "tests.Move", int, Move)
    pool = started(2, make_env=Echo, threads=1)
    for pair in [
        (1.5, float("nan")),
        (True, False),
        (1, 1.0),
        (2**70, 1),
        ({}, {}),
        ({}, {"a": 1}),
        (np.int64(1), np.int64(2)),
        (np.float32(1), np.float64(2)),
        (np.str_("a"), np.str_("bcd")),
        (np.timedelta64(1, "s"), np.timedelta64(1, "D")),
        (Wide(1), Wide(2)),
        (Move.LEFT, Move.LEFT),
        (np.array(1), np.array(2)),
        (np.ones((2, 3), ">f4"), np.zeros((2, 3), ">f4")),
        (np.ones(2), np.ones(3)),
        (np.ones(2, np.int8), np.ones(2)),
        (np.ones(0), np.ones(0)),
        (torch.ones(2), torch.zeros(2)),
    ]:
        got = play(pool, dict(enumerate(pair)))
        assert [rt.dumps(got[0]), rt.dumps(got[1])] == [rt.dumps(each) for each in pair], pair


def test_observations_belong_to_the_caller(started):
    pool = started(2, make_env=Echo, threads=1)
    first = play(pool, {0: np.zeros(2), 1: np.zeros(2)})
    first[0] += 7
    play(pool, {0: np.ones(2), 1: np.ones(2)})
    assert (first[0].tolist(), first[1].tolist()) == ([7, 7], [0, 0])


@pytest.mark.core
def test_call_reads_attributes_and_calls_methods(started):
    pool = started(3, threads=2)
    assert pool.call("add", 10, second=100, ids=[2, 0]) == [112, 110]
    assert pool.call("number") == [0, 1, 2]
    for name, cause in [("absent", "no attribute 'absent'"), ("__dict__", "is private")]:
        with pytest.raises(rt.WorkerFailed, match=cause):
            pool.call(name)
    assert play(pool, {0: "unharmed"}) == {0: ["unharmed"]}


def test_threads_share_a_pool(started, background):
    pool = started(4, threads=2)
    with pytest.raises(rt.Timeout, match="no more have been asked for"):
        pool.receive(timeout=0)
    waiting = background(pool.receive, at_least=4, timeout=30)
    for sent in [background(pool.send, {number: number}) for number in range(4)]:
        sent.result(30)
    assert by_id(waiting.result(30)) == {number: [number] for number in range(4)}


def test_a_cancelled_receive_loses_no_reply(server, run_name, gate):
    async def main():
        async with aio.connect(server.url, run_name) as run:
            pool = await aio.EnvPool(run, 1, make_env=Counter, threads=1)
            await pool.reset()
            await pool.receive(timeout=30)
            await pool.send({0: str(gate)})
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(pool.receive(), 0.05)
            gate.touch()
            return await pool.receive(timeout=30)

    assert by_id(asyncio.run(main())) == {0: [str(gate)]}


def test_pools_of_different_names_do_not_meet(started, join):
    run = join()
    one, other = (started(1, run, name=name, threads=1) for name in ("a", "a:mail {b}"))
    assert (play(one, {0: 1}), play(other, {0: 2})) == ({0: [1]}, {0: [2]})


def test_mistakes_in_opening_are_named(join):
    run = join()
    for error, cause, size, options in [
        (ValueError, "size", 0, {}),
        (ValueError, "only with make_env", 1, {"threads": 1}),
        (ValueError, "not both", 1, {"make_env": Counter, "threads": 1, "processes": 1}),
        (ValueError, "processes or threads", 1, {"make_env": Counter, "processes": 0}),
        (ValueError, "start_method must be", 1, {"make_env": Counter, "start_method": "clone"}),
        (ValueError, "starts processes", 1, {"start_method": "spawn"}),
        (TypeError, "must be picklable", 1, {"make_env": lambda: 0, "start_method": "spawn"}),
        (TypeError, "make_env", 1, {"make_env": "CartPole-v1"}),
        (TypeError, "make_env", 1, {"make_env": lambda one, two: None}),
    ]:
        with pytest.raises(error, match=cause):
            rt.EnvPool(run, size, **options)
    for ids in ([], [1, 1]):
        with pytest.raises(ValueError, match="at least one id and none twice"):
            rt.serve_env(run, Counter, ids)


def test_a_refused_call_sends_nothing(join):
    pool = rt.EnvPool(join(), 3, make_env=Counter, threads=2)
    restart(pool, [0, 1])
    pool.send({1: "first"})
    for error, cause, mistake in [
        (ValueError, "environment 2 is new", lambda: pool.send({0: 1, 2: 1})),
        (ValueError, "last reply of environment 1", lambda: pool.send({0: 1, 1: 1})),
        (ValueError, "no environment 3", lambda: pool.send({0: 1, 3: 1})),
        (ValueError, "twice", lambda: pool.send({0: 1}, reset=[0])),
        (TypeError, "map ids to actions", lambda: pool.send([1])),
        (rt.CodecError, r"environment 0: .*value\['a'\]", lambda: pool.send({0: {"a": object()}})),
        (ValueError, "2 seeds for 3", lambda: pool.reset(seeds=[1, 2])),
        (ValueError, "seeds", lambda: pool.reset(seeds=-1)),
        (ValueError, "at_least", lambda: pool.receive(at_least=4)),
        (ValueError, "at_most", lambda: pool.receive(at_least=2, at_most=1)),
        (ValueError, "at_most", lambda: pool.receive(at_least=0, at_most=0)),
    ]:
        with pytest.raises(error, match=cause):
            mistake()
    assert play(pool, {0: "now"}) == {0: ["now"], 1: ["first"]}
    pool.close()
    for call in (pool.reset, pool.receive, lambda: pool.send({0: 1}), lambda: pool.call("pid")):
        with pytest.raises(ValueError, match="closed"):
            call()


def test_a_wait_names_the_environments_that_nobody_serves(join, background):
    pool = rt.EnvPool(join(), 3)
    background(rt.serve_env, join(), Counter, [1])
    assert restart(pool, [1]) == {1: []}
    with pytest.raises(rt.Timeout, match="nobody serves environments 0, 2 of"):
        pool.reset(timeout=0.05)


def test_calls_on_many_threads_each_get_their_own_answer(started, background):
    pool = started(2, threads=2)

    def ask(base):
        return [pool.call("add", base + turn, ids=[1], timeout=30)[0] for turn in range(30)]

    asked = {base: background(ask, base) for base in (100, 200, 300, 400)}
    for base, answers in asked.items():
        assert answers.result(60) == list(range(base + 1, base + 31))


def test_stepping_goes_on_while_a_cluster_moves_the_run(started, join, run_name, tmp_path):
    with Cluster(tmp_path) as cluster, join(cluster.url) as run:
        pool = started(2, run, make_env=Echo, processes=2, via="redis")
        for size in (1, 300_000):
            pool.send({0: np.zeros(size), 1: np.ones(size)})
            cluster.move_slot(f"rlt:{{{run_name}}}:run".encode())
            replies = by_id(pool.receive(at_least=None, timeout=30))
            assert (replies[0].sum(), replies[1].sum()) == (0, size)
