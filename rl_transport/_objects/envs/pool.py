"""The trainer's end of remote environments."""

import functools
import itertools
import math
import multiprocessing
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rl_transport._base.arguments import choice, integer, integers, text
from rl_transport._base.errors import CodecError, TransportError
from rl_transport._base.fork import reset_in_children
from rl_transport._base.operations import dismiss, limit_time, on_failure, operation
from rl_transport._base.text import listing, log
from rl_transport._objects.envs.local_servers import LocalServers
from rl_transport._objects.envs.mail import MAX_ENVS, POOL, ROSTER, message_for, open_mail
from rl_transport._objects.envs.mail_signal import MailSignal
from rl_transport._objects.envs.messages import (
    CALL,
    RESET,
    STEP,
    UNSEEDED,
    Request,
    pack_requests,
    unpack_replies,
)
from rl_transport._objects.envs.replies import Collected
from rl_transport._objects.envs.roster import Roster
from rl_transport._objects.envs.spaces import register_spaces
from rl_transport._objects.envs.tracker import Failure, RequestTracker, Step, worker_failed
from rl_transport._payload.reader import Reading, reading
from rl_transport._run.handle import Handle
from rl_transport._run.run import Run
from rl_transport._run.scripts import fields_of, scan
from rl_transport._run.waiting import Mutex, rounds
from rl_transport._values.codec import Frame
from rl_transport._values.items import Item

_CHECK_SERVERS_SECONDS = 0.1
_MAX_SEED = 2**256  # Gymnasium gives an unseeded environment a seed of 128 bits
Seeds = int | Iterable[int | None] | Mapping[int, int | None] | None


class EnvPool(Handle):
    """Environments 0 to `size` - 1, wherever `serve_env` runs them. Closing ends those calls.

    With `make_env`, the pool runs them itself, in that many `processes` (by default one a core) or
    `threads`, and starts one that has died again at the next `reset`. `start_method` is that of
    `multiprocessing`. One pool is open at a time: a newer one takes over.
    """

    _is_for_vector = False
    """Whether servers answer as a vector environment needs it. See server.py."""

    @operation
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
        compress: bool = False,
        start_method: str | None = None,
    ) -> None:
        self._size = integer("size", size, 1, MAX_ENVS)
        given = [count for count in (processes, threads) if count is not None]
        if len(given) > (make_env is not None):
            raise ValueError("give processes or threads, not both, and only with make_env")
        if start_method is not None:
            choice("start_method", start_method, multiprocessing.get_all_start_methods())
            if make_env is None or threads is not None:
                raise ValueError("start_method is only for a pool that starts processes")
        local = None
        if make_env is not None:
            count = integer("processes or threads", given[0] if given else os.cpu_count() or 1, 1)
            shares = [range(first, self._size, count) for first in range(min(count, self._size))]
            local = LocalServers(
                run,
                make_env,
                shares,
                threads is not None,
                start_method,
                name=name,
                via=via,
                compress=compress,
            )
        register_spaces()
        self._client, self._inbox, self._writer = open_mail(
            run, name, {"role": POOL}, via, compress
        )
        self._title = self._client.title
        self._set_up_for_this_process(local)
        reset_in_children(self)
        if local is not None:
            self._client.attach(local)
            self._client.upkeep.defer_until_collected(self, local.stop)
            try:
                self._start_servers(range(self._size))
            except BaseException as error:
                self._client.close(error)
                raise

    def _after_fork(self) -> None:
        self._set_up_for_this_process(None)

    def _set_up_for_this_process(self, local: LocalServers | None) -> None:
        """Set up all that a forked child must not inherit."""
        self._local = local
        self._guard = Mutex()
        self._roster = Roster(self._size, own_servers=local is not None)
        self._tracker = RequestTracker()
        self._opened_signal: MailSignal | None = None
        self._next_server_check = 0.0
        self._silent_servers: frozenset[bytes] = frozenset()
        self._ticket_stem = secrets.token_hex(6).encode()  # unlike that of an earlier pool
        self._ticket_counts = itertools.count(1)

    @property
    def size(self) -> int:
        return self._size

    @operation
    def reset(
        self,
        ids: Iterable[int] | None = None,
        *,
        seeds: Seeds = None,
        options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Reset environments, by default all, once they are served. `receive` gives the results.

        Replies to earlier requests are discarded. `seeds` has one for each id, or is a number to
        which each environment adds its id.
        """
        limit_time(timeout)
        numbers = self._ids(ids)
        more = {} if options is None else {"options": dict(options)}
        requests = [
            Request(number, RESET, {"seed": seed, **more})
            for number, seed in zip(numbers, _each_seed(seeds, numbers), strict=True)
        ]
        self._request_once_served(requests)

    @operation
    def send(
        self, actions: Mapping[int, Any], *, reset: Iterable[int] = (), timeout: float | None = None
    ) -> None:
        """Send each environment its action, and reset those in `reset`. Does not wait for them."""
        if not isinstance(actions, Mapping):
            raise TypeError(f"actions must map ids to actions, not be a {type(actions).__name__}")
        limit_time(timeout)
        numbers = self._ids([*actions, *reset])
        requests = [
            Request(n, STEP, action) for n, action in zip(numbers, actions.values(), strict=False)
        ]
        requests += [Request(number, RESET, UNSEEDED) for number in numbers[len(actions) :]]
        self._client.seat()
        self._client.upkeep.finish_urgent()
        with self._guard.take():
            tracker = self._tracker
            self._raise_failures(numbers)
            for request in requests:
                if (number := request.id) not in tracker.running:
                    raise ValueError(f"environment {number} is new or has failed; reset() it first")
                if request.kind == STEP and (number in tracker.due or number in tracker.steps):
                    raise ValueError(f"receive() the last reply of environment {number} first")
            self._request(requests)

    @operation
    def receive(
        self,
        *,
        at_least: int | None = 1,
        at_most: int | None = None,
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> list[Step]:
        """The replies so far, in order of completion, once there are `at_least` (None: all due).

        Those beyond `at_most` stay for the next call. `WorkerFailed` is raised once for each
        failure; its `ids` must then be reset.
        """
        least = None if at_least is None else integer("at_least", at_least, 0, self._size)
        most = None if at_most is None else integer("at_most", at_most, least or 1)
        enough = least if least is not None else most or math.inf
        limit_time(timeout)
        how, tracker = reading(copy, device), self._tracker

        def describe(elapsed: str) -> str:
            due = listing(sorted(tracker.due))
            awaited = f"environments {due} have yet to answer{self._note_on_silent_servers()}"
            return f"{self._title} has {len(tracker.steps)} replies after {elapsed}; " + (
                awaited if due else "no more have been asked for"
            )

        for _ in rounds(self._signal, describe):
            with self._guard.take():
                self._read_mail(how)
                self._raise_failures(tracker.failures)
                if len(tracker.steps) >= enough or (least is None and not tracker.due):
                    arrived = list(tracker.steps.values())
                    steps = arrived[:most]
                    take_back = functools.partial(self._take_back, steps)
                    on_failure(self, take_back, unless=TransportError)
                    tracker.steps = {step.id: step for step in arrived[len(steps) :]}
                    break
        return steps

    @operation
    def call(
        self,
        name: str,
        /,
        *arguments: Any,
        ids: Iterable[int] | None = None,
        timeout: float | None = None,
        **keywords: Any,
    ) -> list[Any]:
        """Each environment's public attribute of that name or, for a method, its result."""
        limit_time(timeout)
        argument = (text("name", name), arguments, keywords)
        requests = [Request(number, CALL, argument) for number in self._ids(ids)]
        calls = self._tracker.calls
        register_spaces()

        def silent() -> list[int]:
            return [request.id for request in requests if calls[request] is None]

        def describe(elapsed: str) -> str:
            which = listing(silent())
            late = f"environments {which} of {self._title} have not answered in {elapsed}"
            return late + self._note_on_silent_servers()

        try:
            calls.update(dict.fromkeys(requests))
            self._request_once_served(requests)
            for _ in rounds(self._signal, describe):
                with self._guard.take():
                    self._read_mail(Reading())
                if not silent():
                    break
        finally:
            outcomes: dict[int, Any] = {each.id: calls.pop(each, None) for each in requests}
        if failures := {n: each for n, each in outcomes.items() if isinstance(each, Failure)}:
            raise worker_failed(self._title, failures)
        return [result for (result,) in outcomes.values()]

    def _note_on_silent_servers(self) -> str:
        """Words to add to a timeout's message."""
        with self._guard.take():
            silent = self._roster.served_by(self._silent_servers)
        if not silent:
            return ""
        return f". The server of {listing(silent)} sends no heartbeat: it is busy, paused or hung"

    def _ids(self, ids: Iterable[int] | None) -> list[int]:
        numbers = list(range(self._size)) if ids is None else integers("ids", ids)
        if numbers and max(numbers) >= self._size:
            raise ValueError(f"there is no environment {max(numbers)} in a pool of {self._size}")
        if len(set(numbers)) < len(numbers):
            raise ValueError("an environment is named twice")
        return numbers

    @property
    def _signal(self) -> MailSignal:
        if self._opened_signal is None:  # most forked children never need one
            with self._guard.take():
                self._opened_signal = self._opened_signal or self._inbox.open_signal(POOL)
        return self._opened_signal

    def _start_servers(self, ids: Iterable[int]) -> None:
        if self._local is not None:
            for share in self._local.shares_of(ids):
                self._roster.expect(share, self._local.start(share))

    def _request_once_served(self, requests: list[Request]) -> None:
        numbers, roster = [request.id for request in requests], self._roster

        def describe(elapsed: str) -> str:
            absent = listing(roster.unserved(numbers))
            return f"nobody serves environments {absent} of {self._title} after {elapsed}"

        with self._guard.take():
            self._signal.is_stale = True  # read the roster now, as a new server may have come
            self._read_mail(Reading())
            if self._silent_servers:
                self._replace_silent_servers(requests)
            self._start_servers(roster.vacant(numbers))
        for _ in rounds(self._signal, describe):
            with self._guard.take():
                self._read_mail(Reading())
                self._raise_failures(roster.vacant(numbers))
                if not roster.unserved(numbers):
                    resets = [request.id for request in requests if request.kind == RESET]
                    if unreported := self._tracker.take_failures(resets):
                        log.warning(
                            "%s\nIt is being reset.", worker_failed(self._title, unreported)
                        )
                    self._request(requests)
                    return

    def _request(self, requests: list[Request]) -> None:
        """One message for each server, all in one round trip. The caller holds the guard."""
        by_server = defaultdict(list)
        for request in requests:
            by_server[self._roster.seats[request.id]].append(request)
        messages = {
            server: message_for(server, self._next_ticket(), self._frame(asked))
            for server, asked in by_server.items()
        }

        def withdraw(is_known: bool) -> None:
            for each in messages.values():
                if not (is_known and each.confirmed):
                    self._tracker.withdraw(each.ticket, is_unsent=is_known)

        # By the time that this undo step runs, the server has said which messages it has taken.
        on_failure(withdraw, functools.partial(withdraw, True), self._client.upkeep)
        try:
            for server, each in messages.items():
                self._tracker.posted(each.ticket, server, by_server[server])
            self._writer.write_now(list(messages.values()))
        except TransportError:
            withdraw(False)
            raise
        dismiss(withdraw)

    def _next_ticket(self) -> bytes:
        return b"%s.%d" % (self._ticket_stem, next(self._ticket_counts))

    def _replace_silent_servers(self, requests: list[Request]) -> None:
        """A process of the pool's own that hangs is ended, if all that it serves is being reset."""
        resets = {request.id for request in requests if request.kind == RESET}
        for share in self._local.shares_of(resets) if self._local else ():
            seat = self._roster.seats.get(share[0], "")
            if seat.encode() in self._silent_servers and resets.issuperset(share):
                self._roster.dismiss(share, "its process had stopped answering")
                self._act_on_departures()

    def _frame(self, requests: list[Request]) -> Frame:
        try:
            return self._writer.encode(pack_requests(requests, self._is_for_vector))
        except CodecError:
            for request in requests:  # for an error that names the environment
                self._writer.encode(request.argument, f"environment {request.id}")
            raise

    def _read_mail(self, how: Reading) -> None:
        self._client.seat()
        signal, roster, ended = self._signal, self._roster, {}
        if self._local and (signal.is_stale or time.monotonic() >= self._next_server_check):
            self._next_server_check = time.monotonic() + _CHECK_SERVERS_SECONDS
            if ended := self._local.ended():  # first, so that their last replies are read below
                signal.is_stale = True
        news = self._file_replies(how)
        if news is not None and (ended or news.roster_version != roster.version):
            self._follow_servers(news.roster_version, ended, how)
        if roster.departures:
            self._act_on_departures()

    def _file_replies(self, how: Reading) -> Collected | None:
        tracker = self._tracker
        messages, news, serial = self._inbox.collect(self._signal, how)
        for ticket, message in messages:
            if not isinstance(message, Item):
                tracker.unreadable(ticket, f"its reply cannot be read: {message}")
            elif isinstance(message.value, str):
                tracker.unreadable(ticket, message.value)
            else:
                tracker.answered(ticket, *unpack_replies(message.value))
        self._inbox.serial = serial
        if news is not None:
            self._silent_servers = frozenset(news.silent)
        if messages:
            self._signal.wake()  # it may be what another thread waits for
        return news

    def _follow_servers(self, version: bytes, ended: Mapping[range, str], how: Reading) -> None:
        entries: dict[str, str] = {}
        for page in scan(self._client.call, ROSTER):
            entries.update(fields_of(page.entries))
        if self._local is not None:  # the roster may tell of a death since the last check
            ended = self._local.ended()
        news = None
        while news is None:  # what a server has sent before it ended must not count as lost
            self._signal.is_stale = True
            news = self._file_replies(how)
        if news.roster_version != version:
            self._signal.is_stale = True
        if self._local is not None and self._local.is_stopped:  # another thread is closing the pool
            return
        self._roster.update(version, entries, int(self._client.seat().fields["opened"]))
        for share, note in ended.items():
            assert self._local is not None
            self._roster.dismiss(share, note)
            self._local.discard(share)
        self._signal.wake()

    def _act_on_departures(self) -> None:
        def ask_again(request: Request) -> None:
            self._request([request])  # one by one, as a message names an id only once

        self._tracker.departed(self._roster.departures, self._roster.seats, ask_again)
        self._roster.departures = {}

    def _raise_failures(self, ids: Iterable[int]) -> None:
        if self._tracker.failures and (failures := self._tracker.take_failures(ids)):
            raise worker_failed(self._title, failures)

    def _take_back(self, steps: list[Step]) -> None:
        with self._guard.take():
            tracker = self._tracker
            current = {step.id: step for step in steps if step.id not in tracker.due}
            tracker.steps = current | tracker.steps


def _each_seed(seeds: Seeds, ids: list[int]) -> list[int | None]:
    if seeds is None:
        return [None] * len(ids)
    if isinstance(seeds, Mapping):
        each = [seeds.get(number) for number in ids]
    elif isinstance(seeds, Iterable):
        each = list(seeds)
    else:
        each = [integer("seeds", seeds, 0, _MAX_SEED) + number for number in ids]
    if len(each) != len(ids):
        raise ValueError(f"there are {len(each)} seeds for {len(ids)} environments")
    return [None if seed is None else integer("seeds", seed, 0, _MAX_SEED) for seed in each]
