"""Carrying out one request on an environment, for a plain pool or for a vector environment."""

from typing import Any

from rl_transport._objects.envs.arrays import plain_observation, plain_reward
from rl_transport._objects.envs.attributes import answer, look_up
from rl_transport._objects.envs.messages import RESET, STEP, UNSEEDED, Request


def perform(env: Any, request: Request) -> tuple[Any, ...]:
    if request.kind == STEP:
        observation, reward, terminated, truncated, info = env.step(request.argument)
        return observation, reward, terminated, truncated, info
    if request.kind == RESET:
        observation, info = env.reset(**request.argument)
        return observation, 0.0, False, False, info
    name, arguments, keywords = request.argument
    if name.startswith("_"):
        raise AttributeError(f"{name!r} is private")
    found = look_up(env, name)
    return (found(*arguments, **keywords) if callable(found) else found,)


def perform_for_vector(env: Any, request: Request) -> tuple[Any, ...]:
    """The results are bound for a batch of arrays, so their own types need not travel."""
    if request.kind == STEP:
        observation, reward, terminated, truncated, info = env.step(request.argument)
    elif request.kind == RESET:
        observation, info = env.reset(**({} if request.argument is UNSEEDED else request.argument))
        reward, terminated, truncated = 0.0, False, False
    else:
        question, arguments, _ = request.argument
        return (answer(env, question, *arguments),)
    observation = plain_observation(env.observation_space, observation)
    return observation, plain_reward(reward), bool(terminated), bool(truncated), info
