"""What the scripts of an observer answer. Each script says what its fields mean."""

from typing import Any

from rl_transport._server.replies import Reply


class Found(Reply, ok="epoch format scopes"):
    epoch: bytes | None
    format: bytes
    scopes: list[bytes]


class Where(Reply, ok="location"):
    location: bytes


class Peeked(Reply, ok="key parts"):
    key: int
    parts: list[Any]
