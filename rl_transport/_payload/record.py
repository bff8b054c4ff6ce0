"""A record is what an object stores for a value: a few labels, and the bytes or where they are."""

import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack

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


class _Packing(threading.local):
    def __init__(self) -> None:  # making a packer costs more than packing a record
        self.pack: Callable[[Any], bytes] = msgpack.Packer().pack


_packing = _Packing()


def pack_record(labels: Labels, place: bytes | str) -> bytes:
    return _packing.pack((*labels, place))


_LABEL_TYPES = (int, type(None))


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
