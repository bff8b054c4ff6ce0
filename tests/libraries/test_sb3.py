"""RemoteVecEnv, held against Stable-Baselines3's own DummyVecEnv."""

import os
import re
import signal

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecNormalize

import rl_transport as rt
from rl_transport.sb3 import RemoteVecEnv
from tests.envs.support import serve
from tests.vector.support import Frames, assert_same, cartpole

SCREEN = spaces.Box(0, 254, (4, 4, 3), np.uint8)  # up to 255, PPO would want a larger image


class Room(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 7}  # noqa: RUF012
    render_mode = "rgb_array"
    observation_space = spaces.Dict(view=SCREEN, level=spaces.Discrete(9))
    action_space = spaces.Box(-1, 1, (2,))
    slope = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = (options or {}).get("level", 0)
        return self.observe(), {"start": self.np_random.random()}

    def step(self, action):
        if np.isnan(action).any():
            raise FloatingPointError("cannot move by NaN")
        luck = self.np_random.random()
        return self.observe(), action.sum() * self.slope, luck > 0.8, 0.7 < luck < 0.9, {"l": luck}

    def observe(self):
        self.view = self.np_random.integers(255, size=SCREEN.shape, dtype=np.uint8)
        return {"view": self.view, "level": self.level}

    def render(self):
        return self.view

    def pid(self):
        return os.getpid()

    def scaled(self, factor, timeout=0):
        return self.slope * factor + timeout


@pytest.fixture
def both(join):
    def start(make_env, size=3, **where):
        where = where or {"threads": 2}
        remote = RemoteVecEnv(join(), size, make_env=make_env, timeout=60, **where)
        return remote, DummyVecEnv([make_env] * size)

    return start


def play(envs, steps=40):
    envs.seed(4), envs.action_space.seed(0)
    history = [envs.reset()]
    for _ in range(steps):
        actions = np.array([envs.action_space.sample() for _ in range(envs.num_envs)])
        history.append((*envs.step(actions), list(envs.unwrapped.reset_infos)))
    assert sum(step[2].sum() for step in history[1:]) >= envs.num_envs
    return history


def test_the_documented_program_learns_cartpole_and_saves_its_model(run_page, tmp_path):
    output = run_page("sb3.md")
    assert float(re.search(r"mean return (\d+)", output)[1]) > 200
    model = PPO.load(tmp_path / "cartpole.zip")
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 2, seed=1), 10)[0] > 200


@pytest.mark.parametrize("make", [cartpole, Room])
def test_it_equals_the_local_one_step_for_step(both, make):
    remote, local = both(make, processes=2)
    assert isinstance(remote, VecEnv)
    for name in ("observation_space", "action_space", "metadata", "render_mode", "num_envs"):
        assert getattr(remote, name) == getattr(local, name)
    assert_same(play(remote), play(local))


def test_ppo_trains_the_same_weights_as_on_the_local_one(both):
    weights = []
    for envs in both(cartpole, processes=2):
        model = PPO("MlpPolicy", envs, n_steps=64, n_epochs=2, seed=3).learn(384)
        weights.append(model.policy.parameters_to_vector())
    assert_same(*weights)


def test_wrappers_work_on_it_and_can_be_saved(both, tmp_path):
    remote, local = (VecNormalize(VecFrameStack(envs, 2)) for envs in both(cartpole))
    assert_same(play(remote), play(local))
    remote.save(tmp_path / "statistics")
    assert_same(VecNormalize.load(tmp_path / "statistics", local).obs_rms.mean, local.obs_rms.mean)


def test_seeds_and_options_are_used_once(both):
    results = []
    for envs in both(Room):
        envs.seed(1)
        envs.set_options([{"level": 3}, {}, {"level": 5}])
        results.append([envs.reset(), envs.reset(), envs.render()])
    assert_same(*results)
    assert [each["level"].tolist() for each in results[0][:2]] == [[3, 0, 5], [0, 0, 0]]


def test_attributes_and_methods(both):
    for envs in both(lambda: Monitor(wrappers.TimeLimit(Room(), 9))):
        envs.env_method("set_wrapper_attr", "slope", 2.0, indices=-1)
        envs.set_attr("slope", 5.0, [0])  # only the outermost wrapper has it then
        assert envs.get_attr("slope") == [5.0, 1.0, 2.0]
        assert envs.env_method("scaled", 10, timeout=1, indices=np.array([2, 0])) == [21, 11]
        assert envs.get_attr("scaled", 2)[0](3) == 6
        assert envs.get_attr("slope", []) == []
        assert envs.has_attr("scaled") and not envs.has_attr("action_masks")
        with pytest.raises(AttributeError, match="absent"):
            envs.get_attr("absent")
        classes = Monitor, wrappers.TimeLimit, gymnasium.Wrapper, wrappers.ClipAction, Room
        assert [envs.env_is_wrapped(each, 1)[0] for each in classes] == [1, 1, 1, 0, 0]


def test_observations_may_be_array_likes(both):
    def make():
        return wrappers.TransformObservation(cartpole(), Frames, None)

    assert_same(play(both(make)[0]), play(DummyVecEnv([cartpole] * 3)))


def test_servers_on_another_host_serve_it_until_it_closes(join, spawn, server, run_name):
    worker = spawn(serve, server.url, run_name, range(2), cartpole, remote=True)
    remote = RemoteVecEnv(join(), 2, timeout=60)
    assert_same(play(remote), play(DummyVecEnv([cartpole] * 2)))
    remote.close()
    assert worker.join() == 0


def test_mistakes_are_named_and_a_reset_recovers(both):
    remote, local = both(Room)
    still = np.zeros((3, 2), np.float32)
    with pytest.raises(ValueError, match=r"reset\(\) all"):
        remote.step(still)
    remote.reset()
    for cause, mistake in [
        ("2 actions for 3", lambda: remote.step(still[:2])),
        ("no environment 3", lambda: remote.get_attr("slope", 3)),
        (r"step_async\(\) must come before", remote.step_wait),
        ("between two calls", lambda: (remote.step_async(still), remote.step_async(still))),
    ]:
        with pytest.raises(ValueError, match=cause):
            mistake()
    remote.reset()
    with pytest.raises(rt.WorkerFailed, match="cannot move by NaN"):
        remote.step(still * np.nan)
    assert_same(play(remote), play(local))


def test_learning_goes_on_after_a_process_is_killed(both):
    envs, _ = both(Room, processes=2)
    model = PPO("MultiInputPolicy", envs, n_steps=64, n_epochs=1).learn(192)
    os.kill(envs.env_method("pid")[0], signal.SIGKILL)
    with pytest.raises(rt.WorkerFailed, match="exit code -9"):
        model.learn(192, reset_num_timesteps=False)
    model.set_env(envs)
    assert model.learn(192, reset_num_timesteps=False).num_timesteps == 384
