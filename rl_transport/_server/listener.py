"""Pub/sub, used only to wake waiting threads. What it announces is always stored as well."""

import contextlib
import select
import socket
import threading
from collections.abc import Callable, Iterable

from rl_transport._errors import TransportError
from rl_transport._server.server import SOCKET_TIMEOUT, Server
from rl_transport._server.wire import Wire, pack

_RECONNECT_PAUSE = 0.25


class Listener:
    """Calls back on a message, and whenever a subscription starts, since one may be missed."""

    def __init__(self, server: Server, key: bytes) -> None:
        self._server = server
        self._key = key
        self._callbacks: dict[bytes, tuple[Callable[[], None], ...]] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._bell: tuple[socket.socket, socket.socket] | None = None
        self._thread = threading.Thread(target=self._run, name="rl_transport-listener", daemon=True)

    def add(self, channels: Iterable[bytes], callback: Callable[[], None]) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            for channel in channels:
                self._callbacks[channel] = (*self._callbacks.get(channel, ()), callback)
            if self._bell is None:
                self._bell = socket.socketpair()
                self._bell[1].setblocking(False)
                self._thread.start()
            self._ring()

    def remove(self, channels: Iterable[bytes], callback: Callable[[], None]) -> None:
        with self._lock:
            for channel in channels:
                others = tuple(c for c in self._callbacks.pop(channel, ()) if c != callback)
                if others:
                    self._callbacks[channel] = others
            self._ring()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._ring()
        if self._bell is not None:
            self._thread.join(1.0)

    def _ring(self) -> None:
        """Only the listening thread touches the connection; this makes it look up."""
        if self._bell is not None:
            with contextlib.suppress(OSError):
                self._bell[1].send(b"\0")

    def _run(self) -> None:
        assert self._bell is not None
        with self._bell[0] as bell, self._bell[1]:
            while not self._closed.is_set():
                with contextlib.suppress(OSError, TransportError):
                    wire = self._server.take(
                        self._server.topology.node_for(self._key), SOCKET_TIMEOUT
                    )
                    try:
                        self._listen(wire, bell)
                    finally:
                        self._server.discard(wire)
                self._closed.wait(_RECONNECT_PAUSE)

    def _listen(self, wire: Wire, bell: socket.socket) -> None:
        """Returns when the connection is of no more use."""
        poller = select.poll()
        poller.register(wire.fileno(), select.POLLIN)
        poller.register(bell, select.POLLIN)
        subscribed = self._resubscribe(wire, set())
        leaving: set[bytes] = set()
        while not self._closed.is_set():
            ready = dict(poller.poll(2000))
            if not ready and wire.node != self._server.topology.node_for(self._key):
                return
            if bell.fileno() in ready:
                bell.recv(4096)
                before, subscribed = subscribed, self._resubscribe(wire, subscribed)
                leaving |= before - subscribed
            if wire.fileno() in ready:
                wire.fill()
            while (message := wire.parsed()) is not False:
                if not isinstance(message, list):
                    return
                kind, channel = message[:2]
                if kind == b"sunsubscribe" and channel not in leaving:  # the slot has moved
                    return
                if kind == b"sunsubscribe":
                    leaving.discard(channel)
                for callback in self._callbacks.get(channel, ()):
                    callback()

    def _resubscribe(self, wire: Wire, subscribed: set[bytes]) -> set[bytes]:
        with self._lock:
            wanted = set(self._callbacks)
        if wanted - subscribed:
            wire.send(pack(b"SSUBSCRIBE", *(wanted - subscribed)))
        if subscribed - wanted:
            wire.send(pack(b"SUNSUBSCRIBE", *(subscribed - wanted)))
        return wanted
