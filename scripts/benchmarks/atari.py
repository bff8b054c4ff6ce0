"""Real Atari episodes, with frames of 84 x 84 as DQN sees them."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image


def shrunk(screen: Any) -> Any:
    return np.asarray(Image.fromarray(screen).resize((84, 84), Image.Resampling.BOX))


def played(game: str, steps: int) -> Iterator[tuple[dict[str, Any], Any, bool]]:
    """Episodes of random play: the steps, the last frame, and whether the game ended there."""
    env = gym.make(f"ale_py:ALE/{game}-v5", obs_type="grayscale")
    env = gym.wrappers.TransformObservation(env, shrunk, None)
    env.action_space.seed(0)
    while steps > 0:
        obs, rows, terminated, truncated = env.reset(seed=steps)[0], [], False, False
        while not (terminated or truncated):
            before, action = obs, env.action_space.sample()
            obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((before, action, np.float32(reward)))
        columns = map(np.array, zip(*rows, strict=True))
        yield dict(zip(("obs", "action", "reward"), columns, strict=True)), obs, terminated
        steps -= len(rows)
