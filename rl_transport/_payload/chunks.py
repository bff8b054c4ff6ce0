"""The redis carrier: a payload in plain keys of about 1 MiB, which never pass through Lua."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rl_transport._payload.record import Location
from rl_transport._run.member import Member
from rl_transport._server import bulk
from rl_transport._server.server import PipelinedSets
from rl_transport._values.codec import Bytes, Frame, buffers

# Leaves room for Redis's own header within one of its allocator's size classes. Also in Lua.
CHUNK_BYTES = 2**20 - 128
_WRITE_WINDOW = 8 * 2**20


def _keys(member: Member, location: Location) -> list[bytes]:
    stem = member.keys.chunk_prefix + str(location).encode()
    return [b"%b:%d" % (stem, index) for index in range(math.ceil(location.size / CHUNK_BYTES))]


def location_of(member: Member, key: bytes) -> bytes:
    return key.removeprefix(member.keys.chunk_prefix).rpartition(b":")[0]


def _cut(frame: Frame) -> Iterator[list[Any]]:
    """The frame's parts, grouped into chunks."""
    if frame.size <= CHUNK_BYTES and not frame.gpu_parts:
        yield frame.parts
        return
    chunk: list[Any] = []
    room = CHUNK_BYTES
    for index, part in enumerate(frame.host_buffers()):
        view = memoryview(part if index < len(frame.parts) else bytes(part))
        while len(view) >= room:
            yield [*chunk, view[:room]]
            view, chunk, room = view[room:], [], CHUNK_BYTES
        if view:
            chunk.append(view)
            room -= len(view)
    if chunk:
        yield chunk


def write(member: Member, payloads: Sequence[tuple[Location, Frame]]) -> None:
    window: list[tuple[bytes, list[Any]]] = []
    size = 0
    for location, frame in payloads:
        for key, parts in zip(_keys(member, location), _cut(frame), strict=True):
            window.append((key, parts))
            size += min(location.size, CHUNK_BYTES)
            if size >= _WRITE_WINDOW:
                bulk.write(member.server, window)
                window, size = [], 0
    bulk.write(member.server, window)


def commands(member: Member, payloads: Sequence[tuple[Location, Frame]]) -> PipelinedSets:
    """What `write` would send, for sending it along with a script."""
    keys = [key for location, _ in payloads for key in _keys(member, location)]
    cuts = itertools.chain.from_iterable(_cut(frame) for _, frame in payloads)
    return PipelinedSets(keys, itertools.chain.from_iterable(map(bulk.set_command, keys, cuts)))


def read(
    member: Member,
    wanted: Sequence[tuple[Location, slice | None]],
    allocate: Callable[[int], Bytes] = buffers.allocate,
) -> list[Bytes | None]:
    """Each payload in memory from `allocate`, or None if a chunk of it is missing.

    With a slice, only those bytes are read. That is for a bundle, which has one chunk.
    """
    targets = []
    results: list[Bytes | None] = []
    owners = []
    for owner, (location, part) in enumerate(wanted):
        data = allocate(part.stop - part.start if part else location.size)
        results.append(data)
        for index, key in enumerate(_keys(member, location)[: part and 1]):
            target = data.data[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES]
            targets.append((key, target, part and part.start))
            owners.append(owner)
    for owner, filled in zip(owners, bulk.read_into(member.server, targets), strict=True):
        if not filled:
            results[owner] = None
    return results


def delete(member: Member, locations: Sequence[Location]) -> None:
    keys = [key for location in locations for key in _keys(member, location)]
    with member.server.briefly():
        bulk.delete(member.server, keys)
