"""The rollout process's end of episodes."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rl_transport._base.arguments import flag, integer, version_label
from rl_transport._base.environment import needed_number
from rl_transport._base.fork import PerProcess
from rl_transport._base.operations import limit_time, operation
from rl_transport._base.text import shown
from rl_transport._objects.episodes import scripts
from rl_transport._objects.episodes.numbering import EpisodeEntry, Numbering
from rl_transport._objects.episodes.replies import Claimed
from rl_transport._objects.episodes.scripts import padded
from rl_transport._payload.carriers import checked_via
from rl_transport._payload.entry import Entry
from rl_transport._payload.record import Labels
from rl_transport._payload.writer import Writer
from rl_transport._run.client import ObjectClient, Seat
from rl_transport._run.handle import Handle
from rl_transport._run.run import Run
from rl_transport._run.scripts import PAGE
from rl_transport._run.waiting import rounds
from rl_transport._server.names import checked_name, escape


@dataclass
class _Claim:
    """A number that `requests()` has handed out, and what has become of it."""

    origin: bytes
    attempt: int
    playing: bool = True
    stored: bool = False


class RolloutPublisher(Handle):
    """Stores the episodes of one worker and agent.

    Number `n` belongs to worker `n % num_workers`. A worker either plays what `requests()` hands
    it, or stores without numbers and so counts through its own. A new publisher for the same
    worker and agent takes the old one's place at once; the old one then raises `LeaseLost`.
    `worker` and `num_workers` default to $RL_TRANSPORT_WORKER and $RL_TRANSPORT_NUM_WORKERS.
    """

    @operation
    def __init__(
        self,
        run: Run,
        worker: int | None = None,
        num_workers: int | None = None,
        *,
        name: str = "episodes",
        agent: str = "agent",
        via: str = "auto",
        compress: bool = False,
    ) -> None:
        worker, num_workers = (
            needed_number("worker", worker),
            needed_number("num_workers", num_workers),
        )
        num_workers = integer("num_workers", num_workers, 1, scripts.MAX_WORKERS)
        self._worker = integer(f"worker (of {num_workers})", worker, 0, num_workers - 1)
        self._agent = escape(checked_name("agent", agent))
        fields = {"role": "publisher", "worker": self._worker, "agent": self._agent}
        settings = {"num_workers": num_workers}
        checked_via(via)
        flag("compress", compress)
        self._client = ObjectClient(run, name, scripts.PUBLISHER, settings, fields, reads=False)
        self._numbering = Numbering(self._client, self._worker, self._agent)
        self._writer = Writer(self._client, self._numbering.destination, via, compress)
        self._claims: PerProcess[dict[int, _Claim]] = PerProcess(dict)
        self._plain_labels = Labels(self._worker)

    @operation
    def store(
        self,
        episode: Any,
        *,
        number: int | None = None,
        steps: int | None = None,
        version: int | None = None,
        confirm: bool = True,
        timeout: float | None = None,
    ) -> int:
        """Store an episode and return its number. The caller may then change its arrays.

        Waits while the budget is full, unless a fetch is waiting for this worker. A duplicate or a
        freed number is counted, not raised. Without `number`, takes this worker's next one, and
        raises `Finished` once the trainer has finished. With `confirm=False` it returns before
        the server has the episode; `flush` and `close` confirm it.
        """
        entry = self._entry_for(episode, number, steps, version)
        limit_time(timeout)
        if number is None and confirm:
            self._numbering.store_next(self._writer, entry)
        elif number is None:
            self._numbering.store_next_later(self._writer, entry)
        elif confirm:
            self._writer.write([entry])
        else:
            self._writer.write_later(entry)
        return self._result_of_joined(entry)

    def _entry_for(
        self, episode: Any, number: int | None, steps: int | None, version: int | None
    ) -> EpisodeEntry:
        labels, origin = self._plain_labels, b""
        if steps is not None or version is not None:
            steps = None if steps is None else integer("steps", steps)
            labels = Labels(self._worker, version_label(version), steps)
        if number is not None:
            number = integer("number", number)
            self._numbering.is_outdated = True
            if claim := self._claims.here.get(number):
                origin, labels = claim.origin, labels._replace(attempt=claim.attempt)
        entry = EpisodeEntry(self._writer.encode(episode), labels, number is not None, origin)
        entry.number = number or 0
        return entry

    def _entry_to_join(
        self,
        episode: Any,
        *,
        number: int | None = None,
        steps: int | None = None,
        version: int | None = None,
    ) -> Entry | None:
        """Stores without a number take turns, since each gets the next one."""
        return None if number is None else self._entry_for(episode, number, steps, version)

    def _result_of_joined(self, entry: Entry) -> int:
        if claim := self._claims.here.get(entry.number):
            claim.stored = True
        return entry.number

    @operation
    def flush(self, timeout: float | None = None) -> None:
        """Wait until the server has every episode stored so far."""
        limit_time(timeout)
        self._writer.flush()

    @operation
    def requests(self, timeout: float | None = None) -> Iterator[int]:
        """The numbers to play, one at a time, until the trainer finishes.

        They are this worker's own, and those whose owner has ended or that were requested again.
        Moving on without storing one gives it back. `timeout` limits each wait for a number.
        """
        self._numbering.helps = True
        limit_time(timeout)
        while (number := self._claim()) is not None:
            claim = self._claims.here[number]
            try:
                yield number
            except BaseException:
                if claim.stored:
                    self._claims.here.pop(number, None)
                elif not self._client.is_inherited:
                    self._client.upkeep.do_or_defer(functools.partial(self._give_back, number))
                raise
            finally:
                claim.playing = False

    @operation
    def wanted(self) -> list[int]:
        """The numbers that this worker could play now. Neither waits nor claims."""
        self._numbering.helps = True
        self._writer.check()
        found: set[int] = set()
        cursors = [b""] * 3
        while True:
            pools = self._client.call(
                scripts.WANTED, cursors, worker=self._worker, agent=self._agent
            ).pools
            found.update(int(number) for pool in pools for number in pool)
            if max(map(len, pools)) < PAGE:
                return sorted(found)
            cursors = [
                pool[-1] if pool else last for pool, last in zip(pools, cursors, strict=True)
            ]

    def _claim(self) -> int | None:
        signal = self._client.signal("requests", f"requests:{self._worker}")
        for _ in rounds(signal, self._describe_idle):
            done = [
                number for number, claim in list(self._claims.here.items()) if not claim.playing
            ]
            self._writer.drain()  # or those that are still on their way would be given back
            busy = [number for number in list(self._claims.here) if number not in done]
            ask = functools.partial(self._ask, done, busy, True)
            reply = self._client.with_seat(ask)
            for number in done:
                self._claims.here.pop(number, None)
            if reply.status == b"finished":
                break
            if reply.status == b"number":
                self._claims.here[reply.number] = _Claim(b"c" + reply.numbering, reply.attempt)
                return reply.number
        return None

    def _ask(self, done: list[int], busy: list[int], takes: bool, seat: Seat) -> Claimed:
        def undo(reply: Claimed | None) -> None:
            if reply and reply.status == b"number":
                self._claims.here.pop(reply.number, None)
                self._give_back(reply.number)

        return self._client.call_from(
            seat,
            scripts.CLAIM,
            [padded(number) for number in done + busy],
            undo=undo if takes else None,
            done=len(done),
            takes=takes,
            **self._numbering.identity(seat),
        )

    @operation
    def _give_back(self, number: int) -> None:
        with self._client.briefly():
            self._client.with_seat(functools.partial(self._ask, [number], [], False))

    def _describe_idle(self, elapsed: str) -> str:
        run = shown(self._client.membership.name)
        return (
            f"worker {self._worker} of run {run} has had no request for "
            f"{self._client.name!r} for {elapsed}: no trainer has asked for one of its numbers"
        )
