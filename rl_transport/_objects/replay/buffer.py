"""The handle on one replay buffer."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_transport._base.arguments import (
    MAX_BATCH,
    STORED,
    flag,
    integer,
    integers,
    real,
    several,
    version_label,
)
from rl_transport._base.fork import PerProcess
from rl_transport._base.operations import limit_time, operation
from rl_transport._delivery.buffers import MAX_PRIORITY, priorities_of
from rl_transport._delivery.consumer import until_finished
from rl_transport._delivery.limits import Limits
from rl_transport._objects.replay import scripts
from rl_transport._objects.replay.replies import Added
from rl_transport._objects.replay.sampling import Sample, Sampler
from rl_transport._payload.carriers import checked_via
from rl_transport._payload.destination import Destination
from rl_transport._payload.entry import Entry
from rl_transport._payload.reader import Reader, reading
from rl_transport._payload.record import NO_LABELS, Labels
from rl_transport._payload.writer import Writer, warn_once
from rl_transport._run.client import ObjectClient
from rl_transport._run.handle import Handle
from rl_transport._run.run import Run
from rl_transport._run.scripts import pages
from rl_transport._values.codec import Frame, decode
from rl_transport._values.items import Batch

__all__ = ["MAX_PRIORITY", "ReplayBuffer", "entry_of", "replay_destination"]


class Page(Batch):
    """A batch from `scan`, with each item's priority and how often it has been sampled."""

    priorities: NDArray[np.float64]
    uses: NDArray[np.int64]


@dataclass(slots=True, eq=False)
class ReplayEntry(Entry):
    """An item on its way into a replay buffer."""

    priority: float | None = None
    key: int = 0
    """The one that the server has given it."""

    def arguments(self) -> tuple[bytes, ...]:
        priority, version = self.priority, self.labels.version
        return (
            b"" if priority is None else b"%r" % priority,
            b"-" if version is None else b"%d" % version,
        )


def entry_of(frame: Frame, priority: float | None, version: Any, position: int) -> ReplayEntry:
    label = version_label(version)
    entry = ReplayEntry(frame, NO_LABELS if label is None else Labels(None, label), priority)
    entry.number = position
    return entry


def replay_destination(
    client: ObjectClient, limits: Limits, *, restores: bool = False, keeps_all: bool = False
) -> Destination:
    warned: set[str] = set()

    def note_keys(reply: Added, taken: list[ReplayEntry]) -> None:
        if taken and reply.is_short_of_bytes:
            advice = (
                "it evicts before it has max_items, since it has reached the default max_bytes of "
                "2 GiB. Give a larger max_bytes or None, or compress=True. A TrajectoryBuffer "
                "stores frames in far less"
            )
            warn_once(client.title, warned, "max_bytes", advice)
        for offset, entry in enumerate(taken):
            entry.key = reply.first_key + offset

    def describe(entry: Entry, elapsed: str) -> str:
        title = client.title
        return f"{title} has held up an add for {elapsed}: samples lag behind samples_per_insert"

    return limits.destination(scripts.ADD, note_keys)._replace(
        arguments=lambda seat, first: {
            "token": client.token,
            "restores": restores,
            "keeps_all": keeps_all,
        },
        describe_wait=describe,
    )


class ReplayBuffer(Handle):
    """Items that are sampled any number of times. Adding past a limit evicts.

    `sampler` is "uniform" or "prioritized" (by priority ** `exponent`), which draw with
    replacement, or "newest", "least_used" or "highest". `evict` is "oldest" or "lowest".

    Each use multiplies an item's priority by `decay` and withholds it for `cooldown` seconds; after
    `max_uses` it is freed. With `samples_per_insert`, whichever side gets more than `slack` samples
    ahead of that rate waits. `seed` makes this handle's draws repeatable.
    """

    _decode = staticmethod(decode)

    @operation
    def __init__(
        self,
        run: Run,
        name: str,
        *,
        max_items: int | None = STORED,
        max_bytes: int | str | None = STORED,
        sampler: str = STORED,
        evict: str = STORED,
        min_items: int = STORED,
        exponent: float = STORED,
        max_uses: int | None = STORED,
        decay: float = STORED,
        cooldown: float | None = STORED,
        samples_per_insert: float | None = STORED,
        slack: float | None = STORED,
        seed: int | None = None,
        via: str = "redis",
        compress: bool = False,
    ) -> None:
        given = locals()
        settings = {setting: given[setting] for setting in scripts.REPLAY.settings}
        seed = None if seed is None else integer("seed", seed, high=2**64)
        fields = {"role": "replay", "via": checked_via(via)}
        flag("compress", compress)
        client = ObjectClient(run, name, scripts.REPLAY, settings, fields)
        self._client, limits = client, Limits(client)
        self._writer = Writer(client, replay_destination(client, limits), via, compress)
        self._sampler = Sampler(client, Reader(client, decode=self._decode), limits, seed)
        self._serials = PerProcess(itertools.count)
        """The numbers by which errors list unconfirmed adds."""

    @operation
    def add(
        self,
        value: Any,
        *,
        priority: float | None = None,
        version: int | None = None,
        confirm: bool = True,
        timeout: float | None = None,
    ) -> int | None:
        """Store a value, by default with the highest priority so far. Returns its key.

        With `confirm=False` it returns None at once; `flush` and `close` confirm it.
        """
        entry = self._entry_to_join(value, priority=priority, version=version)
        limit_time(timeout)
        if confirm:
            self._writer.write([entry], lists_unconfirmed=True)
            return entry.key
        entry.number = next(self._serials.here)
        self._writer.write_later(entry)
        return None

    def _entry_to_join(
        self, value: Any, *, priority: float | None = None, version: int | None = None
    ) -> ReplayEntry:
        if priority is not None:
            priority = real("priority", priority, high=MAX_PRIORITY)
        return entry_of(self._writer.encode(value), priority, version, 0)

    def _result_of_joined(self, entry: ReplayEntry) -> int:
        return entry.key

    @operation
    def add_many(
        self,
        values: Iterable[Any],
        *,
        priorities: Iterable[float] | None = None,
        version: int | Iterable[int | None] | None = None,
        timeout: float | None = None,
    ) -> list[int]:
        """`add` each value, with one `version` or one each. Returns their keys."""
        listed = several("values", values)
        count = len(listed)
        weights = (
            [None] * count if priorities is None else priorities_of(priorities, count).tolist()
        )
        versions = (
            several("version", version) if isinstance(version, Iterable) else [version] * count
        )
        if len(versions) != count:
            raise ValueError(f"there are {len(versions)} versions for {count} items")
        entries = list(
            map(entry_of, map(self._writer.encode, listed), weights, versions, range(count))
        )
        limit_time(timeout)
        self._writer.write(entries, lists_unconfirmed=True)
        return [entry.key for entry in entries]

    @operation
    def flush(self, timeout: float | None = None) -> None:
        """Wait until the server has every item added so far."""
        limit_time(timeout)
        self._writer.flush()

    @operation
    def sample(
        self,
        count: int,
        *,
        min_version: int | None = None,
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> Sample:
        """Wait for `min_items` and the limiter, and draw `count` items. They need no `ack`.

        Items older than `min_version` are dropped and counted. After `finish`, raises `Finished`
        where it would have to wait for new items.
        """
        count = integer("count", count, 1, MAX_BATCH)
        least = version_label(min_version, "min_version")
        limit_time(timeout)
        return self._sampler.sample(count, least, reading(copy, device))

    def batches(self, size: int, **options: Any) -> Iterator[Batch]:
        """`sample(size, **options)` for as long as it does not raise `Finished`."""
        return until_finished(lambda: self.sample(size, **options))

    @operation
    def set_priorities(self, keys: Iterable[int], priorities: Iterable[float]) -> int:
        """Returns how many of the keys were still stored. The others are ignored."""
        checked = integers("keys", keys)
        pairs = zip(checked, priorities_of(priorities, len(checked)).tolist(), strict=True)
        texts = map(" ".join, pages([f"{key} {priority!r}" for key, priority in pairs]))
        return sum(self._client.call(scripts.PRIORITIZE, pairs_text=text).found for text in texts)

    @operation
    def scan(self, size: int = 64, *, timeout: float | None = None) -> Iterator[Page]:
        """All that is stored now, unused: oldest first, with `priorities` and `uses`."""
        size, after, last = integer("size", size, 1, MAX_BATCH), 0, None
        while True:
            limit_time(timeout)
            listed: list[bytes] = []
            records: list[bytes | None] = []
            while left := size - len(listed):
                more = self._client.call(scripts.SCAN, after=after, last=last, size=left)
                if not more.listed:
                    break
                last, listed, records = more.last, listed + more.listed, records + more.records
                after = int(listed[-1].partition(b":")[0])
            if not listed:
                return
            found, _ = self._sampler.items_of(listed, records, reading(True, None))
            page = Page([item for item, _, _ in found])
            page.priorities = np.array([priority for _, priority, _ in found])
            page.uses = np.array([uses for _, _, uses in found], np.int64)
            yield page

    @operation
    def clear(self) -> None:
        """Drop every item, and undo `finish`."""
        self._writer.flush()
        self._client.call(scripts.CLEAR)
        self._sampler.undelivered.clear()

    @operation
    def finish(self) -> None:
        """Take no new items any more. Readers get what is left, and then `Finished`."""
        self._writer.flush()
        self._client.call(scripts.FINISH)
