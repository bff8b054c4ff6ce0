"""The process behind a LocalServer. It outlives its owner just long enough to clean up."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from rl_transport._base.errors import TransportError, Unavailable
from rl_transport._server import names
from rl_transport._server.address import Node, parse_address
from rl_transport._server.connection import Connection
from rl_transport._server.directory import PRIVATE_UMASK, claimed
from rl_transport._server.server import Server
from rl_transport._server.topology import OLDEST_SERVER


def _is_recent(program: str) -> bool:
    output = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    version = re.search(r"v=(\d+)\.(\d+)", output)
    return version is not None and (int(version[1]), int(version[2])) >= OLDEST_SERVER


def _answers(url: str) -> bool:
    address = parse_address(url)
    try:
        with contextlib.closing(Connection(address, address.nodes[0], 5.0)) as connection:
            return bool(connection.call("PING") == b"PONG")
    except OSError:
        return False


@contextlib.contextmanager
def _server(program: str | None, directory: str | None) -> Iterator[str]:
    """Yields the URL of a socket in a directory that only this user can enter."""
    # A socket's path has room for about 100 bytes, which a deep TMPDIR would use up.
    parent = None if len(tempfile.gettempdir()) < 60 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="rlt-", dir=parent) as private:
        path = Path(private, "redis.sock")
        with _real_server(program, path, directory) if program else _fake_server(path):
            yield _url_of(path)


def _url_of(path: Path) -> str:
    return f"unix://{quote(str(path))}"


@contextlib.contextmanager
def _real_server(program: str, path: Path, directory: str | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if directory:
            stack.enter_context(claimed(Path(directory)))
        log_path = path.with_name("log")
        options = ["--port", "0", "--unixsocket", str(path), "--save", ""]
        # A scheduler sends SIGTERM to every process of a job, and the owner then needs the server
        # to save its work. Redis inherits the blocked signal, and also shuts down on SIGINT.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        process = subprocess.Popen(
            [program, *options, "--appendonly", "yes" if directory else "no"],
            cwd=directory or path.parent,
            umask=PRIVATE_UMASK,
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context(log_path.open("w")),
            stderr=subprocess.STDOUT,
        )
        stack.callback(process.wait)
        stack.callback(process.send_signal, signal.SIGINT)
        while not _answers(_url_of(path)):
            if process.poll() is not None:
                raise Unavailable(f"{program} ended: {log_path.read_text()[-400:].strip()}")
            time.sleep(0.01)
        yield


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


def _wait_for_end_of(owner: int) -> None:
    # The owner's forked children hold the pipe open too, so its closing is not sign enough.
    while os.getppid() == owner and not select.select([sys.stdin], [], [], 0.25)[0]:
        pass


def main(programs: list[str], directory: str | None) -> None:
    owner = os.getppid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it ends when its owner does
    try:
        program = next(filter(_is_recent, programs), None)
        with _server(program, directory) as url:
            try:
                print(json.dumps({"url": url, "is_real": program is not None}), flush=True)
                _wait_for_end_of(owner)
            finally:
                if not (program and directory):
                    _remove_run_files(url)
    except (TransportError, OSError) as error:
        print(json.dumps({"error": str(error)}), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
