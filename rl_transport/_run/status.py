"""Reading what a run holds and who is in it. Each kind adds its own through `ObjectStatus`."""

from dataclasses import dataclass
from typing import Any

from rl_transport._base.errors import Gone
from rl_transport._run import scripts
from rl_transport._run.conditions import Data, condition
from rl_transport._run.diagnosis import diagnose
from rl_transport._run.launch import read_launch
from rl_transport._run.member import Member, member_of
from rl_transport._run.object_status import STATUS_TYPES, ObjectStatus, objects_in, status_type
from rl_transport._run.settings import stored_settings
from rl_transport._run.waiting import POLL_SECONDS, crowd_factor
from rl_transport._server.names import unescape

NOTE_SECONDS = 2.5 * POLL_SECONDS
"""A caller that still waits renews its note within this time, so an older note has lapsed."""

_COUNTERS = ("items", "bytes", "produced", "consumed")
_REASONS = ("overflow", "stale", "duplicate", "discarded", "lost", "corrupt", "dead_lettered")
_TIMES = ("reader_wait_us", "writer_wait_us")


@dataclass
class Inspection:
    """What the server knows of one object. The lists are filled only `with_seats`."""

    stats: Data
    settings: Data
    handles: list[Data]
    waits: list[Data]
    contents: list[Any]
    """What `contents` in the kind's hooks.lua returns."""


def inspect(
    member: Member,
    scope: str,
    *,
    with_seats: bool,
    born: str = "",
    **context: Any,
) -> Inspection:
    """With `born`, raises `Gone` unless the object is the one that was made at that time."""
    kind = scope.partition(":")[0]
    found = member.call(scripts.KINDS[kind].inspect, scope=scope, with_waits=with_seats, **context)
    if found.status == b"unseated" or (
        born and scripts.fields_of(found.settings).get(":born", born) != born
    ):
        raise Gone("the object has been deleted")
    now = found.now
    listed: dict[bytes, Any] = {}
    pages = scripts.scan(member.call, scripts.SEATS, scope=scope)
    for page in pages if with_seats else ():
        now = page.now
        for seat, flat, *heartbeat in page.seats:
            listed[seat] = seat, scripts.fields_of(flat), *heartbeat
    seats = [listed[seat] for seat in sorted(listed) if listed[seat][1]]
    handles = [_handle(status_type(kind), now, *seat) for seat in seats]
    waits = [
        {"for": fields["for"], **status_type(kind).read_wait(fields, now)}
        for fields in map(scripts.fields_of, found.waits)
    ]
    lasts = NOTE_SECONDS * crowd_factor(len(seats), crowd_factor(found.members))
    waits += filter(None, (_noted_wait(now, seat, fields, lasts) for seat, fields, *_ in seats))
    stored = stored_settings(scripts.fields_of(found.settings))
    return Inspection(_stats(found.stats), stored, handles, waits, found.contents)


def _stats(flat: list[bytes]) -> Data:
    counters = dict.fromkeys((*_COUNTERS, *(f"dropped_{why}" for why in _REASONS), *_TIMES), 0)
    counters.update((name, int(value)) for name, value in scripts.fields_of(flat).items())
    stats: Data = {
        "dropped": sum(value for name, value in counters.items() if name.startswith("dropped_"))
    }
    for name, value in counters.items():
        measure, _, part = name.partition(":")  # of one group or stage
        is_time = measure.endswith("_us")
        measure = measure.removesuffix("us") + "seconds" if is_time else measure
        stats[f"{measure}:{unescape(part)}" if part else measure] = (
            value / 1e6 if is_time else value
        )
    return stats


def _handle(
    kind: type[ObjectStatus],
    now: int,
    seat: bytes,
    fields: dict[str, str],
    seen: bytes | None,
    timeout: bytes | None,
) -> Data:
    handle: Data = {
        "member": member_of(seat.decode()),
        "role": fields["role"],
        "state": "alive" if fields["state"] == "open" else fields["state"],
        "error": fields.get("error") or None,
        "silent_for": max(0, now - int(seen or fields["ended"])) / 1e6,
        "heartbeat_timeout": timeout and int(timeout) / 1e6,
    }
    numbers = (*kind.seat_numbers, "rank")
    handle.update((name, int(fields[name])) for name in numbers if fields.get(name))
    if fields.get("reader"):
        handle["reader"] = unescape(fields["reader"])
    handle.update(kind.read_seat(fields, now))
    handle["condition"] = condition(handle)
    return handle


def _noted_wait(now: int, seat: bytes, fields: dict[str, str], lasts: float) -> Data | None:
    """What a seat has noted, as "time what [number [name]]", unless that has lapsed."""
    at, what, *details = fields.get("wait", "0 nothing").split()
    if now - int(at) > lasts * 1e6 or fields["state"] != "open":
        return None
    wait: Data = {"for": what, "member": member_of(seat.decode())}
    wait.update(("number", int(number)) for number in details[:1])
    wait.update(("name", unescape(name)) for name in details[1:])
    return wait


def run_status(member: Member, name: str) -> Data:
    listed: list[Any] = []
    for page in scripts.scan(member.call, scripts.ROLL_CALL):
        listed += page.members
    listed.sort(key=lambda each: _order_of_members(scripts.fields_of(each[1])))
    members = [
        _member(page.now, identifier.decode(), fields)
        for identifier, flat in listed
        if (fields := scripts.fields_of(flat))  # it has none while the run is being deleted
    ]
    objects, contents = [], []
    for scope in sorted(scope.decode() for scope in page.scopes):
        kind, word, _ = scope.split(":")
        if kind in scripts.KINDS:  # a later version may have added kinds
            found = inspect(member, scope, with_seats=True)
            entry: Data = {"kind": kind, "name": unescape(word), **vars(found)}
            contents.append(entry.pop("contents"))
            objects.append(entry)
    launch = read_launch(member)
    status: Data = {"run": name, "launch": launch.status, "losses": launch.losses}
    status |= {"members": members, "omits_members": bool(page.has_forgotten)}
    status |= {"workers": [], "objects": objects}
    for each, its_contents in zip(objects_in(status), contents, strict=True):
        each.complete(its_contents)
    return {**status, "diagnosis": diagnose(status)}


def _member(now: int, identifier: str, fields: dict[str, str]) -> Data:
    member: Data = {
        "id": identifier,
        "host": fields["host"],
        "pid": int(fields["pid"]),
        "role": unescape(fields["role"]) if fields.get("role") else None,
        "state": fields["state"],
        "error": fields.get("error") or None,
        "silent_for": max(0, now - int(fields["seen"])) / 1e6,
        "heartbeat_timeout": int(fields["timeout"]) / 1e6,
        **{key: {} for kind in STATUS_TYPES.values() for key in kind.member_keys},
    }
    return {**member, "condition": condition(member)}


def _order_of_members(fields: dict[str, str]) -> tuple[bool, int]:
    """The living in order of joining, and then the others as they are listed."""
    is_alive = fields.get("state") == "alive"
    return not is_alive, int(fields["joined"]) if is_alive else 0
