"""The command that runs a server in the foreground."""

import contextlib
import ipaddress
import re
import shlex
import signal
import sys
import time
from pathlib import Path
from urllib.parse import unquote, urlsplit

import click

import rl_transport as rt
from rl_transport._server.local import ServerAtUrl
from rl_transport._tools.cli.common import Mistake, observing, plain, run_option, url_option


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _listening(url: str) -> dict[str, str]:
    """The settings that make a server answer at `url`."""
    with observing(url):  # refuses a malformed URL, without repeating its password
        parts = urlsplit(url.strip())
    if parts.scheme not in ("redis", "unix") or parts.query or parts.username or "," in url:
        raise Mistake("serve listens on redis://[:password@]host:port or unix:///path/to.sock")
    if parts.scheme == "unix":
        if Path(path := unquote(parts.path)).exists():  # the server would replace it
            raise click.ClickException(f"{plain(path)} exists already")
        return {"port": "0", "unixsocket": path, "unixsocketperm": "700"}
    host = parts.hostname or "127.0.0.1"
    if not (parts.password or _is_loopback(host)):
        raise Mistake(f"others could reach {host}, so give a password: redis://:password@{host}")
    password = unquote(parts.password or "")
    return {"bind": host, "port": str(parts.port or 6379), "requirepass": password}


@click.command("serve")
@url_option(without="a private Unix socket", meaning="Where to listen")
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
                stack.enter_context(ServerAtUrl(url, _listening(url), directory))
        except (OSError, rt.Unavailable) as error:
            raise click.ClickException(plain(str(error))) from None
        observer = stack.enter_context(observing(url))
        observer.runs()
        told = re.sub(r"(?<=://):.+@", ":PASSWORD@", url)
        click.echo(f"export RL_TRANSPORT_URL={shlex.quote(told)}")
        click.echo(f"Serving until Ctrl-C. With that set: rt.connect(run={run_name!r})", err=True)
        while True:
            time.sleep(1)
            with contextlib.suppress(rt.Gone, rt.ConfigMismatch):
                observer.status(run_name)  # raises Unavailable once the server has ended
