"""The Redis that gets struck."""

import contextlib
import subprocess
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support import free_port, server_program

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


class Server:
    def __init__(self, directory: Path) -> None:
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(
            "127.0.0.1", self.port, protocol=2, socket_timeout=None, retry=Retry(NoBackoff(), 0)
        )
        self._directory = directory
        self.start()

    def start(self) -> None:
        options = {**_OPTIONS, "port": self.port}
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
