"""The spaces, observations and rewards that an environment may have."""

import collections
import enum
import fractions
import functools
import inspect
import types

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv

import rl_transport as rt
from rl_transport.gym import RemoteVectorEnv
from tests.vector.support import Frames, Maze, assert_in_step, assert_same, cartpole

SCREEN = spaces.Box(0, 255, (2, 3), np.uint8)
PIXELS = np.arange(6, dtype=np.uint8).reshape(2, 3)


def showing(space, observation, reward=0.0, flag=False):
    class Still(gymnasium.Env):
        observation_space, action_space = space, spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return observation, {}

        def step(self, action):
            return observation, reward, flag, flag, {}

    return Still


def test_observations_may_be_any_array_like(both):
    class Subclass(np.ndarray):
        pass

    box, frames = spaces.Box(0, 9, (2, 3)), Frames(PIXELS)
    pair = collections.namedtuple("Pair", "first second")
    cases = [
        (SCREEN, frames),
        (SCREEN, PIXELS.view(Subclass)),
        (SCREEN, np.ma.array(PIXELS)),
        (SCREEN, memoryview(PIXELS)),
        (SCREEN, torch.from_numpy(PIXELS)),
        (SCREEN, collections.deque(PIXELS)),
        (box, PIXELS.tolist()),
        (box, PIXELS / 3),
        (spaces.Discrete(3), enum.IntEnum("Room", "HALL CELLAR").CELLAR),
        (spaces.Discrete(3), np.uint8(2)),
        (spaces.MultiDiscrete([4, 4]), range(2, 4)),
        (spaces.MultiBinary(2), (True, False)),
        (spaces.Tuple([SCREEN, box]), pair(frames, frames)),
        (spaces.Tuple([SCREEN]), [frames]),
        (spaces.Dict(eye=SCREEN), types.MappingProxyType({"eye": frames, "unused": object()})),
    ]
    if not np.__version__.startswith("1."):  # The lowest supported versions cannot convert this.
        cases.append((SCREEN, collections.deque(map(Frames, PIXELS))))
    each_space, observations = zip(*cases, strict=True)
    assert_in_step(*both(showing(spaces.Tuple(each_space), observations)), 2)


def test_array_likes_in_spaces_that_are_not_batched_arrive_as_arrays(both):
    space = spaces.Tuple(
        [spaces.Sequence(SCREEN), spaces.Sequence(SCREEN, stack=True), spaces.OneOf([SCREEN])]
    )
    remote, _ = both(showing(space, ([Frames(PIXELS)], Frames([PIXELS]), (0, Frames(PIXELS)))), 1)
    assert_same(remote.reset()[0], (((PIXELS,),), (PIXELS[None],), ((0, PIXELS),)))


def test_a_plain_pool_converts_only_an_observation_that_cannot_travel(join):
    makers = [showing(SCREEN, Frames(PIXELS)), showing(SCREEN, torch.ones(2, 3))]
    pool = rt.EnvPool(join(), 2, make_env=lambda number: makers[number](), threads=1)
    pool.reset()
    lazy, tensor = (step.observation for step in pool.receive(at_least=None, timeout=30))
    assert_same(lazy, PIXELS)
    assert type(tensor) is torch.Tensor


def test_an_observation_that_is_no_array_is_named(both):
    with pytest.raises(rt.WorkerFailed, match=r"observation for Box.* is a NoneType"):
        both(showing(SCREEN, None))[0].reset()


@pytest.mark.parametrize("later", [PIXELS[0], PIXELS / 2])
def test_an_observation_is_neither_broadcast_nor_rounded_into_its_space(both, later):
    class Changing(showing(SCREEN, PIXELS)):
        def step(self, action):
            return later, 0.0, False, False, {}

    remote, _ = both(Changing)
    remote.reset()
    with pytest.raises(rt.WorkerFailed, match=r"has the shape|Cannot cast"):
        remote.step([0, 0, 0])


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_infos_that_all_environments_have_are_batched_alike(both, mode):
    def make(number):
        info = {"int": number, "float": number / 2, "bool": number > 0, "text": str(number)}
        info |= {"scalar": np.float32(number), "flag": np.bool_(number), "array": PIXELS + number}
        info |= {"mixed": [1, 2.5, True][number], "deep": {"pair": (number, 1), "empty": {}}}

        class Telling(showing(SCREEN, PIXELS)):
            def step(self, action):
                return PIXELS, 1, bool(action), False, dict(info)

        return Telling()

    assert assert_in_step(*both(make, autoreset_mode=mode), 12)


def test_rewards_and_flags_may_be_any_kind_of_number(both):
    rewards = [2, np.float32(0.1), np.array(1.5), torch.tensor(0.3), fractions.Fraction(1, 3)]
    flags = [0, np.bool_(True), np.array(False), torch.tensor(True), None]
    makers = [showing(SCREEN, PIXELS, *each) for each in zip(rewards, flags, strict=True)]
    assert assert_in_step(*both(lambda number: makers[number](), 5), 3) == 4


def test_tensors_that_require_gradients_are_read(both):
    weight = torch.full((1,), 0.5, requires_grad=True)
    remote, _ = both(showing(spaces.Box(0, 1, (1,)), weight, weight), 1)
    remote.reset()
    observations, rewards, *_ = remote.step([0])
    assert (observations.tolist(), rewards.tolist()) == ([[0.5]], [0.5])


def test_the_final_observation_survives_an_environment_that_reuses_its_array(both):
    class Reusing(showing(SCREEN, PIXELS)):
        def reset(self, *, seed=None, options=None):
            self.screen = getattr(self, "screen", PIXELS.copy())
            self.screen[:] = 0
            return self.screen, {}

        def step(self, action):
            self.screen += 7
            return self.screen, 0.0, True, False, {}

    remote, _ = both(Reusing, 1, autoreset_mode="SameStep")
    remote.reset()
    observations, *_, infos = remote.step([0])
    assert (observations.max(), infos["final_obs"][0].min()) == (0, 7)


def wrapped_pendulum():
    env = gymnasium.make("Pendulum-v1", max_episode_steps=7)
    env = wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
    env = wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.ClipAction(env)))
    env = wrappers.FrameStackObservation(wrappers.DelayObservation(env, 1), 3)
    return wrappers.TimeAwareObservation(env, flatten=False)


@pytest.mark.parametrize(
    "make",
    [
        wrapped_pendulum,
        functools.partial(gymnasium.make, "Blackjack-v1"),
        functools.partial(gymnasium.make, "FrozenLake-v1"),
    ],
)
def test_the_environments_and_wrappers_of_gymnasium(both, make):
    assert assert_in_step(*both(make, autoreset_mode="SameStep"), 30)


@pytest.mark.parametrize("is_custom", [False, True])
def test_observation_spaces_may_differ(both, is_custom):
    def make(number):
        return showing(spaces.Box(0, 10 + number, (2, 3), np.uint8), PIXELS + number)()

    custom = spaces.Box(0, 255, (3, 2, 3), np.uint8), SCREEN
    remote, local = both(make, observation_mode=custom if is_custom else "different")
    assert remote.observation_space == local.observation_space
    assert remote.single_observation_space == local.single_observation_space
    assert_in_step(remote, local, 1)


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


def test_a_space_that_make_env_has_seeded_samples_alike(both):
    def make(number):
        env = Maze()
        env.action_space.seed(number), env.observation_space.seed(number)
        return env

    remote, local = both(make)
    for name in ("action_space", "single_action_space", "observation_space"):
        assert_same(getattr(remote, name).sample(), getattr(local, name).sample())


@pytest.mark.skipif(gymnasium.__version__ < "1.4", reason="sort_keys is newer")
def test_a_batch_has_its_keys_in_the_same_order(both):
    space = spaces.Dict({"z": SCREEN, "a": SCREEN}, sort_keys=False)
    remote, local = both(showing(space, {"z": PIXELS, "a": PIXELS}))
    assert list(remote.observation_space) == list(local.observation_space) == ["z", "a"]


class Coin(spaces.Discrete):
    pass


def test_a_subclass_of_a_space_needs_pickle_or_registering(both):
    def make():
        env = cartpole()
        env.action_space = Coin(2)
        return env

    with pytest.raises(rt.WorkerFailed, match=r"Coin is not supported.* register_type"):
        both(make)
    remote, local = both(make, allow_pickle=True)
    assert type(remote.single_action_space) is Coin
    assert_in_step(remote, local, 2)
