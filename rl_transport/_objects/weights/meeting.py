"""How a trainer's ranks come together for one publication. lua/lib/ranks.lua has the stages."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from rl_transport._base.errors import Overdue, Timeout
from rl_transport._base.text import listing, printable
from rl_transport._delivery.team import Ranks
from rl_transport._objects.weights import scripts
from rl_transport._objects.weights.agreement import Verdict
from rl_transport._objects.weights.manifest import pack, unpack
from rl_transport._objects.weights.replies import Met
from rl_transport._run.client import ObjectClient
from rl_transport._run.waiting import rounds
from rl_transport._server.script import Script

ARRIVING, PROPOSING, SENDING = range(3)


class Published(NamedTuple):
    """A version that the server has stored."""

    label: int
    serial: int


def is_plain_timeout(error: BaseException) -> bool:
    return isinstance(error, Timeout) and not isinstance(error, Overdue)


class Rank:
    """What a handle keeps from one meeting to the next, in one process."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.attempts = itertools.count(1)
        self.has_met = False
        self.calls = 0
        self.failed: tuple[bytes, int] | None = None
        """If the last calls have failed: what they had to publish, and the number of the first."""


class Meeting:
    """One rank's part in one publication. Its waits raise if that has ended without a version."""

    def __init__(self, client: ObjectClient, rank: Rank) -> None:
        self._client, self._rank, self._ranks = client, rank, rank.ranks
        self._signal = client.signal("ranks", "data", counter="writer_wait_us")
        self._failure = f"error {rank.ranks.rank} it was interrupted"
        self.leads = rank.ranks.rank == 0
        self.begin_again()
        self._call = rank.calls = rank.calls + 1

    def begin_again(self) -> None:
        self._attempt = next(self._rank.attempts)
        self.ticket = f"{self._client.token} {self._attempt}"

    def _attend(self, script: Script[Met], **named: Any) -> Met:
        reply = self._client.call(
            script,
            rank=self._ranks.rank,
            world_size=self._ranks.world_size,
            token=self._client.token,
            has_met=self._rank.has_met,
            attempt=self._attempt,
            call=self._call,
            **named,
        )
        self._rank.has_met = True
        return reply

    def missing_ranks(self) -> list[int]:
        """Those for which the meeting waits. Once all have posted, that is the first."""
        rank, size = self._ranks.rank, self._ranks.world_size
        return self._client.call(scripts.MISSING_RANKS, rank=rank, world_size=size).ranks or [0]

    def _await(self, stage: int, message: bytes, is_done: Callable[[Met], bool]) -> Met:
        def describe(elapsed: str) -> str:
            missing = self.missing_ranks()
            who = f"rank{'s' if len(missing) > 1 else ''} {listing(missing)}"
            return (
                f"after {elapsed}, {self._client.title} still lack the share of {who}. All "
                f"{self._ranks.world_size} ranks must call publish"
            )

        has_posted = False
        for _ in rounds(self._signal, describe):
            reply = self._attend(scripts.MEET, stage=stage, message=b"" if has_posted else message)
            if reply.status == b"over":
                if _published(reply) is None:
                    raise self._error_for(reply.outcome)
                break
            if is_done(reply):
                break
            has_posted = reply.has_posted
        return reply

    def arrive(self) -> None:
        """Returns once all ranks have. Whatever is posted after that comes from a living rank."""
        self._await(ARRIVING, b"", lambda reply: reply.stage > ARRIVING)

    def gather(self, stage: int, message: bytes) -> list[bytes]:
        """For the first rank: the messages of all."""
        size = self._ranks.world_size
        posts: list[bytes] = []
        self._await(stage, message, lambda reply: reply.posted == size)
        while len(posts) < size:
            named: dict[str, Any] = {"ticket": self.ticket, "stage": stage, "first": len(posts)}
            if not (page := self._client.call(scripts.POSTS, **named).entries):
                self._await(stage, message, lambda reply: reply.posted == size)
            posts += page
        return posts

    def rule(self, verdict: Verdict) -> None:
        outcome = f"refused 0 {verdict.problem}" if verdict.problem else ""
        outcome = "again 0" if verdict.late_ranks else outcome
        self._client.call(
            scripts.RULE,
            verdict.late_ranks,
            ticket=self.ticket,
            verdict=pack(verdict),
            outcome=outcome.encode(errors="replace"),
        )
        if outcome:
            self.await_outcome(b"")

    def await_verdict(self, proposal: bytes) -> Verdict:
        reply = self._await(PROPOSING, proposal, lambda reply: reply.stage > PROPOSING)
        return Verdict._make(unpack(reply.verdict))

    def await_outcome(self, share: bytes) -> Published:
        published = _published(self._await(SENDING, share, lambda reply: False))
        assert published is not None
        return published

    def note_failure(self, error: Exception) -> None:
        """What `give_up` is to tell the other ranks."""
        word = "timeout" if is_plain_timeout(error) else "error"
        self._failure = f"{word} {self._ranks.rank} {type(error).__name__}: {str(error)[:2000]}"

    def give_up(self) -> Published | None:
        """End the meeting for all ranks, unless it is over. Safe to repeat."""
        with self._client.briefly():
            failure = self._failure.encode(errors="replace")
            return _published(self._attend(scripts.GIVE_UP, failure=failure))

    def _error_for(self, outcome: bytes) -> Exception:
        """An outcome is a word, a number and perhaps a text."""
        word, number, text = [*outcome.decode(errors="replace").split(" ", 2), ""][:3]
        return self._client.error(
            word.encode(), number=number, text=printable(text), world_size=self._ranks.world_size
        )


def _published(reply: Met) -> Published | None:
    word, *numbers = reply.outcome.split()
    return Published(*map(int, numbers)) if word == b"published" else None
