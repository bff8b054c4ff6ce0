"""The trainer's end of episodes."""

import bisect
import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rl_transport._arguments import MAX_BATCH, STORED, integer, integers, texts
from rl_transport._delivery.team import Ranked, Ranks, Team
from rl_transport._episodes import diagnosis, scripts
from rl_transport._episodes.ranks import agreed_outcome
from rl_transport._episodes.scripts import padded
from rl_transport._errors import (
    CodecError,
    ConfigMismatch,
    Damaged,
    Finished,
    Gone,
    TransportError,
    WorkerFailed,
)
from rl_transport._items import Batch, Item
from rl_transport._payload.reader import Lost, Reader, Reading, reading
from rl_transport._run.run import Run
from rl_transport._run.status import run_status
from rl_transport._run.waiting import Cancelled, Wait, stop_if_cancelled
from rl_transport._server.names import escape, unescape
from rl_transport._text import duration, listing, log, printable, shown

_CLOSED_GRACE_SECONDS = 3.0
"""How long a worker that has closed has to come back before its absence counts as the end."""


class _Restarted(Exception):
    pass


@dataclass
class _Order:
    """What one fetch asks for."""

    numbers: list[int]
    at_least: int
    max_steps: int | None = None
    ahead: Sequence[int] = ()
    round: bytes = b""
    on_release: Callable[[], None] | None = None
    evenly: bool = False
    """Whether ranks must get equal shares."""
    gone: int | None = None


def _found(order: _Order, positions: list[int] | None) -> list[int]:
    return order.numbers if positions is None else [order.numbers[i] for i in positions]


class TrainerFetcher(Reader, Ranked):
    """Requests episodes by number and reads them.

    Fetching deletes nothing: `Batch.ack` and `discard` do. With `agents`, each value is
    `{agent: episode}`, all from one worker's attempt. `max_bytes` (2 GiB unless stored otherwise)
    bounds what workers may store ahead of demand.

    Fetchers with `rank` and `world_size` make the same calls and have the same outcome. Each gets
    every `world_size`-th of the episodes.
    """

    _kind = scripts.EPISODES
    _settings = scripts.SETTINGS

    def __init__(
        self,
        run: Run,
        *,
        name: str = "episodes",
        agents: Iterable[str] | None = None,
        max_bytes: int | str = STORED,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._ranks = Ranks.checked(rank, world_size)
        self._agents = None if agents is None else texts("agents", agents)
        self._agent_words = " ".join(map(escape, self._agents or ()))
        fields = {"role": "fetcher", "agents": self._agent_words, "rank": rank}
        super().__init__(run, name, {"max_bytes": max_bytes}, fields, reads=True)

    def _after_fork(self) -> None:
        super()._after_fork()
        self._team = Team(":", self._ranks, self._title) if self._ranks.places > 1 else None

    def fetch(
        self,
        numbers: Iterable[int],
        *,
        at_least: int | None = None,
        max_steps: int | None = None,
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> Batch:
        """Request episodes, wait for them, and return them in the order asked.

        With `at_least`, returns all that are there as soon as that many are. With `max_steps`,
        returns the longest prefix whose steps stay within the cap, at least one episode, and
        discards the other numbers.
        """
        wanted = integers("numbers", numbers)
        if len(set(wanted)) < len(wanted):
            raise ValueError("numbers must not hold a number twice")
        order = _Order(wanted, len(wanted))
        if at_least is not None and max_steps is not None:
            raise ValueError("give at_least or max_steps, not both")
        if at_least is not None:
            order.at_least = integer("at_least", at_least, 0, len(wanted))
        if max_steps is not None:
            order.max_steps = integer("max_steps", max_steps, 1)
        return self._fetch(order, reading(copy, device), Wait(timeout))

    def batches(
        self,
        size: int,
        *,
        ahead: int = 0,
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> Iterator[Batch]:
        """Batches of `size` numbers, on from the lowest that is not freed. Acknowledge each.

        `ahead` more batches are requested in advance. A released batch comes again. When the
        trainer has finished or every worker has closed, what is still stored follows, and then the
        iteration ends. `timeout` applies to each batch. With ranks, each gets `size` episodes, a
        released batch does not come again, and a last few that do not divide evenly stay stored.
        """
        ranks = self._ranks.world_size
        size = integer("size", size, 1, MAX_BATCH // ranks) * ranks
        span = size * (1 + integer("ahead", ahead, 0, MAX_BATCH // size - 1))
        return self._batches(size, span, reading(copy, device), timeout)

    def request(self, numbers: Iterable[int], *, again: bool = False) -> None:
        """Ask for episodes without waiting. With `again`, any worker may play the missing ones."""
        self._call(scripts.REQUEST, list(map(padded, integers("numbers", numbers))), again=again)

    def discard(self, numbers: Iterable[int]) -> None:
        """Free numbers without using them. Nobody is asked to play them any more."""
        self._free(integers("numbers", numbers), b"", "dropped_discarded")

    def restart(self, at: int = 0) -> None:
        """Drop every stored episode, claim and `finish`, and number on from `at`."""
        self._call(scripts.RESTART, at=integer("at", at))

    def finish(self) -> None:
        """End the `requests()` of every publisher that is open now."""
        self._call(scripts.FINISH)

    def _step_back(self) -> None:
        assert self._team is not None
        self._team.step -= 1

    def _free(self, numbers: list[int], round_: bytes, outcome: str) -> None:
        ascending = list(map(padded, sorted(set(numbers))))
        if ascending:
            self._call(scripts.FREE, ascending, round=round_, outcome=outcome)

    def _batches(
        self, size: int, span: int, how: Reading, timeout: float | None
    ) -> Iterator[Batch]:
        start, round_ = 0, b""
        upcoming: list[int] = []
        released: list[list[int]] = []
        draining = False
        wait = Wait(timeout)
        while True:
            if len(upcoming) < span and not draining:
                now, upcoming = self._unfreed(start, max(span, 4096), wait)
                if round_ and now != round_:
                    start, round_, upcoming, released = 0, now, [], []
                    continue
                round_ = now
            again = bool(released)
            numbers = released.pop(0) if again else upcoming[:size]
            if not numbers:
                return
            give_back = functools.partial(released.append, numbers)
            ahead = () if draining else upcoming[size:span]
            order = _Order(numbers, 0 if draining else len(numbers), None, ahead, round_, give_back)
            order.evenly = True
            try:
                batch = self._fetch(order, how, wait)
            except _Restarted:
                start, round_, upcoming, released, draining = 0, b"", [], [], False
            except Gone:  # freed by someone else since the list was made
                upcoming = self._stored_from(start) if draining else []
                if again and (others := [number for number in numbers if number != order.gone]):
                    released.insert(0, others)
            except Finished:
                upcoming, draining = self._stored_from(start), True
            else:
                if not order.numbers:  # too few are left for the ranks to share
                    log.warning("%s: episodes %s stay stored", self._title, listing(numbers))
                    return
                if not again:  # ranks have settled on the numbers of the first among them
                    start = order.numbers[-1] + 1
                    upcoming = upcoming[bisect.bisect_left(upcoming, start) :]
                if batch:
                    yield batch
                del batch  # its memory can serve the next one
                wait = Wait(timeout)

    def _unfreed(self, start: int, size: int, wait: Wait) -> tuple[bytes, list[int]]:
        _, round_, bounds = self._call(
            scripts.UNFREED, deadline=wait.deadline, start=start, size=size, stored=False
        )
        ranges = zip(bounds[::2], bounds[1::2], strict=True)
        return round_, [n for first, last in ranges for n in range(int(first), int(last) + 1)]

    def _stored_from(self, start: int) -> list[int]:
        stored = self._call(scripts.UNFREED, start=0, size=0, stored=True)[2]
        return sorted(number for number in map(int, stored) if number >= start)

    def _describe(
        self, order: _Order, wait: Wait, elapsed: str, with_tracebacks: bool = False
    ) -> str:
        asked = list(map(padded, order.numbers))
        _, missing, partial = self._call(
            scripts.MISSING, asked, deadline=wait.deadline, give_up=False
        )
        status = run_status(self._link.member(), self._link.name, wait.deadline)
        numbers = list(map(int, missing))
        text = diagnosis.shortfall(status, self._name, len(asked), numbers, partial, elapsed)
        return text + diagnosis.tracebacks(status, self._name) if with_tracebacks else text

    def _ask(self, order: _Order, wait: Wait, *, looks: bool = False) -> list[Any]:
        return self._call(
            scripts.FETCH,
            list(map(padded, (*order.numbers, *order.ahead))),
            deadline=wait.deadline,
            size=len(order.numbers),
            at_least=order.at_least,
            max_steps=order.max_steps,
            agents=self._agent_words,
            round=order.round,
            opened=self._seated(wait.deadline).fields["opened"],
            grace=round(min(_CLOSED_GRACE_SECONDS, self._link.heartbeat_timeout) * 1e6),
            looks=looks,
        )

    def _fetch(self, order: _Order, how: Reading, wait: Wait) -> Batch:
        try:
            if self._team is None:
                return self._fetch_alone(order, how, wait)
            return self._fetch_share(order, self._team, how, wait)
        except (Gone, _Restarted):
            raise
        except BaseException:
            with contextlib.suppress(TransportError, ValueError):
                asked = list(map(padded, order.numbers))
                self._call(scripts.MISSING, asked, deadline=0.0, give_up=True)
            raise

    def _fetch_alone(self, order: _Order, how: Reading, wait: Wait) -> Batch:
        for _ in wait.rounds(self._data_signal(), functools.partial(self._describe, order, wait)):
            while (reply := self._ask(order, wait))[0] == b"ok":
                if (batch := self._read_batch(order, reply, how, wait)) is not None:
                    return batch
            if reply[0] != b"waiting":
                break
        raise self._failure(order, reply, wait)

    def _fetch_share(self, order: _Order, team: Team, how: Reading, wait: Wait) -> Batch:
        with team.turns.take(wait):
            step = team.step
            try:
                batch = self._fetch_alone(self._share_of(order, team, wait), how, Wait(None))
                stop_if_cancelled(batch.put_back)
            except Cancelled:
                team.step = step
                raise
            return batch

    def _share_of(self, order: _Order, team: Team, wait: Wait) -> _Order:
        """This rank's part of what the ranks have agreed on, which becomes the order's numbers."""
        ranks = self._ranks

        def agree(proposal: bytes | None) -> list[Any]:
            deadline = wait.deadline
            return self._call(
                scripts.AGREE, deadline=deadline, ticket=team.ticket, proposal=proposal
            )

        def look() -> list[Any]:
            reply = self._ask(order, wait, looks=True)
            if reply[0] == b"agents":
                raise self._failure(order, reply, wait)
            if reply[0] != b"ok":
                return reply
            found = _found(order, reply[2])
            found = found[: len(found) - len(found) % ranks.world_size] if order.evenly else found
            return [b"ok", reply[1], json.dumps([found, order.numbers[reply[4] :]]).encode()]

        describe = functools.partial(self._describe, order, wait)
        reply = agreed_outcome(team, agree, look, wait, self._data_signal(), describe)
        if reply[0] != b"ok":
            raise self._failure(order, reply, wait)
        order.numbers, beyond_cap = json.loads(reply[2])
        self._free(beyond_cap, reply[1], "dropped_discarded")
        share = order.numbers[ranks.rank :: ranks.world_size]
        return _Order(share, len(share), round=reply[1] if order.round else b"")

    def _failure(self, order: _Order, reply: list[Any], wait: Wait) -> Exception:
        describe = functools.partial(self._describe, order, wait, duration(wait.elapsed))
        status, run = reply[0], shown(self._link.name)
        if status == b"restarted":
            return _Restarted()
        if status == b"gone":
            order.gone = int(reply[1])
            return Gone(
                f"episode {int(reply[1])} of run {run} has been acknowledged or discarded. To use "
                f"its number again, call restart(at={int(reply[1])})"
            )
        if status == b"no_steps":
            return ValueError(f"max_steps needs episodes stored with steps; {int(reply[1])} is not")
        if status == b"agents":
            agents = [unescape(agent) for agent in reply[1]]
            return ConfigMismatch(f"{self._title} has several agents; pass agents={agents!r}")
        if status == b"failed_twice":
            notes = printable(reply[2].decode(errors="replace").rstrip())
            return WorkerFailed(
                f"episode {int(reply[1])} of run {run} has failed twice. Discard it, or fetch it "
                f"again for two more tries.\n{notes}"
            )
        if status == b"workers_failed":
            return WorkerFailed(describe(with_tracebacks=True))
        cause = "the trainer has finished" if status == b"finished" else "every worker has closed"
        return Finished(f"{cause}: {describe()}")

    def _read_batch(
        self, order: _Order, reply: list[Any], how: Reading, wait: Wait
    ) -> Batch | None:
        """None if an episode went missing on the way, so that the fetch must ask again."""
        _, round_, positions, records, cut = reply
        numbers = _found(order, positions)
        width = len(self._agents or "1")
        keys = numbers if width == 1 else [number for number in numbers for _ in range(width)]
        parts = self._load(keys, records, how, wait)
        items = [part for part in parts if isinstance(part, Item)]
        if len(items) < len(parts):
            self._report(keys, records, parts)
            return None
        if self._agents is not None:
            items = [self._joined(items[at : at + width]) for at in range(0, len(items), width)]
        self._free(order.numbers[cut:], round_, "dropped_discarded")
        ack = functools.partial(self._free, numbers, round_, "consumed")
        return Batch(items, ack, order.on_release, self._step_back if self._team else None)

    def _report(self, keys: list[int], records: list[bytes | None], parts: list[Any]) -> None:
        unreadable = None
        for number, record, fault in zip(keys, records, parts, strict=True):
            where = f"episode {number} of run {shown(self._link.name)}"
            if isinstance(fault, Lost | Damaged):
                outcome = "dropped_lost" if isinstance(fault, Lost) else "dropped_corrupt"
                self._call(scripts.REJECT, number=padded(number), record=record, outcome=outcome)
            if isinstance(fault, Lost):
                log.warning("%s is lost, and requested again: %s", where, fault)
            elif isinstance(fault, Damaged):
                unreadable = CodecError(f"{where} is dropped, and requested again: {fault}")
            elif isinstance(fault, CodecError):
                unreadable = CodecError(f"{where} stays stored, but cannot be read here: {fault}")
                unreadable.__cause__ = fault.__cause__
        if unreadable is not None:
            raise unreadable

    def _joined(self, parts: list[Item]) -> Item:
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
