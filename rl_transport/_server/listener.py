"""Pub/sub, used only to wake waiting threads. What it announces is always stored as well."""

import contextlib
import select
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterable

from rl_transport._base.errors import ConnectionLost, TransportError
from rl_transport._base.interrupts import start_thread
from rl_transport._server.connection import Connection, pack
from rl_transport._server.server import SOCKET_TIMEOUT, Server

_RECONNECT_PAUSE = 0.25
_QUIET_SECONDS = 10.0
_ANSWER_SECONDS = 5.0


class SubscriptionWatchdog:
    """Notices that a subscription has gone deaf, as when a proxy drops it without a reset."""

    def __init__(self, server: Server, connection: Connection) -> None:
        self._server = server
        self._connection = connection
        self.heard()

    def heard(self) -> None:
        self._heard_at = time.monotonic()
        self._asked_at: float | None = None

    def check(self) -> None:
        """Call this when there is nothing to read. Raises ConnectionLost if it is deaf."""
        now = time.monotonic()
        if self._asked_at is not None:
            if now - self._asked_at > _ANSWER_SECONDS:
                raise ConnectionLost("the subscription does not answer")
        elif now - self._heard_at > _QUIET_SECONDS or self._server.last_silence > self._heard_at:
            self._connection.send(pack(b"PING"))
            self._asked_at = now


class Listener:
    """Calls back on a message, and whenever a subscription starts, since one may be missed."""

    def __init__(self, server: Server, key: bytes) -> None:
        self._server = server
        self._key = key
        self._callbacks: dict[bytes, tuple[Callable[[], None], ...]] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._bell: tuple[socket.socket, socket.socket] | None = None
        self._thread: threading.Thread | None = None

    @property
    def crowd_factor(self) -> float:
        return self._server.crowd_factor

    def count(self, channel: bytes) -> int:
        """How many listen to it in this member."""
        return len(self._callbacks.get(channel, ()))

    def add(self, channels: Collection[bytes], callback: Callable[[], None]) -> None:
        """Adding the same callback again changes nothing."""
        with self._lock:
            if self._closed:
                return
            starts_none = all(channel in self._callbacks for channel in channels)
            for channel in channels:
                if callback not in (others := self._callbacks.get(channel, ())):
                    self._callbacks[channel] = (*others, callback)
            if self._bell is None:
                bell = socket.socketpair()
                bell[1].setblocking(False)
                self._thread = start_thread("listener", lambda: self._run(bell))
                self._bell = bell
            self._ring()
        if starts_none:  # it may have missed a message all the same
            callback()

    def remove(self, channels: Iterable[bytes], callback: Callable[[], None]) -> None:
        with self._lock:
            for channel in channels:
                if others := tuple(c for c in self._callbacks.get(channel, ()) if c != callback):
                    self._callbacks[channel] = others
                else:
                    self._callbacks.pop(channel, None)
            self._ring()

    def close(self, patience: float) -> None:
        with self._lock:
            self._closed = True
            self._ring()
        if self._thread is not None and self._thread.is_alive():
            self._thread.join(patience)

    def _ring(self) -> None:
        """Only the listening thread touches the connection; this makes it look up."""
        if self._bell is not None and self._bell[1].fileno() >= 0:
            with contextlib.suppress(BlockingIOError):
                self._bell[1].send(b"\0")

    def _run(self, bell: tuple[socket.socket, socket.socket]) -> None:
        with self._lock:
            is_wanted = self._bell is bell  # not if `add` was interrupted
        while is_wanted and not self._closed:
            with contextlib.suppress(ConnectionLost, TransportError):
                connection = self._server.take(
                    self._server.topology.node_for(self._key), SOCKET_TIMEOUT
                )
                try:
                    self._listen(connection, bell[0])
                finally:
                    self._server.discard(connection)
            if not self._closed:
                time.sleep(_RECONNECT_PAUSE)
        with self._lock, bell[0], bell[1]:
            pass

    def _listen(self, connection: Connection, bell: socket.socket) -> None:
        """Returns when the connection is of no more use."""
        poller = select.poll()
        poller.register(connection.fileno(), select.POLLIN)
        poller.register(bell, select.POLLIN)
        subscribed = self._resubscribe(connection, set())
        leaving: set[bytes] = set()
        watchdog = SubscriptionWatchdog(self._server, connection)
        while not self._closed:
            ready = dict(poller.poll(1000 * max(2, self.crowd_factor)))
            if not ready and connection.node != self._server.topology.node_for(self._key):
                return
            if bell.fileno() in ready:
                bell.recv(4096)
                before, subscribed = subscribed, self._resubscribe(connection, subscribed)
                leaving |= before - subscribed
            # This thread may have stood still since the poll, if another one held the GIL.
            if connection.fileno() in ready or connection.fileno() in dict(poller.poll(0)):
                connection.fill()
                watchdog.heard()
            else:
                watchdog.check()
            while (message := connection.parsed()) is not False:
                if not isinstance(message, list):
                    return
                kind, channel = message[:2]
                if kind == b"sunsubscribe" and channel not in leaving:  # its shard has changed
                    return
                if kind == b"sunsubscribe":
                    leaving.discard(channel)
                for callback in self._callbacks.get(channel, ()):
                    callback()

    def _resubscribe(self, connection: Connection, subscribed: set[bytes]) -> set[bytes]:
        with self._lock:
            wanted = set(self._callbacks)
        if wanted - subscribed:
            connection.send(pack(b"SSUBSCRIBE", *(wanted - subscribed)))
        if subscribed - wanted:
            connection.send(pack(b"SUNSUBSCRIBE", *(subscribed - wanted)))
        return wanted
