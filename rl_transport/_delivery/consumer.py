"""The reading side of objects that lend their items: leases, alone or as one of a team."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from rl_transport._base.arguments import MAX_BATCH, integer
from rl_transport._base.errors import Closed, Finished, TransportError
from rl_transport._base.fork import PerProcess
from rl_transport._base.operations import (
    dismiss,
    elapsed,
    on_failure,
    operation,
    pass_result_on,
    waits_until,
)
from rl_transport._base.text import duration, log
from rl_transport._delivery.lease import NO_LEASE, Lease, LeasedBatch
from rl_transport._delivery.limits import Limits
from rl_transport._delivery.pacing import Version, label_now, line_of
from rl_transport._delivery.replies import LeaseEnded, Taken
from rl_transport._delivery.scripts import LeaseScripts
from rl_transport._delivery.team import Ranks, Team, outcome_of
from rl_transport._payload.reader import Reading
from rl_transport._run.client import ObjectClient, Seat
from rl_transport._run.member import UNKNOWN
from rl_transport._run.waiting import stop_if_cancelled
from rl_transport._server.names import word
from rl_transport._server.replies import Reply
from rl_transport._values.items import Batch, Item


class Options(Protocol):
    """The part of a read's request that only its kind of object understands."""

    @property
    def arguments(self) -> Sequence[bytes | str | int]:
        """For the kind's choose.lua."""


OptionsT = TypeVar("OptionsT", bound=Options)


@dataclass(kw_only=True)
class Order(Generic[OptionsT]):
    """What one read asks for."""

    group: str
    """The escaped name of the readers that share the items out."""
    most: int
    least: int
    options: OptionsT
    how: Reading
    version: Version = None
    """If there is one at the time of a try, it follows the options."""


def amounts(count: int, at_least: int | None) -> tuple[int, int]:
    most = integer("count", count, 1, MAX_BATCH)
    return most, most if at_least is None else integer("at_least", at_least, 0, most)


Rejects = list[tuple[int, str]]
"""The keys of items that cannot be read, each with what is to become of it."""

# Answers to a take that are not the outcome of a team's step.
_UNDECIDED = (b"waiting", b"again", b"spent", b"displaced", b"regrouped", UNKNOWN.status)

T = TypeVar("T")


class Source(Protocol[OptionsT]):
    """What a consumer needs to know of its object."""

    def unpack(
        self, order: Order[OptionsT], lease: Lease, pages: list[list[Any]]
    ) -> tuple[list[Item], Rejects]:
        """The items of a lease, from what the object has delivered for each of its pages."""

    def annotate(self, order: Order[OptionsT], lease: Lease, batch: Batch) -> None:
        """Act on the lease's notes."""

    def report_spent(self, count: int) -> None:
        """So many items have run out of attempts."""

    def facts_of(self, order: Order[OptionsT], reply: Any) -> dict[str, Any]:
        """For the messages of the refusals that only this kind of object has."""

    def describe_wait(self, order: Order[OptionsT], need: int, elapsed: str) -> str: ...


class Consumer(Generic[OptionsT]):
    """Takes leases for one handle, turns them into batches, and ends them."""

    def __init__(
        self,
        client: ObjectClient,
        limits: Limits,
        scripts: LeaseScripts,
        source: Source[OptionsT],
        ranks: Ranks,
    ) -> None:
        self.scripts = scripts
        self.ranks = ranks
        self.reader = client.fields["reader"]
        """The escaped name of a named reader, or empty."""
        self.teams: PerProcess[dict[str, Team]] = PerProcess(dict)
        self._client = client
        self._title, self._noun = client.title, client.type.noun
        self._limits = limits
        self._source = source

    def team(self, group: str) -> Team:
        teams = self.teams.here
        if group not in teams:
            teams.setdefault(group, Team(f"{self.reader}:{group}", self.ranks, self._title))
        return teams[group]

    def _describe_wait(self, order: Order[OptionsT], elapsed: str) -> str:
        return self._source.describe_wait(order, order.least * self.ranks.world_size, elapsed)

    def take(self, order: Order[OptionsT]) -> Batch:
        self._client.as_reader()
        team = self.team(order.group) if self.reader or self.ranks.places > 1 else None
        signal = self._client.signal("data", f"data:{order.group}", counter="reader_wait_us")
        describe = functools.partial(self._describe_wait, order)

        line = order.most, order.least, line_of(order.version), *order.options.arguments

        def ask(give_up: bool) -> Taken:
            action = functools.partial(self._ask, order, label_now(order.version), team, give_up)
            while (reply := self._client.with_seat(action)).status == b"spent":
                self._source.report_spent(reply.count)
            return reply

        with contextlib.nullcontext() if team is None else team.turns.take():
            if team is not None and self.ranks.places > 1:
                # The other ranks go on with their shares, so this one must get its own next time.
                on_failure(
                    team, functools.partial(team.go_back_to, team.step), unless=TransportError
                )
            while True:
                reply, timeout = outcome_of(ask, team, signal, describe, line)
                if reply.status != b"ok":
                    refusal = self._refusal(order, reply, timeout)
                    if team is not None:
                        dismiss(team)
                        team.step += 1
                    raise refusal
                lease = Lease(
                    reply.number,
                    reply.holder,
                    order.group,
                    is_borrowed=reply.is_borrowed,
                    widest=reply.widest,
                    pages=reply.pages,
                    remaining=reply.remaining,
                    common_note=reply.common_note,
                    own_note=reply.own_note,
                    lengths_by_rank=None if self.ranks.world_size > 1 and reply.widest else [],
                )
                if (batch := self._read_lease(order, team, lease, reply.details)) is not None:
                    self._source.annotate(order, lease, batch)
                    stop_if_cancelled()  # before the next read gets its turn
                    return batch

    def _ask(
        self,
        order: Order[OptionsT],
        version: int | None,
        team: Team | None,
        give_up: bool,
        seat: Seat,
    ) -> Taken:
        """The script's reply, with the `holder` of its lease."""
        holder = seat.id if team is None else team.holder
        token, step = (None, 0) if team is None else (team.token, team.step)

        def undo(reply: Taken | None) -> None:
            if reply is None or reply.status in _UNDECIDED:
                return
            if reply.status == b"ok":
                self.end(Lease(reply.number, holder, order.group), "undo")
            if team is not None and team.token == token:
                team.pass_over(step)

        reply = self._client.call_from(
            seat,
            self.scripts.take,
            order.options.arguments if version is None else (*order.options.arguments, version),
            undo=undo if self.ranks.places == 1 else None,
            group=order.group,
            most=order.most,
            least=order.least,
            ticket=team and team.ticket,
            copies=self.ranks.replica_size,
            opened=seat.fields["opened"],
            give_up=give_up,
        )
        reply.holder = holder
        return reply

    def _refusal(
        self, order: Order[OptionsT], reply: Taken, timeout: TransportError | None
    ) -> Exception:
        if timeout is not None and reply.status == b"timeout":
            return timeout
        remainder = reply.remainder if reply.status == b"finished" else 0
        left = f"; {remainder} {self._noun} stay stored, as they cannot be shared out evenly"
        refusal = self._client.error(
            reply.status,
            reply=reply,
            so=left if remainder else "",
            waited=lambda: self._describe_wait(order, duration(elapsed())),
            **self._limits.facts_of_read(
                order.least * self.ranks.world_size, lambda: reply.details
            ),
            **self._source.facts_of(order, reply),
        )
        if isinstance(refusal, Finished):
            refusal.remainder = remainder
        return refusal

    def _read_lease(
        self, order: Order[OptionsT], team: Team | None, lease: Lease, details: list[Any]
    ) -> Batch | None:
        """None if the read must start again, to make up for items that could not be read."""
        alone = self.ranks.places == 1
        if not alone:
            on_failure(team, functools.partial(self._note_unseen, lease), self._client.upkeep)
        pages = [details]
        if lease.pages > 1:
            arguments = order.options.arguments
            deliver = functools.partial(self._client.call, self.scripts.deliver, arguments)
            pages = [deliver(name=name).page for name in lease.page_names()]
        is_whole = all(pages) or lease.number == NO_LEASE
        pages = [page for page in pages if page]
        # The other ranks have their batches, so a rank must not time out now.
        with contextlib.nullcontext() if alone else waits_until(math.inf):
            items, rejects = self._source.unpack(order, lease, pages) if pages else ([], [])
        starts_again = alone and (bool(rejects) or not is_whole)
        if rejects or starts_again:
            self._reject(lease, rejects, "undo" if alone else "keep")
        step = 0
        if team is not None:
            step = team.step
            if not starts_again:
                lease.on_end = functools.partial(team.open_steps.discard, step)
                team.open_steps.add(step)
            team.step += 1
        if not pages:
            lease.number = NO_LEASE
        if starts_again:
            return None
        return LeasedBatch(
            items,
            lease,
            title=self._title,
            has_peers=not alone,
            ack=functools.partial(self.acknowledge, lease),
            release=functools.partial(self._release, lease, "release"),
            abandon=functools.partial(self._release, lease, "abandon"),
            put_back=functools.partial(self._put_back, lease, team, step),
            renew=functools.partial(self._renew, lease),
            upkeep=self._client.upkeep,
        )

    def _reject(self, lease: Lease, rejects: Rejects, action: str) -> None:
        reply = self._call_on(lease, action, [part for reject in rejects for part in reject])
        if reply.status == b"ok" and reply.refused is not None:
            raise self._client.error(b"not_rejected", reply=reply)

    def _call_on(
        self, lease: Lease, action: str, rejects: Sequence[Any] = (), **more: Any
    ) -> LeaseEnded:
        more.update(number=lease.number, holder=lease.holder, group=lease.group)
        return self._client.call(self.scripts.end_lease, rejects, action=action, **more)

    def end(self, lease: Lease, action: str) -> bool:
        """Returns whether the lease was still held. If this call fails, it is completed later."""

        def note(reply: Reply | None) -> None:
            if reply is not None and reply is not UNKNOWN:
                lease.note_end(reply.status)

        if lease.outcome is None and lease.number != NO_LEASE:
            lease.is_given_back = action not in ("ack", "trim")
            on_failure(lease, functools.partial(self.end, lease, action), self._client.upkeep)
            note(self._call_on(lease, action, undo=note))
        lease.note_end(b"ok")
        return lease.outcome == b"ok"

    def _put_back(self, lease: Lease, team: Team | None, step: int) -> None:
        if team is not None and self.ranks.places > 1:  # the others go on with their shares
            team.go_back_to(step)
            lease.on_end()
            self._client.upkeep.do_or_defer(functools.partial(self._note_unseen, lease))
        else:
            with self._client.briefly():
                self._client.upkeep.do_or_defer(functools.partial(self.end, lease, "undo"))

    def _note_unseen(self, lease: Lease) -> None:
        """Note that this rank's share never reached its caller, so leaving costs it no attempt."""
        if lease.number != NO_LEASE:
            with self._client.briefly():
                self._call_on(lease, "unseen")

    def acknowledge(self, lease: Lease, action: str = "ack") -> None:
        if not self.end(lease, action):
            raise self._client.error(b"lost")

    def _renew(self, lease: Lease) -> None:
        if lease.number != NO_LEASE and self._call_on(lease, "renew").status != b"ok":
            raise self._client.error(b"lost")

    def _release(self, lease: Lease, action: str) -> None:
        with contextlib.suppress(Closed):  # closing the handle has released it
            self.end(lease, action)
        lease.on_end()


def seat_fields(role: str, reader: str | None, ranks: Ranks) -> dict[str, Any]:
    name = "" if reader is None else word("reader", reader)
    return {"role": role, "reader": name, "rank": ranks.rank if ranks.places > 1 else None}


def until_finished(read: Callable[[], T]) -> Iterator[T]:
    # `iter` is written in C, so no interrupt can fall between a batch and its delivery.
    yield from iter(functools.partial(_next_batch, read), None)


@operation
def _next_batch(read: Callable[[], T]) -> T | None:
    pass_result_on()
    try:
        return read()
    except Finished as end:
        if end.remainder:
            log.info("%s", end)
        return None
