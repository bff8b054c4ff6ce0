"""One connection. redis-py opens it and logs in; from then on the socket is used directly.

That saves half the cost of a small call, lets payloads be read straight into their final memory,
and means that nothing is ever sent again behind our back.
"""

import functools
import os
import socket
import ssl
import time
from collections.abc import Iterable
from typing import Any

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from rl_transport._base.errors import ConnectionLost, Unavailable
from rl_transport._base.interrupts import ignoring, undisturbed, unless_interrupt
from rl_transport._server.address import Address, Node

ErrorReply = hiredis.ReplyError

_JOINED_BYTES = 256 * 2**10
_SLACK_SECONDS = 0.5


def as_words(arguments: Iterable[Any]) -> list[bytes]:
    return [each if type(each) is bytes else str(each).encode() for each in arguments]


class _Separators(dict[int, bytes]):
    """What ends one word of a command and starts the next, by the length of that."""

    def __missing__(self, length: int) -> bytes:
        separator = b"\r\n$%d\r\n" % length
        if length < 2**14:
            self[length] = separator
        return separator


_separator = _Separators().__getitem__


def pack_words(words: list[bytes]) -> bytes:
    """A command in Redis's protocol. This takes a tenth of hiredis's time for a long one."""
    buffers = [b"\r\n"] * (2 * len(words) + 2)
    buffers[0] = b"*%d" % len(words)
    buffers[1:-1:2] = map(_separator, map(len, words))
    buffers[2::2] = words
    return b"".join(buffers)


def pack(*command: Any) -> bytes:
    return pack_words(as_words(command))


class Connection:
    """Raises ConnectionLost for whatever may pass, and Unavailable for a refusal that will not."""

    def __init__(
        self, address: Address, node: Node, timeout: float, *, to_sentinel: bool = False
    ) -> None:
        self.node = node
        self.idle_since = 0.0
        self._timeout = timeout
        # redis-py would swallow some interrupts, and looking up a name has no timeout of its own.
        opening = functools.partial(_open_socket, address, node, timeout, to_sentinel)
        try:
            self._socket = undisturbed(opening, timeout + _SLACK_SECONDS)
        except unless_interrupt(OSError) as error:
            raise _lost(error) from None
        self._parser: Any = hiredis.Reader()
        self._scratch = bytearray(2**16)
        self._stream: Any = None

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        """Close without a shutdown, so that it is harmless in a forked child."""
        descriptor = self._socket.detach()
        if descriptor >= 0:
            os.close(descriptor)

    def hang_up(self) -> None:
        """Wait a moment for the server to close its end, after which nothing sent here can run."""
        limit = time.monotonic() + _SLACK_SECONDS
        with ignoring(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.settimeout(_SLACK_SECONDS)
            while self._socket.recv_into(self._scratch) and time.monotonic() < limit:
                pass

    def set_timeout(self, timeout: float) -> None:
        if timeout != self._timeout:
            self._timeout = timeout
            self._socket.settimeout(timeout)

    def send(self, data: Any) -> None:
        try:
            sent = self._socket.send(data) if len(data) else 0
            while sent < len(data):  # unlike sendall, this gives each send its own timeout
                sent += self._socket.send(memoryview(data)[sent:])
        except unless_interrupt(OSError) as error:
            raise _lost(error) from None

    def send_buffers(self, buffers: Iterable[Any]) -> None:
        """Send large buffers from where they lie, and small ones joined."""
        joined = bytearray()
        for buffer in buffers:
            if len(buffer) < _JOINED_BYTES:
                joined += memoryview(buffer)
                if len(joined) < _JOINED_BYTES:
                    continue
                buffer = b""
            self.send(joined)
            joined = bytearray()
            self.send(buffer)
        self.send(joined)

    def receive(self) -> Any:
        """The next reply. An error reply is returned, not raised."""
        while (reply := self.parsed()) is False:
            self.fill()
        return reply

    def parsed(self) -> Any:
        """A reply that has already arrived whole, or False."""
        try:
            return self._parser.gets()
        except hiredis.ProtocolError:
            raise Unavailable(f"what answers at {self.node} is not a Redis server") from None

    def fill(self) -> None:
        try:
            count = self._socket.recv_into(self._scratch)
        except unless_interrupt(OSError) as error:
            raise _lost(error) from None
        if not count:
            raise ConnectionLost("the server closed the connection")
        self._parser.feed(self._scratch, 0, count)

    def call(self, *command: Any) -> Any:
        self.send(pack(*command))
        return self.receive()

    def receive_into(self, target: memoryview) -> Any:
        """Read a string, or a list of one. Returns whether it filled `target` exactly."""
        try:
            if self._stream is None:
                self._stream = self._socket.makefile("rb")
            line = self._line()
            if line.startswith(b"-"):
                return ErrorReply(line[1:].decode(errors="replace"))
            if line.startswith(b"+"):  # fakeredis sends a string without its length where it can
                if fits := len(line) - 1 == len(target):
                    target[:] = line[1:]
                return fits
            length = int((self._line() if line.startswith(b"*") else line)[1:])
            if length < 0:
                return False
            fits = length == len(target)
            if fits:
                self._stream.readinto(target)
            else:
                self._stream.read(length)
            self._line()
            return fits
        except unless_interrupt(OSError) as error:
            raise _lost(error) from None

    def _line(self) -> bytes:
        line: bytes = self._stream.readline()
        if not line.endswith(b"\r\n"):
            raise ConnectionLost("the server closed the connection")
        return line[:-2]


def _lost(error: OSError) -> ConnectionLost:
    lost = ConnectionLost(str(error) or type(error).__name__)
    lost.is_timeout = isinstance(error, TimeoutError)
    return lost


def _open_socket(address: Address, node: Node, timeout: float, to_sentinel: bool) -> socket.socket:
    options: dict[str, Any] = {
        "protocol": 2,
        "retry": Retry(NoBackoff(), 0),
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        **(address.sentinel_login if to_sentinel else {"db": address.db, **address.login}),
    }
    try:
        kind: Any = redis.Connection if address.tls is None else redis.SSLConnection
        if node.port is None:
            kind = redis.UnixDomainSocketConnection
            options.update(path=node.host)
        else:
            options.update(address.tls or {}, host=node.host, port=node.port, socket_keepalive=True)
        connection = kind(**options)
        connection.connect()
        opened: socket.socket = connection._sock
        # redis-py would shut the socket down when its objects are collected. They also form cycles,
        # so their finalizers could run on the main thread, and swallow a handler's exception there.
        vars(connection._parser).clear()
        vars(connection).clear()
        return opened
    except redis.AuthenticationError:
        problem: Exception = login_refused(node, to_sentinel)
    except redis.InvalidResponse:
        problem = Unavailable(f"what answers at {node} is not a Redis server")
    except (redis.ConnectionError, redis.TimeoutError) as error:
        problem = _explained(error, address, node)
    except redis.RedisError as error:
        if str(error).startswith("BUSY"):
            problem = ConnectionLost(str(error))
        elif str(error).startswith("DENIED"):
            problem = protected_mode(node)
        else:
            reason = str(error).partition(", with args")[0]  # the rest would quote a password
            problem = Unavailable(f"{node} refused the connection: {reason}")
    raise problem


def _explained(error: Exception, address: Address, node: Node) -> Exception:
    """A failure to connect, with its likely cause if that is TLS or protected mode."""
    cause = error.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return Unavailable(f"the certificate of {node} is not trusted: {cause}")
    hint = ""
    if address.tls is None:
        if isinstance(cause, ConnectionResetError | BrokenPipeError) or "closed by" in str(error):
            if _greeting(node).startswith(b"-DENIED"):
                return protected_mode(node)
            hint = " (a server that expects TLS does this; its URL starts with rediss://)"
    elif isinstance(cause, TimeoutError) and "handshake" in str(cause):
        hint = " (a server that speaks no TLS does this)"
    elif isinstance(cause, ssl.SSLError | ConnectionError | None) and not isinstance(
        cause, ConnectionRefusedError
    ):
        hint = " (if the server checks its clients, see to ssl_certfile and ssl_keyfile)"
    return ConnectionLost(f"{error}{hint}")


def _greeting(node: Node) -> bytes:
    """What the server says unasked. Asking first can reset the connection before that is read."""
    if node.port is not None:
        address = node.host, node.port
        with ignoring(OSError), socket.create_connection(address, 0.25) as probe:
            return probe.recv(16)
    return b""


def protected_mode(node: Node) -> Unavailable:
    return Unavailable(
        f"Redis at {node} runs in protected mode, which refuses other hosts while it has no "
        "password. Set `requirepass` there and put the password in the URL or, on a network that "
        "you trust, set `protected-mode no`"
    )


def login_refused(node: Node, to_sentinel: bool = False) -> Unavailable:
    login = "sentinel_password or sentinel_username" if to_sentinel else "password or user name"
    return Unavailable(
        f"authentication failed at {node}: the URL's {login} is wrong or missing, "
        "or the server has none"
    )
