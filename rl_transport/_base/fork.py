"""What a forked child must forget: its parent's threads, sockets, locks and leases.

An object with such state registers here, and is told in the child. Only short-lived objects, such
as a batch, compare process ids instead, since registering each would cost more than making it.
"""

import os
import time
import weakref
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

T = TypeVar("T")


class ForkAware(Protocol):
    """An object that knows what to forget in a child."""

    def _after_fork(self) -> None: ...


_watchers: "weakref.WeakSet[ForkAware]" = weakref.WeakSet()

forks = 0
"""Goes up on both sides of every fork."""
born = time.monotonic()
"""When this process was forked, or first imported the library."""


def reset_in_children(watcher: ForkAware) -> None:
    _watchers.add(watcher)


class PerProcess(Generic[T]):
    """Holds state that belongs to one process. A forked child makes its own."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self.here = make()
        reset_in_children(self)

    def _after_fork(self) -> None:
        self.here = self._make()


def _count() -> None:
    global forks
    forks += 1


def _reset() -> None:
    global born
    born = time.monotonic()
    for watcher in list(_watchers):
        watcher._after_fork()


os.register_at_fork(before=_count, after_in_child=_reset)
