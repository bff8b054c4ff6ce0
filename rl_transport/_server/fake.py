"""fakeredis's server on a Unix socket, made able to send replies that exceed its buffer."""

import itertools
import select
import socket
from typing import Any

from fakeredis import TcpFakeServer


class _PatientWriter:
    """fakeredis makes its sockets non-blocking, and then gives up on a reply that must wait."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            try:
                view = view[self._connection.send(view) :]
            except BlockingIOError:
                select.select([], [self._connection], [])

    def flush(self) -> None:
        pass


class _UnixServer(TcpFakeServer):
    """Every user of the machine can reach a TCP port, and a socket has its directory's rights."""

    address_family = socket.AF_UNIX
    _numbers = itertools.count()

    def get_request(self) -> tuple[socket.socket, Any]:
        # fakeredis tells clients apart by their addresses, and those of a Unix socket have none.
        return self.socket.accept()[0], ("client", next(self._numbers))


def fake_server(path: str) -> TcpFakeServer:
    server = _UnixServer(path, server_version=(7, 0))  # type: ignore[arg-type]
    stock: Any = server.RequestHandlerClass

    class Handler(stock):  # type: ignore[misc]
        def setup(self) -> None:
            super().setup()
            self.writer.writer = _PatientWriter(self.connection)

    server.RequestHandlerClass = Handler
    server.daemon_threads = True
    server.socket.listen(128)
    return server
