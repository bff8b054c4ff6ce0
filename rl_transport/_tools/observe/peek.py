"""Finding one stored item of any kind of object, and the headers of its parts."""

import functools
from typing import Any

from rl_transport._base.errors import Gone
from rl_transport._base.text import shown
from rl_transport._objects.trajectories.layout import Layout
from rl_transport._objects.weights.manifest import (
    Manifest,
    is_packed,
    manifest_from,
    size_of,
    unpack,
)
from rl_transport._payload import chunks, shm
from rl_transport._payload.cuda.control import SLOT_HEAD, SLOT_OVERHEAD
from rl_transport._payload.record import Location, parse_location, unpack_record
from rl_transport._run.scripts import KINDS, Scripts
from rl_transport._server import names
from rl_transport._server.script import Script
from rl_transport._tools.observe import replies
from rl_transport._tools.observe.onlooker import Onlooker
from rl_transport._tools.observe.structure import (
    header_of,
    structure,
    structure_of_fields,
    structure_of_steps,
)

_UNLABELLED = dict.fromkeys(("name", "worker", "version", "steps"))
_WHERE = Scripts("observe").read_only("where", "id").replying(replies.Where)


@functools.cache
def _script(kind: str) -> Script[Any]:
    """Gives the item's key and its parts: each a name, a record and, in a bundle, a length."""
    return Scripts("observe", kind).read_only(kind, "key").replying(replies.Peeked)


def peek(onlooker: Onlooker, name: str, key: int | None, kind: str | None) -> dict[str, Any]:
    kind = _kind_of(onlooker, name, kind)
    title = f"{kind} {shown(name)} of run {shown(onlooker.run)}"
    found = onlooker.read(_script(kind), f"{kind}:{names.escape(name)}:", key=key)
    if not found.parts:
        raise Gone(f"nothing is stored in {title}" + ("" if key is None else f" under key {key}"))
    if kind == "trajectories":
        parts = [_step(Layout(found.parts[0][1]))]
    else:
        parts = [_part(onlooker, kind == "weights", *part) for part in sorted(found.parts)]
    return {"run": onlooker.run, "kind": kind, "name": name, "key": found.key, "parts": parts}


def _kind_of(onlooker: Onlooker, name: str, kind: str | None) -> str:
    word = names.word("name", name)
    stored = sorted(scope.decode().split(":")[:2] for scope in onlooker.scopes)
    kinds = [each for each, its in stored if its == word and each in KINDS and kind in (None, each)]
    if len(kinds) > 1:
        raise ValueError(f"say which kind of {shown(name)} is meant: {' or '.join(kinds)}")
    if not kinds:
        others = ", ".join(f"{each} {shown(names.unescape(its))}" for each, its in stored[:20])
        missing = f"run {shown(onlooker.run)} has no {kind or 'object'} {shown(name)}"
        raise Gone(f"{missing}; it has {others or 'none'}")
    return str(kinds[0])


def _step(layout: Layout) -> dict[str, Any]:
    facts = {"via": "redis", "bytes": layout.step_bytes}
    return {**_UNLABELLED, **facts, "structure": structure_of_steps(layout)}


def _part(
    onlooker: Onlooker, is_weights: bool, name: bytes, record: bytes, length: bytes | None = None
) -> dict[str, Any]:
    worker, version, steps, _, place = unpack_record(record)
    header: bytes | None
    if (manifest := _manifest_at(onlooker, place) if is_weights else None) is not None:
        slots = {piece.slot.partition(":")[0] or "redis" for piece in manifest.pieces}
        facts = {"via": min(slots, default="redis"), "bytes": size_of(manifest)}
        return {**_UNLABELLED, **facts, "structure": structure_of_fields(manifest.fields)}
    if isinstance(place, bytes):
        via, size, header = "inline", len(place), header_of(place)
    else:
        place, header = _follow(onlooker, place)
        via, size = place.carrier, place.size
    found = None if header is None else structure(header)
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


def _manifest_at(onlooker: Onlooker, place: bytes | Location) -> Manifest | None:
    """None for a version that is one record. A manifest is never left in a slot."""
    data: Any = place
    if isinstance(place, Location):
        (data,) = chunks.read(onlooker, [place]) if place.carrier == "redis" else (None,)
    return manifest_from(unpack(data)) if data is not None and is_packed(data) else None


def _follow(onlooker: Onlooker, place: Location) -> tuple[Location, bytes | None]:
    """Where a payload is by now, and its header. That is None if it is out of reach from here."""
    while (header := _header_at(onlooker, place)) is None:
        present = onlooker.read(_WHERE, id=place.id).location
        if present is None:
            raise Gone("the item was freed while it was being read")
        if present.decode() in (str(place), "lost"):
            break
        place = parse_location(present.decode())
    return place, header


def _header_at(onlooker: Onlooker, place: Location) -> bytes | None:
    if place.carrier == "redis":
        (data,) = chunks.read(onlooker, [place])
        return None if data is None else header_of(data)
    # A GPU payload keeps its header in shared memory too, so the GPU is left alone.
    start, extra = (SLOT_HEAD.size, SLOT_OVERHEAD) if place.carrier == "cuda" else (0, 0)
    segment = shm.Mappings(onlooker).segment(place.file)
    identity = place.slot, place.stamp, place.size
    if segment is None or not segment.holds(*identity) or place.size + extra > segment.slot_size:
        return None
    header = header_of(segment.data(place.slot, place.size + extra)[start:])
    return header if segment.holds(*identity) else None
