"""Plain keys, written, read and deleted in pipelines across shards."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rl_transport._server.address import Node
from rl_transport._server.connection import Connection, ErrorReply, pack
from rl_transport._server.server import Server

# Redis copies each reply into its output buffer, so only this much is asked for at a time.
_WINDOW_BYTES = 4 * 2**20
_WINDOW_KEYS = 512


def set_command(key: bytes, buffers: list[Any]) -> tuple[Any, ...]:
    """The command that sets a key to these buffers joined, in buffers itself."""
    length = sum(map(len, buffers))
    return b"*3\r\n$3\r\nSET\r\n$%d\r\n%b\r\n$%d\r\n" % (len(key), key, length), *buffers, b"\r\n"


def write(server: Server, values: Sequence[tuple[bytes, list[Any]]]) -> None:
    """SET each key to its buffers joined."""
    keys = [key for key, _ in values]
    for window in _windows([0] * len(keys)):
        _pipeline(server, keys, window, lambda index: set_command(*values[index]), stores=True)


def read_into(
    server: Server, targets: Sequence[tuple[bytes, memoryview, int | None]]
) -> list[bool]:
    """Fill each target with its key's value, or with the part of that from an offset on.

    False where that is missing or of another size.
    """

    def request(index: int) -> list[bytes]:
        key, target, offset = targets[index]
        if offset is None:  # not GET, whose reply fakeredis sends without a length where it can
            return [pack(b"MGET", key)]
        return [pack(b"GETRANGE", key, offset, offset + len(target) - 1)]

    keys = [key for key, _, _ in targets]
    filled = []
    for window in _windows([len(target) for _, target, _ in targets]):
        filled += _pipeline(
            server,
            keys,
            window,
            request,
            lambda connection, index: connection.receive_into(targets[index][1]),
        )
    return filled


def delete(server: Server, keys: Sequence[bytes]) -> None:
    for window in _windows([0] * len(keys)):
        _pipeline(server, keys, window, lambda index: [pack(b"UNLINK", keys[index])])


def _windows(reply_sizes: list[int]) -> Iterator[range]:
    start = total = 0
    for index, size in enumerate(reply_sizes):
        total += size
        if total >= _WINDOW_BYTES or index + 1 in (start + _WINDOW_KEYS, len(reply_sizes)):
            yield range(start, index + 1)
            start, total = index + 1, 0


def _pipeline(
    server: Server,
    keys: Sequence[bytes],
    window: range,
    request: Callable[[int], Iterable[Any]],
    receive: Callable[[Connection, int], Any] = lambda connection, _: connection.receive(),
    stores: bool = False,
) -> list[Any]:
    """Send to every shard first and read afterwards, so that they work side by side."""

    def follow(redirect: ErrorReply, index: int, timeout: float) -> Any:
        def talk(connection: Connection) -> Any:
            connection.call(b"ASKING")
            connection.send_buffers(request(index))
            reply = receive(connection, index)
            if stores:
                server.durability.wait(connection)
            return reply

        host, _, port = str(redirect).split()[2].rpartition(":")
        return server.on(Node(host or server.topology.masters[0].host, int(port)), timeout, talk)

    def action(timeout: float) -> list[Any]:
        shares: dict[Node, list[int]] = {}
        for index in window:
            shares.setdefault(server.topology.node_for(keys[index]), []).append(index)
        connections: list[Connection] = []
        try:
            for node, indices in shares.items():
                connections.append(server.take(node, timeout))
                connections[-1].send_buffers(
                    buffer for index in indices for buffer in request(index)
                )
            replies = {
                index: (receive(connection, index), connection.node)
                for connection in connections
                for index in shares[connection.node]
            }
            # Not left to the wait for the record, which a failover may send to another server.
            for connection in connections if stores else ():
                server.durability.wait(connection)
        except BaseException as error:
            for connection in connections:
                server.abandon(connection, error)
            raise
        for connection in connections:
            server.give_back(connection)
        results = []
        for index in window:
            reply, node = replies[index]
            if isinstance(reply, ErrorReply) and str(reply).startswith("ASK "):
                reply = follow(reply, index, timeout)
            results.append(server.checked(reply, node))
        return results

    return server.retrying(action)
