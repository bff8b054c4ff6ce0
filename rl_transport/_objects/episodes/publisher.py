"""The rollout process's end of episodes."""

from collections.abc import Iterator
from typing import Any

from rl_transport._base.arguments import flag, integer
from rl_transport._base.environment import needed_number
from rl_transport._base.operations import limit_time, operation, pass_result_on, this_operation
from rl_transport._base.text import shown
from rl_transport._objects.episodes import scripts
from rl_transport._objects.episodes.claims import Claims
from rl_transport._objects.episodes.numbering import EpisodeEntry, Numbering
from rl_transport._payload.carriers import checked_via
from rl_transport._payload.entry import Entry
from rl_transport._payload.record import Labels, labels_of
from rl_transport._payload.writer import Writer
from rl_transport._run.client import ObjectClient
from rl_transport._run.handle import Handle
from rl_transport._run.run import Run
from rl_transport._run.scripts import PAGE
from rl_transport._run.waiting import Signal, rounds, sleep_on
from rl_transport._server.names import checked_name, escape
from rl_transport._values.codec import Frame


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
        self._claims = Claims(self._client, self._numbering.identity)
        destination = self._numbering.destination._replace(on_undo=self._claims.undo_store)
        self._writer = Writer(self._client, destination, via, compress)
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
        labels, writer = self._plain_labels, self._writer
        if steps is not None or version is not None:
            labels = labels_of(self._worker, version, steps)
        frame = writer.encode(episode)
        if timeout is not None:
            limit_time(timeout)
        if number is None and not confirm:
            return self._numbering.store_next_later(writer, frame, labels)
        if number is None:
            self._numbering.store_next(writer, entry := EpisodeEntry(frame, labels))
            return entry.number
        entry = self._entry_for(frame, labels, number)
        if confirm:
            pass_result_on()  # it may claim a number, which must not be lost
            writer.write([entry])
        elif writer.backlog.join(frame, entry.labels, entry.number, entry.origin) is None:
            entry.claims = False
            writer.write_later(entry, entry.origin, None)
        return self._result_of_joined(entry)

    def _entry_for(self, frame: Frame, labels: Labels, number: int) -> EpisodeEntry:
        if not (type(number) is int and 0 <= number < 2**31):  # which is quicker to see
            number = integer("number", number)
        self._numbering.is_outdated, claims = True, self._claims.held.here
        entry = EpisodeEntry(frame, labels, True)
        entry.number = number
        if claim := claims.get(number):
            entry.origin, entry.claims = claim.origin, claim.playing and len(claims) == 1
            claim.rings = self._requested.rings
            if claim.attempt > 1:
                entry.labels = labels._replace(attempt=claim.attempt)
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
        if number is None:
            return None
        labels = labels_of(self._worker, version, steps)
        return self._entry_for(self._writer.encode(episode), labels, number)

    def _result_of_joined(self, entry: EpisodeEntry) -> int:
        self._claims.note_stored(entry.number, entry.claimed)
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
        number = self._claim()
        while number is not None:
            claim = self._claims.held.here[number]
            try:
                yield number
            except BaseException:
                self._claims.leave(number, claim)
                raise
            finally:
                # No call may come here. An interrupt in it would leave a number claimed for ever.
                claim.playing = False
                if claim.following is not None:
                    claim.following.playing = False
            limit_time(timeout)
            if claim.was_last:
                sleep_on(self._requested, claim.rings, this_operation().wait_deadline)
            if (number := self._claims.move_on(number, claim)) is None:
                number = self._claim()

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

    @property
    def _requested(self) -> Signal:
        return self._client.signal("requests", f"requests:{self._worker}")

    def _claim(self) -> int | None:
        for _ in rounds(self._requested, self._describe_idle):
            reply = self._claims.ask(self._writer.drain)
            if reply.status == b"finished":
                break
            if reply.status == b"number":
                return reply.number
        return None

    def _describe_idle(self, elapsed: str) -> str:
        run = shown(self._client.membership.name)
        return (
            f"worker {self._worker} of run {run} has had no request for "
            f"{self._client.name!r} for {elapsed}: no trainer has asked for one of its numbers"
        )
