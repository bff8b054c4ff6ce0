"""What the codec needs to know about a type that it builds from simpler values."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from rl_transport._base.errors import CodecError

MAX_COLLISIONS = 1000


class Composite(NamedTuple):
    """A library's type that travels as simpler values, without the user registering it."""

    name: str
    """Frames hold it. Without `bases`, it is also the short name of the one class that is meant."""
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]
    bases: tuple[str, ...] = ()
    """The short names of classes that are meant together with all their subclasses."""


def check_collisions(keys: Collection[Any]) -> None:
    """Keys of one hash take quadratic time to insert."""
    if len(keys) > MAX_COLLISIONS and max(Counter(map(hash, keys)).values()) > MAX_COLLISIONS:
        raise CodecError(f"over {MAX_COLLISIONS} keys of a dict or set have the same hash")
