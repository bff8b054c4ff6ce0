"""Appends wait in one queue for each handle. A thread turns them into chunks, and sends those."""

import contextlib
import itertools
import threading
import time
from collections import deque
from typing import Any

from rl_transport._errors import Closed, Timeout
from rl_transport._interrupts import start_thread
from rl_transport._payload.entry import Entry
from rl_transport._payload.losses import Losses
from rl_transport._payload.writer import Writer
from rl_transport._run.connection import Connection, Part
from rl_transport._run.waiting import Cancellation, Cancelled, Signal, Wait, caller, cancellation
from rl_transport._trajectories import scripts
from rl_transport._trajectories.chunks import Ending
from rl_transport._trajectories.layout import Layout
from rl_transport._trajectories.sealing import Addition, Track, chunks_of, entry_of

_CHUNK_STEPS, _CHUNK_BYTES = 1024, 2 * 2**20
_MOST_STEPS, _MOST_BYTES = 2**15, 32 * 2**20
_LINGER_SECONDS = 0.5
"""How long steps wait for others to share their chunk."""
_IDLE_SECONDS = 2.0
_WINDOW_FOR_A_WRITER = 8


class Window:
    """How many steps may be unconfirmed under pacing, as the server last said. 0 is no limit."""

    steps = 0


class Appender(Part):
    """One for each process of a handle."""

    def __init__(self, connection: Connection, writer: Writer, window: Window) -> None:
        self.layout: Layout | None = None
        self.losses: Losses = writer.losses
        self.tracks = 0
        self._connection, self._writer, self._window = connection, writer, window
        self._source = 0
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._queue: deque[Addition] = deque()
        self._authors: set[Any] = set()
        self._added = self._taken = self._finished = 0
        """Counts of steps. An interrupt may leave the first too high, which only costs room."""
        self._chunk_steps = self._most_steps = 1
        self._asked = self._rounds = 0
        """The last round of sending that somebody waits for, and the last that has ended."""
        self._begun = 0
        self._work, self._progress = Signal(), Signal()
        self._stop = Cancellation()
        self._sender: object | None = None
        connection.attach(self)

    def new_track(self, worker: int | None) -> Track:
        self.tracks += 1
        return Track(next(self._numbers), worker)

    def retire(self, track: Track) -> None:
        """Its writer is closed or dropped. Safe to repeat."""
        if not track.is_retired and self.layout is not None and not self._stop.requested:
            self.push(Addition(track, 0, (), ending=Ending.TRUNCATED))
        self.tracks -= not track.is_retired
        track.is_retired = True

    def declare(self, wanted: Layout, timeout: float | None) -> Layout:
        """The buffer's layout, which is `wanted` if this is its first step."""
        deadline = Wait(timeout).deadline
        reply = self._connection.call(scripts.DECLARE, deadline=deadline, layout=wanted.encoded)
        layout = Layout(reply.details)
        with self._lock:
            if self.layout is None:
                size = max(1, layout.step_bytes)
                self._chunk_steps = max(1, min(_CHUNK_STEPS, _CHUNK_BYTES // size))
                self._most_steps = max(2, min(_MOST_STEPS, _MOST_BYTES // size))
                self._source, self._window.steps = reply.source, reply.window
                self.layout = layout
        return layout

    def _limit(self) -> int:
        if window := self._window.steps:
            return min(self._most_steps, max(window, _WINDOW_FOR_A_WRITER * self.tracks))
        return self._most_steps

    def add(self, addition: Addition, timeout: float | None) -> None:
        if self.losses.untold or self._stop.requested:
            self.check()
        limit = self._limit()
        if addition.steps and self._added - self._finished >= limit:
            self.hurry()
            for _ in Wait(timeout).rounds(self._progress, self._describe):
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

    def flush(self, wait: Wait) -> None:
        self._await_sender(wait)
        self.losses.report(of_all=True)
        self.check()

    def _await_sender(self, wait: Wait) -> None:
        with self._lock:
            target = self._begun + bool(self._queue)
        if self._rounds < target:
            for _ in wait.rounds(self._progress, self._describe):
                if self._rounds >= target or self._stop.requested:
                    break
                if self._begun < target:
                    self.hurry()

    def _describe(self, elapsed: str) -> str:
        cause = "samples lag behind samples_per_insert, or " if self._window.steps else ""
        return (
            f"{self._added - self._finished} steps for {self._connection.title} are still "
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
                    self._begun, self._taken = self._begun + 1, self._added
                    return additions
                if self._stop.requested or (waited >= _IDLE_SECONDS and not self._queue):
                    self._sender = None
                    self._authors.clear()
                    return []
                self._asked = self._asked if self._queue else self._begun
            self._work.wait(seen, _LINGER_SECONDS - waited % _LINGER_SECONDS)

    def _send(self, additions: list[Addition]) -> None:
        assert self.layout is not None
        most = min(self._chunk_steps, self._window.steps or _CHUNK_STEPS)
        entries: list[Entry] = []
        try:
            for chunk, numbers in chunks_of(
                additions, len(self.layout.fields), self._finished, most
            ):
                entries.append(entry_of(self.layout, self._source, chunk, numbers))
            self._writer.write_now(entries, Wait(None))
        except (Exception, Cancelled) as error:
            sent = {n for entry in entries if entry.confirmed for run in entry.key for n in run}
            self._note_loss(error, [n for n in range(self._finished, self._taken) if n not in sent])
        self._finished, self._rounds = self._taken, self._begun

    def _note_loss(self, cause: BaseException, numbers: list[int]) -> None:
        if numbers:
            self.losses.note_keys(cause, numbers, set(self._authors))

    def await_writes(self, wait: Wait) -> None:
        with contextlib.suppress(Timeout):  # `wind_down` says what is still unconfirmed
            self._await_sender(wait)

    def wind_down(self, wait: Wait) -> None:
        """What is not confirmed in time, or before an interrupt, counts as lost."""
        try:
            self._await_sender(wait)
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
        self._note_loss(cause or Closed("the handle was closed"), unsure)
        self._work.ring()
        self._progress.ring()
