"""What the two ends of a link say to each other. docs/format.md describes the bytes."""

import struct
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rl_transport._payload.record import Location

REQUEST, REPLY, FAILURE, WANTED, LACKING, GONE = range(6)
"""A caller's WANTED lists all of its calls that are still open on the link, up to that number. The
responder forgets the others, and answers with LACKING if some of those have never reached it. GONE
comes through Redis, and says that the other end has ended."""

WHOLE, IN_SLOT, FRAGMENT = range(3)
HEAD = struct.Struct("<BBHQq")  # kind, form, length of the key, the call's number, version
NO_VERSION = -(2**63)
_EXTENT = struct.Struct("<QQ")  # where a fragment starts, and the size of the whole


class Message(NamedTuple):
    """`body` is a frame, or the slot that has it. It is text for a FAILURE."""

    kind: int
    number: int
    version: int | None
    key: bytes
    body: bytearray | Location


def numbers_in(body: bytearray | Location) -> set[int]:
    assert isinstance(body, bytearray)
    return set(array("Q", body))


def pack_numbers(kind: int, number: int, numbers: Iterable[int]) -> bytes:
    return HEAD.pack(kind, WHOLE, 0, number, NO_VERSION) + array("Q", numbers).tobytes()


def fragments(head: bytes, body: bytes, size: int) -> Iterator[bytes]:
    for start in range(0, len(body), size):
        yield head + _EXTENT.pack(start, len(body)) + body[start : start + size]


class Assembly:
    """Joins the fragments that come over one link. A message with a gap is given up."""

    def __init__(self) -> None:
        self._number, self._body = 0, bytearray()

    def add(self, number: int, fragment: bytearray) -> bytearray | None:
        start, size = _EXTENT.unpack_from(fragment)
        if start == 0:
            self._number, self._body = number, bytearray()
        if (number, start) == (self._number, len(self._body)):
            self._body += memoryview(fragment)[_EXTENT.size :]
            if len(self._body) < size:
                return None
        body, self._body = self._body, bytearray()
        return body if (number, len(body)) == (self._number, size) else None
