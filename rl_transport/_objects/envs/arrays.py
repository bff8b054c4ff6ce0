"""Turning what an environment returns into the plain values that a batch is made of."""

import sys
from typing import Any

import numpy as np

from rl_transport._values.containers import is_tensor

_PLAIN = frozenset({np.ndarray, int, float, bool, np.int64, np.int32, np.float32, np.float64})


def plain_observation(space: Any, observation: Any) -> Any:
    """The observation with a NumPy array for each array-like, in plain dicts and tuples.

    It is read the way that Gymnasium's `concatenate` reads it, so whatever that accepts will do.
    """
    spaces = sys.modules.get("gymnasium.spaces")
    if type(observation) in _PLAIN or spaces is None:
        return observation
    if isinstance(space, (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)):
        array = _array(observation)
        if array.dtype.hasobject:
            kind = type(observation).__name__
            raise TypeError(f"the observation for {space} is a {kind}, and no array of numbers")
        return array[()] if isinstance(observation, np.generic) else array
    if isinstance(space, spaces.Dict):
        return {key: plain_observation(part, observation[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(plain_observation(part, observation[at]) for at, part in enumerate(space))
    if isinstance(space, spaces.OneOf):
        choice, chosen = observation
        return choice, plain_observation(space.spaces[choice], chosen)
    if isinstance(space, spaces.Sequence):
        if space.stack:
            return plain_observation(space.stacked_feature_space, observation)
        return tuple(plain_observation(space.feature_space, each) for each in observation)
    return observation


def plain_reward(reward: Any) -> float:
    return reward if type(reward) is float else float(_array(reward).astype(np.float64).item())


def _array(value: Any) -> Any:
    return np.asarray(value.detach() if is_tensor(value) else value)
