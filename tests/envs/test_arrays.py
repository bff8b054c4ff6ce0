"""Actions and results as arrays, and the shared memory that has them on one host."""

import asyncio
import time
from pathlib import Path

import numpy as np
import pytest

import rl_transport as rt
from rl_transport import aio
from tests.envs.support import Echo, await_arrival, by_id, play, restart
from tests.payload.tools import states
from tests.support import cut_off, eventually

SCREEN = (200, 300)


class Camera:
    """Shows the sum of its id and its actions. A path as the action holds it up, and adds 99."""

    def __init__(self, number):
        self.number = number
        self.screen = np.zeros(SCREEN, np.uint8)

    def show(self, total):
        self.total = self.screen[...] = total
        return {"screen": self.screen, "state": (np.float32(total), np.full(2, total))}

    def reset(self, seed=None):
        return self.show(self.number), {}

    def step(self, action):
        if isinstance(action, str):
            Path(f"{action}.reached").touch()
            eventually(Path(action).exists, 100)
            action = 99
        action = int(action["move"] if isinstance(action, dict) else action)
        return self.show(self.total + action), action / 2, action == 3, False, {"move": action}


def totals(steps):
    screen, (scalar, pair) = steps.observation["screen"], steps.observation["state"]
    assert (screen.dtype, screen.shape, scalar.dtype) == (np.uint8, (len(steps), *SCREEN), "f4")
    assert (screen == scalar[:, None, None]).all() and (pair == scalar[:, None]).all()
    return dict(zip(steps.ids.tolist(), scalar.tolist(), strict=True))


def stacked(pool, **options):
    return pool.receive(**{"at_least": None, "stack": True, "timeout": 30} | options)


@pytest.mark.core
@pytest.mark.parametrize("via", ["auto", "redis"])
def test_arrays_go_out_and_come_back(started, via):
    pool = started(5, make_env=Camera, threads=2, via=via)
    pool.send(np.array([1, 2, 3]), ids=np.array([4, 0, 3]), reset=[2])
    steps = stacked(pool)
    pool.send({"move": np.full(4, 10)}, ids=steps.ids)
    assert totals(stacked(pool)) == {4: 15, 0: 12, 3: 16, 2: 12}
    assert totals(steps) == {4: 5, 0: 2, 3: 6, 2: 2}
    order = steps.ids.argsort()
    assert steps.reward[order].tolist() == [1.0, 0.0, 1.5, 0.5]
    assert steps.terminated[order].tolist() == [False, False, True, False]
    assert steps.is_reset[order].tolist() == [False, True, False, False]
    assert [steps.info[at] for at in order] == [{"move": 2}, {}, {"move": 3}, {"move": 1}]
    assert not steps.truncated.any() and len(stacked(pool, at_least=0)) == 0


def test_results_that_stay_behind_outlast_later_steps_of_their_server(started):
    pool = started(3, make_env=Camera, threads=1)
    pool.send([1, 1, 1], ids=range(3))
    assert totals(stacked(pool, at_most=1)) == {0: 1}
    pool.send([5], ids=[0])
    pool.call("number")
    (step,) = pool.receive(at_most=1)
    pool.send([5], ids=[1])
    assert totals(stacked(pool)) == {2: 3, 0: 6, 1: 7}
    assert (step.id, step.observation["screen"].max(), step.reward) == (1, 2, 0.5)
    assert (type(step.reward), type(step.terminated)) == (float, bool)


def test_large_observations_need_no_slot_on_one_host(started, shm):
    pool = started(4, make_env=Camera, threads=1)
    pool.send(np.ones(4, int), ids=range(4))
    assert totals(stacked(pool)) == {0: 1, 1: 2, 2: 3, 3: 4}
    (file,) = [path for path in shm.iterdir() if path.stat().st_size > 4 * np.prod(SCREEN)]
    assert file.stat().st_size < 5 * np.prod(SCREEN)
    pool.close()
    assert not file.exists()


def test_the_late_write_of_an_abandoned_step_is_not_taken_for_the_reset(started, gate):
    pool = started(2, make_env=Camera, threads=1)
    pool.send({0: str(gate), 1: 1})
    await_arrival(gate)
    pool.send({}, reset=[0])
    gate.touch()
    assert totals(stacked(pool)) == {0: 0, 1: 2}


def test_the_late_write_of_a_replaced_server_reaches_nobody(started, join, background, gate):
    first = background(rt.serve_env, join(), Camera, [0])
    pool = started(1)
    pool.send({0: str(gate)})
    await_arrival(gate)
    background(rt.serve_env, join(), Camera, [0])
    with pytest.raises(rt.WorkerFailed, match="taken its place"):
        stacked(pool)
    restart(pool)
    pool.send({0: 1})
    pool.call("number")
    gate.touch()
    assert isinstance(first.exception(30), rt.LeaseLost)
    assert totals(stacked(pool)) == {0: 1}


def step_after_a_pause(pipe, url, name):
    pool = rt.EnvPool(rt.connect(url, name, heartbeat_timeout=1.5), 1)
    pipe.send(list(restart(pool)))
    pipe.recv()
    pool.call("number", timeout=30)
    with pytest.raises(rt.WorkerFailed, match="another pool has used it"):
        play(pool, {0: 1})
    restart(pool)
    pool.send({0: 7})
    pipe.send(totals(stacked(pool)))


@pytest.mark.slow
def test_a_pool_that_returns_after_another_reads_no_old_arrays(
    started, join, background, spawn, server, run_name
):
    background(rt.serve_env, join(), Camera, [0])
    trainer = spawn(step_after_a_pause, server.url, run_name)
    assert trainer.receive() == [0]
    cut_off(server.url, trainer.pid)
    run = join()
    eventually(lambda: "dead" in states(run))
    with pytest.raises(KeyError), started(1, run):
        raise KeyError
    trainer.resume()
    trainer.send()
    assert trainer.receive() == {0: 7}


def test_an_observation_that_differs_from_the_first_arrives_as_it_is(started):
    class Mirror(Echo):
        def reset(self, seed=None):
            return np.zeros(3, np.float32), {}

    pool = started(2, make_env=Mirror, threads=1)
    for odd in [np.ones(1, np.float32), np.ones(3), np.float32(1), [1.0, 2.0, 3.0], None]:
        pair = np.ones(3, np.float32), odd
        got = play(pool, dict(enumerate(pair)))
        assert [rt.dumps(got[0]), rt.dumps(got[1])] == [rt.dumps(each) for each in pair]


def test_results_that_cannot_be_stacked_stay_for_a_plain_receive(started):
    pool = started(2, make_env=Echo, threads=1)
    pool.send({0: {"hare": 1.0}, 1: {"hare": 2.0}})
    with pytest.raises(TypeError, match="reward must be a single number"):
        stacked(pool)
    assert by_id(pool.receive()) == {0: {"hare": 1.0}, 1: {"hare": 2.0}}


def test_mistakes_with_ids_are_named(started):
    pool = started(2, make_env=Camera, threads=1)
    for cause, actions, ids in [
        ("3 actions for 2", np.zeros(3), [0, 1]),
        ("1 actions for 2", {"move": np.zeros(1)}, [0, 1]),
        ("no first axis", 1, [0]),
        ("no environment -1", np.zeros(1), np.array([-1])),
        ("twice", np.zeros(2), np.array([1, 1])),
    ]:
        with pytest.raises(ValueError, match=cause):
            pool.send(actions, ids=ids)
    assert pool.call("total") == [0, 1]


def test_waiting_does_not_spin(started):
    pool = started(2, make_env=Camera, threads=2)
    before = time.process_time()
    with pytest.raises(rt.Timeout):
        pool.receive(timeout=0.4)
    assert time.process_time() - before < 0.1


def test_the_awaited_twins(server, run_name):
    async def main():
        async with (
            aio.connect(server.url, run_name) as run,
            aio.EnvPool(run, 2, make_env=Camera, threads=2) as pool,
        ):
            await pool.send({}, reset=[0, 1])
            steps = await stacked(pool)
            await pool.send(steps.ids + 1, ids=steps.ids)
            return await stacked(pool)

    assert totals(asyncio.run(main())) == {0: 1, 1: 3}
