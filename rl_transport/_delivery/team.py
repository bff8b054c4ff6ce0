"""One process's place among readers that go through the same steps."""

import secrets
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from rl_transport._base.arguments import integer
from rl_transport._base.errors import Overdue, Timeout, TransportError
from rl_transport._delivery.replies import TeamReply
from rl_transport._run.refusals import REFUSALS
from rl_transport._run.waiting import Signal, WaitingLock, rounds

R = TypeVar("R", bound=TeamReply)

MAX_PLACES = 4096


class Ranks(NamedTuple):
    """Where a process stands among data-parallel ranks, and among the replicas of its rank."""

    rank: int = 0
    world_size: int = 1
    replica_rank: int = 0
    replica_size: int = 1

    @classmethod
    def checked(
        cls, rank: int | None, world_size: int | None, replica_rank: int = 0, replica_size: int = 1
    ) -> "Ranks":
        if (rank is None) != (world_size is None):
            raise ValueError("give both rank and world_size, or neither")
        ranks = 1 if world_size is None else integer("world_size", world_size, 1, MAX_PLACES)
        copies = integer("replica_size", replica_size, 1, MAX_PLACES // ranks)
        rank = integer("rank", rank or 0, 0, ranks - 1)
        return cls(rank, ranks, integer("replica_rank", replica_rank, 0, copies - 1), copies)

    @property
    def place(self) -> int:
        return self.rank * self.replica_size + self.replica_rank

    @property
    def places(self) -> int:
        return self.world_size * self.replica_size


class Team:
    """This process's place in a team, and how far it has read. `step` counts the team's reads.

    `name` is "reader:group", or ":group" for ranks that are not a named reader.
    """

    def __init__(self, name: str, ranks: Ranks, title: str) -> None:
        self.name = name
        self.holder = f"{name}/{ranks.place}"
        self._ranks = ranks
        self._title = title
        self.turns = WaitingLock(f"reading {title}")
        self.start_afresh()

    def start_afresh(self) -> None:
        self.token = secrets.token_hex(8)
        self.joined = False
        self.step = 0
        self.open_steps: set[int] = set()
        """Those whose batch has been handed out and has not been acknowledged or released."""

    @property
    def ticket(self) -> str:
        ranks = self._ranks
        return f"{self.name} {ranks.place} {ranks.places} {self.token} {self.joined:d} {self.step}"

    def go_back_to(self, step: int) -> None:
        self.step = min(self.step, step)

    def pass_over(self, step: int) -> None:
        """Move past a step whose batch was given back before it reached the caller."""
        self.step = max(self.step, step + 1)
        self.open_steps.discard(step)

    def check(self, reply: TeamReply) -> None:
        """Raise if the reply says that the team has changed."""
        facts: dict[str, Any] = {"title": self._title}
        if reply.status == b"regrouped":
            self.start_afresh()
        elif reply.status != b"displaced":
            self.joined = True
            if reply.status not in (b"rank_closed", b"rank_failed"):
                return
            self.step += 1
            facts["rank"] = reply.place // self._ranks.replica_size
        raise REFUSALS[reply.status].raised_for(facts)


def outcome_of(
    ask: Callable[[bool], R],
    team: Team | None,
    signal: Signal,
    describe: Callable[[str], str],
    line: Hashable = None,
) -> tuple[R, TransportError | None]:
    """Ask until the answer is not to wait. A team times out together, or not at all.

    `ask` gets whether to give up. Also returns this caller's own timeout, if it had one.
    """

    def attempt(give_up: bool) -> R:
        while True:
            reply = ask(give_up)
            if team is not None:
                team.check(reply)
            if reply.status != b"again":
                return reply

    try:
        for _ in rounds(signal, describe, line):
            if (reply := attempt(False)).status != b"waiting":
                break
    except Timeout as timeout:
        if team is None or isinstance(timeout, Overdue):
            raise
        return attempt(True), timeout
    return reply, None
