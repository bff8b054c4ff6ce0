"""The way from one end of a channel to another. A link keeps order, and never blocks its sender."""

import os
import select
import socket
import struct
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from rl_transport._base.errors import NoSlot
from rl_transport._base.interrupts import ignoring, unless_interrupt
from rl_transport._base.operations import dismiss
from rl_transport._channel.packets import (
    FRAGMENT,
    HEAD,
    IN_SLOT,
    NO_VERSION,
    WHOLE,
    Assembly,
    Message,
    fragments,
)
from rl_transport._payload.arena import Arena
from rl_transport._payload.record import parse_location
from rl_transport._values.codec import Frame

T = TypeVar("T")

PACKET_BYTES = 48 * 2**10
"""The largest body that goes through a socket. A larger one goes by a slot of shared memory."""
RECEIVED_BYTES = 64 * 2**10
_CREDENTIALS = struct.Struct("3i")  # pid, uid, gid
_new = tuple.__new__


class Link(ABC):
    """Its end's lock guards it."""

    via = ""
    largest_body = 0

    def __init__(self, peer: str) -> None:
        self.peer = peer
        """The other end's seat, if it is known."""
        self.calls: dict[int, Any] = {}
        """What its end knows of the calls that are open on it, by number."""
        self.slots: dict[int, str] = {}
        """The slots that this end has filled for those calls."""
        self.outbox: deque[tuple[int, bytes]] = deque()
        """Packets that could not be sent yet, each with the number that `withdraw` takes."""
        self.is_open = True
        self._assembly = Assembly()

    @abstractmethod
    def put(self, number: int, packet: bytes) -> None: ...

    @abstractmethod
    def end(self) -> None:
        """Have it closed once all that the other end has sent so far has been read."""

    def withdraw(self, number: int) -> None:
        """Take back what is still on its way under this number, as far as that can be done."""
        if self.outbox:
            self.outbox = deque(each for each in self.outbox if each[0] != number)

    def send(self, kind: int, number: int, frame: Frame, key: bytes, version: int) -> None:
        if frame.size <= self.largest_body:
            head = HEAD.pack(kind, WHOLE, len(key), number, version)
            parts = [frame.to_bytes()] if frame.gpu_parts else frame.parts
            self.put(number, b"".join((head, key, *parts)))
        elif place := self._fill_slot(number, frame):
            self.put(number, HEAD.pack(kind, IN_SLOT, len(key), number, version) + key + place)
        else:
            head = HEAD.pack(kind, FRAGMENT, len(key), number, version) + key
            for packet in fragments(head, frame.to_bytes(), self.largest_body):
                self.put(number, packet)

    def _fill_slot(self, number: int, frame: Frame) -> bytes | None:
        return None

    def free_slot(self, number: int) -> None:  # noqa: B027 (only a socket has slots)
        pass

    def read(self, packet: bytes | memoryview) -> Message | None:
        """None for a fragment that completes nothing."""
        kind, form, length, number, version = HEAD.unpack_from(packet)
        key, body = b"", bytearray(packet[HEAD.size + length :])
        if length:
            key = bytes(packet[HEAD.size : HEAD.size + length])
        whole: Any = body
        if form == IN_SLOT:
            whole = parse_location(body.decode())
        elif form == FRAGMENT and (whole := self._assembly.add(number, body)) is None:
            return None
        return _new(Message, (kind, number, None if version == NO_VERSION else version, key, whole))

    def close(self) -> None:
        self.is_open = False
        self.outbox.clear()
        for number in list(self.slots):
            self.free_slot(number)


class SocketLink(Link):
    """To a process on this host. A packet arrives whole or not at all, even after an interrupt.

    `on_backlog` is called when a packet has to wait, since the other end is not reading.
    """

    via = "shm"
    largest_body = PACKET_BYTES

    def __init__(
        self, peer: str, opened: socket.socket, arena: Arena, on_backlog: Callable[[Any], None]
    ) -> None:
        super().__init__(peer)
        self.socket = opened
        self.alone_ready = [(opened.fileno(), select.POLLIN)]
        """What a poll finds if a packet has come here, and nothing else has happened."""
        self._arena = arena
        self._on_backlog = on_backlog

    def put(self, number: int, packet: bytes) -> None:
        if self.outbox or not self._try_to_send(packet):
            self.outbox.append((number, packet))
            self._on_backlog(self)

    def _try_to_send(self, packet: bytes) -> bool:
        try:
            self.socket.send(packet, socket.MSG_NOSIGNAL)
        except unless_interrupt(OSError) as error:  # if the other end has gone, reading says so
            return not isinstance(error, BlockingIOError)
        return True

    def flush(self) -> None:
        """A packet that an interrupt leaves unsent is asked for again, so none is sent twice."""
        while self.outbox:
            if not self._try_to_send((first := self.outbox.popleft())[1]):
                self.outbox.appendleft(first)
                return

    def _fill_slot(self, number: int, frame: Frame) -> bytes | None:
        self.free_slot(number)  # of an attempt that was interrupted
        try:
            held = self._arena.take(frame.size, "", lambda: None)
        except NoSlot:
            return None
        self.slots[number] = held.location.id
        dismiss(self._arena)
        self._arena.write(held, frame)
        return str(held.location).encode()

    def free_slot(self, number: int) -> None:
        if number in self.slots:
            self._arena.give_back(self.slots[number])
            self.slots.pop(number, None)

    def end(self) -> None:
        with ignoring(OSError):
            self.socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        super().close()
        self.socket.close()


def _unix_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _by_short_path(path: str, action: Callable[[str], T]) -> T:
    """A socket's address has room for only 108 bytes, which the directory may use up."""
    directory = os.open(os.path.dirname(path), os.O_PATH)
    try:
        return action(f"/proc/self/fd/{directory}/{os.path.basename(path)}")
    finally:
        os.close(directory)


def listen(path: str) -> socket.socket:
    listening = _unix_socket()
    try:
        os.fchmod(listening.fileno(), 0o600)  # before `bind`, so the file never has another mode
        _by_short_path(path, listening.bind)
        listening.listen(socket.SOMAXCONN)
    except OSError:
        listening.close()
        raise
    return listening


def connect(path: str) -> socket.socket:
    opened = _unix_socket()
    try:
        _by_short_path(path, opened.connect)
        if not is_own_user(opened):
            raise PermissionError("the socket is another user's")
    except OSError:
        opened.close()
        raise
    return opened


def is_own_user(opened: socket.socket) -> bool:
    found = opened.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(found)[1] == os.geteuid())
