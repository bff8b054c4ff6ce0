"""Reading what a run holds and who is in it."""

import math
from dataclasses import dataclass
from typing import Any

from rl_transport._run import scripts
from rl_transport._run.member import Member, member_of
from rl_transport._run.settings import stored_settings
from rl_transport._server.names import unescape
from rl_transport._text import duration, printable

_COUNTERS = ("items", "bytes", "produced", "consumed")
_REASONS = ("overflow", "stale", "duplicate", "discarded", "lost", "corrupt", "dead_lettered")
_TIMES = ("reader_wait_us", "writer_wait_us")
_SEAT_NUMBERS = ("worker", "last", "playing", "version", "rank")
_SEAT_NAMES = ("agent", "reader")


@dataclass
class Inspection:
    stats: dict[str, Any]
    settings: dict[str, Any]
    handles: list[dict[str, Any]]


def inspect(
    member: Member, scope: str, *, with_seats: bool, deadline: float = math.inf, **context: Any
) -> Inspection:
    script = scripts.KINDS[scope.partition(":")[0]].inspect
    _, now, counters, settings, seats = member.call(
        script, scope=scope, deadline=deadline, with_seats=with_seats, **context
    )
    handles = [_handle(int(now), *seat) for seat in sorted(seats)]
    return Inspection(_stats(counters), stored_settings(scripts.fields_of(settings)), handles)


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
    now: int, seat: bytes, flat: list[bytes], seen: bytes | None, timeout: bytes | None
) -> dict[str, Any]:
    fields = scripts.fields_of(flat)
    handle = {
        "member": member_of(seat.decode()),
        "role": fields["role"],
        "state": "alive" if fields["state"] == "open" else fields["state"],
        "error": fields.get("error") or None,
        "silent_for": max(0, now - int(seen or fields["ended"])) / 1e6,
        "heartbeat_timeout": timeout and int(timeout) / 1e6,
    }
    handle.update((name, int(fields[name])) for name in _SEAT_NUMBERS if fields.get(name))
    handle.update((name, unescape(fields[name])) for name in _SEAT_NAMES if fields.get(name))
    return handle


def run_status(member: Member, name: str, deadline: float = math.inf) -> dict[str, Any]:
    _, now, scopes, listed = member.call(scripts.ROLL_CALL, deadline=deadline)
    members = {}
    for identifier, flat in listed:
        fields = scripts.fields_of(flat)
        members[identifier.decode()] = {
            "id": identifier.decode(),
            "host": fields["host"],
            "pid": int(fields["pid"]),
            "state": fields["state"],
            "error": fields.get("error") or None,
            "silent_for": max(0, int(now) - int(fields["seen"])) / 1e6,
            "weights": {},
        }
    objects = []
    for scope in sorted(scope.decode() for scope in scopes):
        kind, word, _ = scope.split(":")
        if kind in scripts.KINDS:  # a later version may have added kinds
            found = inspect(member, scope, with_seats=True, deadline=deadline)
            objects.append({"kind": kind, "name": unescape(word), **vars(found)})
    for entry in objects:
        for handle in entry["handles"]:
            if entry["kind"] == "weights" and "version" in handle and handle["member"] in members:
                members[handle["member"]]["weights"][entry["name"]] = handle["version"]
    workers = [
        {
            "episodes": entry["name"],
            **handle,
            "weights": members.get(handle["member"], {}).get("weights", {}),
        }
        for entry in objects
        for handle in entry["handles"]
        if handle["role"] == "publisher"
    ]
    workers.sort(key=lambda worker: (worker["episodes"], worker["worker"], worker["agent"]))
    return {"run": name, "members": list(members.values()), "workers": workers, "objects": objects}


def condition(handle: dict[str, Any]) -> str:
    """A handle's state in a few words."""
    silence = f"no heartbeat for {duration(handle['silent_for'])}"
    if handle["state"] == "dead":
        return f"dead, {silence}"
    if handle["state"] == "failed":
        return f"failed with {printable(handle['error'].strip().splitlines()[-1])}"
    if handle["state"] == "alive" and handle["silent_for"] > handle["heartbeat_timeout"] / 2:
        return silence
    return str(handle["state"])
