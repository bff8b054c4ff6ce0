"""One item as an archive holds it, and what every kind of archive can do."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from rl_transport._base.arguments import integer, real, version_label
from rl_transport._objects.replay.buffer import MAX_PRIORITY
from rl_transport._tools.archive.outline import Outline, outline
from rl_transport._values.codec import Frame
from rl_transport._values.items import Item

FORMAT = 1
BATCH_ITEMS = 1000
BATCH_BYTES = 16 * 2**20
IDLE_SECONDS = 0.1
"""Slept with `time.sleep`, since `stop.wait` takes a lock that a signal handler may need."""

T = TypeVar("T")


class Origin(NamedTuple):
    """The run and the object from which an item was saved."""

    run: str
    epoch: str
    """Differs between two runs of one name, whose keys both count from the start."""
    kind: str
    name: str


class Owner(NamedTuple):
    """The buffer that a snapshot is of. An archive has at most one snapshot for each."""

    run: str
    name: str

    @classmethod
    def of(cls, labels: Mapping[str, Any], kind: str = "replay") -> "Owner | None":
        """None unless the labels are those of a snapshot of that kind."""
        run, name = labels.get("run"), labels.get("name")
        is_snapshot = labels.get("kind") == kind and isinstance(run, str) and isinstance(name, str)
        return cls(str(run), str(name)) if is_snapshot else None


class Fingerprint:
    """Tells one snapshot of a replay buffer from another, by the ids of its items in order."""

    def __init__(self, ids: Iterable[Any] = ()) -> None:
        self._digest = hashlib.sha256()
        for identifier in ids:
            self.add(identifier)

    def add(self, identifier: Any) -> None:
        self._digest.update(ascii(identifier).encode())

    def __str__(self) -> str:
        return self._digest.hexdigest()[:32]


class Value(NamedTuple):
    """A value that has not been decoded."""

    frame: bytes
    outline: Outline


class Row(NamedTuple):
    """One item on its way into an archive."""

    labels: dict[str, Any]
    value: Value

    @classmethod
    def of(cls, origin: Origin, item: Item, priority: float | None = None) -> "Row":
        labels = {
            **origin._asdict(),
            "key": item.key,
            "worker": item.worker,
            "version": item.version,
            "priority": priority,
        }
        # The bytes count too, as a server that comes back from an older snapshot reuses keys.
        digest = hashlib.sha256(ascii((*origin, item.key, item.worker, item.version)).encode())
        digest.update(item.value.frame)
        return cls({"id": digest.hexdigest()[:32], **labels}, item.value)

    @property
    def id(self) -> str:
        return str(self.labels["id"])


class Loadable(NamedTuple):
    """One item on its way from an archive into a queue or a buffer."""

    frame: Frame
    labels: Mapping[str, Any]
    has_pickle: bool = False
    is_item: bool = True
    """False if it only brings a snapshot's settings."""

    @classmethod
    def of(cls, frame: bytes, labels: Mapping[str, Any]) -> "Loadable":
        return cls(Frame.of(frame), labels, outline(frame).has_pickle)

    @classmethod
    def of_settings(cls, labels: Mapping[str, Any]) -> "Loadable":
        return cls(Frame.of(b""), checked_labels(FORMAT, labels), is_item=False)


Entry = tuple[int, Callable[[], Loadable]]
"""A number in a source, and a function that reads what is there or raises to say what is wrong.

Settings that are stored apart from the items have the number 0.
"""


def _whole(number: Any) -> Any:
    """A data frame writes 3 as 3.0 where its column has gaps."""
    return int(number) if type(number) is float and number.is_integer() else number


def checked_labels(format_number: Any, labels: Mapping[str, Any]) -> dict[str, Any]:
    if integer("the format", _whole(format_number)) != FORMAT:
        raise ValueError(f"it has archive format {format_number}; this version reads {FORMAT}")
    priority = labels.get("priority")
    if priority is not None:
        priority = real("priority", priority, high=MAX_PRIORITY)
    if not isinstance(labels.get("settings"), dict | None):
        raise ValueError("its settings are not a JSON object")
    return {
        "settings": labels.get("settings"),
        **{label: labels.get(label) for label in ("id", "run", "kind", "name")},
        "worker": version_label(_whole(labels.get("worker")), "worker"),
        "version": version_label(_whole(labels.get("version"))),
        "priority": priority,
    }


def in_batches(
    things: Iterable[T], size_of: Callable[[T], int], most: int | None = None
) -> Iterator[list[T]]:
    batch, size = [], 0
    for thing in things:
        batch.append(thing)
        size += size_of(thing)
        if len(batch) == (most or BATCH_ITEMS) or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class QueueSink(Protocol):
    """An archive to which a queue's items are added as they come."""

    def append(self, rows: list[Row]) -> int:
        """Write those that are not there yet, durably. Returns how many."""

    def close(self) -> None: ...


class SnapshotSink(Protocol):
    """An archive that holds a buffer's whole contents at one moment."""

    def replace(
        self,
        origin: Origin,
        settings: Mapping[str, Any],
        rows: Iterable[Row],
        loaded: Mapping[Owner, str],
    ) -> int:
        """Put these in the place of a buffer's earlier snapshot, all at once or not at all.

        The snapshots that it was `loaded` from count as earlier ones, if their fingerprints match.
        """

    def close(self) -> None: ...


class Source(Protocol):
    """A file or a database that `load` reads, as numbered entries."""

    title: str
    unit: str
    """What its numbers count: "line", "row" or "element"."""
    is_repeatable: bool

    def entries(self, start: int) -> Iterator[Entry]: ...

    def close(self) -> None: ...
