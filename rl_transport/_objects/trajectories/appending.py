"""Appends wait in one list for each handle. Its sender seals them into chunks, and sends those."""

import math
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

from rl_transport._base.errors import Closed, Finished, Gone, Unavailable
from rl_transport._base.text import amount, log
from rl_transport._objects.trajectories import scripts
from rl_transport._objects.trajectories.additions import Addition, ChunkEntry, Track
from rl_transport._objects.trajectories.chunks import Ending
from rl_transport._objects.trajectories.layout import Layout
from rl_transport._objects.trajectories.replies import Appended, Declared
from rl_transport._objects.trajectories.sealing import entries_of
from rl_transport._payload.sender import Sender
from rl_transport._payload.writer import Writer
from rl_transport._run.client import ObjectClient
from rl_transport._run.waiting import Cancelled, caller, rounds

_CHUNK_STEPS, _CHUNK_BYTES = 1024, 2 * 2**20
_MOST_STEPS, _MOST_BYTES = 2**15, 32 * 2**20
_LEAST_SEALED_TOGETHER = 256  # smaller chunks would be mostly bookkeeping
_WINDOW_FOR_A_WRITER = 8
_CHUNKS_IN_A_BUDGET, _COMMITS_IN_A_BUDGET = 8, 4


class Allowance:
    """What the server last said that a handle may send. 0 is no limit."""

    def __init__(self, title: str) -> None:
        self.window = 0
        """How many steps may be unconfirmed under pacing."""
        self.budget = 0
        """How many bytes the buffer may hold."""
        self.max_steps = 0
        self._title = title

    def adopt(self, reply: Declared | Appended) -> None:
        self.window, self.budget, self.max_steps = reply.window, reply.budget, reply.max_steps

    def steps_in_budget(self, step_bytes: int) -> float:
        return self.budget / (step_bytes + 64) if self.budget else math.inf

    def steps_sealed_together(self, step_bytes: int) -> float:
        """How many of a vector writer's steps may be sealed in one go.

        Sealing puts one environment's steps after another's, and eviction follows that order. So it
        would take whole environments and not the oldest steps, if these were much of the buffer.
        """
        holds = min(self.max_steps or math.inf, self.steps_in_budget(step_bytes))
        return max(_LEAST_SEALED_TOGETHER, holds / _CHUNKS_IN_A_BUDGET)

    def note(self, reply: Appended, taken: list[ChunkEntry]) -> None:
        if not taken:
            return
        self.adopt(reply)
        if reply.is_first_shortage:
            log.warning(
                "%s evicts its oldest steps at %s, to leave its server room. To keep more, give "
                "the server more memory, or set max_bytes",
                self._title,
                amount(self.budget),
            )


class Appender(Sender[Addition]):
    """Sends what all the writers of a handle have added, and keeps the layout that they pack with.

    Each process has its own. Sizes are in steps, so the running totals also number the steps.
    """

    _handle_name = "this TrajectoryBuffer"
    _linger_seconds = 0.5

    def __init__(self, client: ObjectClient, writer: Writer, allowance: Allowance) -> None:
        super().__init__(writer.losses)
        self.layout: Layout | None = None
        self.tracks = 0
        """How many environments its open writers have."""
        self._client, self._writer, self._allowance = client, writer, allowance
        self._source = self._rollbacks = 0
        self._next_number = 0
        self._chunk_steps = self._most_steps = 1
        client.attach(self)

    def numbered(self, track: Track) -> Track:
        """Take on a new track."""
        with self._lock:
            track.number = self._next_number
            self._next_number += track.size
            self.tracks += track.size
        return track

    def retire(self, track: Track) -> None:
        """Its writer is closed or dropped. Safe to repeat."""
        with self._lock:
            if not track.is_retired and self.layout is not None and not self._stop.requested:
                ending = Addition(track, self.layout, 0, (), ending=Ending.TRUNCATED)
                self._enqueue(ending, 0, self._send)
        self.tracks -= 0 if track.is_retired else track.size
        track.is_retired = True

    def declare(self, wanted: Layout) -> Layout:
        """The buffer's layout, which is `wanted` if this is its first step."""
        rollbacks = self._client.membership.rollbacks.count
        reply = self._client.call(scripts.DECLARE, layout=wanted.encoded)
        with self._lock:
            if self.layout is None:
                self._source, self._rollbacks = reply.source, rollbacks
                self._allowance.adopt(reply)
        return self._adopt(Layout(reply.details))

    def widen(self, known: Layout, wider: Layout) -> Layout:
        """The buffer's layout, which is `wider` unless another writer has changed it first."""
        reply = self._client.call(scripts.WIDEN, known=known.encoded, wider=wider.encoded)
        return self._adopt(Layout(reply.details))

    def widen_for(self, known: Layout, other: Layout, whose: str) -> Layout:
        """The buffer's layout, once it also holds the steps of another."""
        while (wider := known.widened_for(other, whose)) is not known:
            known = self.widen(known, wider)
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
        self.widen_for(stored, own, "this handle")
        self._source, self._rollbacks = reply.source, rollbacks

    def _limit(self, track: Track) -> int:
        if (window := self._allowance.window) and not track.is_restored:
            return min(self._most_steps, max(window, _WINDOW_FOR_A_WRITER * self.tracks))
        return self._most_steps

    def add(self, addition: Addition) -> None:
        """Steps wait while too many are unconfirmed. An ending never does."""
        addition.author, limit = weakref.ref(caller()), self._limit(addition.track)
        if addition.steps and self._added_size - self._finished_size >= limit:
            self.hurry()
            for _ in rounds(self._progress, self._describe):
                self.check()
                if self._added_size - self._finished_size < self._limit(addition.track):
                    break
        with self._lock:
            if self._losses.untold or self._stop.requested:
                self.check()
            addition.track.last_addition = self._added + 1
            self._enqueue(addition, addition.steps, self._send)
        waiting = self._added_size - self._taken_size
        if 2 * waiting >= limit or waiting >= self._chunk_steps * self.tracks:
            self.hurry()

    def flush(self) -> None:
        self.await_sender()
        self._writer.flush()
        self.check()

    def confirm(self, track: Track) -> None:
        """Like `flush`, but it does not wait for others once this track's additions are sent."""
        if self._finished < track.last_addition:
            self.await_sender()
        self._writer.flush()

    def _describe(self, elapsed: str) -> str:
        cause = "samples lag behind samples_per_insert, or " if self._allowance.window else ""
        return (
            f"{self._added_size - self._finished_size} steps for {self._client.title} are still "
            f"unconfirmed after {elapsed}: {cause}the server is away or slow"
        )

    def _choose_batch(self) -> tuple[list[Addition], int]:
        batch = self._waiting.copy()
        return batch, sum([addition.steps for addition in batch])

    def _steps_in_a_chunk(self, track: Track) -> int:
        assert self.layout is not None
        most, size = self._chunk_steps, self.layout.step_bytes
        if track.size > 1:  # the work for each chunk would outweigh that for a thousand rows
            most = min(_MOST_STEPS, _CHUNK_BYTES // max(1, size))
        if (window := self._allowance.window) and not track.is_restored:
            most = min(most, max(window, track.size))
        # Whole chunks are evicted, so each must be a small part of the buffer.
        return max(1, int(min(most, self._allowance.steps_in_budget(size) / _CHUNKS_IN_A_BUDGET)))

    def _send(self, additions: list[Addition]) -> None:
        """It notes a failure and does not raise it, so that later additions are still sent."""
        assert self.layout is not None
        budget = self._allowance.budget
        entries: list[ChunkEntry] = []
        try:
            try:
                if self._rollbacks != self._client.membership.rollbacks.count:
                    self._declare_again(self.layout)
            finally:  # tracks must move on, also past steps that are lost
                number = self._finished_size
                most = self._allowance.steps_sealed_together(self.layout.step_bytes)
                entries += entries_of(additions, self._source, number, self._steps_in_a_chunk, most)
            for group in _groups(entries, budget // _COMMITS_IN_A_BUDGET if budget else math.inf):
                self._writer.write_now(group)
        except (Exception, Cancelled) as error:
            sent = {n for entry in entries if entry.confirmed for run in entry.numbers for n in run}
            lost = [n for n in range(self._finished_size, self._taken_size) if n not in sent]
            # An ending that comes too late is no loss. Any other error must be heard even if no
            # step is lost with it: that of a rollback is raised only once.
            if lost and isinstance(error, Finished):
                self._refuse_all(error, lost, additions)
            elif lost or not isinstance(error, Finished | Gone | Closed | Cancelled):
                self._losses.note(error, lost, _authors(additions))

    def _refuse_all(self, end: Finished, lost: list[int], additions: list[Addition]) -> None:
        """What waits is too late as well, and its writers should hear of the end only once."""
        with self._lock:
            if self._stop.requested:  # all that was unfinished has been noted
                return
            rest, self._waiting = self._waiting, []
            lost += range(self._taken_size, self._added_size)
            self._sending, self._taken_size = self._sending + rest, self._added_size
            self._losses.note(end, lost, _authors(additions + rest))
        # This moves their tracks on, in case the buffer is opened again.
        deque(entries_of(rest, self._source, 0, self._steps_in_a_chunk), maxlen=0)

    def _note_lost(self, cause: BaseException, writes: list[Addition]) -> None:
        if lost := list(range(self._finished_size, self._added_size)):
            self._losses.note(cause, lost, _authors(writes))


def _authors(additions: list[Addition]) -> set[Any]:
    return {addition.author() for addition in additions if addition.author} - {None}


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
