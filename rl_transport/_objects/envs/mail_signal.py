"""A signal that brings the messages along, straight to the thread that waits for them.

A step is short, so waking through the listener's thread and then asking for the mailbox would be
much of its cost. One subscription delivers in order and without gaps for as long as it lasts.
Whenever that is in doubt, `is_stale` tells the owner to read the stored mailbox.
"""

import functools
import os
import select
import time

from rl_transport._base.errors import ConnectionLost, TransportError
from rl_transport._base.interrupts import ignoring, unless_interrupt, when_collected
from rl_transport._run.membership import Membership
from rl_transport._run.waiting import LockHold, Signal, Waiter
from rl_transport._server.connection import Connection, pack
from rl_transport._server.listener import SubscriptionWatchdog

_RECONNECT_PAUSE = 0.25
_SOCKET_SECONDS = 2.0


class MailSignal(Signal):
    """A subscription to one mailbox, on a connection of its own.

    Any thread may wait. Only one at a time may call `listen` and `take`.
    """

    def __init__(self, membership: Membership, news: bytes, mail: bytes) -> None:
        super().__init__(membership.listener, [news])
        self.is_stale = True
        self._server, self._mail = membership.server, mail
        self._connection: Connection | None = None
        self._next_attempt = 0.0
        self._is_closed = False
        self._watchdog: SubscriptionWatchdog | None = None
        # One waiting thread polls the connection. The others wait for it to stop.
        self._poller: dict[str, LockHold] = {}
        self._poller_has_stopped = Signal()
        pipe = self._wake_reader, self._wake_writer = os.pipe()
        # Not in `close`, when a thread may still poll.
        when_collected(self, *(functools.partial(os.close, end) for end in pipe))
        os.set_blocking(self._wake_writer, False)
        self._watch(None)

    def ring(self) -> None:
        self.is_stale = True
        self.wake()

    def wake(self) -> None:
        """Have waiting threads look again at what this process knows already."""
        super().ring()
        if self._poller:
            with ignoring(BlockingIOError):
                os.write(self._wake_writer, b"\0")
        self._poller_has_stopped.ring()

    def listen(self) -> None:
        """Subscribe if need be. Call it just after the server has answered, so it cannot hang."""
        node = self._server.topology.node_for(self._mail)
        if self._connection is not None and self._connection.node != node:
            self._disconnect()
        if (
            self._connection is None
            and not self._is_closed
            and time.monotonic() >= self._next_attempt
        ):
            self._next_attempt = time.monotonic() + _RECONNECT_PAUSE
            try:
                connection = self._server.take(node, _SOCKET_SECONDS)
                self._watch(connection)
                connection.send(pack(b"SSUBSCRIBE", self._mail))
            except unless_interrupt(ConnectionLost, TransportError):
                self._disconnect()

    def take(self) -> list[bytes]:
        """The messages that have arrived, without waiting."""
        connection, messages = self._connection, []
        if connection is None:
            self.is_stale = True
            return []
        assert self._watchdog is not None
        try:
            if not self._connection_alone.poll(0):
                self._watchdog.check()
                return []
            self._watchdog.heard()
            is_readable = True
            while is_readable:
                connection.fill()
                while (reply := connection.parsed()) is not False:
                    if not isinstance(reply, list) or reply[0] == b"sunsubscribe":
                        raise ConnectionLost("the channel has moved")
                    if reply[0] == b"smessage" and reply[2]:
                        messages.append(reply[2])
                    else:  # the subscription has begun, or the roster has changed
                        self.is_stale = True
                is_readable = bool(self._connection_alone.poll(0))
        except unless_interrupt(ConnectionLost, TransportError):
            self._disconnect()
        return messages

    def wait(self, seen: int, timeout: float, waiter: Waiter | None = None) -> None:
        """It polls a connection, so it always keeps its thread."""
        self.subscribe()
        started, stops = time.monotonic(), self._poller_has_stopped.rings
        turn = LockHold(self._poller, self._poller_has_stopped)
        if not turn.try_to_take():
            if self.rings == seen:
                self._poller_has_stopped.wait(stops, timeout)
            return
        with turn:
            limit = timeout if self._connection else min(timeout, _RECONNECT_PAUSE)
            if self.rings == seen and self._wake_reader in dict(self._both.poll(limit * 1000)):
                os.read(self._wake_reader, 4096)
            self.waited += time.monotonic() - started

    def resubscribe(self) -> None:
        """After an interrupt, which may have cut a message in half."""
        self._next_attempt = 0.0
        self._disconnect()

    def close(self) -> None:
        self._is_closed = True
        super().close()
        self._disconnect()

    def _watch(self, connection: Connection | None) -> None:
        alone, both = select.poll(), select.poll()
        both.register(self._wake_reader, select.POLLIN)
        for poller in (alone, both) if connection else ():
            poller.register(connection, select.POLLIN)  # type: ignore[arg-type]
        self._watchdog = SubscriptionWatchdog(self._server, connection) if connection else None
        self._connection_alone, self._both, self._connection = alone, both, connection
        self.ring()

    def _disconnect(self) -> None:
        connection = self._connection
        self._watch(None)
        if connection is not None:
            self._server.discard(connection)
