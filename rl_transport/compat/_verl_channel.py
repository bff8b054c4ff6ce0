"""One process's end of verl's queue. It joins the host's many calls into few round trips."""

import asyncio
import collections
import contextlib
import functools
import threading
import time
from concurrent.futures import Future
from typing import Any, NamedTuple

import rl_transport as rt
from rl_transport._base.interrupts import unless_interrupt
from rl_transport.compat._popping import SLICE_SECONDS, InUse

NAME = "verl"
_MOST_AT_ONCE = 256
_COUNTS_LAST_SECONDS = 0.01


class Counts(NamedTuple):
    """The queue's statistics as verl counts them, in which what is read ahead still waits."""

    waiting: int
    produced: int
    consumed: int
    dropped: int


class Channel:
    """The queue's handles in this process, with the samples that are unsent or read ahead."""

    def __init__(self, run: rt.Run) -> None:
        self._run = run
        self._in_use = InUse()
        self._given_in_step = 0
        # Each sample, how many were behind it, and its batch if it is that batch's last.
        self._fetched: collections.deque[tuple[Any, int, rt.Batch | None]] = collections.deque()
        self._dropped_before_wait: int | None = None
        self._counts = Counts(0, 0, 0, 0)
        self._counts_expire = 0.0
        self._puts_since_counted = 0
        self._unsent: collections.deque[tuple[bytes, Future[bool]]] = collections.deque()
        self._sending = threading.Lock()
        self.knows_versions = False
        self.samples = rt.Queue(
            run, NAME, when_full="drop_oldest", max_attempts=None, groups=["default"]
        )

    @functools.cached_property
    def validations(self) -> rt.Queue:
        return rt.Queue(self._run, f"{NAME}/validations")

    @functools.cached_property
    def versions(self) -> rt.Weights:
        return rt.Weights(self._run, f"{NAME}/version", via="redis")

    def put(self, sample: Any, version: int | None) -> bool:
        self.knows_versions |= version is not None
        self._send()
        if sample is None:
            self.samples.finish()
            return True
        return not self._count_puts(1, self.samples.put(sample, version=version))

    async def put_with_others(self, sample: bytes) -> bool:
        """The puts that a loop's tasks make in the same turn share a round trip."""
        outcome: Future[bool] = Future()
        self._unsent.append((sample, outcome))
        try:
            await asyncio.sleep(0)
        finally:
            self._send()
        return outcome.result()

    def _send(self) -> None:
        with self._sending:
            while count := min(len(self._unsent), _MOST_AT_ONCE):
                samples, outcomes = zip(
                    *(self._unsent.popleft() for _ in range(count)), strict=True
                )
                try:
                    dropped = self._count_puts(count, self.samples.put_many(samples))
                except BaseException as error:  # each caller raises it; some may have been stored
                    for outcome in outcomes:
                        outcome.set_exception(error)
                else:
                    for position, outcome in enumerate(outcomes):
                        outcome.set_result(position < count - dropped)

    def _count_puts(self, count: int, dropped: int) -> int:
        self._puts_since_counted += count
        if dropped:
            self._counts_expire = 0.0
        return dropped

    def counts(self) -> Counts:
        stats, ahead = self.samples.stats(), len(self._fetched)
        self._counts = Counts(
            stats["depth"] + ahead,
            stats["produced"],
            stats["consumed"] + stats["in_flight"] - ahead,
            stats["dropped_overflow"],
        )
        self._counts_expire, self._puts_since_counted = time.monotonic() + _COUNTS_LAST_SECONDS, 0
        return self._counts

    def recent_counts(self, max_queue_size: int) -> Counts:
        """While this process is putting, what it has just read, plus its own puts.

        Never an estimate that says full, on which the host would pause for seconds.
        """
        known, puts = self._counts, self._puts_since_counted
        if (
            puts
            and time.monotonic() < self._counts_expire
            and known.waiting + puts < max_queue_size
        ):
            return known._replace(waiting=known.waiting + puts, produced=known.produced + puts)
        return self.counts()

    def begin_get(self, samples_per_step: int) -> int:
        """Returns how many the step still needs. To ask past a step is to have finished it."""
        self._dropped_before_wait, self._counts_expire = None, 0.0
        if self._given_in_step >= samples_per_step:
            self.end_step()
        return min(samples_per_step - self._given_in_step, _MOST_AT_ONCE)

    def end_step(self) -> None:
        self._given_in_step = 0
        self._in_use.acknowledge()

    def take(self, most: int) -> rt.Batch:
        """What is there now. Raises `Finished` at the end."""
        return self.samples.get(most, at_least=0)

    def wait_and_take(self, most: int, max_queue_size: int) -> rt.Batch:
        """Wait a moment for several, as a step cannot start with fewer. May return none."""
        enough = min(most, (max_queue_size + 1) // 2)
        with contextlib.suppress(rt.Timeout, rt.Full):
            return self.samples.get(most, at_least=enough, timeout=SLICE_SECONDS)
        if not (batch := self.take(most)):
            dropped = self.samples.stats()["dropped_overflow"]
            if self._dropped_before_wait not in (None, dropped):
                self._in_use.acknowledge()  # these fill the byte budget, so nothing new gets in
            self._dropped_before_wait = dropped
        return batch

    def keep(self, batch: rt.Batch) -> None:
        for behind, item in zip(reversed(range(len(batch))), batch, strict=True):
            left = behind + (batch.remaining or 0)
            self._fetched.append((item.value, left, None if behind else batch))

    def pop(self) -> tuple[Any, int] | None:
        try:
            sample, left, batch = self._fetched.popleft()
        except unless_interrupt(IndexError):
            return None
        self._given_in_step += 1
        if batch is not None:
            self._in_use.add(batch)
        return sample, left

    def last_answer(self) -> tuple[Any, int]:
        """After the end: what another caller has fetched meanwhile, or else the end marker."""
        if (found := self.pop()) is not None:
            return found
        self.end_step()
        return None, 0

    def clear(self) -> None:
        self.end_step()
        self._fetched.clear()
        self._counts_expire = 0.0
        self.samples.clear()
