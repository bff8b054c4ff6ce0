"""Finding one stored item of any kind of object, and the headers of its parts."""

import functools
from typing import Any

from rl_transport._base.errors import Gone
from rl_transport._base.text import shown
from rl_transport._payload import chunks, shm
from rl_transport._payload.cuda.control import SLOT_HEAD, SLOT_OVERHEAD
from rl_transport._payload.record import (
    BUNDLE_START,
    Location,
    parse_location,
    unpack_bundle,
    unpack_record,
)
from rl_transport._run.object_status import status_type
from rl_transport._run.scripts import KINDS, Scripts
from rl_transport._server import names
from rl_transport._server.replies import Reply
from rl_transport._server.script import Script
from rl_transport._tools.observe.client import ObserverClient
from rl_transport._tools.observe.structure import describe, header_of, structure


class _Where(Reply, ok="location"):
    """A payload's present location, or None if it has been freed."""

    location: bytes | None


class _Peeked(Reply, ok="key parts"):
    """From any kind's peek.lua. A part is a name, a record, a position in that, and a length."""

    key: int
    parts: list[Any]


_UNLABELLED = dict.fromkeys(("name", "worker", "version", "steps"))
_WHERE = Scripts("observe").read_only("where", "id").replying(_Where)


@functools.cache
def _script(kind: str) -> Script[_Peeked]:
    """The kind's own peek.lua."""
    return KINDS[kind].read_only("peek", "key").replying(_Peeked)


def peek(client: ObserverClient, name: str, key: int | None, kind: str | None) -> dict[str, Any]:
    kind = _kind_of(client, name, kind)
    title = f"{kind} {shown(name)} of run {shown(client.run)}"
    found = client.call(_script(kind), scope=f"{kind}:{names.escape(name)}:", key=key)
    if not found.parts:
        raise Gone(f"nothing is stored in {title}" + ("" if key is None else f" under key {key}"))
    parts = [_part(client, kind, *part) for part in sorted(found.parts)]
    return {"run": client.run, "kind": kind, "name": name, "key": found.key, "parts": parts}


def _kind_of(client: ObserverClient, name: str, kind: str | None) -> str:
    word = names.word("name", name)
    stored = sorted(scope.decode().split(":")[:2] for scope in client.scopes)
    kinds = [each for each, its in stored if its == word and each in KINDS and kind in (None, each)]
    if len(kinds) > 1:
        raise ValueError(f"say which kind of {shown(name)} is meant: {' or '.join(kinds)}")
    if not kinds:
        others = ", ".join(f"{each} {shown(names.unescape(its))}" for each, its in stored[:20])
        missing = f"run {shown(client.run)} has no {kind or 'object'} {shown(name)}"
        raise Gone(f"{missing}; it has {others or 'none'}")
    return str(kinds[0])


def _part(
    client: ObserverClient,
    kind: str,
    name: bytes,
    record: bytes,
    position: int = 0,
    length: bytes | None = None,
) -> dict[str, Any]:
    if preview := status_type(kind).preview(client, record):
        facts = {"via": preview.via, "bytes": preview.size, "structure": describe(preview.value)}
        return {**_UNLABELLED, **facts}
    span = slice(None)
    if record[:1] == BUNDLE_START:
        ((worker, version, steps, _),), (span,), place = unpack_bundle(record, position, 1)
    else:
        worker, version, steps, _, place = unpack_record(record)
    header: bytes | None
    if isinstance(place, bytes):
        via, size, header = "inline", len(place[span]), header_of(place[span])
    else:
        place, header = _follow(client, place, span)
        via, size = place.carrier, len(range(place.size)[span])
    found = None if header is None else structure(header, None if length is None else position)
    if length is not None and found and found.get("shape"):
        size = size * int(length) // max(1, found["shape"][0])
        found["shape"][0] = int(length)
    return {
        "name": names.unescape(name) if name else None,
        "worker": worker,
        "version": version,
        "steps": steps,
        "via": via,
        "bytes": size,
        "structure": found,
    }


def _follow(client: ObserverClient, place: Location, span: slice) -> tuple[Location, bytes | None]:
    """Where a payload is by now, and its header. That is None if it is out of reach from here."""
    while (header := _header_at(client, place, span)) is None:
        present = client.call(_WHERE, id=place.id).location
        if present is None:
            raise Gone("the item was freed while it was being read")
        if present.decode() in (str(place), "lost"):
            break
        place = parse_location(present.decode())
    return place, header


def _header_at(client: ObserverClient, place: Location, span: slice) -> bytes | None:
    if place.carrier == "redis":
        (data,) = chunks.read(client, [(place, None)])
        return None if data is None else header_of(data[span])
    # A GPU payload keeps its header in shared memory too, so the GPU is left alone.
    start, extra = (SLOT_HEAD.size, SLOT_OVERHEAD) if place.carrier == "cuda" else (0, 0)
    segment = shm.Mappings(client).segment(place.file)
    identity = place.slot, place.stamp, place.size
    if segment is None or not segment.holds(*identity) or place.size + extra > segment.slot_size:
        return None
    header = header_of(segment.data(place.slot, place.size + extra)[start:][span])
    return header if segment.holds(*identity) else None
