"""What the scripts of trajectory buffers answer. Each script says what its fields mean."""

from typing import Any

from rl_transport._run.replies import Written
from rl_transport._server.replies import Reply


class Declared(Reply, ok="source window budget max_steps"):
    source: int
    window: int
    budget: int
    max_steps: int


class Appended(Written, any="taken window budget max_steps is_first_shortage"):
    window: int
    budget: int
    max_steps: int
    is_first_shortage: bool


class LogPage(
    Reply,
    ok="entries has_more last floor end steps cleared settings layout_version layout updates pages",
):
    entries: list[list[bytes]]
    has_more: bool
    last: bytes
    floor: int
    end: int
    steps: int
    cleared: int
    settings: list[bytes]
    layout_version: bytes
    layout: bytes | None
    updates: bytes
    pages: list[bytes]


class Granted(Reply, ok="granted"):
    granted: int


class Prioritized(Reply, ok="*outcomes"):
    outcomes: list[bytes]


class StoredPriorities(Reply, ok="floor end found"):
    floor: int
    end: int
    found: list[Any]
