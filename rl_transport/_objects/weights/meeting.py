"""How a trainer's ranks come together for one publication. lua/lib/ranks.lua has the stages."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from rl_transport._base.errors import (
    ConfigMismatch,
    Finished,
    LeaseLost,
    Overdue,
    Timeout,
    TransportError,
    WorkerFailed,
)
from rl_transport._base.text import listing, printable
from rl_transport._delivery.team import Ranks
from rl_transport._objects.weights import scripts
from rl_transport._objects.weights.agreement import Verdict
from rl_transport._objects.weights.manifest import pack, unpack
from rl_transport._objects.weights.replies import Met
from rl_transport._run.client import ObjectClient
from rl_transport._run.waiting import rounds

ARRIVING, PROPOSING, SENDING = range(3)
_ASKING_WHO, _GIVING_UP = -1, -2


class Again(TransportError):
    """The meeting begins anew: a rank that did not belong has left, or the server lost steps."""


class Published(NamedTuple):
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
    """Its waits raise if the meeting has ended without a version."""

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

    def _meet(self, stage: int, message: bytes = b"") -> Met:
        reply = self._client.call(
            scripts.MEET,
            rank=self._ranks.rank,
            world_size=self._ranks.world_size,
            token=self._client.token,
            has_met=self._rank.has_met,
            attempt=self._attempt,
            call=self._call,
            stage=stage,
            message=message,
        )
        self._rank.has_met = True
        return reply

    def _await(self, stage: int, message: bytes, is_done: Callable[[Met], bool]) -> Met:
        def describe(elapsed: str) -> str:
            missing = list(map(int, getattr(self._meet(_ASKING_WHO), "ranks", ()))) or [0]
            who = f"rank{'s' if len(missing) > 1 else ''} {listing(missing)}"
            return (
                f"after {elapsed}, {self._client.title} still lack the share of {who}. All "
                f"{self._ranks.world_size} ranks must call publish"
            )

        has_posted = False
        for _ in rounds(self._signal, describe):
            reply = self._meet(stage, b"" if has_posted else message)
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
            if not (page := self._client.call(scripts.POSTS, **named).posts):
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
            return _published(self._meet(_GIVING_UP, self._failure.encode(errors="replace")))

    def _error_for(self, outcome: bytes) -> Exception:
        """An outcome is a word, a number and perhaps a text."""
        word, number, text = [*outcome.decode(errors="replace").split(" ", 2), ""][:3]
        title, text = self._client.title, printable(text)
        return {
            "again": Again(),
            "late": Timeout(f"the other ranks have given up waiting for this version of {title}"),
            "timeout": Timeout(f"rank {number} has given up on this version, with {text}"),
            "error": WorkerFailed(f"rank {number} could not publish its share of {title}: {text}"),
            "closed": Finished(f"rank {number} has closed its handle on {title}"),
            "failed": WorkerFailed(f"rank {number}, which publishes {title} too, failed: {text}"),
            "dead": WorkerFailed(f"rank {number}, which publishes {title} too, has died"),
            "resized": ConfigMismatch(
                f"another rank publishes {title} with world_size={number}, not "
                f"{self._ranks.world_size}"
            ),
            "displaced": LeaseLost(
                f"a later launch of the trainer publishes {title} now, so this handle no longer can"
            ),
            "refused": ValueError(f"the ranks cannot publish {title} together: {text}"),
        }[word]


def _published(reply: Met) -> Published | None:
    word, *numbers = reply.outcome.split()
    return Published(*map(int, numbers)) if word == b"published" else None
