"""What the scripts of pools answer. Each script says what its fields mean."""

from rl_transport._run.replies import Page
from rl_transport._server.replies import Reply


class Collected(Reply, ok="messages has_more finished_at roster_version silent"):
    """The start of a mailbox, and the state of the pool and its servers."""

    messages: list[bytes]
    has_more: bool
    finished_at: int
    roster_version: bytes
    silent: list[bytes]


class RosterPage(Page, ok="cursor entries"):
    """Environments' ids, each followed by its server's entry."""

    entries: list[bytes]
