"""Arguments that default to variables of the environment, which `rl-transport launch` sets."""

import os
from collections.abc import Callable
from typing import Any


def variable_of(argument: str) -> str:
    return f"RL_TRANSPORT_{argument.upper()}"


def given_or_from_environment(argument: str, given: Any, kind: Callable[[str], Any] = str) -> Any:
    """None if the argument is left out and its variable is not set either."""
    text = os.environ.get(variable_of(argument))
    if given is not None or not text:
        return given
    try:
        return kind(text)
    except ValueError:
        wanted = "a whole number" if kind is int else "a number"
        raise ValueError(f"${variable_of(argument)} must be {wanted}, not {text!r}") from None


def run_name(given: str | None) -> Any:
    name = given_or_from_environment("run", given)
    return "default" if name is None else name


def needed_number(argument: str, given: int | None) -> Any:
    if (number := given_or_from_environment(argument, given, int)) is None:
        raise ValueError(
            f"{argument} is not given and ${variable_of(argument)} is not set. Pass it, or start "
            "this program with `rl-transport launch`"
        )
    return number
