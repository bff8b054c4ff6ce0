"""What a caller and a responder have in common: their links, and the upkeep of those."""

import contextlib
import functools
import socket
import threading
import time
from abc import ABC, abstractmethod
from typing import Any

from rl_transport._base.errors import (
    Closed,
    ConnectionLost,
    Fenced,
    Full,
    TransportError,
    Unavailable,
)
from rl_transport._base.interrupts import Wakeup, start_thread, unless_interrupt
from rl_transport._base.operations import dismiss, on_failure, operation
from rl_transport._base.text import log
from rl_transport._channel.inbox import Inbox, RedisLink, Sending
from rl_transport._channel.links import RECEIVED_BYTES, Link, SocketLink
from rl_transport._channel.packets import GONE, Message
from rl_transport._channel.pump import READ, WRITE, Pump
from rl_transport._payload.arena import Arena
from rl_transport._payload.payloads import Payloads
from rl_transport._payload.reader import Reading
from rl_transport._payload.record import Location
from rl_transport._run.client import ObjectClient, Seat
from rl_transport._run.waiting import POLL_SECONDS
from rl_transport._server.connection import Connection
from rl_transport._values.codec import decode
from rl_transport._values.codec.compression import is_packed, unpacked

OUT_OF_REACH: Any = object()
"""Stands for a value whose slot has been freed, or has gone with its process."""

_CURRENT_SECONDS = 0.002
_RECONNECT_SECONDS = 0.1
_SENDING_SECONDS = 2.0
"""Sending holds the lock, so it gives up on a silent server early."""
_STOPPING_SECONDS = 1.0


class End(ABC):
    """One end of a channel, in one process. A thread of its own makes all calls of scripts.

    Nothing refers from here to the handle, whose `Ends` stop this when it is closed or collected.
    """

    own_list = peers_list = topic = ""
    """The names of its list in Redis and of its peers', and the topic that announces news."""

    def __init__(self, client: ObjectClient, *, uses_sockets: bool, compress: bool = False) -> None:
        self.client = client
        self.failure: Exception | None = None
        """Why it cannot be used any more."""
        self._uses_sockets = uses_sockets
        self._compress = compress
        self._server = client.membership.server
        self._lock = threading.RLock()  # a signal handler may close the handle
        self._seat: Seat | None = None
        self._links: set[Link] = set()
        self._redis_links: dict[bytes, RedisLink] = {}
        self._sending = Sending(self._server, self._ask_for_upkeep)
        self._inbox: Inbox | None = None
        self._connected_at = 0.0
        self._upkeep = Wakeup()
        self._has_news = True
        self._threads: dict[int, object] = {}
        self._received = memoryview(bytearray(RECEIVED_BYTES))
        self.pump = Pump()

    @abstractmethod
    def _on_message(self, link: Link, message: Message) -> None:
        """With the lock."""

    @abstractmethod
    def _on_closed(self, link: Link) -> None:
        """With the lock."""

    @abstractmethod
    def _keep_up(self, seat: Seat, has_news: bool) -> None:
        """About once a second, and when there is news. It may wait for the server."""

    @abstractmethod
    def _on_error(self, error: Exception) -> None:
        """Those who wait are to get it."""

    def _on_stranger(self, peer: str) -> RedisLink | None:
        """The link for a seat that has pushed to this end's list for the first time."""
        return None

    # Links.

    def _key_of(self, name: str, seat: str) -> bytes:
        return self.client.channel(f"{name}:{seat}")

    def _link_by_socket(self, peer: str, opened: socket.socket) -> SocketLink:
        link = SocketLink(peer, opened, self._arena, self._watch_backlog)
        self._links.add(link)
        self.pump.watch(opened, functools.partial(self._read_socket, link))
        return link

    def _link_by_redis(self, peer: str) -> RedisLink:
        assert self._seat is not None
        own, key = self._seat.id, self._key_of(self.peers_list, peer)
        own_key = self._key_of(self.own_list, own)
        link = RedisLink(peer, key, own, own_key, self._sending, self._compress)
        self._links.add(link)
        self._redis_links[peer.encode()] = link
        return link

    def _close_link(self, link: Link) -> None:
        """It is repeated after an interrupt, or calls would wait on a link that nobody reads."""
        on_failure(link, functools.partial(self._close_link, link))
        with self._lock:
            if isinstance(link, SocketLink):
                self.pump.unwatch(link.socket)
            elif self._redis_links.get(link.peer.encode()) is link:
                del self._redis_links[link.peer.encode()]
            link.close()
            self.pump.backlogs.discard(link)
            self._on_closed(link)
            self._links.discard(link)
        dismiss(link)

    def _bury(self, link: Link) -> None:
        """Close a link whose other end has ended."""
        self._close_link(link)
        if isinstance(link, RedisLink):
            link.delete_list()

    def _watch_backlog(self, link: SocketLink) -> None:
        if link not in self.pump.backlogs:
            self.pump.watch_for(link.socket, READ | WRITE)
            self.pump.backlogs.add(link)
            self.pump.call_for_help()

    def _flush(self) -> None:
        """With the lock, after anything has been put on a link."""
        if self._sending.links:
            self._sending.flush()

    # Reading, which needs the pump's turn.

    def _read_socket(self, link: SocketLink, events: int) -> None:
        with self._lock:
            if events & WRITE:
                link.flush()
                if not link.outbox:
                    self.pump.backlogs.discard(link)
                    self.pump.watch_for(link.socket, READ)
            try:
                size = link.socket.recv_into(self._received)
            except unless_interrupt(OSError):  # a reset comes ahead of what is still to be read
                return
            if not size:
                self._close_link(link)
            elif (message := link.read(self._received[:size])) is not None:
                self._on_message(link, message)
            if self._sending.links:
                self._sending.flush()

    def _before_sleep(self) -> None:
        if (inbox := self._inbox) is not None and (inbox.asked_at is None or inbox.is_midway):
            self._use_inbox(inbox, inbox.ask)

    def _use_inbox(self, inbox: Inbox, action: Any) -> bool:
        """Returns whether any messages came."""
        try:
            if inbox.is_midway:
                raise ConnectionLost("an interrupt has cut a command in half")
            elements = action()
        except (ConnectionLost, TransportError) as error:
            if isinstance(error, TransportError):
                self._sending.refusal = error
            self._server.topology.stale = True
            self._drop_inbox(inbox)
            self._ask_for_upkeep()
            return False
        if elements:
            with self._lock:
                for element in elements:
                    self._read_element(element)
                self._flush()
        return bool(elements)

    def _read_element(self, element: bytes) -> None:
        peer = element[: (space := element.index(b" "))]
        link, packet = self._redis_links.get(peer), memoryview(element)[space + 1 :]
        if packet[0] == GONE:
            if link is not None:
                self._bury(link)
        elif (link := link or self._on_stranger(peer.decode())) and (message := link.read(packet)):
            self._on_message(link, message)

    def _read_all(self) -> None:
        while self.pump.read(0):
            pass
        while (inbox := self._inbox) is not None and inbox.asked_at is None:
            if time.monotonic() - inbox.emptied_at < _CURRENT_SECONDS:
                return
            emptied_at = inbox.emptied_at
            if not self._use_inbox(inbox, inbox.pop_now):
                return self._before_sleep()
            if inbox.emptied_at != emptied_at:
                return

    def catch_up(self) -> None:
        """Take in all that has been sent so far, without waiting for more."""
        self.pump.with_turn(self._read_all)

    def decode(self, body: bytearray | Location, how: Reading) -> Any:
        """The value in a message, or `OUT_OF_REACH`. Raises `CodecError`."""
        data: Any = body
        is_shared = False
        if type(body) is Location:
            mappings = Payloads.of(self.client.seat().member).mappings
            if (data := mappings.read(body, copy=how.copy)) is None:
                return OUT_OF_REACH
            is_shared = not how.copy
        elif data[2] != 84 and is_packed(data):  # a plain frame starts with "RLT"
            data = unpacked(data)
        allow_pickle = self.client.membership.allow_pickle
        return decode(data, shared=is_shared, allow_pickle=allow_pickle, device=how.device)

    def text_of(self, failure: Message) -> str:
        return failure.body.decode(errors="replace") if type(failure.body) is bytearray else ""

    # Upkeep.

    def start(self) -> None:
        if not self._threads:
            start_thread("channel", functools.partial(self._run, token := object()))
            self._threads.setdefault(0, token)

    def _ask_for_upkeep(self) -> None:
        self._upkeep.wake()

    def note_news(self) -> None:
        self._has_news = True
        self._upkeep.wake()

    def _run(self, token: object) -> None:
        if self._threads.setdefault(0, token) is not token:
            return
        listener, channels = self.client.membership.listener, [self.client.channel(self.topic)]
        listener.add(channels, self.note_news)
        while self.failure is None:
            try:
                self._do_upkeep()
            except Fenced:
                self.note_news()
            except Exception as error:
                if not isinstance(error, TransportError | Closed) and self.failure is None:
                    log.exception("the upkeep of %s has failed", self.client.title)
                if isinstance(error, Unavailable | Full):
                    self._sending.refusal = None
                    self._on_error(error)
                    time.sleep(_RECONNECT_SECONDS)  # what is unsent asks for upkeep again at once
                else:
                    self.stop(error)
            self._upkeep.sleep(POLL_SECONDS * self._server.crowd_factor)
        listener.remove(channels, self.note_news)

    @operation
    def _do_upkeep(self) -> None:
        has_news, self._has_news = self._has_news, False
        if (seat := self.client.seat()) is not self._seat:
            with self._lock:
                self._start_over(seat)
            has_news = True
        with self._lock:
            self._sending.check()
        if self._sending.refusal is not None:
            raise self._sending.refusal
        self._keep_up(seat, has_news)
        self._connect(seat)
        self._arena.trim()

    def _start_over(self, seat: Seat) -> None:
        """With the lock. Others take a fenced process for dead, so its links count for nothing."""
        self._drop_inbox(self._inbox)
        before, self._seat = self._seat, seat
        for link in list(self._links):
            self._close_link(link)
        if before is not None:
            self._arena.retire()
        self._arena: Arena = Arena(seat.member)

    def _needs_inbox(self) -> bool:
        return bool(self._redis_links)

    def _open_connection(self) -> Connection:
        key = self.client.membership.keys.declared[0]
        server = self._server
        return server.retrying(lambda timeout: server.take(server.topology.node_for(key), timeout))

    def _leave_former_master(self) -> None:
        """After a failover it may still answer, or be silent, while the peers use the new one."""
        master = self._server.topology.node_for(self.client.membership.keys.declared[0])
        with self._lock:
            if self._inbox is not None and self._inbox.connection.node != master:
                self._drop_inbox(self._inbox)
            if self._sending.connection is not None and self._sending.connection.node != master:
                self._sending.close()

    def _connect(self, seat: Seat) -> None:
        self._leave_former_master()
        inbox = self._inbox
        if inbox is not None and inbox.is_deaf:
            self.catch_up()  # its answer may only be unread
            if inbox.is_deaf:
                self._drop_inbox(inbox)
        if self._inbox is None and self._needs_inbox():
            time.sleep(max(0, self._connected_at + _RECONNECT_SECONDS - time.monotonic()))
            self._connected_at = time.monotonic()
            inbox = Inbox(
                self._server, self._open_connection(), self._key_of(self.own_list, seat.id)
            )
            read = functools.partial(self._use_inbox, inbox, inbox.answer)
            with self._lock:
                if self.failure is not None:
                    return self._server.discard(inbox.connection)
                self.pump.watch(inbox.connection, lambda events: read())
                self._inbox, self.pump.before_sleep = inbox, self._before_sleep
            self.pump.nudge()
        if self._sending.connection is None and (self._sending.links or self._redis_links):
            connection = self._open_connection()
            with self._lock:
                if self.failure is not None:
                    return self._server.discard(connection)
                connection.set_timeout(_SENDING_SECONDS)
                self._sending.connection = connection
                self._flush()

    def _drop_inbox(self, inbox: Inbox | None) -> None:
        """It is repeated after an interrupt, or reads would spin on a socket that stays ready."""
        if inbox is None:
            return
        on_failure(inbox, functools.partial(self._drop_inbox, inbox))
        with self._lock:
            if self._inbox is inbox:
                self._inbox = None
            self.pump.unwatch(inbox.connection)
            self._server.discard(inbox.connection)
        dismiss(inbox)

    @abstractmethod
    def part(self) -> None:
        """Before `stop`, when the handle is being closed."""

    def stop(self, error: Exception | None = None) -> None:
        """For good. Those who wait get `error`."""
        self.failure = (
            self.failure or error or Closed(f"this {self.client.type.handle_name} is closed")
        )
        self._upkeep.wake()
        self._on_error(self.failure)
        limit = time.monotonic() + _STOPPING_SECONDS
        while not self.pump.stop() and time.monotonic() < limit:
            time.sleep(0.001)
        self._drop_inbox(self._inbox)
        with self._lock:
            for link in list(self._links):
                self._close_link(link)
            self._sending.close()
            if self._seat is not None:
                self._arena.retire()
        self.pump.close()

    def forget(self) -> None:
        """In a forked child. The other ends must see a socket close when the parent dies."""
        self.failure = Closed("this has come through a fork")
        self._lock = threading.RLock()
        self.pump.close()
        for link in list(self._links):
            link.is_open = False
            if isinstance(link, SocketLink):
                with contextlib.suppress(OSError):
                    link.socket.close()
