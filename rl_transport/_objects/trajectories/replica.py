"""A learner's copy of a buffer, and the thread that keeps it current."""

import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rl_transport._base import operations
from rl_transport._base.errors import Closed, Overdue, Timeout, TransportError
from rl_transport._base.interrupts import start_thread
from rl_transport._base.operations import dismiss, on_failure, operation, waits_until
from rl_transport._base.text import log
from rl_transport._delivery.team import Ranks
from rl_transport._objects.trajectories import scripts
from rl_transport._objects.trajectories.chunks import Event
from rl_transport._objects.trajectories.log import Log, place_of
from rl_transport._objects.trajectories.priorities import UPDATE, Priorities, merged
from rl_transport._objects.trajectories.replies import LogPage, StoredPriorities
from rl_transport._objects.trajectories.starts import Query, Starts
from rl_transport._objects.trajectories.store import Store
from rl_transport._run.client import ObjectClient, Part
from rl_transport._run.waiting import GRACE_SECONDS, Signal, rounds

_POLL_SECONDS = 0.2
_WRITE_BACK_SECONDS = 1.0
_HEAD_START_SECONDS = 1.0
"""How long a new copy may take to become complete before samples are drawn from a part of it."""
_MOST_QUERIES = 4


class _Goal(NamedTuple):
    """What the server had in one round. Under steady writes, no copy has all that it has now."""

    round: int
    last_entry: tuple[int, int]
    keys: range
    updates: dict[int, int]


class Replica(Part):
    """Follows the server's log into a store, and writes changed priorities back.

    Each process of a handle has its own. Only its thread adds and evicts, since no interrupt
    reaches that. All that reads or changes the store holds `lock`.
    """

    def __init__(self, client: ObjectClient, ranks: Ranks) -> None:
        self.lock = threading.Lock()
        self.sampled = 0
        self.failure: Exception | None = None
        self._client, self._ranks = client, ranks
        self._unwritten: list[Any] = []
        self._top = -1.0
        self._reported = 0
        self._written_at = 0.0
        self._begun = self._ended = self._write_by = 0
        """Numbers of the thread's rounds. Each reads one page of the log."""
        self._rollbacks = client.membership.rollbacks.count
        self._untold: Exception | None = None
        """The news of a rollback, which comes only once and must outlast the next good round."""
        self._work, self._progress = Signal(), Signal()
        self._thread: object | None = None
        self._is_stopped = self._is_closing = False
        self._start_afresh()
        client.attach(self)

    def _start_afresh(self) -> None:
        self.log, self._priorities = Log(self._client), Priorities(self._client)
        self.store: Store | None = None
        self.state: LogPage | None = None
        """What the server said with the latest page."""
        self._starts: dict[Query, Starts] = {}
        self._reached = 0
        """The key after the last step that it has read."""
        self._early: list[Any] = []
        """Updates for later keys than that."""
        self._goal: _Goal | None = None
        self._synced = 0
        """It has all that the server had in this round."""
        self._head_start_ends = math.inf

    def has_enough(self) -> bool:
        """Whether samples may be drawn. Needs the lock and a state."""
        assert self.state is not None
        steps, least = self.state.steps, self.log.settings["min_steps"]
        if self._synced:
            return bool(steps >= least)
        unread = self.state.end - self._reached
        return steps - unread >= least and time.monotonic() >= self._head_start_ends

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
        stored: LogPage | StoredPriorities | None = self.state
        if stored is None or keys.max(initial=-1) >= stored.end:  # from another learner's sample
            stored = self._client.call(scripts.PRIORITIES)
        with self.lock:
            self._start_thread()
            is_stored = (stored.floor <= keys) & (keys < stored.end)
            update = np.empty(np.count_nonzero(is_stored), UPDATE)
            update["key"], update["priority"] = keys[is_stored], priorities[is_stored]
            on_failure(self, self._forget_starts)
            self._top = max(self._top, update["priority"].max(initial=-1))
            self._unwritten.append(update)
            self._apply(update)
            dismiss(self)
        return len(update)

    def _forget_starts(self) -> None:
        self._starts = {}

    def _apply(self, update: Any) -> None:
        if update["key"].max(initial=-1) >= self._reached:
            self._early.append(update[update["key"] >= self._reached])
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

    def _start_thread(self) -> None:
        """Needs the lock."""
        if self._thread is None:
            token, replica = object(), weakref.ref(self)
            start_thread("follower", lambda: _follow(replica, token))
            self._thread = token

    def refresh(
        self, *, writes_back: bool = False, unless: Callable[[], bool] = lambda: False
    ) -> None:
        """Wait until the copy has all that the server had when this was called."""
        target = self._ask_for_round(writes_back)
        self._await(lambda: min(self._synced, self._ended) >= target or unless())

    def write_back(self) -> None:
        if self._thread is not None and (self._unwritten or self.sampled != self._reported):
            target = self._ask_for_round(True)
            self._await(lambda: self._ended >= target)

    def _ask_for_round(self, writes_back: bool) -> int:
        with self.lock:
            target = self._begun + 1
            self._write_by = target if writes_back else self._write_by
            self._start_thread()
        self._work.ring()
        return target

    def _await(self, is_done: Callable[[], bool]) -> None:
        # A call whose timeout is short still gets to see what is there.
        try:
            with waits_until(max(operations.deadline(), time.monotonic() + GRACE_SECONDS)):
                for _ in rounds(self._progress, self._describe):
                    self.check()
                    if is_done():
                        break
        except Timeout as timeout:
            raise Overdue(str(timeout)) from None

    def check(self) -> None:
        if self._is_stopped:
            raise Closed("this TrajectoryBuffer is closed")
        if self._untold is not None and not self._is_closing:
            self.report_losses()
        if (failure := self.failure) is not None:
            self.failure = None
            raise failure

    def report_losses(self) -> None:
        untold, self._untold = self._untold, None
        if untold is not None:
            raise untold

    def _describe(self, elapsed: str) -> str:
        rows = self.store.end - self.store.start if self.store else 0
        return (
            f"this learner has not caught up with {self._client.title} after {elapsed}, and "
            f"has {rows} steps so far. The server is away, or there is much to read"
        )

    @operation
    def _round(self) -> bool:
        """Write priorities back and read one page. Returns whether there is more to read.

        It makes a few round trips at most, so that no kind of work holds up another.
        """
        with self.lock:
            self._begun = number = self._begun + 1
        is_behind, membership = False, self._client.membership
        try:
            is_due = time.monotonic() > self._written_at + _WRITE_BACK_SECONDS
            if is_due or self._write_by > self._ended:
                self._write_priorities()
            self._priorities.compact_some()
            is_behind = self._read_page(number)
        except Closed:
            self._is_stopped = True
        except Exception as error:
            failure = error.with_traceback(None) if isinstance(error, TransportError) else error
            if self._rollbacks == membership.rollbacks.count:
                self.failure = failure
            else:
                self._untold = self._untold or failure
        else:
            self.failure, self._ended, self._rollbacks = None, number, membership.rollbacks.count
        self._progress.ring()
        return is_behind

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

    def _read_page(self, number: int) -> bool:
        started, sampled, priorities = time.monotonic(), self.sampled, self._priorities
        page = self.log.next_page(priorities.version, sampled=sampled, reported=self._reported)
        self._reported = sampled
        layout, store = self.log.layout, self.store
        known = store.layout if store else None
        is_narrower = known and layout and layout is not known and not layout.holds(known.fields)
        if page.status == b"rebuild" or is_narrower:
            with self.lock:
                self._start_afresh()
                self._unwritten = self._unwritten[:0]
            return True
        self._head_start_ends = min(self._head_start_ends, started + _HEAD_START_SECONDS)
        priorities.note(page.updates, page.pages)
        keys = range(page.floor, page.end)
        goal = self._goal = self._goal or _Goal(
            number, place_of(page.last), keys, dict(priorities.latest)
        )
        cursor = self.log.cursor
        try:
            new_from = self.state.end if self.state else page.end
            events = list(self.log.events(page, self._top, new_from))
            reached = place_of(self.log.cursor)[0] if page.has_more else page.end
            self._read_priorities(range(page.floor, reached))
        except BaseException:
            self.log.cursor = cursor
            raise
        has_steps = not page.has_more or place_of(self.log.cursor) >= goal.last_entry
        if not (page.has_more or priorities.unread(keys)):
            goal = goal._replace(round=number, updates={})
        with self.lock:
            self._take_in(events, page.floor)
            page.entries, self.state, self._reached = [], page, reached
            if self._early:
                early, self._early = merged(self._early), []
                self._apply(early)
            if has_steps and not priorities.unread(goal.keys, goal.updates):
                self._synced, self._goal = goal.round, None
        return self._synced < number

    def _read_priorities(self, keys: range) -> None:
        """Steps wait for their own priorities. News of older ones gets one round trip."""
        new_keys = range(max(keys.start, self._reached), keys.stop)
        while pages := self._priorities.unread(keys):
            update = self._priorities.read(self._priorities.unread(new_keys) + pages)
            with self.lock:  # what this learner has set since then comes last
                self._apply(merged([update, *self._unwritten]))
            if not self._priorities.unread(new_keys):
                return

    def _take_in(self, events: list[Event], floor: int) -> None:
        if (layout := self.log.layout) is None:
            return
        store = self.store = self.store or Store(layout, self._ranks.rank, self._ranks.world_size)
        if store.layout is not layout:
            store.widen(layout)
        self._evict(store, floor)
        if not events:
            return
        first, capacity = store.end, store.capacity
        store.add(events, self.log.settings["max_steps"])
        if store.capacity != capacity:  # the rows have moved
            self._forget_starts()
        for starts in self._starts.values():
            starts.add(store.positions(first, store.end))
        self._evict(store, floor)  # the oldest chunk may be stored only in part

    def _evict(self, store: Store, floor: int) -> None:
        if store.start < store.end and store.keys[store.start % store.capacity] < floor:
            evicted, heads = store.evict(floor)
            for starts in self._starts.values():
                starts.remove(evicted, heads)

    def wind_down(self, has_failed: bool) -> None:
        self._is_closing = True
        try:
            self.write_back()
        except TransportError as error:
            log.warning("%s lacks the latest priorities: %s", self._client.title, error)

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
        due = time.monotonic() + _POLL_SECONDS
        is_behind = replica._round()
        del replica
        if not is_behind:
            work.wait(seen, max(0, due - time.monotonic()))
