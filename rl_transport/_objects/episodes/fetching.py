"""One fetch: asking for episodes, waiting for them, and reading them."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, NamedTuple, cast

from rl_transport._base.errors import (
    CodecError,
    Damaged,
    TransportError,
    Unavailable,
)
from rl_transport._base.fork import PerProcess
from rl_transport._base.operations import dismiss, elapsed, on_failure, waits_until
from rl_transport._base.text import duration, log, printable, shown
from rl_transport._delivery.lease import GuardedBatch
from rl_transport._delivery.team import Ranks, Team
from rl_transport._objects.episodes import diagnosis, scripts
from rl_transport._objects.episodes.ranks import agreed_outcome
from rl_transport._objects.episodes.replies import Decision, Outcome
from rl_transport._objects.episodes.scripts import bounds_or_list, padded
from rl_transport._payload.reader import Lost, Reader, Reading, drop_reason
from rl_transport._run.client import ObjectClient
from rl_transport._run.scripts import PAGE, pages, scan
from rl_transport._run.status import run_status
from rl_transport._run.waiting import rounds, stop_if_cancelled
from rl_transport._server.names import unescape
from rl_transport._values.items import Batch, Item

_CLOSED_GRACE_SECONDS = 3.0
"""How long a worker that has closed has to come back before its absence counts as the end."""


class Restarted(Exception):
    """The numbering has been restarted, so `batches` must begin again."""


@dataclass
class Order:
    """What one fetch asks for."""

    numbers: list[int]
    at_least: int
    max_steps: int | None = None
    ahead: Sequence[int] = ()
    round: bytes = b""
    on_release: Callable[[], None] | None = None
    on_put_back: Callable[[], None] | None = None
    evenly: bool = False
    """Whether ranks must get equal shares."""
    gone: int | None = None


class _Found(NamedTuple):
    """What a fetch has found, once that is enough."""

    round: bytes
    numbers: list[int]
    picks: list[list[Any]] | None
    """Those of each agent, or None if they have yet to be read."""
    beyond_cap: list[int]


class Fetching:
    """Does one fetcher's fetches, alone or as a rank, and frees what it has used."""

    def __init__(self, client: ObjectClient, agents: list[str] | None, ranks: Ranks) -> None:
        self.title = client.title
        self.round = client.seat().fields["round"].encode()
        """How many restarts this handle knows of."""
        self._client = client
        self._agents, self._agent_words = agents, client.fields["agents"]
        self._ranks = ranks
        self._team = PerProcess(functools.partial(Team, ":", ranks, client.title))
        run = shown(client.membership.name)
        self._reader = Reader(client, lambda number: f"episode {number} of run {run}")

    def _acknowledge(self, numbers: list[int], round_: bytes) -> None:
        free = functools.partial(self.free, numbers, round_, "consumed")
        on_failure(free, free, self._client.upkeep)
        free()

    def free(self, numbers: list[int], round_: bytes, outcome: str) -> None:
        if numbers:
            named = bounds_or_list(sorted(set(numbers)))
            self._client.call(scripts.FREE, round=round_, outcome=outcome, **named)

    def unfreed(self, start: int, size: int) -> tuple[bytes, list[int]]:
        """The round, and the first `size` numbers from `start` on that are not freed in it."""
        numbers: list[int] = []
        while left := size - len(numbers):
            first = numbers[-1] + 1 if numbers else start
            reply = self._client.call(scripts.UNFREED, start=first, size=left)
            round_, bounds = reply.round, reply.bounds
            if numbers and round_ != self.round:
                numbers = []
            else:
                for low, high in zip(bounds[::2], bounds[1::2], strict=True):
                    numbers += range(int(low), int(high) + 1)
            self.round = round_
        return round_, numbers

    def stored_from(self, start: int) -> list[int]:
        found = scan(self._client.call, scripts.STORED)
        stored = {int(number) for page in found for number in page.numbers}
        return sorted(number for number in stored if number >= start)

    def _describe(self, order: Order, elapsed: str, with_tracebacks: bool = False) -> str:
        missing: list[int] = []
        partial = []
        for page in pages(order.numbers):
            reply = self._client.call(scripts.MISSING, list(map(padded, page)), give_up=False)
            missing += map(int, reply.missing)
            partial += reply.partial
        membership, name = self._client.membership, self._client.name
        status = run_status(membership.member(), membership.name)
        text = diagnosis.shortfall(status, name, len(order.numbers), missing, partial[:5], elapsed)
        return text + diagnosis.tracebacks(status, name) if with_tracebacks else text

    def give_up(self, numbers: list[int]) -> None:
        """Say that no fetch waits for these any more."""
        for page in pages(numbers):
            self._client.call(scripts.MISSING, list(map(padded, page)), give_up=True)

    def _ask(self, order: Order, *, looks: bool = False) -> _Found | Outcome:
        """The episodes found, if they are enough. Otherwise the reply, which says why not."""
        listed, page_size = [*order.numbers, *order.ahead], -(-PAGE // len(self._agents or "1"))
        opened = self._client.seat().fields["opened"]
        grace = min(_CLOSED_GRACE_SECONDS, self._client.membership.heartbeat_timeout)
        self._reader.data_signal.pages = max(1, len(listed) // page_size)
        start, progress = 0, b""
        found: list[int] = []
        while True:
            asked = order.numbers[start : start + page_size]
            reply = self._client.call(
                scripts.FETCH,
                **bounds_or_list(listed[start : start + page_size]),
                size=len(asked),
                at_least=order.at_least,
                max_steps=order.max_steps,
                agents=self._agent_words,
                round=order.round or self.round,
                opened=opened,
                grace=round(grace * 1e6),
                looks=looks,
                progress=progress,
                is_last=start + page_size >= len(listed),
            )
            if reply.status == b"restarted":
                self.round = reply.round
                if not order.round:
                    return self._ask(order, looks=looks)
            if reply.status not in (b"ok", b"more"):
                return reply
            found += asked if reply.positions is None else [asked[at] for at in reply.positions]
            if reply.status == b"ok":
                break
            start, progress = start + page_size, reply.progress
        round_, picks, cut = reply.round, reply.picks, reply.cut
        if start and cut is None and len(found) < len(order.numbers):
            self.give_up(sorted(set(order.numbers[:start]).difference(found)))
        return _Found(round_, found, picks, [] if cut is None else order.numbers[cut:])

    def fetch(self, order: Order, how: Reading) -> Batch:
        on_failure(self, functools.partial(self.give_up, order.numbers), self._client.upkeep)
        if self._ranks.places == 1:
            return self._fetch_alone(order, how)
        return self._fetch_share(order, self._team.here, how)

    def _fetch_alone(self, order: Order, how: Reading) -> Batch:
        describe = functools.partial(self._describe, order)
        for _ in rounds(self._reader.data_signal, describe):
            while isinstance(reply := self._ask(order), _Found):
                if (batch := self._read_batch(order, reply, how)) is not None:
                    return batch
            if reply.status != b"waiting":
                break
        assert isinstance(reply, Outcome)
        raise self._failure(order, reply)

    def _fetch_share(self, order: Order, team: Team, how: Reading) -> Batch:
        with team.turns.take():
            # The other ranks go on with their shares, so this one must get its own next time.
            go_back = functools.partial(team.go_back_to, team.step)
            on_failure(team, go_back, unless=TransportError)
            try:
                share = self._share_of(order, team)
                share.on_put_back = go_back
                with waits_until(math.inf):
                    batch = self._fetch_alone(share, how)
            except Unavailable:
                go_back()
                raise
            stop_if_cancelled()
            return batch

    def _share_of(self, order: Order, team: Team) -> Order:
        """This rank's part of what the ranks have agreed on, which becomes the order's numbers."""
        ranks = self._ranks

        def agree(proposal: bytes | None) -> bytes:
            named: dict[str, Any] = {"ticket": team.ticket, "proposal": proposal}
            return self._client.call(scripts.AGREE, **named).decision

        def look() -> Outcome:
            reply = self._ask(order, looks=True)
            if not isinstance(reply, _Found):
                if reply.status == b"agents":
                    raise self._failure(order, reply)
                return reply
            found = reply.numbers
            found = found[: len(found) - len(found) % ranks.world_size] if order.evenly else found
            return Decision.read(
                [b"ok", reply.round, json.dumps([found, reply.beyond_cap]).encode()]
            )

        describe = functools.partial(self._describe, order)
        reply = agreed_outcome(team, agree, look, self._reader.data_signal, describe)
        if reply.status != b"ok":
            failure = self._failure(order, reply)
            dismiss(team)  # this is the step's outcome for every rank
            raise failure
        order.numbers, beyond_cap = json.loads(reply.listed)
        self.free(beyond_cap, reply.round, "dropped_discarded")
        share = order.numbers[ranks.rank :: ranks.world_size]
        return Order(share, len(share), round=reply.round if order.round else b"")

    def _failure(self, order: Order, reply: Outcome) -> Exception:
        describe = functools.partial(self._describe, order, duration(elapsed()))
        if reply.status == b"restarted":
            return Restarted()
        if reply.status == b"gone":
            order.gone = reply.number
        return self._client.error(
            reply.status,
            reply=reply,
            waited=describe,
            failures=functools.partial(describe, with_tracebacks=True),
            notes=lambda: printable(reply.notes.decode(errors="replace").rstrip()),
            agents=lambda: [unescape(agent) for agent in reply.agents],
        )

    def _read_batch(self, order: Order, found: _Found, how: Reading) -> Batch | None:
        """None if an episode went missing on the way, so that the fetch must ask again."""
        numbers = found.numbers
        if (picks := found.picks or self._read_picks(found)) is None:
            return None
        by_agent: list[list[Item]] = []
        faults: list[tuple[int, bytes | None, Any]] = []
        for its_picks in picks:
            keys, parts = self._reader.load_picks(its_picks, how)
            if not {Item}.issuperset(map(type, parts)):
                self._reader.check(keys, parts)
                records = map(repeat, its_picks[::5], its_picks[2::5])
                faults += zip(keys, chain.from_iterable(records), parts, strict=True)
            elif keys != numbers:
                parts = list(map(dict(zip(keys, parts, strict=True)).__getitem__, numbers))
            by_agent.append(cast(list[Item], parts))
        if faults:
            self._reject(faults)
            return None
        items = by_agent[0]
        if self._agents is not None:
            items = list(map(self._joined, zip(*by_agent, strict=True)))
        self.free(found.beyond_cap, found.round, "dropped_discarded")
        ack = functools.partial(self._acknowledge, numbers, found.round)
        if order.on_release is None:
            return Batch(items, ack, None, order.on_put_back)
        return GuardedBatch(items, ack, order.on_release, order.on_put_back, self._client.upkeep)

    def _read_picks(self, found: _Found) -> list[list[Any]] | None:
        picks: list[list[Any]] = [[] for _ in self._agents or "1"]
        start = 0
        while unread := found.numbers[start : start + PAGE]:
            named: dict[str, Any] = {"agents": self._agent_words, "round": found.round}
            reply = self._client.call(scripts.RECORDS, list(map(padded, unread)), **named)
            if reply.status == b"changed":
                return None
            start += reply.covered
            for so_far, more in zip(picks, reply.picks, strict=True):
                so_far += more
        return picks

    def _reject(self, faults: list[tuple[int, bytes | None, Any]]) -> None:
        damaged = None
        for number, record, fault in faults:
            if reason := drop_reason(fault):
                self._client.call(
                    scripts.REJECT, number=padded(number), record=record, outcome=reason
                )
            if isinstance(fault, Lost):
                log.warning(
                    "%s is lost, and requested again: %s", self._reader.name_of(number), fault
                )
            elif isinstance(fault, Damaged):
                damaged = f"{self._reader.name_of(number)} is dropped, and requested again: {fault}"
        if damaged is not None:
            raise CodecError(damaged)

    def _joined(self, parts: Sequence[Item]) -> Item:
        """One item from its agents' parts: steps summed, and the oldest version."""
        assert self._agents is not None
        item = parts[0]
        steps = [part.steps for part in parts if part.steps is not None]
        item.steps = sum(steps) if len(steps) == len(parts) else None
        item.version = min(
            (part.version for part in parts if part.version is not None), default=None
        )
        item.via = next((part.via for part in parts if part.via != "inline"), "inline")
        item.value = {agent: part.value for agent, part in zip(self._agents, parts, strict=True)}
        return item
