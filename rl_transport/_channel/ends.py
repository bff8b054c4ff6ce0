"""The ends that one handle has, which it opens when it first needs them in a process."""

import contextlib
import functools
import threading
from typing import TypeVar, cast

from rl_transport._base.errors import TransportError
from rl_transport._base.fork import reset_in_children
from rl_transport._base.interrupts import forget_watch
from rl_transport._channel.end import End
from rl_transport._run.client import ObjectClient, Part
from rl_transport._server import locks

_EndT = TypeVar("_EndT", bound=End)


class Ends(Part):
    """Stops them when the handle is closed or collected, and forgets them in a forked child."""

    def __init__(self, client: ObjectClient, via: str, compress: bool) -> None:
        self._client = client
        self._options = {"uses_sockets": via != "redis" and locks.SUPPORTED, "compress": compress}
        self._ends: dict[type[End], End] = {}
        self._lock = threading.Lock()
        self._watch: object = None
        client.attach(self)
        reset_in_children(self)

    def _after_fork(self) -> None:
        for end in self._ends.values():
            end.forget()
        self._ends, self._lock, self._watch = {}, threading.Lock(), None

    def opened(self, kind: type[_EndT]) -> _EndT | None:
        return cast(_EndT | None, self._ends.get(kind))

    def open(self, kind: type[_EndT]) -> _EndT:
        if (end := self._ends.get(kind)) is None:
            self._client.seat()
            with self._lock:
                stop = functools.partial(_close, self._client, self._ends)
                self._watch = self._watch or self._client.upkeep.defer_until_collected(self, stop)
                if (end := self._ends.get(kind)) is None:
                    end = self._ends[kind] = kind(self._client, **self._options)
            if self._client.is_closed:  # by another thread
                end.stop()
        end.start()
        return end  # type: ignore[return-value]

    def wind_down(self, has_failed: bool) -> None:
        for end in list(self._ends.values()):
            with contextlib.suppress(TransportError), self._client.briefly():
                end.part()

    def abandon(self) -> None:
        forget_watch(self._watch)
        _stop_all(self._ends)


def _stop_all(ends: dict[type[End], End]) -> None:
    for end in list(ends.values()):
        end.stop()


def _close(client: ObjectClient, ends: dict[type[End], End]) -> None:
    """The ends refer to the client, so that is not collected with its handle."""
    _stop_all(ends)
    client.close(None)
