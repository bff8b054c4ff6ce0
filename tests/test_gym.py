"""RemoteVectorEnv, held against Gymnasium's own SyncVectorEnv."""

import functools
import inspect
import os
import signal
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.wrappers import vector as wrappers

import rl_transport as rt
from rl_transport.gym import RemoteVectorEnv
from tests.envs.support import serve

cartpole = functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=20)
pong = functools.partial(gymnasium.make, "ale_py:ALE/Pong-v5", max_episode_steps=25)


class Maze(gymnasium.Env):
    """Has nested spaces, and infos that differ from step to step."""

    metadata = {"render_modes": ["ansi"]}  # noqa: RUF012
    render_mode = "ansi"
    slope = 1.0

    def __init__(self):
        self.observation_space = spaces.Dict(
            [
                ("view", spaces.Box(0, 255, (3, 4), np.uint8)),
                ("bag", spaces.Tuple([spaces.Discrete(5, start=-2), spaces.MultiBinary(3)])),
                ("inner", spaces.Dict(sign=spaces.Text(4, charset="zya"))),
            ]
        )
        self.action_space = spaces.Dict(
            turn=spaces.Box(-1, 1, (2,)), keys=spaces.MultiDiscrete([2, 3])
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {"level": (options or {}).get("level", 0)}

    def step(self, action):
        if np.isnan(action["turn"]).any():
            raise FloatingPointError("cannot turn by NaN")
        luck = self.np_random.random()
        info = {"deep": {"keys": action["keys"]}, "word": "lucky"} if luck > 0.5 else {}
        reward = action["turn"].sum() * self.slope
        return self.observation_space.sample(), reward, np.bool_(luck > 0.8), luck < 0.1, info

    def render(self):
        return f"slope {self.slope}"

    def pid(self):
        return os.getpid()


def assert_same(ours, theirs):
    assert data_equivalence(ours, theirs, exact=True), (ours, theirs)


def assert_in_step(remote, local, steps, ignore=lambda infos: None):
    """Returns how many episodes ended."""
    assert_same(remote.reset(seed=11), local.reset(seed=11))
    local.action_space.seed(3)
    results = []
    for _ in range(steps):
        action = local.action_space.sample()
        results.append((remote.step(action), local.step(action)))
    for ours, theirs in results:  # afterwards, so that reused memory would show
        ignore(ours[4]), ignore(theirs[4])
        assert_same(ours, theirs)
    return sum((ours[2] | ours[3]).sum() for ours, _ in results)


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


@pytest.fixture
def mazes(join):
    return RemoteVectorEnv(join(), 3, make_env=Maze, threads=2, timeout=60)


@pytest.mark.core
def test_seed_lists_options_and_partial_resets(mazes):
    local = SyncVectorEnv([Maze] * 3)
    assert_in_step(mazes, local, 5)
    for seed, mask in [([4, None, 2], None), (9, [0, 1, 1]), ([1, 2, 3], [1, 0, 1])]:
        options = {"level": 2} | ({"reset_mask": np.array(mask, bool)} if mask else {})
        assert_same(
            mazes.reset(seed=seed, options=options), local.reset(seed=seed, options=options)
        )
        for action in [local.action_space.sample() for _ in range(5)]:
            assert_same(mazes.step(action), local.step(action))
    assert mazes.np_random_seed == local.np_random_seed == (1, 10, 3)


def test_attributes_and_rendering(mazes):
    mazes.set_attr("slope", 2.0)
    assert mazes.get_attr("slope") == (2.0, 2.0, 2.0)
    mazes.set_attr("slope", [1, 2, 3])
    assert mazes.render() == ("slope 1", "slope 2", "slope 3")


def test_every_kind_of_space_travels_without_pickle(join):
    has_dtype = "dtype" in inspect.signature(spaces.Discrete).parameters
    box = functools.partial(spaces.Box, np.float32([-np.inf, 0]), np.float32([1, np.inf]))
    space = spaces.Tuple(
        [
            spaces.Dict([("z", box()), ("a", spaces.Box(0, 1, (), np.bool_))]),
            spaces.Box(-np.inf, np.inf, (2,), np.int32),
            spaces.Discrete(3, start=4, **({"dtype": np.int16} if has_dtype else {})),
            spaces.MultiDiscrete([[2, 3]], np.int8, start=[[1, -1]]),
            spaces.MultiBinary([2, 2]),
            spaces.Text(5, min_length=2, charset="zé a"),
            spaces.Sequence(box(), stack=True),
            spaces.OneOf([box(), spaces.Discrete(2)]),
            spaces.Graph(box(), spaces.Discrete(3)),
        ]
    )

    class Roomy(Maze):
        def __init__(self):
            self.observation_space, self.action_space = space, box()

    local = SyncVectorEnv([Roomy])
    with RemoteVectorEnv(join(), 1, make_env=Roomy, processes=1, timeout=60) as remote:
        assert_same(remote.reset(seed=1), local.reset(seed=1))
        arrived = remote.single_observation_space
    assert arrived == space and arrived is not space
    arrived.seed(1), space.seed(1)
    assert_same(arrived.sample(), space.sample())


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


def test_mistakes_are_named(join):
    run = join()
    with pytest.raises(ValueError, match="observation_space of environment 1"):
        RemoteVectorEnv(run, 2, make_env=lambda number: [cartpole, Maze][number](), threads=1)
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
