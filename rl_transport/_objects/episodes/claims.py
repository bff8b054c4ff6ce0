"""The numbers that a worker has been handed to play."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rl_transport._base.fork import PerProcess
from rl_transport._base.operations import on_failure, operation
from rl_transport._objects.episodes import scripts
from rl_transport._objects.episodes.replies import Claimed, Stored
from rl_transport._objects.episodes.scripts import padded
from rl_transport._run.client import ObjectClient, Seat

_FRESH_SECONDS = 0.25
_NOTHING = -1  # as in claiming.lua


@dataclass
class Claim:
    """A number that the server has handed out, and what has become of it."""

    origin: bytes
    attempt: int
    made_at: float = 0.0
    playing: bool = True
    stored: bool = False
    next: int | None = None
    """The number that storing it has claimed, which saves `requests()` a round trip."""
    following: "Claim | None" = None
    """The claim on that number."""
    rings: int = 0
    """What the signal for requests had counted before it was stored."""
    was_last: bool = False
    """Whether storing it has found nothing more to play."""


class Claims:
    """One publisher's claims in this process. `identity` gives its arguments for a script."""

    def __init__(self, client: ObjectClient, identity: Callable[[Seat], dict[str, Any]]) -> None:
        self.held: PerProcess[dict[int, Claim]] = PerProcess(dict)
        self._client = client
        self._identity = identity

    def note_stored(self, number: int, reply: Stored | None) -> None:
        if claim := self.held.here.get(number):
            claim.was_last = reply is not None and reply.claimed == _NOTHING
            if reply is not None and reply.claimed is not None and not claim.was_last:
                following = Claim(b"c" + reply.numbering, reply.attempt, time.monotonic())
                self.held.here[reply.claimed] = claim.following = following
                claim.next = reply.claimed
            claim.stored = True

    def undo_store(self, reply: Stored) -> None:
        """The caller of a store that has failed will not play the number that it has claimed."""
        if reply.status == b"ok" and reply.claimed is not None and reply.claimed != _NOTHING:
            self._give_back_unseen(reply.claimed)

    def leave(self, number: int, claim: Claim) -> None:
        """`requests()` has been closed while its caller had this number."""
        if claim.stored:
            self.held.here.pop(number, None)
        if not self._client.is_inherited and (not claim.stored or claim.next is not None):
            unplayed = number if claim.next is None else claim.next
            give_back = functools.partial(self._give_back, unplayed, claim.stored)
            self._client.upkeep.do_or_defer(give_back)

    def move_on(self, number: int, claim: Claim) -> int | None:
        """The number that storing this one has claimed, if there is one and it is fresh.

        After a while the trainer may have finished, or be served better by another number.
        """
        following = None if claim.next is None else self.held.here.get(claim.next)
        if following is None or time.monotonic() - following.made_at > _FRESH_SECONDS:
            return None
        assert claim.next is not None
        on_failure(self, functools.partial(self._give_back_unseen, claim.next), self._client.upkeep)
        if number != claim.next:  # a stale episode's number is handed out again
            self.held.here.pop(number, None)
        following.playing = True
        return claim.next

    def ask(self, drain: Callable[[], None]) -> Claimed:
        """Give back the numbers that the worker has moved on from, and claim the next."""
        held = self.held.here
        done = [number for number, claim in list(held.items()) if not claim.playing]
        drain()  # or those that are still on their way would be given back
        busy = [number for number in list(held) if number not in done]
        reply = self._client.with_seat(functools.partial(self._call, done, busy, True, False))
        for number in done:
            held.pop(number, None)
        if reply.status == b"number":
            held[reply.number] = Claim(b"c" + reply.numbering, reply.attempt)
        return reply

    def _call(
        self, done: list[int], busy: list[int], takes: bool, is_unseen: bool, seat: Seat
    ) -> Claimed:
        def undo(reply: Claimed | None) -> None:
            if reply and reply.status == b"number":
                self._give_back_unseen(reply.number)

        return self._client.call_from(
            seat,
            scripts.CLAIM,
            [padded(number) for number in done + busy],
            undo=undo if takes else None,
            done=len(done),
            takes=takes,
            is_unseen=is_unseen,
            **self._identity(seat),
        )

    def _give_back_unseen(self, number: int) -> None:
        self.held.here.pop(number, None)
        self._give_back(number, True)

    @operation
    def _give_back(self, number: int, is_unseen: bool) -> None:
        """A number that the caller has never seen is not to blame if the worker then fails."""
        with self._client.briefly():
            self._client.with_seat(functools.partial(self._call, [number], [], False, is_unseen))
