"""What objects with pacing share: its settings, a worker's version, and its messages."""

import functools
from collections.abc import Callable, Hashable
from typing import TypeAlias

from rl_transport._base.arguments import integer, version_label
from rl_transport._run.settings import Setting, optional, positive

Version: TypeAlias = int | Callable[[], int | None] | None
"""Only newer weights make room, so a worker may give a function that is called before each try."""

SETTINGS = {
    "max_lag": Setting(None, optional(functools.partial(integer, high=1000))),
    "per_version": Setting(None, optional(positive)),
}


def label_now(version: Version) -> int | None:
    return version_label(version() if callable(version) else version)


def line_of(version: Version) -> Hashable:
    """Equal for waits that would get the same answer. See `rounds`."""
    if not callable(version):
        return version
    return getattr(version, "__code__", None) or getattr(version, "__name__", id(version))


def held_back(title: str, played: int, current: int, elapsed: str) -> str:
    return (
        f"{title} has admitted no rollout of v{played} for {elapsed}: the trainer is at "
        f"v{current}, and has all that it can train on within max_lag. Newer weights are needed"
    )
