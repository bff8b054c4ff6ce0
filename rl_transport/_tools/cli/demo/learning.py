"""A linear policy for CartPole, and the natural policy gradient that improves it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Episode = dict[str, Array]

ENVIRONMENT = "CartPole-v1"
_DISCOUNT = 0.99
_TRACE_DECAY = 0.97
_STEP_DIVERGENCE = 0.01
"""The mean KL divergence between the policy before an update and the one after."""
_DAMPING = 0.01
"""Without it, noise gives the cart's position a large weight early on, and some seeds stall."""


def untrained_policy() -> Array:
    """One weight per observed quantity. Zeros push left and right equally often."""
    return np.zeros(4)


def _chance_of_right(policy: Array, observations: Array) -> Any:
    return 0.5 + 0.5 * np.tanh(observations @ policy / 2)  # the sigmoid, without overflow


def play(env: Any, policy: Array, seed: Sequence[int]) -> Episode:
    """One episode, which depends on the policy and the seed alone."""
    random = np.random.default_rng(seed)
    observation, _ = env.reset(seed=int(random.integers(2**63)))
    observations, actions, rewards = [], [], []
    terminated = truncated = False
    while not (terminated or truncated):
        observations.append(observation)
        actions.append(int(random.random() < _chance_of_right(policy, observation)))
        observation, reward, terminated, truncated, _ = env.step(actions[-1])
        rewards.append(reward)
    return {
        "observations": np.array(observations),
        "actions": np.array(actions, np.int8),
        "rewards": np.array(rewards, np.float32),
    }


def _discounted_sums(terms: Array, factor: float) -> Array:
    powers = factor ** np.arange(len(terms))
    return np.asarray(np.cumsum((terms * powers)[::-1])[::-1] / powers)


def _value_features(observations: Array) -> Array:
    """Quadratic in the state, and cubic in time because episodes are cut off."""
    rows, columns = np.triu_indices(observations.shape[1])
    time = np.vander(np.arange(len(observations)) / 500, 4)
    return np.hstack([observations[:, rows] * observations[:, columns], time])


def _advantages(episodes: Sequence[Episode]) -> Array:
    """Generalised advantage estimates, against a value function fitted by least squares."""
    features = [_value_features(episode["observations"]) for episode in episodes]
    returns = [_discounted_sums(episode["rewards"], _DISCOUNT) for episode in episodes]
    fit = np.linalg.lstsq(np.vstack(features), np.concatenate(returns), rcond=None)[0]
    advantages = []
    for episode, rows in zip(episodes, features, strict=True):
        values = np.append(rows @ fit, 0.0)
        surprises = episode["rewards"] + _DISCOUNT * values[1:] - values[:-1]
        advantages.append(_discounted_sums(surprises, _DISCOUNT * _TRACE_DECAY))
    return np.concatenate(advantages)


def improved(policy: Array, episodes: Sequence[Episode]) -> Array:
    """The policy after one step along the natural gradient of the episodes that it played."""
    observations = np.vstack([episode["observations"] for episode in episodes])
    actions = np.concatenate([episode["actions"] for episode in episodes])
    chances = _chance_of_right(policy, observations)
    advantages = _advantages(episodes)
    gradient = observations.T @ ((actions - chances) * (advantages - advantages.mean()))
    fisher = (observations.T * chances * (1 - chances)) @ observations / len(actions)
    direction = np.linalg.solve(fisher + _DAMPING * np.eye(len(policy)), gradient)
    length = np.sqrt(2 * _STEP_DIVERGENCE / (direction @ fisher @ direction + 1e-12))
    return np.asarray(policy + length * direction)
