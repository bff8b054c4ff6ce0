"""The Redis that gets struck: one server, or a Cluster of three shards with a replica each."""

import contextlib
import random
import subprocess
from pathlib import Path
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from rl_transport._server.topology import SLOTS, slot_of
from tests.proxy import Proxy
from tests.support import eventually, free_port, server_program

RUN = "chaos"
LAUNCHED_RUN = "launches"
"""Its name puts it on the same shard of a Cluster, which is the one that most faults strike."""
MAXMEMORY = 48 * 2**20
_OPTIONS = {
    "bind": "127.0.0.1",
    "save": "",
    "logfile": "redis.log",
    "appendonly": "yes",
    "appendfsync": "always",
    "auto-aof-rewrite-min-size": "16mb",  # keeps restarts short, and has kills meet rewrites
    "maxmemory": MAXMEMORY,
    "maxmemory-policy": "noeviction",
}


class Node:
    def __init__(self, directory: Path, **options: object) -> None:
        directory.mkdir()
        self.port, self._options = free_port(), options
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(
            "127.0.0.1", self.port, protocol=2, socket_timeout=None, retry=Retry(NoBackoff(), 0)
        )
        self._directory = directory
        self.start()

    def start(self) -> None:
        options = {**_OPTIONS, **self._options, "port": self.port}
        words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
        self._process: subprocess.Popen[bytes] | None = subprocess.Popen(
            [server_program(), *words], cwd=self._directory
        )

    def answers(self) -> bool:
        if self._process is None:
            return False
        if self._process.poll() is not None:
            raise RuntimeError(f"Redis has stopped by itself; see {self._directory}/redis.log")
        with contextlib.suppress(redis.RedisError):
            return bool(self.client.ping())
        return False

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def cluster(self, *words: object) -> Any:
        return self.client.execute_command("CLUSTER", *words)

    @property
    def is_master(self) -> bool:
        return self.client.execute_command("ROLE")[0] == b"master"  # type: ignore[no-any-return]


class Server:
    """Clients reach every node through a proxy. The run's own checks reach them directly."""

    def __init__(self, directory: Path, *, is_cluster: bool) -> None:
        self.is_cluster = is_cluster
        self.shards: list[list[Node]] = []
        self.proxies: list[Proxy] = []
        self._directory = directory

    @property
    def nodes(self) -> list[Node]:
        return [node for shard in self.shards for node in shard]

    def start(self) -> None:
        if self.is_cluster:
            self._form_cluster()
        else:
            self.shards.append([Node(self._directory / "redis")])
        eventually(self.answers, 90)
        self.proxies = [Proxy(node.port) for node in self.nodes]
        for proxy in self.proxies if self.is_cluster else ():
            proxy.rewrite = self._with_proxies_ports
        self.url = "redis://" + ",".join(f"127.0.0.1:{node.port}" for node in self.nodes)
        self.proxied_url = "redis://" + ",".join(f"127.0.0.1:{each.port}" for each in self.proxies)

    def _form_cluster(self) -> None:
        buses = {}
        for number in range(6):
            options = {
                "cluster-enabled": "yes",
                "cluster-port": (bus := free_port()),
                "cluster-node-timeout": 5000,
                "cluster-allow-replica-migration": "no",
                "repl-diskless-sync-delay": 0,
                "appendfsync": "no",  # a killed process loses nothing that it has written
            }
            if number % 2 == 0:
                self.shards.append([])
            self.shards[-1].append(node := Node(self._directory / f"redis-{number}", **options))
            buses[node] = bus
            eventually(node.answers)
            node.cluster("SET-CONFIG-EPOCH", number + 1)
        for number, (master, _) in enumerate(self.shards):
            master.cluster("ADDSLOTSRANGE", SLOTS * number // 3, SLOTS * (number + 1) // 3 - 1)
        for node, bus in buses.items():
            for other in set(self.nodes) - {node}:
                other.cluster("MEET", "127.0.0.1", node.port, bus)
        for master, replica in self.shards:
            identity = master.cluster("MYID")
            eventually(lambda: identity in replica.cluster("NODES"))  # noqa: B023
            replica.cluster("REPLICATE", identity)

    def _with_proxies_ports(self, reply: bytes) -> bytes:
        """A cluster tells its clients where the shards are, which must be at their proxies."""
        for node, proxy in zip(self.nodes, self.proxies, strict=True) if reply[:1] == b"*" else ():
            reply = reply.replace(*(b"127.0.0.1\r\n:%d\r\n" % each.port for each in (node, proxy)))
        return reply

    def answers(self) -> bool:
        """In a cluster, also that each shard has a master and a replica that follows it."""
        if not all(node.answers() for node in self.nodes):
            return False
        with contextlib.suppress(redis.RedisError):
            return not self.is_cluster or all(map(_is_whole, self.shards))
        return False

    def master(self, shard: list[Node] | None = None) -> Node:
        """By default, that of the shard with the run's records."""
        shard = shard or self.shards[slot_of(RUN.encode()) * len(self.shards) // SLOTS]
        return next((node for node in shard[1:] if node.is_master), shard[0])

    def some_shard(self, chance: random.Random) -> list[Node]:
        """Half of the time, the one with the run's records."""
        own = next(shard for shard in self.shards if self.master() in shard)
        return own if chance.random() < 0.5 else chance.choice(self.shards)

    def keys(self) -> list[str]:
        masters = map(self.master, self.shards)
        return [key.decode() for node in masters for key in node.client.scan_iter(count=1000)]

    def close(self) -> None:
        for proxy in self.proxies:
            proxy.close()
        for node in self.nodes:
            node.kill()


def _is_whole(shard: list[Node]) -> bool:
    roles = sorted((node.client.execute_command("ROLE") for node in shard), key=lambda r: r[0])
    return (
        [roles[0][0], roles[1][0]] == [b"master", b"slave"]
        and roles[1][3] == b"connected"
        and all(b"state:ok" in node.cluster("INFO") for node in shard)
    )
