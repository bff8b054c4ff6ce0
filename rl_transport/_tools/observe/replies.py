"""What the scripts of an observer answer."""

from typing import Any

from rl_transport._server.replies import Reply


class Found(Reply, ok="epoch format scopes"):
    """A run and its objects. The epoch is None if there is no such run."""

    epoch: bytes | None
    format: bytes
    scopes: list[bytes]


class Where(Reply, ok="location"):
    """A payload's present location, or None if it has been freed."""

    location: bytes | None


class Peeked(Reply, ok="key parts"):
    """From any kind's peek.lua. Each part is a name, a record and, in a bundle, a length."""

    key: int
    parts: list[Any]
