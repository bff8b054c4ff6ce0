"""The reading side of queues and tables: leases, alone or as one of a team."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from rl_transport._arguments import MAX_BATCH, integer
from rl_transport._delivery.limited import Limited
from rl_transport._delivery.scripts import LeaseScripts
from rl_transport._delivery.team import Ranked, Ranks, Team, outcome_of
from rl_transport._errors import Finished, LeaseLost, Timeout, TransportError
from rl_transport._items import Batch, Item
from rl_transport._payload.reader import Reading
from rl_transport._run.handle import Seat
from rl_transport._run.run import Run
from rl_transport._run.waiting import Wait, stop_if_cancelled
from rl_transport._server.names import word
from rl_transport._text import duration, log


@dataclass
class Order:
    """What one read asks for."""

    group: str
    """Escaped."""
    most: int
    least: int
    options: Sequence[Any]
    """For the object's own `choose`."""
    how: Reading
    wait: Wait


def amounts(count: int, at_least: int | None) -> tuple[int, int]:
    most = integer("count", count, 1, MAX_BATCH)
    return most, most if at_least is None else integer("at_least", at_least, 0, most)


@dataclass
class Lease:
    number: bytes
    holder: str
    borrowed: bool = False
    widest: int = 0
    ended: Callable[[], None] = lambda: None


class LeasedBatch(Batch):
    _lease: Lease
    _source: "Consumer"


Rejects = list[tuple[int, str]]


class Consumer(Limited, Ranked):
    _scripts: ClassVar[LeaseScripts]

    def __init__(
        self,
        run: Run,
        name: str,
        settings: Mapping[str, Any],
        via: str,
        reader: str | None,
        ranks: Ranks,
        **fields: Any,
    ) -> None:
        self._reader = "" if reader is None else word("reader", reader)
        self._ranks = ranks
        fields.update(reader=self._reader, rank=ranks.rank if ranks.places > 1 else None)
        super().__init__(run, name, settings, fields, via)

    def _after_fork(self) -> None:
        super()._after_fork()
        self._teams: dict[str, Team] = {}

    @abc.abstractmethod
    def _unpack(
        self, order: Order, lease: Lease, details: list[Any], wait: Wait
    ) -> tuple[list[Item], Rejects]:
        """The items of a lease, and the keys of those that can never be read, with the outcome."""

    @abc.abstractmethod
    def _describe_wait(self, order: Order, elapsed: str) -> str: ...

    def _team(self, group: str) -> Team:
        if group not in self._teams:
            self._teams.setdefault(group, Team(f"{self._reader}:{group}", self._ranks, self._title))
        return self._teams[group]

    def _take(self, order: Order) -> Batch:
        self._as_reader(order.wait.deadline)
        team = self._team(order.group) if self._reader or self._ranks.places > 1 else None
        signal = self._signal("data", f"data:{order.group}", counter="reader_wait_us")
        describe = functools.partial(self._describe_wait, order)

        def ask(give_up: bool) -> list[Any]:
            action = functools.partial(self._ask, order, team, give_up)
            return self._as_member(action, order.wait.deadline)

        with contextlib.nullcontext() if team is None else team.turns.take(order.wait):
            while True:
                reply, timeout = outcome_of(ask, team, order.wait, signal, describe)
                if reply[0] != b"ok":
                    if team is not None:
                        team.step += 1
                    raise self._refusal(order, reply, timeout)
                lease = Lease(reply[1], reply.pop(), reply[2] == b"1", int(reply[3]))
                if (batch := self._read_lease(order, team, lease, reply[5:])) is not None:
                    batch.remaining = int(reply[4])
                    stop_if_cancelled(batch.put_back)  # before the next read gets its turn
                    return batch

    def _ask(self, order: Order, team: Team | None, give_up: bool, seat: Seat) -> list[Any]:
        """The script's reply, and then the holder of its lease."""

        def undo(reply: list[bytes] | None) -> None:
            if team is None and reply and reply[0] == b"ok":  # a team reads it next time
                self._settle(Lease(reply[1], seat.id), "undo")

        reply = self._call_from(
            seat,
            self._scripts.take,
            order.options,
            deadline=order.wait.deadline,
            undo=undo,
            group=order.group,
            most=order.most,
            least=order.least,
            ticket=team and team.ticket,
            copies=self._ranks.replica_size,
            opened=seat.fields["opened"],
            give_up=give_up,
        )
        return [*reply, seat.id if team is None else team.holder]

    def _refusal(self, order: Order, reply: list[Any], timeout: TransportError | None) -> Exception:
        if reply[0] == b"timeout":
            waited = self._describe_wait(order, duration(order.wait.elapsed))
            return timeout or Timeout(f"another rank has timed out: {waited}")
        if reply[0] == b"full":
            return self._never_enough(order.least * self._ranks.world_size, order.wait)
        if reply[0] == b"workers_failed":
            return self._writers_failed(reply[5:-1])
        remainder = int(reply[1])
        left = f"; {remainder} {self._noun} stay stored, as they cannot be shared out evenly"
        end = Finished(f"{self._title} has finished{left if remainder else ''}")
        end.remainder = remainder
        return end

    def _read_lease(
        self, order: Order, team: Team | None, lease: Lease, details: list[Any]
    ) -> Batch | None:
        """None if the read must start again, to make up for items that could not be read."""
        alone = self._ranks.places == 1
        try:
            wait = order.wait if alone else Wait(None)  # the others have their batch
            items, rejects = self._unpack(order, lease, details, wait) if details else ([], [])
            if rejects:
                self._settle(lease, "undo" if alone else "keep", rejects)
        except BaseException:
            if alone:
                self._give_up(lease)
                if team is not None:
                    team.step += 1
            raise
        if team is not None:
            team.open_steps.add(team.step)
            lease.ended = functools.partial(team.open_steps.discard, team.step)
            team.step += 1
        if alone and (rejects or (not details and lease.number != b"-")):
            lease.ended()
            return None
        batch = LeasedBatch(
            items,
            functools.partial(self._acknowledge, lease),
            functools.partial(self._release, lease),
            functools.partial(self._put_back, lease, team),
        )
        batch._lease, batch._source = lease, self
        if not details:
            lease.number = b"-"
        return batch

    def _settle(
        self, lease: Lease, action: str, rejects: Sequence[tuple[int, str]] = (), **named: Any
    ) -> bool:
        """Returns whether the lease was still held."""
        if lease.number == b"-":
            return True
        words = [part for reject in rejects for part in reject]
        named.update(number=lease.number, holder=lease.holder, action=action)
        return bool(self._call(self._scripts.settle, words, **named)[0] == b"ok")

    def _give_up(self, lease: Lease) -> None:
        def undo() -> None:
            self._settle(lease, "undo", deadline=self._link.server.short_deadline())

        self._eventually(undo)

    def _put_back(self, lease: Lease, team: Team | None) -> None:
        if team is not None and self._ranks.places > 1:  # the others go on with their shares
            team.step -= 1
        else:
            self._give_up(lease)
        lease.ended()

    def _acknowledge(self, lease: Lease) -> None:
        if not self._settle(lease, "ack"):
            raise self._lease_lost()
        lease.ended()

    def _release(self, lease: Lease) -> None:
        with contextlib.suppress(ValueError):  # closing the handle has released it
            self._settle(lease, "release")
        lease.ended()

    def _lease_lost(self) -> LeaseLost:
        return LeaseLost(
            f"this batch of {self._title} is no longer held: its reader was taken for dead or "
            f"replaced, or its {self._noun} were cleared or given to another"
        )


def until_finished(read: Callable[[], Batch]) -> Iterator[Batch]:
    while True:
        try:
            yield read()
        except Finished as end:
            if end.remainder:
                log.warning("%s", end)
            return
