"""What the scripts of episodes answer. Each script says what its fields mean."""

from typing import Any

from rl_transport._delivery.replies import TeamReply
from rl_transport._run.replies import Page, Written
from rl_transport._server.replies import Reply


class Stored(
    Written,
    any="taken fitting last following numbering stale has_finished claimed attempt",
):
    last: bytes
    following: bytes
    numbering: bytes
    stale: int
    has_finished: bool
    claimed: int | None
    attempt: int


class OwnNext(Reply, ok="number numbering has_finished last_doubtful"):
    number: int
    numbering: bytes
    has_finished: bool
    last_doubtful: int


class Claimed(Reply, number="number attempt numbering"):
    number: int
    attempt: int
    numbering: bytes


class Wanted(Reply, ok="*pools"):
    pools: list[list[bytes]]


class Outcome(
    TeamReply,
    restarted="round",
    gone="number",
    no_steps="number",
    failed_twice="number notes",
    agents="agents",
):
    """Why a fetch has found nothing, alone or for all ranks."""

    round: bytes
    number: int
    notes: bytes
    agents: list[bytes]


class Fetched(Outcome, ok="round positions picks cut", more="round positions progress"):
    round: bytes
    positions: list[int] | None
    picks: list[list[Any]] | None
    """Those of each agent."""
    cut: int | None
    progress: bytes


class Decision(Outcome, ok="round listed"):
    """What ranks agree on. `listed` has the numbers found and those beyond the cap, as JSON."""

    round: bytes
    listed: bytes


class Records(Reply, ok="covered picks"):
    covered: int
    picks: list[list[Any]]


class Missing(Reply, ok="missing partial"):
    missing: list[bytes]
    partial: list[Any]


class Restarted(Reply, ok="round"):
    round: bytes


class Unfreed(Reply, ok="round bounds"):
    round: bytes
    bounds: list[bytes]


class StoredNumbers(Page, ok="cursor numbers"):
    numbers: list[bytes]
