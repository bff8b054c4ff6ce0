"""Appends wait in one queue for each handle. A thread turns them into chunks, and sends those."""

import contextlib
import itertools
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

from rl_transport._base.errors import Closed, Finished, Gone, Timeout, Unavailable
from rl_transport._base.interrupts import start_thread
from rl_transport._base.operations import limit_time
from rl_transport._base.text import amount, log
from rl_transport._objects.trajectories import scripts
from rl_transport._objects.trajectories.chunks import Ending
from rl_transport._objects.trajectories.layout import Layout
from rl_transport._objects.trajectories.replies import Appended
from rl_transport._objects.trajectories.sealing import Addition, ChunkEntry, Track, entries_of
from rl_transport._payload.losses import Losses
from rl_transport._payload.writer import Writer
from rl_transport._run.client import ObjectClient, Part
from rl_transport._run.waiting import Cancellation, Cancelled, Signal, caller, cancellation, rounds

_CHUNK_STEPS, _CHUNK_BYTES = 1024, 2 * 2**20
_MOST_STEPS, _MOST_BYTES = 2**15, 32 * 2**20
_LINGER_SECONDS = 0.5
"""How long steps wait for others to share their chunk."""
_IDLE_SECONDS = 2.0
_WINDOW_FOR_A_WRITER = 8
_CHUNKS_IN_A_BUDGET, _COMMITS_IN_A_BUDGET = 8, 4


class Allowance:
    """What the server last said that a handle may send. 0 is no limit."""

    def __init__(self, title: str) -> None:
        self.window = 0
        """How many steps may be unconfirmed under pacing."""
        self.budget = 0
        """How many bytes the buffer may hold."""
        self._title = title

    def note(self, reply: Appended, taken: list[ChunkEntry]) -> None:
        if not taken:
            return
        self.window, self.budget = reply.window, reply.budget
        if reply.is_first_shortage:
            log.warning(
                "%s evicts its oldest steps at %s, to leave its server room. To keep more, give "
                "the server more memory, or set max_bytes",
                self._title,
                amount(self.budget),
            )


class Appender(Part):
    """One for each process of a handle."""

    def __init__(self, client: ObjectClient, writer: Writer, allowance: Allowance) -> None:
        self.layout: Layout | None = None
        self.losses: Losses = writer.losses
        self.tracks = 0
        self._client, self._writer, self._allowance = client, writer, allowance
        self._source = self._rollbacks = 0
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._queue: deque[Addition] = deque()
        self._authors: weakref.WeakSet[Any] = weakref.WeakSet()
        """Who has added what is queued. A thread or task that has ended needs no telling."""
        self._sending_authors: weakref.WeakSet[Any] = weakref.WeakSet()
        self._added = self._taken = self._finished = 0
        """Counts of steps. An interrupt may leave the first too high, which only costs room."""
        self._chunk_steps = self._most_steps = 1
        self._asked = self._rounds = 0
        """The last round of sending that somebody waits for, and the last that has ended."""
        self._begun = 0
        self._work, self._progress = Signal(), Signal()
        self._stop = Cancellation()
        self._sender: object | None = None
        client.attach(self)

    def new_track(self, worker: int | None) -> Track:
        self.tracks += 1
        return Track(next(self._numbers), worker)

    def retire(self, track: Track) -> None:
        """Its writer is closed or dropped. Safe to repeat."""
        if not track.is_retired and self.layout is not None and not self._stop.requested:
            self.push(Addition(track, self.layout, 0, (), ending=Ending.TRUNCATED))
        self.tracks -= not track.is_retired
        track.is_retired = True

    def declare(self, wanted: Layout, timeout: float | None) -> Layout:
        """The buffer's layout, which is `wanted` if this is its first step."""
        limit_time(timeout)
        rollbacks = self._client.membership.rollbacks.count
        reply = self._client.call(scripts.DECLARE, layout=wanted.encoded)
        with self._lock:
            if self.layout is None:
                self._source, self._rollbacks = reply.source, rollbacks
                self._allowance.window, self._allowance.budget = reply.window, reply.budget
        return self._adopt(Layout(reply.details))

    def widen(self, known: Layout, wider: Layout, timeout: float | None) -> Layout:
        """The buffer's layout, which is `wider` unless another writer has changed it first."""
        named: dict[str, Any] = {"known": known.encoded, "wider": wider.encoded}
        limit_time(timeout)
        reply = self._client.call(scripts.WIDEN, **named)
        return self._adopt(Layout(reply.details))

    def widen_for(self, known: Layout, other: Layout, whose: str, timeout: float | None) -> Layout:
        """The buffer's layout, once it also holds the steps of another."""
        while (wider := known.widened_for(other, whose)) is not known:
            known = self.widen(known, wider, timeout)
        return known

    def _adopt(self, layout: Layout) -> Layout:
        """Replies may come in any order, and the handle's own layout never gets narrower."""
        with self._lock:
            if self.layout is None or layout.holds(self.layout.fields):
                size = max(1, layout.step_bytes)
                self._chunk_steps = max(1, min(_CHUNK_STEPS, _CHUNK_BYTES // size))
                self._most_steps = max(2, min(_MOST_STEPS, _MOST_BYTES // size))
                self.layout = layout
        return layout

    def _declare_again(self, own: Layout) -> None:
        """A server that has lost writes may lack this handle's number, or its layout."""
        rollbacks = self._client.membership.rollbacks.count
        reply = self._client.call(scripts.DECLARE, layout=own.encoded)
        if (stored := Layout(reply.details)).originals != own.originals:
            raise Unavailable(
                f"the server has lost the layout of {self._client.title}, which has begun "
                "anew with other steps; open it again"
            )
        self.widen_for(stored, own, "this handle", None)
        self._source, self._rollbacks = reply.source, rollbacks

    def _limit(self) -> int:
        if window := self._allowance.window:
            return min(self._most_steps, max(window, _WINDOW_FOR_A_WRITER * self.tracks))
        return self._most_steps

    def add(self, addition: Addition, timeout: float | None) -> None:
        if self.losses.untold or self._stop.requested:
            self.check()
        limit = self._limit()
        if addition.steps and self._added - self._finished >= limit:
            self.hurry()
            limit_time(timeout)
            for _ in rounds(self._progress, self._describe):
                self.check()
                if self._added - self._finished < self._limit():
                    break
        self.push(addition, caller())
        waiting = self._added - self._taken
        if 2 * waiting >= limit or waiting >= self._chunk_steps * self.tracks:
            self.hurry()

    def push(self, addition: Addition, author: Any = None) -> None:
        with self._lock:
            # The sender is started first, so an interrupt leaves no addition without one.
            if self._sender is None:
                sender = object()
                start_thread("sender", lambda: self._run(sender))
                self._sender = sender
            if author is not None:
                self._authors.add(author)
                addition.track.round = self._begun + 1
            self._added += addition.steps
            self._queue.append(addition)

    def hurry(self) -> None:
        """Have what is waiting sent now."""
        if self._asked <= self._begun:
            self._asked = self._begun + 1
        self._work.ring()

    def check(self) -> None:
        if self.losses.untold:
            self.losses.report(of_all=False)
        if self._stop.requested:
            raise Closed("this TrajectoryBuffer is closed")

    def flush(self) -> None:
        self._await_sender()
        self._writer.flush()
        self.check()

    def confirm(self, track: Track) -> None:
        """Like `flush`, but it does not wait for others once this track's additions are sent."""
        if self._rounds < track.round:
            self._await_sender()
        self._writer.flush()

    def _await_sender(self) -> None:
        with self._lock:
            target = self._begun + bool(self._queue)
        if self._rounds < target:
            for _ in rounds(self._progress, self._describe):
                if self._rounds >= target or self._stop.requested:
                    break
                if self._begun < target:
                    self.hurry()

    def _describe(self, elapsed: str) -> str:
        cause = "samples lag behind samples_per_insert, or " if self._allowance.window else ""
        return (
            f"{self._added - self._finished} steps for {self._client.title} are still "
            f"unconfirmed after {elapsed}: {cause}the server is away or slow"
        )

    def _run(self, sender: object) -> None:
        with self._lock:
            if self._sender is not sender:  # the call that started this thread was interrupted
                return
        cancellation.set(self._stop)
        while additions := self._next_round():
            self._send(additions)
            del additions
            self._progress.ring()

    def _next_round(self) -> list[Addition]:
        """Empty when the thread should end. An idle thread would keep its handle alive."""
        started = time.monotonic()
        while True:
            seen, waited = self._work.rings, time.monotonic() - started
            with self._lock:
                if self._queue and (self._asked > self._begun or waited >= _LINGER_SECONDS):
                    additions, self._queue = list(self._queue), deque()
                    self._sending_authors, self._authors = self._authors, weakref.WeakSet()
                    self._begun, self._taken = self._begun + 1, self._added
                    return additions
                if self._stop.requested or (waited >= _IDLE_SECONDS and not self._queue):
                    self._sender = None
                    return []
                self._asked = self._asked if self._queue else self._begun
            self._work.wait(seen, _LINGER_SECONDS - waited % _LINGER_SECONDS)

    def _send(self, additions: list[Addition]) -> None:
        assert self.layout is not None
        most = min(self._chunk_steps, self._allowance.window or _CHUNK_STEPS)
        budget = self._allowance.budget
        if budget:  # whole chunks are evicted, so each must be a small part of the buffer
            most = max(1, min(most, budget // _CHUNKS_IN_A_BUDGET // (self.layout.step_bytes + 64)))
        entries: list[ChunkEntry] = []
        try:
            if self._rollbacks != self._client.membership.rollbacks.count:
                self._declare_again(self.layout)
            entries += entries_of(additions, self._source, self._finished, most)
            for group in _groups(entries, budget // _COMMITS_IN_A_BUDGET if budget else math.inf):
                self._writer.write_now(group)
        except (Exception, Cancelled) as error:
            sent = {n for entry in entries if entry.confirmed for run in entry.numbers for n in run}
            lost = [n for n in range(self._finished, self._taken) if n not in sent]
            # An ending that comes too late is no loss. Any other error must be heard even if no
            # step is lost with it: that of a rollback is raised only once.
            if lost or not isinstance(error, Finished | Gone | Closed | Cancelled):
                self.losses.note_keys(error, lost, set(self._sending_authors))
        self._finished, self._rounds = self._taken, self._begun

    def await_writes(self) -> None:
        with contextlib.suppress(Timeout):  # `wind_down` says what is still unconfirmed
            self._await_sender()

    def wind_down(self, has_failed: bool) -> None:
        """What is not confirmed in time, or before an interrupt, counts as lost."""
        try:
            self._await_sender()
        except BaseException as error:
            self._halt(error)
            if not isinstance(error, Timeout):
                raise
        self._halt(None)
        self.losses.report(of_all=True)

    def abandon(self) -> None:
        self._halt(None)

    def _halt(self, cause: BaseException | None) -> None:
        with self._lock:
            if self._stop.requested:
                return
            self._stop.request()
            self._queue.clear()
            unsure = [*range(self._finished, self._added)]
            self._finished = self._taken = self._added
            authors = {*self._authors, *self._sending_authors}
        if unsure:
            self.losses.note_keys(cause or Closed("the handle was closed"), unsure, authors)
        self._work.ring()
        self._progress.ring()


def _groups(entries: list[ChunkEntry], most_bytes: float) -> Iterator[list[ChunkEntry]]:
    """The server stores a whole commit before it evicts, so one must not be too large for it."""
    group, size = [], 0
    for entry in entries:
        group.append(entry)
        if (size := size + entry.frame.size) >= most_bytes:
            yield group
            group, size = [], 0
    if group:
        yield group
