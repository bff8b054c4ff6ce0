"""Values on their way to the server, alone or in bundles, and how many go in one commit."""

import copy
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, TypeAlias, TypeVar

from rl_transport._payload.arena import Arena, Held
from rl_transport._payload.chunks import CHUNK_BYTES
from rl_transport._payload.record import Labels, Location, pack_bundle, pack_record
from rl_transport._values.codec import Frame

LARGE_BYTES = 2**20
PIPELINED_BYTES = 32 * 2**20
BUNDLE_ITEMS = 256
BUNDLE_BYTES = CHUNK_BYTES
"""Readers rely on its being one chunk. It is freed with its last item, so it is kept small."""
PADDING = [bytes(count) for count in range(64)]
"""Each frame in a bundle starts at a multiple of 64, as it would by itself."""
COMMIT_ENTRIES = 560  # of up to 7 arguments each; some services refuse 4,000 in a request
_COMMIT_ITEMS = 2048
_COMMIT_BYTES = 4 * 2**20

_EntryT = TypeVar("_EntryT", bound="Entry")

Bundled: TypeAlias = tuple[int, int, Labels, int, Any]
"""An item in a bundle: where its frame ends, its size, and its labels, number and author."""


@dataclass(slots=True, eq=False)
class Entry:
    """What a `Writer` stores as one record. An object's subclass adds what its script needs.

    That is one value or, with `items`, a bundle of several. Its `frame` then has their frames one
    after the other, and its labels, number and author are those of the first.
    """

    frame: Frame
    labels: Labels
    number: int = field(default=0, init=False)
    """What errors list it by, among those that are unconfirmed."""
    author: Any = field(default=None, init=False)
    """For an unconfirmed write, the thread or task that is to be told if it fails."""
    values_before: int = field(default=0, init=False)
    """In a backlog, a running count of the values ahead of it."""
    backlog_bytes: int = field(default=0, init=False)
    """When it is offered first: how many bytes its sender has yet to store, with its own."""
    items: list[Bundled] | None = field(default=None, init=False)
    pieces: list[Any] | None = field(default=None, init=False)
    """The entries that have taken its place, once it has been split."""
    home: tuple[Arena, Held] | None = field(default=None, init=False)
    """The slot of shared memory that its frame was written into at once."""
    staged: Location | None = field(default=None, init=False)
    is_packed: bool = field(default=False, init=False)
    """Whether compressing its frame has been tried."""
    admitted: bool = field(default=False, init=False)
    """Whether the server has said that there is room for it."""
    splits_at: float = field(default=0.0, init=False)
    """Until when a bundle that fits only in part waits for the rest of its room."""
    confirmed: bool = field(default=False, init=False)

    def arguments(self) -> tuple[bytes, ...]:
        """The words that follow its sizes, location and record in the write script's input."""
        return ()

    @property
    def count(self) -> int:
        return len(self.items) if self.items else 1

    def sizes(self) -> bytes:
        """As bundles.lua reads them."""
        if self.items is None:
            return b"%d" % self.frame.size
        return b"%07d" * len(self.items) % tuple(accumulate([item[1] for item in self.items]))

    def record(self, place: bytes | str) -> bytes:
        if self.items is None:
            return pack_record(self.labels, place)
        ends, _, labels, _, _ = zip(*self.items, strict=True)
        return pack_bundle(labels, ends, place)

    def unconfirmed(self) -> Iterator[tuple[int, Any]]:
        """The number and the author of each of its values that the server has not taken."""
        for piece in self.pieces or ():
            yield from piece.unconfirmed()
        if not (self.confirmed or self.pieces):
            yield from (item[3:] for item in self.items or [self.as_item()])

    def as_item(self) -> Bundled:
        return self.frame.size, self.frame.size, self.labels, self.number, self.author

    @property
    def is_at_home(self) -> bool:
        """Whether what is staged is its home."""
        return bool(self.staged and self.home and self.staged.id == self.home[1].location.id)

    def let_go(self) -> None:
        """What it has staged is no longer its writer's to free."""
        if self.is_at_home:
            self.home = None
        self.staged = None
        self.leave_home()

    def leave_home(self) -> None:
        if self.home is not None:
            arena, held = self.home
            arena.give_back(held.location.id)
            self.home = None

    def with_items(self: _EntryT, items: list[Bundled], parts: list[Any]) -> _EntryT:
        """An entry like this one, of other values."""
        other = copy.copy(self)
        _, _, other.labels, other.number, other.author = items[0]
        other.frame = Frame(parts, size := items[-1][0], [], size)
        other.items, other.home, other.staged = items if len(items) > 1 else None, None, None
        other.splits_at = 0.0
        return other

    def split(self, first: int) -> None:
        """Make two `pieces`, of which one has the `first` items. With 0, make one of each item."""
        assert self.items is not None
        data, pieces = memoryview(self.frame.to_bytes()), []
        for items in [self.items[:first], self.items[first:]] if first else zip(self.items):
            start = items[0][0] - items[0][1]
            moved = [(end - start, *rest) for end, *rest in items]
            pieces.append(self.with_items(moved, [data[start : items[-1][0]]]))  # type: ignore[arg-type]
        self.pieces = pieces


def bundled(entries: Iterable[_EntryT], most_bytes: int, key: Any) -> list[_EntryT]:
    """Small entries joined, where they follow each other and have the same `key(entry)`."""
    result: list[_EntryT] = []
    items: list[Bundled] = []
    parts: list[Any] = []
    its_key: Hashable = None

    def close() -> None:
        if len(items) > 1:
            result[-1] = result[-1].with_items(items, parts)

    for entry in entries:
        frame, end = entry.frame, items[-1][0] if items else 0
        gap = -end & 63
        fits = 0 < len(items) < BUNDLE_ITEMS and end + gap + frame.size <= most_bytes
        if fits and key(entry) == its_key and not frame.gpu_parts:
            items.append((end + gap + frame.size, frame.size, entry.labels, entry.number, None))
            parts += PADDING[gap], *frame.parts
        else:
            close()
            result.append(entry)
            items, parts, its_key = (
                [] if frame.gpu_parts else [entry.as_item()],
                [*frame.parts],
                key(entry),
            )
    close()
    return result


def front(pending: Iterable[Entry], *, joins_large: bool) -> list[Entry]:
    """What goes in one commit. Joining large entries keeps a slow network busy."""
    group: list[Entry] = []
    items = small = large = 0
    for entry in pending:
        items += len(entry.items) if entry.items else 1
        size = 0 if entry.home else entry.frame.size  # that is in its place already
        if size <= LARGE_BYTES:
            small += size
        else:
            large += size
        is_full = len(group) == COMMIT_ENTRIES or items > _COMMIT_ITEMS or small > _COMMIT_BYTES
        if group and (is_full or large > (PIPELINED_BYTES if joins_large else 0)):
            break
        group.append(entry)
    return group
