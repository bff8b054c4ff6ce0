"""The command that runs a server in the foreground."""

import contextlib
import ctypes
import ipaddress
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

import click

import rl_transport as rt
from rl_transport._server.directory import PRIVATE_UMASK, claimed
from rl_transport._tools.cli import looking
from rl_transport._tools.cli.common import Mistake, connect, run_option

_PR_SET_PDEATHSIG = 1


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _listening(url: str) -> dict[str, str]:
    """The settings that make a server answer at `url`."""
    with looking.observing(url):  # refuses a malformed URL, without repeating its password
        parts = urlsplit(url.strip())
    if parts.scheme not in ("redis", "unix") or parts.query or parts.username or "," in url:
        raise Mistake("serve listens on redis://[:password@]host:port or unix:///path/to.sock")
    if parts.scheme == "unix":
        if Path(path := unquote(parts.path)).exists():  # the server would replace it
            raise click.ClickException(f"{looking.plain(path)} exists already")
        return {"port": "0", "unixsocket": path, "unixsocketperm": "700"}
    host = parts.hostname or "127.0.0.1"
    if not (parts.password or _is_loopback(host)):
        raise Mistake(f"others could reach {host}, so give a password: redis://:password@{host}")
    password = unquote(parts.password or "")
    return {"bind": host, "port": str(parts.port or 6379), "requirepass": password}


def _end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


@contextlib.contextmanager
def _server_at(url: str, directory: Path | None) -> Iterator[str]:
    settings = {**_listening(url), "save": "", "appendonly": "yes" if directory else "no"}
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        raise click.ClickException("--url needs redis-server or valkey-server on PATH")
    with contextlib.ExitStack() as stack:
        if directory is not None:
            stack.enter_context(claimed(directory))
        process = subprocess.Popen(
            [program, "-"],  # on the command line, every user could read the password
            cwd=directory or stack.enter_context(tempfile.TemporaryDirectory(prefix="rlt-")),
            umask=PRIVATE_UMASK,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # it must outlast Ctrl-C until its runs' files are removed
            preexec_fn=_end_with_parent,
        )
        stack.callback(process.wait)
        stack.callback(process.terminate)
        assert process.stdin is not None and process.stdout is not None
        with process.stdin as configuration:
            for name, value in settings.items():
                spelled = "".join(f"\\x{byte:02x}" for byte in value.encode(errors="replace"))
                configuration.write(f'{name} "{spelled}"\n')
        _await_start(process.stdout)
        threading.Thread(target=deque, args=(process.stdout, 0), daemon=True).start()
        if directory is None:
            stack.callback(_delete_runs, url)
        yield url


def _await_start(log: Iterator[str]) -> None:
    """Goes by the server's own log, since whatever answers on the port may be another server."""
    lines = ["it gave no reason"]
    for line in log:
        if "ready to accept connections" in line.lower():
            return
        lines.append(re.sub(r"^\d+:\w .*? [#*] ", "", line.strip()))
    causes = [line for line in lines if "bind:" in line] or lines
    raise click.ClickException(f"the server did not start: {looking.plain(causes[-1])}")


def _delete_runs(url: str) -> None:
    """Shared memory is of no use once the records that name it are gone."""
    with contextlib.suppress(rt.TransportError), rt.Observer(url, timeout=0) as observer:
        for name in observer.runs():
            with connect(url, name) as run:
                run.delete()


@click.command("serve")
@click.option(
    "--url",
    envvar="RL_TRANSPORT_URL",
    metavar="URL",
    help="Where to listen.  [default: $RL_TRANSPORT_URL, else a private Unix socket]",
)
@run_option()
@click.option(
    "--directory",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the data here, and find it again at the next start.  [default: keep nothing]",
)
def run_serve(url: str | None, run_name: str, directory: Path | None) -> None:
    """Run a server until Ctrl-C, and print how to connect to it.

    The server is the redis-server or valkey-server on PATH or, with neither and no URL, fakeredis.
    It serves any number of runs; --run only names the one in the printed example. An address
    beyond loopback needs a password in the URL.
    """
    signal.signal(signal.SIGHUP, lambda number, _: sys.exit(128 + number))
    with contextlib.ExitStack() as stack:
        try:
            if url is None:
                url = stack.enter_context(rt.local_server(directory)).url
            else:
                stack.enter_context(_server_at(url, directory))
        except OSError as error:
            raise click.ClickException(str(error)) from None
        observer = stack.enter_context(looking.observing(url))
        observer.runs()
        told = re.sub(r"(?<=://):.+@", ":PASSWORD@", url)
        click.echo(f"export RL_TRANSPORT_URL={shlex.quote(told)}")
        click.echo(f"Serving until Ctrl-C. With that set: rt.connect(run={run_name!r})", err=True)
        while True:
            time.sleep(1)
            with contextlib.suppress(rt.Gone, rt.ConfigMismatch):
                observer.status(run_name)  # raises Unavailable once the server has ended
