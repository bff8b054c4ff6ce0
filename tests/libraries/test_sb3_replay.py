"""SharedReplayBuffer, held against Stable-Baselines3's own buffers."""

import multiprocessing

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import rl_transport as rt
from rl_transport.sb3 import SharedReplayBuffer


class Corridor(gymnasium.Env):
    """Only its far end pays. The way there alternates between the two actions."""

    observation_space, action_space = spaces.Discrete(6), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return self.place, {}

    def step(self, action):
        is_right = action == self.place % 2
        self.place += int(is_right)
        return self.place, float(self.place == 5), self.place == 5 or not is_right, False, {}


def cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=14)


def cartpole_with_dicts():
    env = cartpole()
    space = spaces.Dict(state=env.observation_space, side=spaces.Discrete(2))
    return gymnasium.wrappers.TransformObservation(
        env, lambda obs: {"state": obs, "side": int(obs[0] > 0)}, space
    )


def dqn(envs, address, **options):
    torch.set_num_threads(1)
    is_dict = isinstance(envs.observation_space, spaces.Dict)
    shared = {"replay_buffer_class": SharedReplayBuffer, "replay_buffer_kwargs": address}
    options = {"buffer_size": 10_000, "seed": 0, **options, **(shared if address else {})}
    return DQN("MultiInputPolicy" if is_dict else "MlpPolicy", envs, **options)


@pytest.fixture
def address(server, run_name, shm):
    return {"url": server.url, "run": run_name}


def distinct(samples):
    """The different transitions, each as a row of all its numbers."""
    if samples.discounts is not None:  # the algorithms use only this product
        samples = samples._replace(discounts=samples.discounts * (1 - samples.dones))
    leaves = [leaf for leaf in torch.utils._pytree.tree_leaves(tuple(samples)) if leaf is not None]
    rows = np.unique(torch.cat([leaf.double() for leaf in leaves], 1).numpy(), axis=0)
    return rows, [(leaf.dtype, leaf.shape) for leaf in leaves]


@pytest.mark.parametrize(
    ("make_env", "own_class", "n_steps", "normalizes"),
    [
        (cartpole, ReplayBuffer, 1, False),
        (cartpole, ReplayBuffer, 1, True),
        (cartpole, NStepReplayBuffer, 3, False),
        (cartpole_with_dicts, DictReplayBuffer, 1, False),
        (Corridor, ReplayBuffer, 1, False),
    ],
)
def test_samples_agree_with_sb3s_own(address, make_env, own_class, n_steps, normalizes):
    found = []
    for where in (None, {**address, "n_steps": n_steps, "gamma": 0.5}):
        envs = make_vec_env(make_env, 3, seed=0)
        envs = VecNormalize(envs) if normalizes else envs
        options = {} if where else {"n_steps": n_steps}
        model = dqn(envs, where, gradient_steps=0, gamma=0.5, **options).learn(180)
        if n_steps == 1:  # SB3's own n-step returns would run on through this reset
            model.learn(60)
        if where:
            model.replay_buffer.close()
        else:
            assert type(model.replay_buffer) is own_class
            timeouts, dones = model.replay_buffer.timeouts, model.replay_buffer.dones
            assert dones.sum() > timeouts.sum() and (timeouts.any() or make_env is Corridor)
        samples = model.replay_buffer.sample(20_000, model.get_vec_normalize_env())
        found.append((*distinct(samples), type(samples), model.replay_buffer.size()))
    (own, *own_form), (shared, *shared_form) = found
    assert shared_form == own_form
    np.testing.assert_allclose(shared, own, rtol=1e-6)


def test_a_model_may_train_from_its_first_step(address):
    kwargs = {**address, "n_steps": 3, "gamma": 0.9}
    model = dqn(make_vec_env(cartpole), kwargs, learning_starts=0, train_freq=1).learn(10)
    assert model._n_updates == 10
    model.replay_buffer.reset()
    assert model.replay_buffer.size() == 0
    model.replay_buffer.close()
    with pytest.raises(ValueError, match="needs the model's gamma"):
        dqn(make_vec_env(cartpole), {"n_steps": 3})


def test_no_transition_spans_a_step_that_was_refused(address):
    buffer = SharedReplayBuffer(100, spaces.Discrete(9), spaces.Discrete(2), **address)

    def add(place, rewards=(0.0,)):
        buffer.add([place], [place + 1], [0], rewards, [False], [{}])

    for place in range(3):
        add(place)
    add(3, rewards=(0.0, 0.0))
    with pytest.raises(ValueError, match="reward"):
        add(4)
    add(5)
    buffer.close()
    samples = buffer.sample(200)
    buffer.close()
    assert set(samples.observations.flatten().tolist()) == {0, 1, 4, 5}
    assert (samples.next_observations == samples.observations + 1).all()


def explore(address, seed):
    model = dqn(make_vec_env(Corridor, 4), address, learning_starts=10**6, seed=seed)
    model.learn(800).replay_buffer.close()


def test_dqn_learns_from_two_actors_and_is_saved_and_loaded(address, tmp_path):
    spawn = multiprocessing.get_context("spawn")
    actors = [spawn.Process(target=explore, args=(address, seed)) for seed in (1, 2)]
    for actor in actors:
        actor.start()
    for actor in actors:
        actor.join()
    assert [actor.exitcode for actor in actors] == [0, 0]
    # Its own 12 steps are too few to find the way.
    options = {"learning_starts": 0, "train_freq": 1, "target_update_interval": 1}
    options.update(gradient_steps=50, batch_size=256, learning_rate=3e-3)
    model = dqn(make_vec_env(Corridor), address, **options).learn(12)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model.replay_buffer.close()

    loaded = DQN.load(tmp_path / "model", make_vec_env(Corridor))
    assert loaded.predict(np.arange(5), deterministic=True)[0].tolist() == [0, 1, 0, 1, 0]
    loaded.load_replay_buffer(tmp_path / "buffer")
    loaded.learn(2).replay_buffer.close()
    with rt.connect(**address) as run:
        assert rt.TrajectoryBuffer(run, "replay").stats()["items"] == 2 * 800 + 12 + 2


def test_sac_learns_from_two_actors_and_loads_without_a_server(run_page, tmp_path, monkeypatch):
    steps, *_, mean = run_page("sb3.md", "SharedReplayBuffer").split()
    assert int(steps) > 3000 and float(mean) > -500  # the learner plays 350 steps
    monkeypatch.setenv("RL_TRANSPORT_URL", f"unix://{tmp_path}/absent")
    assert SAC.load(tmp_path / "pendulum").predict(np.zeros(3))[0].shape == (1,)
