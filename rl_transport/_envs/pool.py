"""The trainer's end of remote environments."""

import itertools
import os
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rl_transport._arguments import integer, integers, text
from rl_transport._envs.crew import Crew
from rl_transport._envs.mail import CALL, FAILED, MAX_ENVS, RESET, STEP, Correspondent
from rl_transport._envs.spaces import register_spaces
from rl_transport._errors import WorkerFailed
from rl_transport._items import Item
from rl_transport._payload.reader import Reading, reading
from rl_transport._run.run import Run
from rl_transport._run.scripts import fields_of
from rl_transport._run.waiting import Wait
from rl_transport._text import listing, printable


@dataclass(slots=True, eq=False)
class Step:
    """What environment `id` returned. After a reset, the reward is 0 and `is_reset` is true."""

    id: int
    observation: Any
    reward: Any
    terminated: bool
    truncated: bool
    info: Any
    is_reset: bool = False


class _Request(NamedTuple):
    id: int
    server: str
    kind: int


class EnvPool(Correspondent):
    """Environments 0 to `size` - 1, wherever `serve_env` runs them. Closing ends those calls.

    With `make_env`, the pool runs them itself, in that many `processes` (by default one a core) or
    `threads`, and starts one that has died again at the next `reset`. One pool is open at a time:
    a newer one takes over.
    """

    _crew: Crew | None

    def __init__(
        self,
        run: Run,
        size: int,
        *,
        name: str = "envs",
        make_env: Callable[..., Any] | None = None,
        processes: int | None = None,
        threads: int | None = None,
        via: str = "auto",
    ) -> None:
        self._size = integer("size", size, 1, MAX_ENVS)
        given = [count for count in (processes, threads) if count is not None]
        if len(given) > (make_env is not None):
            raise ValueError("give processes or threads, not both, and only with make_env")
        hands = min(
            self._size, integer("processes or threads", (*given, os.cpu_count() or 1)[0], 1)
        )
        super().__init__(run, name, {}, {"role": "pool"}, reads=True, via=via)
        if make_env is not None:
            shares = [range(first, self._size, hands) for first in range(hands)]
            self._crew = Crew(run, make_env, shares, threads is not None, name=name, via=via)
            try:
                self._read_mail(Reading(), Wait(None))
                self._start_crew(range(self._size))
            except BaseException as error:
                self._close(error, Wait(None))
                raise

    def _after_fork(self) -> None:
        super()._after_fork()
        self._crew = None
        self._guard = threading.RLock()
        self._tickets = itertools.count(secrets.randbits(60))  # unlike those of an earlier pool
        self._roster_version = b"-"
        self._roster: dict[int, str] = {}
        self._servers: dict[int, str] = {}
        self._written_off: dict[int, str] = {}
        self._reset_on: dict[int, str] = {}
        self._under_way: dict[int, _Request] = {}
        self._stepping: dict[int, int] = {}
        self._steps: dict[int, Step] = {}
        self._results: dict[int, Any] = {}
        self._failures: dict[int, str] = {}

    @property
    def size(self) -> int:
        return self._size

    def reset(
        self,
        ids: Iterable[int] | None = None,
        *,
        seeds: int | Iterable[int | None] | Mapping[int, int | None] | None = None,
        options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Reset environments, by default all, once they are served. `receive` gives the results.

        Replies to earlier requests are discarded. `seeds` has one for each id, or is a number to
        which each environment adds its id.
        """
        numbers, wait = self._ids(ids), Wait(timeout)
        if isinstance(seeds, Mapping):
            each = [seeds.get(number) for number in numbers]
        elif isinstance(seeds, Iterable):
            each = list(seeds)
        else:
            each = [
                seeds if seeds is None else integer("seeds", seeds, 0, 2**63) + n for n in numbers
            ]
        if len(each) != len(numbers):
            raise ValueError(f"there are {len(each)} seeds for {len(numbers)} environments")
        more = {} if options is None else {"options": dict(options)}
        requests = [
            (
                number,
                RESET,
                {"seed": seed if seed is None else integer("seeds", seed, 0, 2**64), **more},
            )
            for number, seed in zip(numbers, each, strict=True)
        ]
        self._await_servers(numbers, wait)
        self._request(requests, wait)

    def send(
        self, actions: Mapping[int, Any], *, reset: Iterable[int] = (), timeout: float | None = None
    ) -> None:
        """Send each environment its action, and reset those in `reset`. Does not wait for them."""
        if not isinstance(actions, Mapping):
            raise TypeError(f"actions must map ids to actions, not be a {type(actions).__name__}")
        numbers = self._ids([*actions, *integers("reset", reset)])
        arguments = [(STEP, action) for action in actions.values()]
        arguments += [(RESET, {"seed": None})] * (len(numbers) - len(actions))
        with self._guard:
            self._raise_failures(numbers)
            for number in numbers:
                if number not in self._reset_on:
                    raise ValueError(f"environment {number} is new or has failed; reset() it first")
                if number in actions and (number in self._stepping or number in self._steps):
                    raise ValueError(f"receive() the last reply of environment {number} first")
            requests = [(n, *argument) for n, argument in zip(numbers, arguments, strict=True)]
            self._request(requests, Wait(timeout))

    def receive(
        self,
        *,
        at_least: int | None = 1,
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> list[Step]:
        """The replies so far, in order of completion, once there are `at_least` (None: all due).

        `WorkerFailed` is raised once for each failure; its `ids` must then be reset.
        """
        least = None if at_least is None else integer("at_least", at_least, 0, self._size)
        how, wait = reading(copy, device), Wait(timeout)

        def describe(elapsed: str) -> str:
            return (
                f"{self._title} has {len(self._steps)} replies after {elapsed}; environments "
                f"{listing(sorted(self._stepping)) or '(none)'} have yet to answer"
            )

        for _ in wait.rounds(self._mail_signal(), describe):
            with self._guard:
                self._read_mail(how, wait)
                self._raise_failures(list(self._failures))
                if len(self._steps) >= (
                    len(self._steps) + len(self._stepping) if least is None else least
                ):
                    steps, self._steps = list(self._steps.values()), {}
                    break
        return steps

    def call(
        self,
        name: str,
        *arguments: Any,
        ids: Iterable[int] | None = None,
        timeout: float | None = None,
        **keywords: Any,
    ) -> list[Any]:
        """Each environment's public attribute of that name or, for a method, its result."""
        numbers, wait = self._ids(ids), Wait(timeout)
        register_spaces()
        self._await_servers(numbers, wait)
        argument = text("name", name), arguments, keywords
        tickets = self._request([(number, CALL, argument) for number in numbers], wait)

        def describe(elapsed: str) -> str:
            silent = [self._under_way[t].id for t in tickets if t in self._under_way]
            return f"environments {listing(silent)} of {self._title} have not answered in {elapsed}"

        try:
            for _ in wait.rounds(self._mail_signal(), describe):
                with self._guard:
                    self._read_mail(Reading(), wait)
                    if not any(ticket in self._under_way for ticket in tickets):
                        break
            replies = {n: self._results[ticket] for n, ticket in zip(numbers, tickets, strict=True)}
            if failures := {n: result for n, (kind, result) in replies.items() if kind == FAILED}:
                raise self._failure(failures)
            return [result for _, result in replies.values()]
        finally:
            with self._guard:
                for ticket in tickets:
                    self._under_way.pop(ticket, None)
                    self._results.pop(ticket, None)

    def _ids(self, ids: Iterable[int] | None) -> list[int]:
        numbers = list(range(self._size)) if ids is None else integers("ids", ids)
        if numbers and max(numbers) >= self._size:
            raise ValueError(f"there is no environment {max(numbers)} in a pool of {self._size}")
        if len(set(numbers)) < len(numbers):
            raise ValueError("an environment is named twice")
        return numbers

    def _mail_signal(self) -> Any:
        return self._signal("data", "mail:pool", counter="reader_wait_us")

    def _start_crew(self, numbers: Iterable[int]) -> None:
        for number in self._crew.start(set(numbers)) if self._crew else ():
            self._write_off(number)

    def _await_servers(self, numbers: list[int], wait: Wait) -> None:
        def describe(elapsed: str) -> str:
            absent = listing([number for number in numbers if number not in self._servers])
            return f"nobody serves environments {absent} of {self._title} after {elapsed}"

        with self._guard:
            self._read_mail(Reading(), wait)
            for number in numbers:  # a reset makes up for a failure that is still unreported
                if number in self._reset_on or number in self._servers:
                    self._failures.pop(number, None)
            self._raise_failures(numbers)
            self._start_crew(number for number in numbers if number not in self._servers)
        for _ in wait.rounds(self._mail_signal(), describe):
            with self._guard:
                self._read_mail(Reading(), wait)
                self._raise_failures(numbers)
                if all(number in self._servers for number in numbers):
                    return

    def _request(self, requests: list[tuple[int, int, Any]], wait: Wait) -> list[int]:
        """One message for each server. Returns the requests' tickets."""
        with self._guard:
            messages, sent = defaultdict(list), {}
            for number, kind, argument in requests:
                if number not in self._servers:
                    raise self._failure({number: "its server has left"})
                ticket, server = next(self._tickets), self._servers[number]
                messages[server].append((number, ticket, kind, argument))
                sent[ticket] = _Request(number, server, kind)
            frames = {server: self._encode(message) for server, message in messages.items()}
            stepped = {ticket: request for ticket, request in sent.items() if request.kind != CALL}
            for request in stepped.values():  # until it is known that the request has gone out
                self._under_way.pop(self._stepping.pop(request.id, -1), None)
                self._steps.pop(request.id, None)
                self._reset_on.pop(request.id, None)
            self._post(frames, wait)
            self._under_way.update(sent)
            for ticket, request in stepped.items():
                self._stepping[request.id], self._reset_on[request.id] = ticket, request.server
            return list(sent)

    def _read_mail(self, how: Reading, wait: Wait) -> None:
        ended = self._crew.ended() if self._crew else {}
        if ended:  # what a server had to say before its end comes first
            self._mail_signal().ring()
        mail = self._collect(self._mail_signal(), how, wait, self._roster_version)
        if mail is None:
            return
        for message in mail.messages:
            for reply in message.value if isinstance(message, Item) else ():
                self._note_reply(*reply)
        if mail.roster_version != self._roster_version:
            self._roster_version = mail.roster_version
            self._note_roster(fields_of(mail.roster))
        for number, ending in ended.items():
            if (
                number in self._servers
                or self._written_off.get(number) == self._last_seat(number) + "?"
            ):
                self._server_left(number, ending)
        for message in mail.messages:
            if not isinstance(message, Item):
                raise message

    def _last_seat(self, number: int) -> str:
        return self._roster.get(number, "").partition(" ")[0]

    def _write_off(self, number: int) -> None:
        """A server is being started for the environment, so news of the one before is no news."""
        self._servers.pop(number, None)
        self._written_off[number] = self._last_seat(number) + "?"

    def _note_reply(self, number: int, ticket: int, kind: int, result: Any) -> None:
        request = self._under_way.pop(ticket, None)
        if request is None:
            return
        if request.kind == CALL:
            self._results[ticket] = kind, result
            return
        del self._stepping[number]
        if kind == FAILED:
            self._failures[number] = result
        else:
            self._steps[number] = Step(number, *result, is_reset=kind == RESET)  # type: ignore[misc]

    def _note_roster(self, roster: dict[str, str]) -> None:
        opened = int(self._seated().fields["opened"])
        for env, entry in roster.items():
            number, (seat, _, ending) = int(env), entry.partition(" ")
            if number >= self._size or self._roster.get(number) == entry:
                continue
            known = self._servers.get(number)
            if known is not None and known != seat:
                self._server_left(number, "another server has taken its place")
            self._roster[number] = entry
            if self._written_off.get(number, "").rstrip("?") == seat:
                continue
            ended_at, _, note = ending.partition(" ")
            if not ending:
                self._servers[number] = seat
            elif known == seat or (int(ended_at) >= opened and note.startswith(("failed", "dead"))):
                self._server_left(number, f"its server has ended as {note}")

    def _server_left(self, number: int, note: str) -> None:
        server = self._servers.pop(number, None)
        self._written_off[number] = self._last_seat(number)
        for ticket, request in list(self._under_way.items()):
            if request.id == number and request.server == server:
                self._note_reply(number, ticket, FAILED, note)
        if server is None or number in self._reset_on:
            self._failures[number] = note

    def _raise_failures(self, numbers: list[int]) -> None:
        if self._failures and (failed := [n for n in numbers if n in self._failures]):
            for number in failed:
                self._reset_on.pop(number, None)
            raise self._failure({number: self._failures.pop(number) for number in failed})

    def _failure(self, failures: dict[int, str]) -> WorkerFailed:
        by_note = defaultdict(list)
        for number, note in sorted(failures.items()):
            by_note[note].append(number)
        error = WorkerFailed(
            "\n".join(
                f"environment {listing(numbers)} of {self._title} failed: {printable(note)}"
                for note, numbers in itertools.islice(by_note.items(), 8)
            )
        )
        error.ids = sorted(failures)
        return error

    def _take_back(self, result: Any) -> None:
        if isinstance(result, list) and all(isinstance(step, Step) for step in result):
            with self._guard:
                self._steps = {step.id: step for step in result} | self._steps

    def _abandon(self) -> None:
        if self._crew is not None:
            self._crew.stop()
        super()._abandon()
