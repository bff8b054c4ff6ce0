"""Turning a queue's lease into items, and saying why a read has got none."""

from typing import Any, NamedTuple

from rl_transport._base.errors import CodecError, Gone, TransportError, Unplaced
from rl_transport._base.text import log
from rl_transport._delivery.consumer import Order, Rejects
from rl_transport._delivery.lease import Lease
from rl_transport._delivery.limits import Limits
from rl_transport._objects.queue import scripts
from rl_transport._payload.reader import Reader, is_readers_fault, unreadable
from rl_transport._run.client import ObjectClient
from rl_transport._server.names import unescape
from rl_transport._server.replies import Reply
from rl_transport._values.items import Batch, Item

_LOOK_AHEAD = 32


class GetOptions(NamedTuple):
    """The trainer's version, and the lowest version that a read accepts."""

    version: int | None
    min_version: int | None

    @property
    def arguments(self) -> list[bytes | int]:
        return [b"" if label is None else label for label in self]


class QueueSource:
    """What a `Consumer` needs to know of a queue."""

    def __init__(self, client: ObjectClient, reader: Reader, limits: Limits) -> None:
        self._client = client
        self._reader = reader
        self._limits = limits
        self._has_decoded = False

    def unpack(
        self, order: Order[GetOptions], lease: Lease, pages: list[list[Any]]
    ) -> tuple[list[Item], Rejects]:
        keys: list[int] = []
        found: list[Item | TransportError] = []
        for picks, attempts in pages:
            page, loaded = self._reader.load_picks(picks, order.how)
            for item, attempt in zip(loaded, attempts.split(), strict=False):
                if isinstance(item, Item):
                    item.attempt = int(attempt)
            keys += page
            found += loaded
        items = [item for item in found if type(item) is Item]
        self._has_decoded = self._has_decoded or bool(items)
        if len(items) == len(found):
            return items, []
        unread = {
            k: item for k, item in zip(keys, found, strict=True) if not isinstance(item, Item)
        }
        own_faults = {key: fault for key, fault in unread.items() if is_readers_fault(fault)}
        unplaced = {key: fault for key, fault in own_faults.items() if isinstance(fault, Unplaced)}
        if unplaced or (own_faults and not items and not self._can_decode_others(max(keys), order)):
            key, fault = next(iter((unplaced or own_faults).items()))
            raise unreadable(self._reader.name_of(key), fault)
        return items, [(key, self._fate_of(key, fault)) for key, fault in unread.items()]

    def _can_decode_others(self, key: int, order: Order[GetOptions]) -> bool:
        """If it cannot, this reader is at fault, and must not make dead letters of every item."""
        picks = self._client.call(scripts.FOLLOWING, id=key, most=_LOOK_AHEAD).picks
        for at in range(0, len(picks), 5):
            if Item in map(type, self._reader.load_picks(picks[at : at + 5], order.how)[1]):
                return True
        return self._has_decoded and sum(picks[2::5]) < _LOOK_AHEAD

    def _fate_of(self, key: int, fault: TransportError) -> str:
        is_letter = isinstance(fault, CodecError)
        if not isinstance(fault, Gone):
            fate = "a dead letter" if is_letter else "lost"
            log.warning("%s is %s: %s", self._reader.name_of(key), fate, fault)
        if is_readers_fault(fault):
            return "undecodable"
        return "dropped_dead_lettered" if is_letter else "dropped_lost"

    def annotate(self, order: Order[GetOptions], lease: Lease, batch: Batch) -> None:
        """A queue's leases have no notes."""

    def report_spent(self, count: int) -> None:
        log.warning(
            "%s has set %d items aside, since every reader that got them has failed or died. "
            "dead_letters() lists them, and requeue() offers them again",
            self._client.title,
            count,
        )

    def facts_of(self, order: Order[GetOptions], reply: Reply) -> dict[str, Any]:
        return {"least": order.least, "version": order.options.version}

    def describe_wait(self, order: Order[GetOptions], need: int, elapsed: str) -> str:
        stats = self._client.inspect().stats
        version, min_version = order.options.version, order.options.min_version
        waiting = stats.get(f"waiting:{unescape(order.group)}", 0)
        parts = [f"{self._client.title} has {waiting} of {need} items after {elapsed}"]
        if not stats["produced"]:
            parts.append("Nobody has ever put an item")
        if stats["reserved"]:
            parts.append(f"{stats['reserved']} reserved rollouts are still being played")
        if (version, min_version) != (None, None) and stats["dropped_stale"]:
            drops = [drop for drop in self.recent_drops() if drop["reason"] == "stale"]
            newest = max((drop["version"] for drop in drops), default=None)
            parts.append(
                f"All {'other ' if waiting else ''}arrivals were stale: {stats['dropped_stale']} "
                f"dropped so far, the newest of v{newest}, with "
                + (f"version {version}" if min_version is None else f"min_version {min_version}")
            )
        if stats["finished"]:
            parts.append("It has finished, but what other readers hold may come back")
        parts.append(f"{stats['writers']} writers are connected. {self._limits.usage()}")
        return ". ".join(parts)

    def recent_drops(self) -> list[dict[str, Any]]:
        listed = self._client.call(scripts.DROPS).drops
        return [
            {
                "key": int(key),
                "version": None if version == "-" else int(version),
                "reason": outcome.removeprefix("dropped_"),
            }
            for key, version, outcome in (drop.decode().split() for drop in reversed(listed))
        ]
