"""The process behind a `LocalServer`, and the only code that starts a server.

It outlives its owner just long enough to stop the server and to remove the runs' files.
"""

import contextlib
import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote

from rl_transport._base.errors import TransportError, Unavailable
from rl_transport._base.parent import wait_for_end_of
from rl_transport._server import names
from rl_transport._server.address import Node, parse_address
from rl_transport._server.directory import PRIVATE_UMASK, claimed
from rl_transport._server.local import KEEPER_ARGUMENTS
from rl_transport._server.server import Server
from rl_transport._server.topology import OLDEST_SERVER

_VERSION = re.compile(r"v=(\d+)\.(\d+)")
_LOG_PREFIX = re.compile(r"^\d+:\w .*? [#*] ")
_SET_PARENT_DEATH_SIGNAL = 1


def _is_recent(program: str) -> bool:
    output = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    version = _VERSION.search(output)
    return version is not None and (int(version[1]), int(version[2])) >= OLDEST_SERVER


@contextlib.contextmanager
def _server(
    program: str | None, directory: str | None, url: str | None, settings: dict[str, str]
) -> Iterator[str]:
    """Yields the URL. By default that is a socket in a directory that only this user can enter."""
    # A socket's path has room for about 100 bytes, which a deep TMPDIR would use up.
    parent = None if len(tempfile.gettempdir()) < 60 else "/tmp"
    with contextlib.ExitStack() as stack:
        private = stack.enter_context(tempfile.TemporaryDirectory(prefix="rlt-", dir=parent))
        path = Path(private, "redis.sock")
        if program is not None:
            locks = [stack.enter_context(claimed(Path(directory)))] if directory else []
            listening = settings or {"port": "0", "unixsocket": str(path)}
            keeping = {"save": "", "appendonly": "yes" if directory else "no"}
            stack.enter_context(
                _real_server(program, listening | keeping, directory or private, locks)
            )
        elif url is None:
            stack.enter_context(_fake_server(path))
        else:
            raise Unavailable("--url needs redis-server or valkey-server (7.0 or later) on PATH")
        yield url or f"unix://{quote(str(path))}"


def _end_with_keeper() -> None:
    """If the keeper were killed, the server would run on and block its directory for ever."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGINT))


@contextlib.contextmanager
def _real_server(
    program: str, settings: dict[str, str], directory: str, locks: list[int]
) -> Iterator[None]:
    # A scheduler sends SIGTERM to every process of a job, and the owner then needs the server to
    # save its work. Redis inherits the blocked signal, and also shuts down on SIGINT.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    process = subprocess.Popen(
        [program, "-"],  # on the command line, every user could read the password
        cwd=directory,
        umask=PRIVATE_UMASK,
        pass_fds=locks,  # the directory is taken for as long as the server may write to it
        preexec_fn=_end_with_keeper,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    assert process.stdin is not None and process.stdout is not None
    try:
        # If it has ended already, its log says why.
        with contextlib.suppress(BrokenPipeError), process.stdin as configuration:
            for name, value in settings.items():
                raw = os.fsencode(value) if name == "unixsocket" else value.encode(errors="replace")
                escaped = "".join(f"\\x{byte:02x}" for byte in raw)
                configuration.write(f'{name} "{escaped}"\n')
        _await_start(program, process.stdout)
        # Discard the rest of the log, or the server would block once the pipe is full.
        threading.Thread(target=deque, args=(process.stdout, 0), daemon=True).start()
        yield
    finally:
        process.send_signal(signal.SIGINT)
        process.wait()


def _await_start(program: str, log: Iterable[str]) -> None:
    """Goes by the server's own log, since whatever answers on the port may be another server."""
    lines = ["it gave no reason"]
    for line in log:
        if "ready to accept connections" in line.lower():
            return
        lines.append(_LOG_PREFIX.sub("", line.strip()))
    causes = [line for line in lines if "bind:" in line] or lines
    raise Unavailable(f"{program} ended: {causes[-1]}")


@contextlib.contextmanager
def _fake_server(path: Path) -> Iterator[None]:
    from rl_transport._server.fake import fake_server

    with fake_server(str(path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield


def _remove_run_files(url: str) -> None:
    """Shared memory is of no use once the records that name it are gone."""
    with contextlib.suppress(TransportError, OSError):
        server = Server(parse_address(url), reconnect_timeout=0)
        keys = [key for page in server.scan(names.RUN_KEY_PATTERN) for key in page]
        node: Node = server.topology.masters[0]
        connection = server.take(node, 5.0)
        for key in keys:
            if isinstance(epoch := connection.call("HGET", key, "epoch"), bytes):
                names.remove_files(epoch.decode(), names.run_files(epoch.decode()))


def main(directory: str | None, url: str | None, settings: dict[str, str]) -> None:
    owner = os.getppid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it ends when its owner does
    try:
        found = filter(None, map(shutil.which, ("redis-server", "valkey-server")))
        program = next(filter(_is_recent, found), None)
        with _server(program, directory, url, settings) as url:
            try:
                print(json.dumps({"url": url, "is_real": program is not None}), flush=True)
                wait_for_end_of(owner, sys.stdin.fileno())
            finally:
                if not (program and directory):
                    _remove_run_files(url)
    except (TransportError, OSError) as error:
        print(json.dumps({"error": str(error)}), flush=True)


if __name__ == "__main__":
    main(**json.loads(os.environ.pop(KEEPER_ARGUMENTS)))
