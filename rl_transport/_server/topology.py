"""Which node serves a key: the only one, Sentinel's master, or a shard of a cluster."""

import binascii
import re
import time
from contextlib import closing

from rl_transport._base import operations
from rl_transport._base.errors import ConnectionLost, Unavailable
from rl_transport._server.address import Address, Node
from rl_transport._server.connection import Connection, ErrorReply, login_refused, protected_mode

_HASH_TAG = re.compile(rb"\{([^}]*)\}")
_NUMBER = re.compile(r"\d+")
OLDEST_SERVER = (7, 0)
SLOTS = 16384


def slot_of(key: bytes) -> int:
    tag = _HASH_TAG.search(key)
    return binascii.crc_hqx(tag[1] if tag and tag[1] else key, 0) % SLOTS


def server_info(connection: Connection, *sections: str) -> dict[str, str]:
    """INFO as a dict; empty where the command is missing or not permitted."""
    reply = connection.call("INFO", *sections)
    if isinstance(reply, ErrorReply):
        if str(reply).startswith("NOAUTH"):
            raise login_refused(connection.node)
        if str(reply).startswith("DENIED"):
            raise protected_mode(connection.node)
        if str(reply).startswith("BUSY"):
            raise ConnectionLost(str(reply))
        return {}
    lines = reply.decode(errors="replace").splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)


def is_older(info: dict[str, str], version: tuple[int, int]) -> bool:
    """False for a server that does not tell its version."""
    told = info.get("redis_version")
    return bool(told and tuple(map(int, _NUMBER.findall(told)[:2])) < version)


class Topology:
    """What this process last learned of the nodes. After a failure, that is `stale`."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._owners: list[Node] = []
        self._informant = address.nodes[0]
        self._silent_at: dict[Node, float] = {}
        self.masters: list[Node] = []
        self.info: dict[str, str] = {}
        self.sharded = False
        self.stale = True

    def master_of(self, hash_slot: int) -> Node:
        return self._owners[hash_slot] if self.sharded else self.masters[0]

    def one_hash_slot_of_each_master(self) -> list[int]:
        return [self._owners.index(node) for node in self.masters] if self.sharded else [0]

    def node_for(self, key: bytes) -> Node:
        return self._owners[slot_of(key)] if self.sharded else self.masters[0]

    def refresh(self, timeout: float) -> None:
        """Ask the first node that knows. Raises ConnectionLost if a silent one may yet answer."""
        # Each silent node costs a whole timeout, so the last one that knew goes first, and those
        # that were silent go last.
        known = [self._informant, *(self.masters if self.sharded else ()), *self._address.nodes]
        known.sort(key=lambda node: self._silent_at.get(node, 0.0))
        silence: ConnectionLost | None = None
        refusal: Unavailable | None = None
        for node in dict.fromkeys(known):
            try:
                self._learn_from(self._master(node, timeout), timeout)
            except Unavailable as error:
                refusal = error
            except ConnectionLost as error:
                silence, self._silent_at[node] = error, time.monotonic()
                if error.is_timeout and self._silent_at[node] >= operations.deadline():
                    break
            else:
                self._silent_at.pop(node, None)
                self._informant, self.stale = node, False
                return
        if refusal and not (silence and self.masters):
            raise refusal
        raise silence or ConnectionLost("no node is known")

    def _master(self, node: Node, timeout: float) -> Node:
        service = self._address.service
        if service is None:
            return node
        with closing(Connection(self._address, node, timeout, to_sentinel=True)) as connection:
            reply = connection.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)
        if isinstance(reply, ErrorReply) and str(reply).startswith("NOAUTH"):
            raise login_refused(node, to_sentinel=True)
        if isinstance(reply, ErrorReply) and str(reply).startswith("DENIED"):
            raise protected_mode(node)
        if isinstance(reply, ErrorReply) and "unknown command" in str(reply):
            raise Unavailable(f"{node} is not a Sentinel; those usually listen on port 26379")
        if isinstance(reply, ErrorReply) or not reply:
            raise Unavailable(f"{node} names no master for {service!r}: {reply or 'it knows none'}")
        return Node(reply[0].decode(), int(reply[1]))

    def _learn_from(self, node: Node, timeout: float) -> None:
        with closing(Connection(self._address, node, timeout)) as connection:
            info = server_info(connection)
            if is_older(info, OLDEST_SERVER):
                version = info["redis_version"]
                raise Unavailable(f"{node} runs Redis {version}; 7.0 or later is needed")
            if info.get("redis_mode", info.get("server_mode")) == "sentinel":
                raise Unavailable(f"{node} is a Sentinel; use redis+sentinel://{node}/service")
            # During a failover, Sentinel may still name the node that has just stepped down.
            if info.get("role") == "slave" and info.get("cluster_enabled") != "1":
                raise ConnectionLost(f"{node} is a replica")
            ranges = (
                connection.call("CLUSTER", "SLOTS") if info.get("cluster_enabled") != "0" else None
            )
        self.info = info
        if not isinstance(ranges, list):
            if info.get("cluster_enabled") == "1":
                raise ConnectionLost(f"the cluster does not list its slots: {ranges}")
            self.masters = [node]
            return
        owners = [node] * SLOTS
        for first, last, (host, port, *_), *_ in ranges:
            owner = Node(host.decode() if host and host != b"?" else node.host, port)
            owners[first : last + 1] = [owner] * (last + 1 - first)
        self._owners, self.masters, self.sharded = owners, list(dict.fromkeys(owners)), True
