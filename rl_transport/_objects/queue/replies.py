"""What the scripts of queues answer. Each script says what its fields mean."""

from typing import Any

from rl_transport._run.replies import Written
from rl_transport._server.replies import Reply


class Put(Written, too_large="taken size pushed_out", any="taken fitting pushed_out"):
    pushed_out: int | None


class Reserved(Reply, any="version"):
    version: int


class Letters(Reply, ok="after picks"):
    after: bytes
    picks: list[Any]


class Moved(Reply, ok="moved"):
    moved: int


class Following(Reply, ok="picks"):
    picks: list[Any]


class Drops(Reply, ok="drops"):
    drops: list[bytes]
