"""The folder in which a private server keeps a named run from one launch to the next."""

import contextlib
import fcntl
import hashlib
import os
import re
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import click

import rl_transport as rt
from rl_transport._base.text import shown
from rl_transport._server.directory import IN_USE, discard_data
from rl_transport._tools.cli.common import plain

_LONGEST_NAME = 64
_DYING_SECONDS = 2.0
_STOPPING_SECONDS = 120.0
_ENDINGS = {"closed": "ended well", "failed": "failed or was interrupted"}


def folder_of(run_name: str) -> Path:
    """A name that has to be changed gets a dot and a hash, so no two runs share a folder."""
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    state = state if state.is_absolute() else Path(os.path.expanduser("~/.local/state"))
    if (name := re.sub(r"[^A-Za-z0-9_-]", "_", run_name)[:_LONGEST_NAME]) != run_name:
        name += "." + hashlib.sha256(run_name.encode(errors="surrogatepass")).hexdigest()[:16]
    return state / "rl-transport" / "runs" / name


@contextlib.contextmanager
def kept_server(run_name: str, fresh: bool) -> Iterator[tuple[str, str]]:
    """Yields the server's URL, and a line on what is kept."""
    folder = folder_of(run_name)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_reserved(folder, run_name))
            server = stack.enter_context(_start(folder, fresh))
        except (OSError, rt.Unavailable) as error:
            raise click.ClickException(
                plain(f"run {shown(run_name)} cannot be kept in {folder}: {error}")
            ) from None
        if not server.is_real:
            yield server.url, "nothing is kept for a later launch, since the server is fakeredis"
        else:
            past = "starts empty" if fresh else _past(server.url, run_name)
            yield server.url, plain(f"the run is kept in {folder}, and {past}")


@contextlib.contextmanager
def _reserved(folder: Path, run_name: str) -> Iterator[None]:
    """The lock ends with the launcher, unlike the server's own, which lasts until it has saved."""
    for each in (folder.parent, folder):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    with open(os.open(folder / "launch.lock", flags, 0o600), "r+b", buffering=0) as file:
        limit = time.monotonic() + _DYING_SECONDS
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > limit:
                owner = plain(file.read(300).decode(errors="replace")) or "another process"
                raise click.ClickException(
                    f"run {shown(run_name)} has been launched by {owner}, which is still running. "
                    "End that job, or give this one another run name"
                )
            time.sleep(0.05)
        file.truncate()
        file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
        yield


def _start(folder: Path, fresh: bool) -> rt.LocalServer:
    """The server of a launcher that has just been killed may still be going down."""
    limit = time.monotonic() + _STOPPING_SECONDS
    while True:
        try:
            return rt.local_server(folder)
        except rt.Unavailable as error:
            if IN_USE in str(error) and time.monotonic() < limit:
                time.sleep(0.2)
            elif fresh:  # the data may be damaged, and is not wanted anyway
                discard_data(folder)
                fresh = False
            else:
                raise


def _past(url: str, run_name: str) -> str:
    with rt.Observer(url) as observer:
        try:
            status = observer.status(run_name)
        except rt.Gone:
            return "starts empty"
    items = sum(entry["stats"].get("items", 0) for entry in status["objects"])
    stored = f"{items:,} stored item{'s' * (items != 1)}"
    if (launch := status["launch"]) is None:
        return f"carries on from {stored}"
    began = time.strftime("%Y-%m-%d %H:%M", time.localtime(time.time() - launch["age"]))
    ending = _ENDINGS.get(launch["state"], "was killed")
    return f"carries on from the launch of {began}, which {ending}, with {stored}"
