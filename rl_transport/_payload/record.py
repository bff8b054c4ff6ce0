"""A record is what an object stores for a value: a few labels, and the bytes or where they are.

A bundle's record has the labels of several values, and where each one's frame ends in the bytes.
"""

import re
import threading
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import msgpack

from rl_transport._base.arguments import integer, version_label
from rl_transport._base.errors import Damaged
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._values.codec.frame import MAX_FRAME

_LOCATION = re.compile(
    r"(redis|shm|cuda):([0-9a-f]{20}-[0-9]{1,18}):([0-9]{1,12}):([0-9a-f]{20})"
    r":([0-9]{1,18}):([0-9]{1,6})"
)


class Location(NamedTuple):
    """Where a payload lies. It holds numbers and ids only, so it can name no file but ours."""

    carrier: str
    id: str
    size: int
    writer: str
    area: int
    slot: int

    def __str__(self) -> str:
        return f"{self.carrier}:{self.id}:{self.size}:{self.writer}:{self.area}:{self.slot}"

    @property
    def stamp(self) -> int:
        """Marks a slot as holding this payload. No other payload of the same writer has it."""
        return int(self.id[21:])

    @property
    def file(self) -> str:
        return f"{self.writer}-{self.area}"


def parse_location(text: str) -> Location:
    match = _LOCATION.fullmatch(text)
    if match is None or not 0 < int(match[3]) <= MAX_FRAME:
        raise Damaged("the record names no valid place for its bytes")
    return Location(match[1], match[2], int(match[3]), match[4], int(match[5]), int(match[6]))


class Labels(NamedTuple):
    """What a record says about its value, and what the reader's `Item` then shows."""

    worker: int | None = None
    version: int | None = None
    steps: int | None = None
    attempt: int = 1


NO_LABELS = Labels()


def labels_of(worker: Any, version: Any, steps: Any = None) -> Labels:
    """Checked. Plain numbers are by far the most common, and are seen to without a call."""
    if not (worker is None or (type(worker) is int and 0 <= worker < 2**31)):
        worker = version_label(worker, "worker")
    if not (version is None or (type(version) is int and 0 <= version < 2**31)):
        version = version_label(version)
    if not (steps is None or (type(steps) is int and 0 <= steps < 2**31)):
        steps = integer("steps", steps)
    return tuple.__new__(Labels, (worker, version, steps, 1))


class _Packing(threading.local):
    def __init__(self) -> None:  # making a packer costs more than packing a record
        self.pack: Callable[[Any], bytes] = msgpack.Packer().pack


_packing = _Packing()


def pack_record(labels: Labels, place: bytes | str) -> bytes:
    return _packing.pack((*labels, place))


def pack_bundle(labels: Sequence[Labels], ends: Sequence[int], place: bytes | str) -> bytes:
    are_equal = labels.count(labels[0]) == len(labels)
    return _packing.pack((labels[0] if are_equal else list(chain(*labels)), ends, place))


BUNDLE_START = b"\x93"
"""A bundle's record starts with this, which is msgpack's mark for a list of three."""
_LABEL_TYPES = {int, type(None)}


class Contents(NamedTuple):
    """The labels of some values in a bundle, and where their frames lie in its bytes."""

    labels: list[tuple[Any, ...]]
    spans: list[slice]
    place: bytes | Location


def unpack_bundle(record: bytes, position: int, count: int) -> Contents:
    try:
        flat, ends, place = msgpack.unpackb(record, max_map_len=0, max_ext_len=0)
        own = flat * count if len(flat) == 4 else flat[4 * position : 4 * (position + count)]
        bounds = ends[position - 1 : position + count] if position else [0, *ends[:count]]
        is_valid = (
            (len(own), len(bounds)) == (4 * count, count + 1)
            and _LABEL_TYPES.issuperset(map(type, own))
            and {int}.issuperset(map(type, [*bounds, *own[3::4]]))
            and [0, *bounds] == sorted([0, *bounds])
            and type(place) in (bytes, str)
        )
    except unless_interrupt(ValueError, TypeError):
        is_valid = False
    if not is_valid:
        raise Damaged("the stored bytes are not an rl_transport record")
    place = place if type(place) is bytes else parse_location(place)
    if bounds[-1] > (len(place) if isinstance(place, bytes) else place.size):
        raise Damaged("the record describes more bytes than it has")
    spans = list(map(slice, [end + 63 & -64 for end in bounds[:-1]], bounds[1:]))
    return Contents(list(zip(*[iter(own)] * 4, strict=True)), spans, place)


def unpack_record(
    record: bytes,
) -> tuple[int | None, int | None, int | None, int, bytes | Location]:
    try:
        worker, version, steps, attempt, place = msgpack.unpackb(
            record, max_array_len=5, max_map_len=0, max_ext_len=0
        )
    except unless_interrupt(ValueError, TypeError):
        raise Damaged("the stored bytes are not an rl_transport record") from None
    if not (
        type(worker) in _LABEL_TYPES
        and type(version) in _LABEL_TYPES
        and type(steps) in _LABEL_TYPES
        and type(attempt) is int
        and type(place) in (bytes, str)
    ):
        raise Damaged("the record's fields have the wrong types")
    return worker, version, steps, attempt, place if type(place) is bytes else parse_location(place)
