"""A server that this process starts, for trying things out and for runs on one machine."""

import atexit
import json
import os
import subprocess
import sys
from pathlib import Path

from rl_transport._base.errors import Unavailable
from rl_transport._base.fork import reset_in_children
from rl_transport._base.text import log

KEEPER_ARGUMENTS = "RL_TRANSPORT_KEEPER_ARGUMENTS"
"""They go in the keeper's environment, as every user could read a password on its command line."""


class LocalServer:
    """A server that stops at `close()`, or when the process that started it ends in any way."""

    url: str
    is_real: bool

    def __init__(self, directory: "str | os.PathLike[str] | None" = None) -> None:
        self._start(directory, None, {})

    def _start(
        self, directory: "str | os.PathLike[str] | None", url: str | None, settings: dict[str, str]
    ) -> None:
        if directory is not None:
            directory = Path(directory).expanduser().absolute()
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        arguments = {"directory": directory and str(directory), "url": url, "settings": settings}
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._is_owner = True
        reset_in_children(self)
        self._keeper = subprocess.Popen(
            [sys.executable, "-m", "rl_transport._server.keeper"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": search_path, KEEPER_ARGUMENTS: json.dumps(arguments)},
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

    def _after_fork(self) -> None:
        self._is_owner = False

    def close(self) -> None:
        if self._is_owner and self._keeper.returncode is None:
            atexit.unregister(self.close)
            self._keeper.communicate(b"stop\n")

    def __enter__(self) -> "LocalServer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LocalServer {self.url}>"


class ServerAtUrl(LocalServer):
    """A real server that answers at `url`, given the Redis `settings` that make it do so."""

    def __init__(self, url: str, settings: dict[str, str], directory: Path | None) -> None:
        self._start(directory, url, settings)


def local_server(directory: "str | os.PathLike[str] | None" = None) -> LocalServer:
    """Start a private redis-server or valkey-server from PATH, or else fakeredis.

    Other users of the machine can neither reach it nor read its files.

    With `directory`, a real server keeps its data there and finds it again at the next start.
    """
    return LocalServer(directory)
