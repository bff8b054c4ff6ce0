"""A signal that brings the messages along, straight to the thread that waits for them.

A step is short, so waking through the listener's thread and then asking for the mailbox would be
much of its cost. One subscription delivers in order and without gaps for as long as it lasts.
Whenever that is in doubt, `is_stale` tells the owner to read the stored mailbox.
"""

import contextlib
import os
import select
import time
import weakref

from rl_transport._errors import TransportError
from rl_transport._run.link import Link
from rl_transport._run.waiting import Signal
from rl_transport._server.wire import Wire, pack

_RECONNECT_PAUSE = 0.25
_SOCKET_SECONDS = 2.0


class Doorbell(Signal):
    """Any thread may wait. Only one at a time may call `listen` and `take`."""

    def __init__(self, link: Link, news: bytes, mail: bytes) -> None:
        super().__init__(link.listener, [news])
        self.is_stale = True
        self._server, self._mail = link.server, mail
        self._wire: Wire | None = None
        self._next_attempt = 0.0
        self._is_polling = self._is_closed = False
        self._ear, self._clapper = os.pipe()
        os.set_blocking(self._clapper, False)
        self._watch(None)
        for end in (self._ear, self._clapper):  # not in `close`, when a thread may still poll
            weakref.finalize(self, os.close, end).atexit = False

    def ring(self) -> None:
        self.is_stale = True
        self.wake()

    def wake(self) -> None:
        """Have waiting threads look again at what this process knows already."""
        with self._condition:
            super().ring()
            if self._is_polling:
                with contextlib.suppress(OSError):
                    os.write(self._clapper, b"\0")

    def listen(self) -> None:
        """Subscribe if need be. For a moment when the server has just answered."""
        node = self._server.topology.node_for(self._mail)
        if self._wire is not None and self._wire.node != node:
            self._hang_up()
        if self._wire is None and not self._is_closed and time.monotonic() >= self._next_attempt:
            self._next_attempt = time.monotonic() + _RECONNECT_PAUSE
            try:
                wire = self._server.take(node, _SOCKET_SECONDS)
                self._watch(wire)
                wire.send(pack(b"SSUBSCRIBE", self._mail))
            except (OSError, TransportError):
                self._hang_up()

    def take(self) -> list[bytes]:
        """The messages that have arrived, without waiting."""
        wire, messages = self._wire, []
        if wire is None:
            self.is_stale = True
            return []
        try:
            while self._wire_alone.poll(0):
                wire.fill()
                while (reply := wire.parsed()) is not False:
                    if not isinstance(reply, list) or reply[0] == b"sunsubscribe":
                        raise ConnectionError("the channel has moved")
                    if reply[0] == b"smessage" and reply[2]:
                        messages.append(reply[2])
                    else:  # the subscription has begun, or the roster has changed
                        self.is_stale = True
        except (OSError, TransportError):
            self._hang_up()
        return messages

    def wait(self, seen: int, timeout: float) -> None:
        self.subscribe()
        started = time.monotonic()
        with self._condition:
            if self.rings != seen:
                return
            if self._is_polling:
                self._condition.wait(timeout)
                return
            self._is_polling = True
        try:
            limit = timeout if self._wire else min(timeout, _RECONNECT_PAUSE)
            if self._ear in dict(self._both.poll(limit * 1000)):
                os.read(self._ear, 4096)
        finally:
            with self._condition:
                self._is_polling = False
                self.waited += time.monotonic() - started
                self._condition.notify_all()  # another thread may have to poll now

    def close(self) -> None:
        self._is_closed = True
        super().close()
        self._hang_up()

    def _watch(self, wire: Wire | None) -> None:
        alone, both = select.poll(), select.poll()
        both.register(self._ear, select.POLLIN)
        for poller in (alone, both) if wire else ():
            poller.register(wire, select.POLLIN)  # type: ignore[arg-type]
        self._wire_alone, self._both, self._wire = alone, both, wire
        self.ring()

    def _hang_up(self) -> None:
        wire = self._wire
        self._watch(None)
        if wire is not None:
            self._server.discard(wire)
