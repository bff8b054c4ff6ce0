"""A private server for trying things out and for runs on one machine."""

import atexit
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from rl_transport._base.errors import Unavailable
from rl_transport._base.text import log


class LocalServer:
    """A server that stops at `close()`, or when the process that started it ends in any way."""

    url: str
    is_real: bool

    def __init__(self, directory: "str | os.PathLike[str] | None" = None) -> None:
        programs = [
            path for name in ("redis-server", "valkey-server") if (path := shutil.which(name))
        ]
        if directory is not None:
            directory = Path(directory).expanduser().absolute()
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._owner = os.getpid()
        orders = {"programs": programs, "directory": directory and str(directory)}
        self._keeper = subprocess.Popen(
            [sys.executable, "-m", "rl_transport._server.keeper", json.dumps(orders)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C must not take the server from those still closing
        )
        atexit.register(self.close)
        assert self._keeper.stdout is not None
        with self._keeper.stdout as output:
            answer = json.loads(output.readline() or '{"error": "its process ended at once"}')
        if "error" in answer:
            self.close()
            raise Unavailable(f"the local server did not start: {answer['error']}")
        self.url, self.is_real = answer["url"], answer["is_real"]
        if not self.is_real:
            log.warning(
                "No redis-server or valkey-server (7.0 or later) is on PATH: using fakeredis, "
                "which is slow and keeps nothing. Install one with apt, dnf or conda."
            )

    def close(self) -> None:
        if os.getpid() == self._owner and self._keeper.returncode is None:
            atexit.unregister(self.close)
            self._keeper.communicate(b"stop\n")

    def __enter__(self) -> "LocalServer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LocalServer {self.url}>"


def local_server(directory: "str | os.PathLike[str] | None" = None) -> LocalServer:
    """Start a private redis-server or valkey-server from PATH, or else fakeredis.

    Other users of the machine can neither reach it nor read its files.

    With `directory`, a real server keeps its data there and finds it again at the next start.
    """
    return LocalServer(directory)
