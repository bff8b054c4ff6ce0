"""What the scripts of pools answer. Each script says what its fields mean."""

from typing import Any

from rl_transport._run.replies import Page
from rl_transport._server.replies import Reply


class Collected(Reply, ok="messages has_more finished_at roster_version silent"):
    messages: list[bytes]
    has_more: bool
    finished_at: int
    roster_version: bytes
    silent: list[bytes]


class RosterPage(Page, ok="cursor entries"):
    entries: list[Any]
