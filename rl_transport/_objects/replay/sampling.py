"""Drawing items from a replay buffer, and reading them."""

import functools
import itertools
import random
import time
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_transport._base import fork, operations
from rl_transport._base.operations import on_failure
from rl_transport._base.text import log
from rl_transport._delivery.limits import Limits
from rl_transport._objects.replay import scripts
from rl_transport._objects.replay.replies import Sampled
from rl_transport._payload.reader import Reader, Reading, drop_reason
from rl_transport._run.client import ObjectClient, Seat
from rl_transport._run.waiting import Mutex, rounds, sleep_on
from rl_transport._server.replies import Reply
from rl_transport._values.items import Batch, Item

_Drawn = list[tuple[Item, float, int]]


class Sample(Batch):
    """`probabilities` has the chance that each draw had; `uses` counts this use too."""

    probabilities: NDArray[np.float64]
    uses: NDArray[np.int64]


class Sampler:
    """Draws one handle's samples, and keeps drawn items that a failed call has not delivered."""

    def __init__(
        self, client: ObjectClient, reader: Reader, limits: Limits, seed: int | None
    ) -> None:
        self._client = client
        self._reader = reader
        self._limits = limits
        self._seed: int | str | None = seed
        self._random, self._forks = random.Random(seed), fork.forks
        self._read_ids = itertools.count()
        self._taking = Mutex()
        self.undelivered: deque[tuple[Item, float, int]] = deque()
        """Items whose uses are counted, but that have not reached the caller."""
        fork.reset_in_children(self)

    def _after_fork(self) -> None:
        if self._seed is not None:
            # A child's draws are repeatable too, but are neither its parent's nor a sibling's.
            self._seed, self._forks = f"{self._seed}/{fork.forks - self._forks}", fork.forks
        self._random, self._taking, self.undelivered = random.Random(self._seed), Mutex(), deque()

    def sample(self, count: int, least: int | None, how: Reading) -> Sample:
        self._client.as_reader()
        reads: dict[int | None, _Drawn] = {None: []}

        def keep() -> None:
            for found in reads.values():
                self.undelivered += found
                found.clear()

        on_failure(keep, keep)
        if self.undelivered:
            self._take_undelivered(reads[None], count, least)
        while len(drawn := [each for found in reads.values() for each in found]) < count:
            self._draw(reads, count - len(drawn), [d[0].key for d in drawn], least, how)
        items, probabilities, uses = zip(*drawn, strict=True)
        # Their uses have been counted, so the next sample gets what is put back.
        sample = Sample(list(items), put_back=functools.partial(self.undelivered.extend, drawn))
        sample.probabilities, sample.uses = np.array(probabilities), np.array(uses, np.int64)
        return sample

    def _take_undelivered(self, taken: _Drawn, most: int, least: int | None) -> None:
        with self._taking.take():
            # One call into C, so that no interrupt finds an item in neither list.
            times = itertools.repeat(self.undelivered, min(most, len(self.undelivered)))
            taken.extend(map(deque.popleft, times))
        if least is not None:
            taken[:] = [d for d in taken if d[0].version is None or d[0].version >= least]

    def _draw(
        self,
        reads: dict[int | None, _Drawn],
        size: int,
        held: list[int],
        least: int | None,
        how: Reading,
    ) -> None:
        """Add one read to `reads`. It may have fewer items, if some could not be read."""
        read, seed = next(self._read_ids), self._random.getrandbits(31)
        signal = self._reader.data_signal
        rejects: list[Any] = []

        def unpin() -> None:
            with self._client.briefly():
                self._client.call(scripts.UNPIN, rejects, read=read, failed=read not in reads)

        def undo(reply: Reply | None) -> None:
            if reply is not None and reply.status in (b"ok", b"paged"):
                unpin()

        def ask(seat: Seat) -> Sampled:
            return self._client.call_from(
                seat,
                scripts.SAMPLE,
                held,
                undo=undo,
                size=size,
                min_version=least,
                seed=seed,
                read=read,
                opened=seat.fields["opened"],
            )

        describe = functools.partial(self._describe_wait, size)
        for _ in rounds(signal, describe, line=(size, least)):
            seen = signal.rings
            if (reply := self._client.with_seat(ask)).status != b"waiting":
                break
            if 0 < (cooling := reply.cooling / 1e6) < signal.poll_seconds:
                sleep_on(signal, seen, min(time.monotonic() + cooling, operations.deadline()))
                signal.ring()
        if reply.status not in (b"ok", b"paged"):
            needed = reply.needed if reply.status == b"full" else size
            facts = self._limits.facts_of_read(needed, lambda: reply.details)
            self._client.check(reply, so=f", and has no {size} items to offer", **facts)
        is_paged = reply.status == b"paged"
        listed, records = ([], []) if is_paged else (reply.listed, reply.details)
        for page in range(reply.pages if is_paged else 0):
            drawn = self._client.call(scripts.DRAWN, read=read, page=page)
            listed += drawn.listed.split()
            records += drawn.records
        found, rejects = self.items_of(listed, records, how) if listed else ([], [])
        reads[read] = found
        if rejects or is_paged or reply.has_pinned:
            self._client.upkeep.do_or_defer(unpin)

    def items_of(
        self, listed: list[bytes], records: list[Any], how: Reading
    ) -> tuple[_Drawn, list[Any]]:
        """Each item with its probability or priority and its uses, and the keys to reject."""
        words = b":".join(listed).split(b":")
        keys = list(map(int, words[::3]))
        found = []
        rejects: list[Any] = []
        loaded = self._reader.load(keys, records, how)
        for key, item, number, uses in zip(keys, loaded, words[1::3], words[2::3], strict=True):
            if isinstance(item, Item):
                found.append((item, float(number), int(uses)))
            elif reason := drop_reason(item):
                rejects += (key, reason)
                log.warning("%s cannot be read: %s", self._reader.name_of(key), item)
        return found, rejects

    def _describe_wait(self, size: int, elapsed: str) -> str:
        found = self._client.inspect()
        stats, rate = found.stats, found.settings["samples_per_insert"]
        return (
            f"{self._client.title} has had no sample of {size} for {elapsed}: it needs "
            f"{found.settings['min_items']} items"
            + (f", and new ones at {rate:g} samples per insert" if rate else "")
            + f". {self._limits.usage()}; {stats['cooling']} are cooling down, and "
            f"{stats['dropped_stale']} were stale. {stats['writers']} writers are connected"
        )
