"""Reading what a run holds and who is in it."""

from dataclasses import dataclass
from typing import Any

from rl_transport._base.errors import Gone
from rl_transport._base.text import duration, printable
from rl_transport._run import scripts
from rl_transport._run.activity import NOTE_SECONDS, add_activities, is_silent
from rl_transport._run.diagnosis import diagnose
from rl_transport._run.member import Member, member_of
from rl_transport._run.settings import stored_settings
from rl_transport._run.waiting import crowd_factor
from rl_transport._server.names import unescape

_COUNTERS = ("items", "bytes", "produced", "consumed")
_REASONS = ("overflow", "stale", "duplicate", "discarded", "lost", "corrupt", "dead_lettered")
_TIMES = ("reader_wait_us", "writer_wait_us")
_SEAT_NUMBERS = ("worker", "last", "playing", "version", "ordinal", "rank")
_SEAT_NAMES = ("agent", "reader")


@dataclass
class Inspection:
    stats: dict[str, Any]
    settings: dict[str, Any]
    handles: list[dict[str, Any]]
    waits: list[dict[str, Any]]
    contents: list[Any]
    """What the kind's own script lists, as it comes."""


def inspect(
    member: Member,
    scope: str,
    *,
    with_seats: bool,
    born: str = "",
    **context: Any,
) -> Inspection:
    """With `born`, raises `Gone` unless the object is the one that was made at that time."""
    script = scripts.KINDS[scope.partition(":")[0]].inspect
    found = member.call(script, scope=scope, with_waits=with_seats, **context)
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
    handles = [_handle(now, *seat) for seat in seats]
    waits = [_wait(now, scripts.fields_of(flat)) for flat in found.waits]
    lasts = NOTE_SECONDS * crowd_factor(found.members)
    waits += filter(None, (_noted_wait(now, seat, fields, lasts) for seat, fields, *_ in seats))
    stored = stored_settings(scripts.fields_of(found.settings))
    return Inspection(_stats(found.stats), stored, handles, waits, found.contents)


def _stats(flat: list[bytes]) -> dict[str, Any]:
    counters = dict.fromkeys((*_COUNTERS, *(f"dropped_{why}" for why in _REASONS), *_TIMES), 0)
    counters.update((name, int(value)) for name, value in scripts.fields_of(flat).items())
    stats: dict[str, Any] = {
        "dropped": sum(value for name, value in counters.items() if name.startswith("dropped_"))
    }
    for name, value in counters.items():
        measure, _, part = name.partition(":")  # of one group or stage
        if part:
            stats[f"{measure}:{unescape(part)}"] = value
        elif name.endswith("_us"):
            stats[name.removesuffix("us") + "seconds"] = value / 1e6
        else:
            stats[name] = value
    return stats


def _handle(
    now: int, seat: bytes, fields: dict[str, str], seen: bytes | None, timeout: bytes | None
) -> dict[str, Any]:
    handle: dict[str, Any] = {
        "member": member_of(seat.decode()),
        "role": fields["role"],
        "state": "alive" if fields["state"] == "open" else fields["state"],
        "error": fields.get("error") or None,
        "silent_for": max(0, now - int(seen or fields["ended"])) / 1e6,
        "heartbeat_timeout": timeout and int(timeout) / 1e6,
    }
    handle.update((name, int(fields[name])) for name in _SEAT_NUMBERS if fields.get(name))
    handle.update((name, unescape(fields[name])) for name in _SEAT_NAMES if fields.get(name))
    if handle["role"] == "table":
        handle["stages"] = sorted(unescape(name[6:]) for name in fields if name[:6] == "takes ")
    if handle["role"] == "publisher":
        handle["busy_for"] = max(0, now - int(fields.get("began") or fields["opened"])) / 1e6
        handle["episode_seconds"] = int(fields["usual"]) / 1e6 if "usual" in fields else None
    handle["condition"] = condition(handle)
    return handle


def _wait(now: int, fields: dict[str, str]) -> dict[str, Any]:
    wait: dict[str, Any] = {"for": fields["for"]}
    wait.update((name, int(fields[name])) for name in ("number", "worker") if fields.get(name))
    if "since" in fields:
        wait["seconds"] = max(0, now - int(fields["since"])) / 1e6
        wait["ids"] = [int(number) for number in fields["ids"].split()]
    return wait


def _noted_wait(
    now: int, seat: bytes, fields: dict[str, str], lasts: float
) -> dict[str, Any] | None:
    """What a seat has noted, as "time what [number [name]]", unless that has lapsed."""
    at, what, *details = fields.get("wait", "0 nothing").split()
    if now - int(at) > lasts * 1e6 or fields["state"] != "open":
        return None
    wait: dict[str, Any] = {"for": what, "member": member_of(seat.decode())}
    wait.update(("number", int(number)) for number in details[:1])
    wait.update(("name", unescape(name)) for name in details[1:])
    return wait


def run_status(member: Member, name: str) -> dict[str, Any]:
    listed: list[Any] = []
    for page in scripts.scan(member.call, scripts.ROLL_CALL):
        listed += page.members
    listed.sort(key=lambda each: _order_of_members(scripts.fields_of(each[1])))
    members = {}
    for identifier, flat in listed:
        if not (fields := scripts.fields_of(flat)):  # the run is being deleted
            continue
        known = members[identifier.decode()] = {
            "id": identifier.decode(),
            "host": fields["host"],
            "pid": int(fields["pid"]),
            "role": unescape(fields["role"]) if fields.get("role") else None,
            "state": fields["state"],
            "error": fields.get("error") or None,
            "silent_for": max(0, page.now - int(fields["seen"])) / 1e6,
            "heartbeat_timeout": int(fields["timeout"]) / 1e6,
            "weights": {},
            "lag": {},
        }
        known["condition"] = condition(known)
    objects = []
    for scope in sorted(scope.decode() for scope in page.scopes):
        kind, word, _ = scope.split(":")
        if kind in scripts.KINDS:  # a later version may have added kinds
            found = inspect(member, scope, with_seats=True)
            objects.append(entry := {"kind": kind, "name": unescape(word), **vars(found)})
            contents = entry.pop("contents")
            if kind == "weights":
                entry["versions"] = _versions(contents, found.handles, members)
                _add_lags(entry, members)
            elif kind == "table":
                entry["stages"] = _stages(contents, found, members)
    workers = [
        {
            "episodes": entry["name"],
            **handle,
            "weights": members.get(handle["member"], {}).get("weights", {}),
            "lag": members.get(handle["member"], {}).get("lag", {}),
        }
        for entry in objects
        for handle in entry["handles"]
        if handle["role"] == "publisher"
    ]
    workers.sort(key=lambda worker: (worker["episodes"], worker["worker"], worker["agent"]))
    add_activities(workers, objects)
    status = {"run": name, "members": [*members.values()], "workers": workers, "objects": objects}
    return {**status, "diagnosis": diagnose(status)}


def _add_lags(entry: dict[str, Any], members: dict[str, Any]) -> None:
    """Notes for each member the version that it has, and how many have been published since.

    That is the newest version of any of its handles, since others may read on the side.
    """
    stats, readers = entry["stats"], []
    for handle in entry["handles"]:
        ordinal = handle.pop("ordinal", None)
        if "version" in handle and handle["member"] in members:
            if ordinal is None:  # a seat need not have one, and then only labels can be compared
                lag = stats.get("version", handle["version"]) - handle["version"]
            else:
                lag = stats["produced"] - ordinal
            readers.append((max(0, lag), handle))
    for lag, handle in sorted(readers, key=lambda reader: reader[0]):
        known = members[handle["member"]]
        known["weights"].setdefault(entry["name"], handle["version"])
        known["lag"].setdefault(entry["name"], lag)


def _versions(
    contents: list[Any], handles: list[Any], members: dict[str, Any]
) -> list[dict[str, Any]]:
    """The stored versions of weights. A member's id starts with the tag of its host."""
    listed, flat = contents
    hosts = {key[:8]: each["host"] for key, each in members.items() if each["state"] == "alive"}
    on_hosts = {tag: set(serials.split()) for tag, serials in scripts.fields_of(flat).items()}
    versions = []
    for serial, is_retained, entry in sorted(listed):
        label, size, _, *of_pieces = entry.decode().split()
        size, cost, writers_host = of_pieces or (size, size, "-")
        if of_pieces:
            tags = {tag for tag in on_hosts if serial.decode() in on_hosts[tag]} | {writers_host}
        else:  # a single record is kept only by the processes that have read it
            tags = {each["member"][:8] for each in handles if each.get("version") == int(label)}
        versions.append(
            {
                "version": int(label),
                "bytes": int(size),
                "cost": int(cost),
                "retained": bool(is_retained),
                "hosts": sorted(hosts[tag] for tag in tags & hosts.keys()),
            }
        )
    return versions


def _stages(contents: list[Any], found: Inspection, members: dict[str, Any]) -> dict[str, Any]:
    """How many handles read each stage of a table, and who holds its oldest lease."""
    living = [handle for handle in found.handles if handle["state"] == "alive"]
    stages: dict[str, Any] = {
        stage: {"readers": sum(stage in each["stages"] for each in living), "oldest_lease": None}
        for stage in map(unescape, found.settings.get("stages", ()))
    }
    for stage, age, seat, rows, first in contents:
        holder = members.get(member_of(seat.decode()), {})
        stages[unescape(stage)]["oldest_lease"] = {
            "seconds": int(age) / 1e6,
            "rows": int(rows),
            "first_row": int(first),
            "member": holder.get("id"),
            **{field: holder.get(field) for field in ("role", "pid", "host")},
        }
    return stages


def _order_of_members(fields: dict[str, str]) -> tuple[bool, int]:
    """The living in order of joining, and then the others as they are listed."""
    is_alive = fields.get("state") == "alive"
    return not is_alive, int(fields["joined"]) if is_alive else 0


def condition(handle: dict[str, Any]) -> str:
    """A handle's or a member's state in a few words."""
    silence = f"no heartbeat for {duration(handle['silent_for'])}"
    if handle["state"] == "dead":
        return f"dead, {silence}"
    if handle["state"] == "failed":
        return f"failed with {printable(handle['error'].strip().splitlines()[-1])}"
    if is_silent(handle):
        return silence
    return str(handle["state"])
