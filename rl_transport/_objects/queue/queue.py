"""The handle on one queue."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rl_transport._base.arguments import (
    STORED,
    flag,
    integer,
    integers,
    several,
    texts,
    version_label,
)
from rl_transport._base.operations import limit_time, operation
from rl_transport._delivery.consumer import (
    Consumer,
    Order,
    amounts,
    seat_fields,
    until_finished,
)
from rl_transport._delivery.handle import LeasingHandle
from rl_transport._delivery.limits import Limits
from rl_transport._delivery.resume import Checkpoints
from rl_transport._delivery.team import Ranks
from rl_transport._objects.queue import scripts
from rl_transport._objects.queue.reading import GetOptions, QueueSource
from rl_transport._objects.queue.slots import Slot
from rl_transport._objects.queue.writing import (
    Producer,
    QueueEntry,
    entry_of,
    queue_destination,
    version_of,
)
from rl_transport._payload.carriers import checked_via
from rl_transport._payload.entry import Entry
from rl_transport._payload.reader import Reader, reading
from rl_transport._payload.record import NO_LABELS, labels_of
from rl_transport._payload.writer import Writer
from rl_transport._run.block import Block
from rl_transport._run.client import ObjectClient
from rl_transport._run.run import Run
from rl_transport._server.names import word
from rl_transport._values.codec import decode
from rl_transport._values.items import Batch, Item


def _group_word(group: str) -> str:
    return word("group", group)


class Queue(LeasingHandle):
    """Items in order of arrival. Each group gets every item, split among the group's readers.

    An item stays stored until every group has acknowledged it. A group exists from when a handle
    names it, in `groups` or in a read, and starts at the oldest stored item. `max_items` counts
    all that are stored, and `max_waiting` only those that no reader holds.

    A named `reader` keeps what it has acknowledged until `commit`, for exact resume. Handles with
    `rank` and `world_size` read in lock-step: each gets its own share of the same size.
    """

    _decode = staticmethod(decode)

    @operation
    def __init__(
        self,
        run: Run,
        name: str,
        *,
        max_items: int | None = STORED,
        max_waiting: int | None = STORED,
        max_bytes: int | str = STORED,
        when_full: str = STORED,
        max_attempts: int | None = STORED,
        max_lag: int | None = STORED,
        per_version: int | None = STORED,
        producers: int | None = STORED,
        groups: Iterable[str] = STORED,
        reader: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        via: str = "redis",
        compress: bool = False,
    ) -> None:
        settings = {
            "max_items": max_items,
            "max_waiting": max_waiting,
            "max_bytes": max_bytes,
            "when_full": when_full,
            "max_attempts": max_attempts,
            "max_lag": max_lag,
            "per_version": per_version,
            "producers": producers,
        }
        words = " ".join(map(_group_word, () if groups is STORED else texts("groups", groups)))
        ranks = Ranks.checked(rank, world_size)
        flag("compress", compress)
        fields = {**seat_fields("queue", reader, ranks), "groups": words, "via": checked_via(via)}
        self._client = client = ObjectClient(run, name, scripts.QUEUE, settings, fields)
        limits = Limits(client)
        self._writer = Writer(client, queue_destination(limits), via, compress)
        self._producer = Producer(client, self._writer)
        self._reader = Reader(client, decode=self._decode)
        self._source = QueueSource(client, self._reader, limits)
        self._consumer = Consumer(client, limits, scripts.LEASES, self._source, ranks)
        self._checkpoints = Checkpoints(client, self._consumer)

    @operation
    def put(
        self,
        value: Any,
        *,
        version: int | None = None,
        worker: int | None = None,
        confirm: bool = True,
        timeout: float | None = None,
    ) -> int:
        """Append a value. Returns how many items `when_full="drop_oldest"` pushed out for it.

        With `confirm=False` it returns 0 before the server has the item; `flush` and `close`
        confirm it. An error then lists the unconfirmed ones, counted from the handle's first.
        """
        labels = NO_LABELS if worker is None and version is None else labels_of(worker, version)
        if timeout is not None:
            limit_time(timeout)
        return self._producer.put(labels, b"", value, confirm)

    def _entry_to_join(
        self, value: Any, *, version: int | None = None, worker: int | None = None
    ) -> Entry:
        return self._producer.entry_for(labels_of(worker, version), b"", value)

    def _result_of_joined(self, entry: QueueEntry) -> int:
        return entry.pushed_out

    @operation
    def put_many(
        self,
        values: Iterable[Any],
        *,
        version: int | None = None,
        worker: int | None = None,
        timeout: float | None = None,
    ) -> int:
        """`put` each value, in few round trips. An error's `unconfirmed` has the positions left."""
        labels = labels_of(worker, version)
        entries = [
            entry_of(self._writer.encode(value), labels, position)
            for position, value in enumerate(several("values", values))
        ]
        limit_time(timeout)
        return self._producer.put_now(self._writer.bundled(entries, version_of))

    @operation
    def flush(self, timeout: float | None = None) -> None:
        """Wait until the server has every item put so far."""
        limit_time(timeout)
        self._writer.flush()

    @operation
    def reserve(
        self, *, version: int | Callable[[], int | None] | None = None, timeout: float | None = None
    ) -> Slot:
        """Wait until a rollout of `version` could be trained on within `max_lag` versions.

        Only newer weights make room, so pass a function that loads them and returns their version:
        it is called before each try. With a number, `Timeout` is raised as soon as the trainer has
        moved past it without room. Without pacing, every rollout is admitted at once.
        """
        limit_time(timeout)
        return self._producer.reserve(version)

    @operation
    def producer(self) -> Block:
        """Count as a producer until the block ends. When the last has left, the queue finishes.

        The `producers` setting says how many to expect. If one fails or dies and none replaces it,
        readers get `WorkerFailed` instead of `Finished`.
        """
        return self._producer.enter()

    @operation
    def get(
        self,
        count: int = 1,
        *,
        at_least: int | None = None,
        group: str = "default",
        version: int | None = None,
        min_version: int | None = None,
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> Batch:
        """Lease `count` items or, with `at_least`, up to `count` as soon as that many are there.

        After `finish`, returns what is left and then raises `Finished`. `version` is the trainer's,
        for pacing. Items older than `min_version` are dropped and counted.
        """
        options = GetOptions(version_label(version), version_label(min_version, "min_version"))
        limit_time(timeout)
        how, name = reading(copy, device), _group_word(group)
        most, least = amounts(count, at_least)
        order = Order(group=name, most=most, least=least, options=options, how=how)
        return self._consumer.take(order)

    def batches(self, size: int, **options: Any) -> Iterator[Batch]:
        """`get(size, **options)` until the queue has finished. Acknowledge each batch."""
        return until_finished(lambda: self.get(size, **options))

    @operation
    def clear(self) -> None:
        """Drop every item, lease and dead letter, and undo `finish`. Groups and counters stay."""
        self._writer.flush()
        self._client.call(scripts.CLEAR)

    @operation
    def groups(self) -> dict[str, int]:
        """Each group, with how many items wait for it."""
        prefix = "waiting:"
        stats = self.stats().items()
        return {name.removeprefix(prefix): n for name, n in stats if name.startswith(prefix)}

    @operation
    def remove_group(self, group: str) -> None:
        """Stop keeping items for a group."""
        self._client.call(scripts.REMOVE_GROUP, group=_group_word(group))

    @operation
    def dead_letters(
        self,
        *,
        group: str = "default",
        limit: int = 1000,
        timeout: float | None = None,
        copy: bool = True,
        device: Any = None,
    ) -> list[Item]:
        """Items that a group has given up on, oldest first. They stay until `requeue`.

        Where an item cannot be read, its value is the error that says why.
        """
        name, limit = _group_word(group), integer("limit", limit, 1)
        limit_time(timeout)
        how = reading(copy, device)
        picks: list[Any] = []
        after = b"0"
        while after and (most := limit - sum(picks[2::5])):
            page = self._client.call(scripts.LIST_LETTERS, group=name, after=after, most=most)
            after, picks = page.after, picks + page.picks
        keys, found = self._reader.load_picks(picks, how)
        return [
            item if isinstance(item, Item) else Item(item, key)
            for key, item in zip(keys, found, strict=True)
        ]

    @operation
    def requeue(self, keys: Iterable[int] | None = None, *, group: str = "default") -> int:
        """Offer dead letters, by default all, to their group again. Returns how many there were."""
        return self._move_letters("requeue", keys, group)

    @operation
    def discard(self, keys: Iterable[int] | None = None, *, group: str = "default") -> int:
        """Free dead letters, by default all. Returns how many there were."""
        return self._move_letters("discard", keys, group)

    @operation
    def recent_drops(self) -> list[dict[str, Any]]:
        """The `key`, `version` and `reason` of the last 1,000 drops, oldest first."""
        return self._source.recent_drops()

    def _move_letters(self, action: str, keys: Iterable[int] | None, group: str) -> int:
        chosen = [] if keys is None else list(dict.fromkeys(integers("keys", keys)))
        named: dict[str, Any] = {"group": _group_word(group), "all": keys is None}
        return self._client.call(scripts.MOVE_LETTERS, chosen, action=action, **named).moved
