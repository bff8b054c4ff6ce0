"""A learner's copy of a buffer, and the thread that keeps it current."""

import math
import threading
import time
import weakref
from typing import Any

import numpy as np

from rl_transport._delivery.team import Ranks
from rl_transport._errors import Closed, Overdue, Timeout, TransportError
from rl_transport._interrupts import start_thread
from rl_transport._operations import dismiss, on_interrupt, operation
from rl_transport._run.connection import Connection, Part
from rl_transport._run.waiting import GRACE_SECONDS, Signal, Wait
from rl_transport._server.script import Reply
from rl_transport._text import log
from rl_transport._trajectories.log import Log
from rl_transport._trajectories.priorities import UPDATE, Priorities, merged
from rl_transport._trajectories.starts import Query, Starts
from rl_transport._trajectories.store import Store

_POLL_SECONDS = 0.2
_WRITE_BACK_SECONDS = 1.0
_MOST_QUERIES = 4


class Replica(Part):
    """One for each process of a handle. Only its thread adds and evicts, since no interrupt
    reaches that. All that reads or changes the store holds `lock`."""

    def __init__(self, connection: Connection, ranks: Ranks) -> None:
        self.lock = threading.Lock()
        self.sampled = 0
        self.failure: Exception | None = None
        self._connection, self._ranks = connection, ranks
        self._unwritten: list[Any] = []
        self._top = -1.0
        self._reported = 0
        self._written_at = 0.0
        self._begun = self._ended = self._write_by = 0
        """Numbers of the thread's rounds."""
        self._work, self._progress = Signal(), Signal()
        self._thread: object | None = None
        self._is_stopped = False
        self._start_afresh()
        connection.attach(self)

    def _start_afresh(self) -> None:
        self.log, self._priorities = Log(self._connection), Priorities(self._connection)
        self.store: Store | None = None
        self.state: Reply | None = None
        """What the server said when this copy was last complete."""
        self._starts: dict[Query, Starts] = {}
        self._updates = b""

    def starts(self, query: Query) -> Starts:
        """Needs the lock and a store."""
        if query not in self._starts:
            assert self.store is not None
            settings = self.log.settings
            exponent = settings["exponent"] if settings["sampler"] == "prioritized" else None
            kept = dict(list(self._starts.items())[1 - _MOST_QUERIES :])
            self._starts = {**kept, query: Starts(self.store, query, exponent)}
        return self._starts[query]

    def set_priorities(self, keys: Any, priorities: Any) -> int:
        with self.lock:
            if (state := self.state) is None:
                return 0
            is_stored = (state.floor <= keys) & (keys < state.end)
            update = np.empty(np.count_nonzero(is_stored), UPDATE)
            update["key"], update["priority"] = keys[is_stored], priorities[is_stored]
            on_interrupt(self, self._forget_starts)
            self._top = max(self._top, update["priority"].max(initial=-1))
            self._unwritten.append(update)
            self._apply(update)
            dismiss(self)
        return len(update)

    def _forget_starts(self) -> None:
        self._starts = {}

    def _apply(self, update: Any) -> None:
        if self.store is not None:
            is_here, at = self._find(self.store, update["key"])
            self.store.priorities[at] = update["priority"][is_here]
            for starts in self._starts.values():
                starts.reweigh(at)

    def _find(self, store: Store, keys: Any) -> tuple[Any, Any]:
        """Most updates are for the latest sample, whose positions need no search."""
        for starts in self._starts.values():
            if len(at := starts.last_drawn) == len(keys) and (store.keys[at] == keys).all():
                return slice(None), at
        return store.find(keys)

    def refresh(self, wait: Wait, *, writes_back: bool = False) -> None:
        """Wait until the copy has all that the server had when this was called."""
        with self.lock:
            target = self._begun + 1
            self._write_by = target if writes_back else self._write_by
            if self._thread is None:
                token, replica = object(), weakref.ref(self)
                start_thread("follower", lambda: _follow(replica, token))
                self._thread = token
        self._work.ring()
        # A call whose timeout is short still gets to see what is there.
        limit = max(wait.deadline - time.monotonic(), GRACE_SECONDS)
        # With the caller's own `Wait`, its reports would name this brief wait, and not their cause.
        patience = Wait(None if limit == math.inf else limit, limits_operation=False)
        try:
            for _ in patience.rounds(self._progress, self._describe):
                self.check()
                if self._ended >= target:
                    break
        except Timeout as timeout:
            raise Overdue(str(timeout)) from None

    def check(self) -> None:
        if self._is_stopped:
            raise Closed("this TrajectoryBuffer is closed")
        if (failure := self.failure) is not None:
            self.failure = None
            raise failure

    def _describe(self, elapsed: str) -> str:
        rows = self.store.end - self.store.start if self.store else 0
        return (
            f"this learner has not caught up with {self._connection.title} after {elapsed}, and "
            f"has {rows} steps so far. The server is away, or there is much to read"
        )

    def write_back(self, wait: Wait) -> None:
        if self._thread is not None and (self._unwritten or self.sampled != self._reported):
            self.refresh(wait, writes_back=True)

    @operation
    def _round(self) -> None:
        with self.lock:
            self._begun = number = self._begun + 1
        try:
            if (
                number <= self._write_by
                or time.monotonic() > self._written_at + _WRITE_BACK_SECONDS
            ):
                self._write_priorities()
            while not self._is_stopped and self._read_page():
                pass
        except Closed:
            self._is_stopped = True
        except Exception as error:
            self.failure = (
                error.with_traceback(None) if isinstance(error, TransportError) else error
            )
        else:
            self.failure, self._ended = None, number
        self._progress.ring()

    def _write_priorities(self) -> None:
        with self.lock:
            count = len(self._unwritten)
        self._written_at = time.monotonic()
        if count:
            update = merged(self._unwritten[:count])
            with self.lock:
                self._unwritten[:count] = [update]  # so that an outage piles nothing up
            self._priorities.write(update)
            with self.lock:
                del self._unwritten[0]
                self._top = self._top if self._unwritten else -1.0

    def _read_page(self) -> bool:
        """Returns whether there is more."""
        wait, sampled = Wait(None), self.sampled
        page = self.log.next_page(wait, self._updates, sampled=sampled, reported=self._reported)
        self._reported = sampled
        if page.status == b"rebuild":
            with self.lock:
                self._start_afresh()
                self._unwritten = self._unwritten[:0]
            return True
        cursor = self.log.cursor
        try:
            events = list(self.log.events(page, wait, self._top))
        except BaseException:
            self.log.cursor = cursor
            raise
        with self.lock:
            self._take_in(events, page.floor)
        if page.has_more:
            return True
        if page.updates != self._updates:
            for update in self._priorities.news(page.pages):
                with self.lock:  # what this learner has set since then comes last
                    self._apply(merged([update, *self._unwritten]))
            self._updates = page.updates
        page.entries = None
        self.state = page
        return False

    def _take_in(self, events: list[Any], floor: int) -> None:
        if self.store is None and self.log.layout is not None:
            self.store = Store(self.log.layout, self._ranks.rank, self._ranks.world_size)
        if (store := self.store) is None:
            return
        self._evict(store, floor)
        if not events:
            return
        rows = sum(
            segment.rows
            for source, _, chunk in events
            for segment in (chunk.segments if chunk else ())
            if store.is_own(source, chunk, segment)
        )
        if store.make_room(rows, self.log.settings["max_steps"]):
            self._forget_starts()
        first = store.end
        for source, key, chunk in events:
            store.add(source, key, chunk) if chunk else store.truncate(source or None)
        for starts in self._starts.values():
            starts.add(store.positions(first, store.end))
        self._evict(store, floor)  # the oldest chunk may be stored only in part

    def _evict(self, store: Store, floor: int) -> None:
        if store.start < store.end and store.keys[store.start % store.capacity] < floor:
            evicted, heads = store.evict(floor)
            for starts in self._starts.values():
                starts.remove(evicted, heads)

    def wind_down(self, wait: Wait) -> None:
        try:
            self.write_back(wait)
        except TransportError as error:
            log.warning("%s lacks the latest priorities: %s", self._connection.title, error)

    def abandon(self) -> None:
        self._is_stopped = True
        self._work.ring()
        self._progress.ring()
        with self.lock:
            self.store, self._starts = None, {}


def _follow(reference: "weakref.ref[Replica]", token: object) -> None:
    """It holds the replica only during a round, so that a dropped handle is collected."""
    while (replica := reference()) is not None:
        with replica.lock:
            if replica._thread is not token or replica._is_stopped:
                return
        work = replica._work
        seen = work.rings
        replica._round()
        del replica
        work.wait(seen, _POLL_SECONDS)
