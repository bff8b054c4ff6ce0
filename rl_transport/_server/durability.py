"""How far a write must have got before it counts as confirmed."""

from typing import NamedTuple

from rl_transport._base.errors import ConnectionLost, Unavailable
from rl_transport._server.connection import Connection, ErrorReply
from rl_transport._server.topology import is_older

_SLICE_MILLISECONDS = 1500  # above the pace of `appendfsync everysec`, below any socket timeout


class Durability(NamedTuple):
    """How many replicas, and whether the disk, must have a write before it counts as confirmed."""

    replicas: int = 0
    disk: bool = False

    def check(self, info: dict[str, str]) -> None:
        if self.disk and is_older(info, (7, 2)):
            raise Unavailable(
                "confirm_disk needs Redis 7.2 or later; on this server, `appendfsync always` "
                "gives the same promise without it"
            )
        if self.disk and info.get("aof_enabled") == "0":
            raise Unavailable("confirm_disk needs a server with `appendonly yes`")

    def wait(self, connection: Connection) -> None:
        """For what has been written on this connection. After ConnectionLost, write it again."""
        if self.disk:
            reply = connection.call(b"WAITAOF", 1, self.replicas, _SLICE_MILLISECONDS)
        elif self.replicas:
            reply = connection.call(b"WAIT", self.replicas, _SLICE_MILLISECONDS)
        else:
            return
        if isinstance(reply, ErrorReply):
            raise Unavailable(f"the write may not be safe: Redis at {connection.node} says {reply}")
        on_disk, replicas = reply if self.disk else (True, reply)
        if not on_disk:
            raise ConnectionLost("the write has not reached its disk")
        if replicas < self.replicas:
            raise ConnectionLost(f"the write has reached {replicas} of {self.replicas} replicas")
