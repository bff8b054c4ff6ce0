"""A channel's way through Redis: each end pops a list of its own, and the others push to it.

Only plain commands are used. Whatever a broken connection loses, its caller sends again.
"""

import time
from collections.abc import Callable
from typing import Any

from rl_transport._base.errors import ConnectionLost, TransportError
from rl_transport._channel.links import Link
from rl_transport._channel.packets import GONE, REPLY, REQUEST, pack_numbers
from rl_transport._server.connection import Connection, ErrorReply, pack, pack_words
from rl_transport._server.server import SOCKET_TIMEOUT, Server
from rl_transport._values.codec import Frame
from rl_transport._values.codec.compression import packed

PAGE = 1024
_BLOCK_SECONDS = 5
_EXPIRY_SECONDS = b"600"
"""A list's ends delete it. This is for one whose two ends have died together."""
_MOST_UNREAD = 512


class Sending:
    """The connection on which an end pushes. It is not waited for, and its end's lock guards it."""

    def __init__(self, server: Server, on_fault: Callable[[], None]) -> None:
        """`on_fault` is to have `connect` and `check` called soon, by a thread that may wait."""
        self.links: dict[RedisLink, None] = {}
        """Those that have something in their outbox."""
        self.connection: Connection | None = None
        self.refusal: TransportError | None = None
        self._server = server
        self._on_fault = on_fault
        self._unread = 0
        self._is_midway = False

    def flush(self) -> None:
        if self._is_midway:  # an interrupt has cut a command in half
            self.close()
        if (connection := self.connection) is None:
            return self._on_fault()
        links, self.links, commands = self.links, {}, []
        for link in links:
            for _, command in link.outbox:
                commands.append(command)
            commands.append(link.expiry)
            link.outbox.clear()
        try:
            self._is_midway = True
            self._unread += len(commands)
            connection.send(b"".join(commands))
            self._is_midway = False
        except ConnectionLost:
            self.close()
            self._on_fault()
        if self._unread > _MOST_UNREAD:
            self.check()

    def check(self) -> None:
        """Read the server's answers. A refusal that will not pass is left in `refusal`."""
        if self._is_midway:
            self.close()
        if (connection := self.connection) is None:
            return
        try:
            self._is_midway = True
            for _ in range(self._unread):
                if type(reply := connection.receive()) is ErrorReply:
                    self._server.checked(reply, connection.node)
            self._unread, self._is_midway = 0, False
        except (ConnectionLost, TransportError) as error:
            self.refusal = error if isinstance(error, TransportError) else None
            self._server.topology.stale = True
            self.close()
            self._on_fault()

    def close(self) -> None:
        connection, self.connection = self.connection, None
        self._unread, self._is_midway = 0, False
        if connection is not None:
            self._server.discard(connection)


class RedisLink(Link):
    """To an end that pops the list `key`. `own` is this end's seat, and `own_key` its list."""

    via = "redis"
    largest_body = 4 * 2**20

    def __init__(
        self, peer: str, key: bytes, own: str, own_key: bytes, sending: Sending, compress: bool
    ) -> None:
        super().__init__(peer)
        self.expiry = pack_words([b"EXPIRE", key, _EXPIRY_SECONDS])
        self.pushed: dict[int, list[bytes]] | None = None
        """What `withdraw` may have to take out of the list. Only a caller keeps it."""
        self._key, self._own_key = key, own_key
        self._push = b"*3\r\n$5\r\nRPUSH\r\n$%d\r\n%b\r\n$" % (len(key), key)
        """The command up to the length of its element, since it is sent for every call."""
        self._sender = own.encode() + b" "
        self._sending = sending
        self._compress = compress

    def send(self, kind: int, number: int, frame: Frame, key: bytes, version: int) -> None:
        if self._compress and kind in (REQUEST, REPLY):
            frame = packed(frame)
        super().send(kind, number, frame, key, version)

    def _queue(self, *command: bytes) -> None:
        self._sending.links[self] = None
        self.outbox.append((-1, pack_words([*command])))

    def put(self, number: int, packet: bytes) -> None:
        element = self._sender + packet
        self._sending.links[self] = None
        self.outbox.append((number, b"%b%d\r\n%b\r\n" % (self._push, len(element), element)))
        if self.pushed is not None:
            self.pushed.setdefault(number, []).append(element)

    def withdraw(self, number: int) -> None:
        waiting = len(self.outbox)
        super().withdraw(number)
        elements = self.pushed.pop(number, ()) if self.pushed else ()
        for element in elements if waiting == len(self.outbox) else ():
            self._queue(b"LREM", self._key, b"-1", element)

    def end(self) -> None:
        notice = self.peer.encode() + b" " + pack_numbers(GONE, 0, ())
        self._queue(b"RPUSH", self._own_key, notice)
        self._queue(b"EXPIRE", self._own_key, _EXPIRY_SECONDS)

    def delete_list(self) -> None:
        """The other end has ended, and this one may have pushed to its list since."""
        self._queue(b"UNLINK", self._key)


class Inbox:
    """The connection on which an end pops its list. Only the thread that reads uses it.

    All methods raise ConnectionLost or TransportError if it is of no more use.
    """

    def __init__(self, server: Server, connection: Connection, key: bytes) -> None:
        self.connection = connection
        self.asked_at: float | None = None
        """When the blocking pop was sent that has yet to be answered."""
        self.emptied_at = 0.0
        """The latest time at which the list is known to have been empty."""
        self.is_midway = False
        self._server = server
        self._blocking_pop = pack("BLMPOP", _BLOCK_SECONDS, 1, key, "LEFT", "COUNT", PAGE)
        self._pop = pack("LPOP", key, PAGE)

    @property
    def is_deaf(self) -> bool:
        asked_at = self.asked_at
        return (
            asked_at is not None and time.monotonic() - asked_at > _BLOCK_SECONDS + SOCKET_TIMEOUT
        )

    def ask(self) -> None:
        self.is_midway, self.asked_at = True, time.monotonic()
        self.connection.send(self._blocking_pop)
        self.is_midway = False

    def answer(self) -> list[bytes]:
        """Once the connection is readable."""
        if (asked_at := self.asked_at) is None:
            raise ConnectionLost("the server closed the connection")
        self.is_midway = True
        popped = self._receive()
        return self._note(popped[1] if popped else [], asked_at)

    def pop_now(self) -> list[bytes]:
        self.is_midway, asked_at = True, time.monotonic()
        self.connection.send(self._pop)
        return self._note(self._receive() or [], asked_at)

    def _receive(self) -> Any:
        if type(reply := self.connection.receive()) is ErrorReply:
            if str(reply).startswith("UNBLOCKED"):  # by a failover
                raise ConnectionLost(str(reply))
            self._server.checked(reply, self.connection.node)
        return reply

    def _note(self, elements: list[bytes], asked_at: float) -> list[bytes]:
        if len(elements) < PAGE:
            self.emptied_at = asked_at
        self.asked_at, self.is_midway = None, False
        return elements
