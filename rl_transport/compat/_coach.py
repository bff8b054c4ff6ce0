"""Lets Intel Coach's Episode and Transition travel without pickle.

Their getters raise for a field that is None, so both go by their instance dicts.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import rl_transport as rt
from rl_transport.compat._host import host_module


class _Observation(NamedTuple):
    """Refers to an array, so that a step's next state and the next step's state travel once."""

    position: int


def register_coach_types() -> None:
    types = host_module("rl_coach.core_types")
    if types is None:
        return

    def instance(kind: type, fields: dict[str, Any]) -> Any:
        made: Any = object.__new__(kind)
        vars(made).update(fields)
        return made

    def decode_episode(state: Any) -> Any:
        fields, arrays = state
        episode = instance(types.Episode, fields)
        return _swapped(episode, _Observation, lambda observation: arrays[observation.position])

    rt.register_type(_Observation, "coach.Observation")
    rt.register_type(
        types.Transition, "coach.Transition", vars, lambda state: instance(types.Transition, state)
    )
    rt.register_type(types.Episode, "coach.Episode", _encode_episode, decode_episode)


def _encode_episode(episode: Any) -> Any:
    arrays: list[Any] = []
    seen: dict[int, _Observation] = {}

    def refer(array: Any) -> _Observation:
        if id(array) not in seen:
            seen[id(array)] = _Observation(len(arrays))
            arrays.append(array)
        return seen[id(array)]

    return vars(_swapped(episode, np.ndarray, refer)), arrays


def _swapped(episode: Any, kind: type, swap: Callable[[Any], Any]) -> Any:
    """A copy in whose transitions' dicts, such as states, each value of that kind is swapped."""
    episode = copy.copy(episode)
    episode.transitions = [copy.copy(transition) for transition in episode.transitions]
    for transition in episode.transitions:
        fields = vars(transition)
        for name, field in fields.items():
            if type(field) is dict:
                fields[name] = {k: swap(v) if type(v) is kind else v for k, v in field.items()}
    return episode
