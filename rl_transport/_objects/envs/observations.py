"""Makes plain arrays and numbers of what an environment returns, as its Gymnasium space says."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from rl_transport._values.containers import is_tensor


def plain(space: Any, observation: Any, finish: Callable[[Any, Any], Any] | None = None) -> Any:
    """The observation with a NumPy array for each array-like, in plain dicts and tuples.

    It is read the way that Gymnasium's `concatenate` reads it, so whatever that accepts will do.
    `finish` gets the space and the array of each leaf that becomes a row of a batch.
    """
    if (spaces := sys.modules.get("gymnasium.spaces")) is None:
        return observation
    if isinstance(space, (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)):
        array = _array(observation)
        if array.dtype.hasobject:
            kind = type(observation).__name__
            raise TypeError(f"the observation for {space} is a {kind}, and no array of numbers")
        if finish is not None:
            array = finish(space, array)
            return array if array.ndim else array[()]
        if type(observation) in (int, float, bool):
            return observation
        return array[()] if isinstance(observation, np.generic) else array
    if isinstance(space, spaces.Dict):
        return {key: plain(part, observation[key], finish) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(plain(part, observation[at], finish) for at, part in enumerate(space))
    if isinstance(space, spaces.OneOf):
        choice, chosen = observation
        return choice, plain(space.spaces[choice], chosen)
    if isinstance(space, spaces.Sequence):
        if space.stack:
            return plain(space.stacked_feature_space, observation)
        return tuple(plain(space.feature_space, each) for each in observation)
    return observation


def as_gymnasium_does(space: Any, array: Any) -> Any:
    if array.shape != space.shape:
        raise ValueError(f"the observation for {space} has the shape {array.shape}")
    return array.astype(space.dtype, casting="same_kind", copy=False)


def as_sb3_does(space: Any, array: Any) -> Any:
    if array.shape == space.shape:
        return array.astype(space.dtype, copy=False)
    row = np.empty(space.shape, space.dtype)
    row[...] = array
    return row


def plain_reward(reward: Any) -> float:
    return reward if type(reward) is float else float(_array(reward).astype(np.float64).item())


def _array(value: Any) -> Any:
    return np.asarray(value.detach() if is_tensor(value) else value)
