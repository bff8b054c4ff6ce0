"""fakeredis's TCP server, made able to send replies that exceed the socket's buffer."""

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


def fake_server() -> TcpFakeServer:
    server = TcpFakeServer(("127.0.0.1", 0), server_version=(7, 0))
    stock: Any = server.RequestHandlerClass

    class Handler(stock):  # type: ignore[misc]
        disable_nagle_algorithm = True

        def setup(self) -> None:
            super().setup()
            self.writer.writer = _PatientWriter(self.connection)

    server.RequestHandlerClass = Handler
    server.daemon_threads = True
    server.socket.listen(128)
    return server
