"""The state of a member or a handle, in words. Each comes as `Run.status()` lists it."""

from typing import Any, TypeAlias

from rl_transport._base.text import duration, printable, shown

Data: TypeAlias = dict[str, Any]
"""A run's status, or a part of it."""

_LONGEST_CONDITION = 160


def is_silent(each: Data) -> bool:
    """Only a living member declares another dead, so a run's last one is never more than silent."""
    return bool(
        each["state"] == "alive" and each["silent_for"] > (each["heartbeat_timeout"] or 0) / 2
    )


def is_present(member: Data) -> bool:
    return member["state"] == "alive" and not is_silent(member)


def condition(each: Data) -> str:
    silence = f"no heartbeat for {duration(each['silent_for'])}"
    if each["state"] == "dead":
        return f"dead, {silence}"
    if each["state"] == "failed":
        return f"failed with {printable(each['error'].strip().splitlines()[-1])}"
    return silence if is_silent(each) else str(each["state"])


def short_condition(each: Data) -> str:
    text: str = each["condition"]
    return text if len(text) <= _LONGEST_CONDITION else f"{text[:_LONGEST_CONDITION]}..."


def last_ending(status: Data) -> list[str]:
    """A clause on how the process that left last has ended, or none if it closed cleanly."""
    gone = [member for member in status["members"] if not is_present(member)]
    last = min(gone, key=lambda member: member["silent_for"], default=None)
    if last is None or last["state"] == "closed":
        return []
    verb = {"failed": "", "dead": "is ", "alive": "has had "}[last["state"]]
    return [f"{process_name(last)} {verb}{short_condition(last)}"]


def process_name(member: Data) -> str:
    if member["pid"] is None:
        return "a reader that is not connected"
    process = f"process {member['pid']} on {shown(member['host'])}"
    return f"{shown(member['role'])} ({process})" if member["role"] else process
