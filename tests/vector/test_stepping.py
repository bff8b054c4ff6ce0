"""RemoteVectorEnv, held against Gymnasium's own SyncVectorEnv."""

import functools
import os
import signal
import subprocess
import sys
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import vector as wrappers

import rl_transport as rt
from rl_transport.gym import RemoteVectorEnv
from tests.envs.support import serve
from tests.vector.support import Maze, assert_in_step, assert_same, cartpole, pong


@pytest.mark.parametrize(("make", "size"), [(cartpole, 5), (Maze, 3), (pong, 2)])
def test_it_equals_the_local_vector_env_step_for_step(join, make, size):
    local = SyncVectorEnv([make] * size)
    with RemoteVectorEnv(join(), size, make_env=make, processes=2, timeout=60) as remote:
        assert isinstance(remote, VectorEnv)
        for name in ("observation_space", "action_space", "metadata", "render_mode", "num_envs"):
            assert getattr(remote, name) == getattr(local, name)
        assert assert_in_step(remote, local, 60) >= 2 * size
    assert remote.closed


def test_servers_on_another_host_serve_it_until_it_closes(join, spawn, server, run_name):
    worker = spawn(serve, server.url, run_name, range(2), Maze, remote=True)
    remote = RemoteVectorEnv(join(), 2, timeout=60)
    assert assert_in_step(remote, SyncVectorEnv([Maze] * 2), 20)
    remote.close()
    assert worker.join() == 0


def test_the_standard_wrappers_work(join):
    def wrap(envs):
        envs = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(envs))
        envs = wrappers.ClipReward(wrappers.NormalizeReward(envs), -1, 1)
        envs = wrappers.DtypeObservation(wrappers.FlattenObservation(envs), np.float64)
        envs = wrappers.TransformAction(envs, lambda action: 1 - action)
        # In Gymnasium 1.1 this wrapper fails on episode statistics, with local environments too.
        return envs if gymnasium.__version__.startswith("1.1.") else wrappers.DictInfoToList(envs)

    def without_clock(infos):
        for info in infos if isinstance(infos, list) else [infos]:
            info.get("episode", {}).pop("t", None)

    remote = wrap(RemoteVectorEnv(join(), 3, make_env=cartpole, threads=1, timeout=60))
    assert assert_in_step(remote, wrap(SyncVectorEnv([cartpole] * 3)), 50, without_clock)
    remote.close()
    assert remote.unwrapped.closed


@pytest.mark.core
def test_seed_lists_options_and_partial_resets(both):
    mazes, local = both(Maze)
    assert_in_step(mazes, local, 5)
    for seed, mask in [([4, None, 2], None), (9, [0, 1, 1]), ([1, 2, 3], [1, 0, 1])]:
        options = {"level": 2} | ({"reset_mask": np.array(mask, bool)} if mask else {})
        assert_same(
            mazes.reset(seed=seed, options=options), local.reset(seed=seed, options=options)
        )
        for action in [local.action_space.sample() for _ in range(5)]:
            assert_same(mazes.step(action), local.step(action))
    assert mazes.np_random_seed == local.np_random_seed == (1, 10, 3)


@pytest.mark.parametrize("make", [cartpole, Maze])
def test_same_step_autoreset_has_the_final_observation_and_info(both, make):
    remote, local = both(make, autoreset_mode=AutoresetMode.SAME_STEP)
    assert assert_in_step(remote, local, 60) >= 6


def test_without_autoreset_the_caller_resets_by_mask(both):
    remote, local = both(Maze, autoreset_mode="Disabled")
    mask, resets = np.ones(3, bool), 0
    for turn in range(30):
        if mask.any():
            resets += 1
            assert_same(
                remote.reset(seed=turn, options={"reset_mask": mask}),
                local.reset(seed=turn, options={"reset_mask": mask}),
            )
        action = local.action_space.sample()
        assert_same(result := remote.step(action), local.step(action))
        if (mask := result[2] | result[3]).any():
            with pytest.raises(ValueError, match="autoreset is disabled"):
                remote.step(action)
    assert resets > 5


def test_an_autoreset_passes_no_arguments(both):
    class Repeating(Maze):
        def reset(self, *, seed=5, options=None):
            return super().reset(seed=seed, options=options)

    assert assert_in_step(*both(Repeating), 20)


def test_a_partial_reset_keeps_the_statistics_of_the_others(both):
    envs = wrappers.RecordEpisodeStatistics(both(cartpole, 2)[0])
    envs.reset(seed=0)
    envs.step(np.zeros(2, int))
    envs.reset(options={"reset_mask": np.array([True, False])})
    assert envs.episode_lengths.tolist() == [0, 1]


def test_the_seeds_of_an_unseeded_run_repeat_it(both):
    remote, local = both(cartpole)
    first = remote.reset()
    seeds = list(remote.np_random_seed)
    assert_same(remote.reset(seed=seeds), first)
    assert_same(local.reset(seed=seeds), first)


def test_a_reset_recovers_from_an_exception_and_from_a_death(join):
    remote = RemoteVectorEnv(join(), 2, make_env=Maze, processes=2, timeout=60)
    remote.reset(seed=0)
    action = remote.action_space.sample()
    with pytest.raises(rt.WorkerFailed, match="cannot turn by NaN"):
        remote.step({**action, "turn": np.float32([[0, 0], [np.nan, 0]])})
    with pytest.raises(ValueError, match=r"reset\(\) all"):
        remote.step(action)
    remote.reset()
    os.kill(remote.call("pid")[0], signal.SIGKILL)
    with pytest.raises(rt.WorkerFailed, match="exit code -9"):
        remote.step(action)
    assert assert_in_step(remote, SyncVectorEnv([Maze] * 2), 20)


def test_a_run_of_plain_steps_is_broken_by_an_info_an_exception_and_a_timeout(join):
    go_on = threading.Event()

    class Summing(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Box(0, 99, (1,), np.int64)

        def reset(self, *, seed=None, options=None):
            self.total = np.array([seed])
            return self.total, {}

        def step(self, action):
            assert action[0] != 8 and (action[0] != 9 or go_on.wait(60))
            self.total = self.total + action
            return self.total, 1.0, False, False, {"seven": 7} if action[0] == 7 else {}

    def step(*actions):
        observations, *_, infos = envs.step(np.array(actions)[:, None])
        return observations.ravel().tolist(), list(infos)

    with RemoteVectorEnv(join(), 2, make_env=Summing, threads=2, timeout=60) as envs:
        for action, error in [(8, rt.WorkerFailed), (9, rt.Timeout), (0, None)]:
            envs.reset(seed=10)
            assert [step(1, 2), step(1, 2)] == [([11, 13], []), ([12, 15], [])]
            assert [step(1, 7), step(1, 1)] == [([13, 22], ["seven", "_seven"]), ([14, 23], [])]
            if error is not None:
                envs._lockstep.timeout = 0.1 if error is rt.Timeout else 60
                with pytest.raises(error):
                    step(1, action)
                envs._lockstep.timeout = 60
                if error is rt.Timeout:
                    go_on.set()


def test_mistakes_are_named(join):
    run = join()
    with pytest.raises(ValueError, match="observation_space of environment 1"):
        RemoteVectorEnv(run, 2, make_env=lambda number: [cartpole, Maze][number](), threads=1)
    with pytest.raises(ValueError, match=r"environment 1 .* another shape"):
        sizes = [cartpole, functools.partial(gymnasium.make, "Acrobot-v1")]
        RemoteVectorEnv(
            run, 2, make_env=lambda n: sizes[n](), threads=1, observation_mode="different"
        )
    for mode in ("autoreset_mode", "observation_mode"):
        with pytest.raises(ValueError, match=f"{mode} must be"):
            RemoteVectorEnv(run, 2, **{mode: "sometimes"})
    with pytest.raises(rt.Timeout, match="nobody serves"):
        RemoteVectorEnv(run, 2, timeout=0.05)
    envs = RemoteVectorEnv(run, 2, make_env=cartpole, threads=1, timeout=60)
    with pytest.raises(ValueError, match=r"reset\(\) all"):
        envs.step(np.zeros(2, int))
    envs.reset()
    for error, cause, mistake in [
        (ValueError, "1 actions for 2", lambda: envs.step(np.zeros(1, int))),
        (ValueError, "3 seeds for 2", lambda: envs.reset(seed=[1, 2, 3])),
        (ValueError, "1 values for 2", lambda: envs.set_attr("gravity", [1.0])),
        (TypeError, "reset_mask", lambda: envs.reset(options={"reset_mask": [True, True]})),
        (ValueError, "reset_mask", lambda: envs.reset(options={"reset_mask": np.zeros(2, bool)})),
    ]:
        with pytest.raises(error, match=cause):
            mistake()
    assert envs.step(np.zeros(2, int))[1].tolist() == [1.0, 1.0]


def test_the_package_alone_does_not_load_gymnasium():
    program = "import sys, rl_transport.compat.ml_starter; assert 'gymnasium' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
