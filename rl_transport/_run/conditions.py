"""The state of a member or a handle, in words. Each comes as `Run.status()` lists it."""

from typing import Any, TypeAlias

from rl_transport._base.interrupts import ignoring
from rl_transport._base.text import duration, printable, shown

Data: TypeAlias = dict[str, Any]
"""A run's status, or a part of it."""

LAUNCHER_ROLE = "launch"

_LONGEST_CONDITION, _LONGEST_HEADLINE = 160, 1000


def headline(error: BaseException) -> str:
    """An error's type and first line. That of a group also has its first member's."""
    kind = type(error)
    module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    lines: list[str] = []
    with ignoring(Exception):  # its __str__ may be at fault too
        lines = str(error).strip().splitlines()[:1]
    text = ": ".join([module + kind.__qualname__, *lines])
    if any(base.__name__ == "BaseExceptionGroup" for base in kind.__mro__):
        text += f", first {headline(error.exceptions[0])}"  # type: ignore[attr-defined]
    return shortened(text, _LONGEST_HEADLINE)


def shortened(text: str, most: int = _LONGEST_CONDITION) -> str:
    return text if len(text) <= most else f"{text[:most]}..."


def is_silent(each: Data) -> bool:
    """Only a living member declares another dead, so a run's last one is never more than silent."""
    return bool(
        each["state"] == "alive" and each["silent_for"] > (each["heartbeat_timeout"] or 0) / 2
    )


def is_present(member: Data) -> bool:
    return member["state"] == "alive" and not is_silent(member)


def is_launcher(member: Data) -> bool:
    return bool(member["role"] == LAUNCHER_ROLE)


def condition(each: Data) -> str:
    silence = f"no heartbeat for {duration(each['silent_for'])}"
    if each["state"] == "dead":
        return f"dead, {silence}"
    if each["state"] == "failed":  # a stored traceback ends with its error's headline
        return f"failed with {printable(each['error'].strip().splitlines()[-1])}"
    return silence if is_silent(each) else str(each["state"])


def short_condition(each: Data) -> str:
    return shortened(each["condition"])


def last_ending(status: Data) -> list[str]:
    """A clause on how the process that left last has ended, or none if it closed cleanly.

    A launcher outlives the processes whose end has ended the job, so it counts only if alone.
    """
    gone = [member for member in status["members"] if not is_present(member)]
    last = min(gone, key=lambda each: (is_launcher(each), each["silent_for"]), default=None)
    if last is None or last["state"] == "closed":
        return []
    verb = {"failed": "", "dead": "is ", "alive": "has had "}[last["state"]]
    return [f"{process_name(last)} {verb}{short_condition(last)}"]


def process_name(member: Data) -> str:
    if member["pid"] is None:
        return "a reader that is not connected"
    process = f"process {member['pid']} on {shown(member['host'])}"
    return f"{shown(member['role'])} ({process})" if member["role"] else process
