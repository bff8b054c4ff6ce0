"""The errors of a target that the weights do not fit."""

from typing import Any, NoReturn

from rl_transport._base.errors import CodecError, TransportError
from rl_transport._objects.weights.shards import Scattered


class Misfit(ValueError):
    """The message starts with the path of the part that does not fit."""


class Unfillable(Misfit, TypeError):
    """A part of the target is of a type that cannot be changed in place."""


class Torn(CodecError):
    """A fill has failed halfway, so the target holds no whole version."""


def blame(path: str, error: Exception) -> NoReturn:
    """Raise for an error of torch, or of a user's class, that came up at `path`."""
    if isinstance(error, Misfit | TransportError):
        raise error
    raise Misfit(f"{path} cannot take the weights: {type(error).__name__}: {error}") from error


def wrong_kind(path: str, has: str, source: Any) -> Misfit:
    kind = "tensor or an array" if isinstance(source, Scattered) else type(source).__name__
    return Misfit(f"{path} {has}, but the weights there are a {kind}")
