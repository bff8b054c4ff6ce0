"""Calls that ride out an outage. Everything sent through here must be safe to repeat."""

import functools
import itertools
import math
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

from rl_transport._base import operations
from rl_transport._base.errors import Closed, ConnectionLost, Full, Overdue, Unavailable
from rl_transport._base.fork import reset_in_children
from rl_transport._base.interrupts import ignoring, pop_last
from rl_transport._base.operations import server_calls_until
from rl_transport._base.text import duration, log
from rl_transport._server.address import Address, Node
from rl_transport._server.connection import Connection, ErrorReply, login_refused, pack_words
from rl_transport._server.durability import Durability
from rl_transport._server.script import RARE, Script
from rl_transport._server.topology import Topology, server_info

T = TypeVar("T")

SOCKET_TIMEOUT = 10.0
_IDLE_CONNECTIONS = 8
_SPARE_SECONDS = 2.0
_MOST_SHARES_A_SECOND = 8
_PASSING = (
    "ASK ",
    "BUSY ",
    "CLUSTERDOWN",
    "LOADING",
    "MASTERDOWN",
    "MOVED ",
    "NOREPLICAS",
    "READONLY",
    "TRYAGAIN",
)


@dataclass
class PipelinedSets:
    """SET commands that go just before a script, to save their own round trip.

    They are sent once and their replies are ignored, so the script must check that the keys exist.
    """

    keys: list[bytes]
    buffers: Iterator[Any] | None


class Server:
    """One server, cluster or Sentinel service: its connections, and the retrying of calls."""

    def __init__(
        self, address: Address, reconnect_timeout: float, durability: Durability | None = None
    ) -> None:
        self.durability = durability or Durability()
        self.address = address
        self.reconnect_timeout = reconnect_timeout
        self.topology = Topology(address)
        self._idle: defaultdict[Node, deque[Connection]] = defaultdict(deque)
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._in_a_script: Connection | None = None
        self._shared_at: deque[float] = deque(maxlen=_MOST_SHARES_A_SECOND)
        self._away_since: float | None = None
        self._last_failure = 0.0
        self.last_silence = -math.inf
        """When the server last let a socket time out."""
        self.crowd_factor = 1.0
        """How many times longer this member waits between polls. It grows with the run."""
        self._warned = 0.0
        self._closed = False
        reset_in_children(self)

    @property
    def id(self) -> str | None:
        """Changes when Redis is restarted, or another server takes over."""
        return self.topology.info.get("run_id")

    @property
    def is_away(self) -> bool:
        """Whether the latest try to reach it has failed."""
        return self._away_since is not None

    @property
    def has_lost_connections(self) -> bool:
        return self._last_failure > 0

    def retrying(self, action: Callable[[float], T], patience: float | None = None) -> T:
        """Repeat `action(socket timeout)` while it raises ConnectionLost and time is left."""
        patience = self.reconnect_timeout if patience is None else patience
        ends = operations.deadline()
        failures, failing = 0, 0.0
        while True:
            started = time.monotonic()
            allowed = min(patience, ends - started)
            timeout = SOCKET_TIMEOUT if allowed >= SOCKET_TIMEOUT else int(max(allowed, 2))
            if self._closed:
                raise Closed("the run is closed")
            # Each try at a silent server takes seconds, so a call that is overdue gets only one.
            if allowed <= 0 and self._away_since and started - self.last_silence < 2:
                self._report("it does not answer", started - self._away_since, True, patience)
            try:
                if self.topology.stale:
                    self.topology.refresh(timeout)
                result = action(timeout)
            except ConnectionLost as error:
                cause = str(error)
            else:
                self._away_since = None
                return result
            self.topology.stale = True
            self._drop_idle()
            failures += 1
            now = time.monotonic()
            if now - started >= timeout:
                self.last_silence = now
            failing += min(now - started, timeout)  # others may get through while this one cannot
            since = min(self._outage_start(started, timeout), now - failing)
            if failures > 1 or now - started >= timeout:  # else an idle connection had gone stale
                self._report(cause, now - since, now >= ends, patience)
            pause = min(0.25, 0.01 * (2 ** min(failures - 1, 8) - 1))
            failing += pause
            time.sleep(pause)

    def _outage_start(self, started: float, timeout: float) -> float:
        now, since = time.monotonic(), self._away_since
        # A long gap means that this process was paused or idle, which says nothing of the server.
        if since is None or now - self._last_failure > 3 * SOCKET_TIMEOUT:
            since = self._away_since = max(started, now - timeout)
        self._last_failure = now
        return since

    def _report(self, cause: str, away: float, overdue: bool, patience: float) -> None:
        message = f"cannot reach Redis at {self.address} for {duration(away)}: {cause}"
        if away >= patience:
            raise Unavailable(message)
        if overdue:
            raise Overdue(message)
        if away > 5 and time.monotonic() - self._warned > 30:
            self._warned = time.monotonic()
            log.warning("%s; still trying for %s", message, duration(patience - away))

    def briefly(self) -> AbstractContextManager[None]:
        """For calls on the way out, which share a few seconds if the server is away."""
        return server_calls_until((self._away_since or time.monotonic()) + 3.0)

    def take(self, node: Node, timeout: float) -> Connection:
        if (connection := pop_last(self._idle[node])) is None:
            connection = self._await_connection(node, timeout) or Connection(
                self.address, node, timeout
            )
            self._connections.add(connection)
        connection.set_timeout(timeout)
        return connection

    def _await_connection(self, node: Node, timeout: float) -> Connection | None:
        """A member's threads share one connection, unless they keep getting in each other's way.

        A script is short, so it is worth waiting for: a crowd's connections are scarce.
        """
        now, times = time.monotonic(), self._shared_at
        if self._away_since or (len(times) == times.maxlen and now - times[0] < 1):
            return None
        # The server of a crowd answers late when all call at once. More connections would not help.
        most = min(self.crowd_factor**2, timeout * 2) / 4
        pause, limit = 0.0001, now + most
        while (busy := self._in_a_script) and busy.node == node and time.monotonic() < limit:
            if pause == 0.0001:
                times.append(now)
            time.sleep(pause := min(2 * pause, most / 10))
            if (connection := pop_last(self._idle[node])) is not None:
                return connection
        return None

    def close_spare_connections(self) -> None:
        for connections in list(self._idle.values()):
            with ignoring(IndexError):
                while (
                    len(connections) > 1
                    and time.monotonic() - connections[0].idle_since > _SPARE_SECONDS
                ):
                    self.discard(connections.popleft())

    def give_back(self, connection: Connection) -> None:
        """Only for a connection whose replies have all been read."""
        if self._closed or len(self._idle[connection.node]) >= _IDLE_CONNECTIONS:
            self.discard(connection)
        else:
            connection.idle_since = time.monotonic()
            self._idle[connection.node].append(connection)
            self._note_free(connection)

    def _note_free(self, connection: Connection) -> None:
        if self._in_a_script is connection:
            self._in_a_script = None

    def discard(self, connection: Connection) -> None:
        self._note_free(connection)
        self._connections.discard(connection)
        connection.close()

    def abandon(self, connection: Connection, error: BaseException) -> None:
        """Discard a connection in mid-call. No undo step may overtake what it has sent."""
        if not isinstance(error, ConnectionLost):
            connection.hang_up()
        self.discard(connection)

    def on(self, node: Node, timeout: float, talk: Callable[[Connection], T]) -> T:
        connection = self.take(node, timeout)
        try:
            result = talk(connection)
        except BaseException as error:
            self.abandon(connection, error)
            raise
        self.give_back(connection)
        return result

    def checked(self, reply: Any, node: Node) -> Any:
        """Raise for an error reply: ConnectionLost if it may pass, and else a public error."""
        if not isinstance(reply, ErrorReply):
            return reply
        message = str(reply).removeprefix("ERR ")
        if message.startswith(_PASSING):
            raise ConnectionLost(message)
        if "OOM command not allowed" in message:
            raise Full(
                f"Redis at {node} has reached its maxmemory, so nothing was stored. Raise "
                "maxmemory, or lower max_bytes so that writers wait before this point"
            )
        if message.startswith("NOAUTH"):
            raise login_refused(node)
        raise Unavailable(f"Redis at {node} refused a command: {message[:300]}")

    def run(
        self,
        script: Script[Any],
        keys: tuple[bytes, ...],
        arguments: list[bytes],
        along: PipelinedSets | None = None,
    ) -> list[Any]:
        def talk(connection: Connection) -> Any:
            if along is None:
                self._in_a_script = connection
            command = pack_words([b"EVALSHA", script.sha, b"%d" % len(keys), *keys, *arguments])
            if along is not None and (buffers := along.buffers) is not None:
                along.buffers = None
                connection.send_buffers(itertools.chain(buffers, [command]))
                for _ in along.keys:
                    connection.receive()
            else:
                connection.send(command)
            reply = connection.receive()
            if isinstance(reply, ErrorReply) and "NOSCRIPT" in str(reply):
                reply = connection.call(b"EVAL", script.source, len(keys), *keys, *arguments)
            if script.stores and not isinstance(reply, ErrorReply) and reply != RARE:
                self.durability.wait(connection)
            return reply

        def action(timeout: float) -> Any:
            node = self.topology.node_for(keys[0])
            return self.checked(self.on(node, timeout, talk), node)

        parts: list[Any] = self.retrying(action)
        return parts

    def info(self, key: bytes, *sections: str) -> dict[str, str]:
        """INFO of the node that holds `key`."""

        def action(timeout: float) -> dict[str, str]:
            node = self.topology.node_for(key)
            return self.on(node, timeout, lambda connection: server_info(connection, *sections))

        return self.retrying(action)

    def scan(self, pattern: bytes) -> Iterator[list[bytes]]:
        """Pages of the keys that match, from every shard. A key may come more than once."""
        self.topology.stale |= self.topology.sharded  # a shard may have been added
        for hash_slot in self.retrying(lambda _: self.topology.one_hash_slot_of_each_master()):
            node, cursor = None, b""
            while cursor != b"0":
                page = functools.partial(self._scan_page, hash_slot, node, cursor, pattern)
                node, cursor, keys = self.retrying(page)
                if keys:
                    yield keys

    def _scan_page(
        self, hash_slot: int, last: Node | None, cursor: bytes, pattern: bytes, timeout: float
    ) -> tuple[Node, bytes, list[bytes]]:
        node = self.topology.master_of(hash_slot)
        # A cursor means nothing to another server, so the scan starts again on a new master.
        command = ("SCAN", cursor if node == last else 0, "MATCH", pattern, "COUNT", 1000)
        reply = self.on(node, timeout, lambda connection: connection.call(*command))
        cursor, keys = self.checked(reply, node)
        return node, cursor, keys

    def _drop_idle(self) -> None:
        for connections in list(self._idle.values()):
            while (connection := pop_last(connections)) is not None:
                self.discard(connection)

    def close(self) -> None:
        self._closed = True
        self._drop_idle()

    def _after_fork(self) -> None:
        for connection in list(self._connections):
            connection.close()
        self._in_a_script = None
        self._connections.clear()
        self._idle.clear()
