"""Names of keys, channels and files. Users' text is escaped, so it has no meaning in any."""

import os
import re
from urllib.parse import quote, unquote

import xxhash

from rl_transport._base.arguments import text
from rl_transport._base.interrupts import ignoring

_RUN_KEY = re.compile(rb"rlt:\{([^{}]+)\}:run")
MAX_NAME = 4096


def escape(name: str) -> str:
    """One word with no separator, brace or wildcard in it. A lone % stands for the empty name."""
    return quote(name, safe="", errors="surrogatepass") or "%"


def unescape(escaped: str | bytes) -> str:
    return "" if escaped in ("%", b"%") else unquote(escaped, errors="surrogatepass")


def checked_name(what: str, name: str) -> str:
    if len(text(what, name)) > MAX_NAME:
        raise ValueError(f"{what} has {len(name)} characters; the limit is {MAX_NAME}")
    return name


def word(what: str, name: str) -> str:
    return escape(checked_name(what, name))


class RunKeys:
    """Records share the run's hash tag. Chunks have none, so they spread over all shards."""

    def __init__(self, run: str) -> None:
        escaped = escape(run).encode()
        self.prefix = b"rlt:{%b}:" % escaped
        self.chunk_prefix = b"rlt:%b:chunk:" % escaped
        # The second key never exists. While the run moves between shards, Redis therefore
        # answers TRYAGAIN to every script, instead of running one on half of its keys.
        self.declared = (self.prefix + b"run", self.prefix + b"absent")


RUN_KEY_PATTERN = b"rlt:{*}:run"


def run_of(key: bytes) -> str | None:
    match = _RUN_KEY.fullmatch(key)
    return unescape(match[1]) if match else None


def shm_directory() -> str:
    return os.environ.get("RL_TRANSPORT_SHM_DIR") or "/dev/shm"


def file_prefix(epoch: str) -> str:
    """Files are named by a run's random epoch, since two servers may have runs of one name."""
    return f"rlt-{epoch}-"


def host_prefix(member: str, scope: str = "") -> str:
    """Starts the names of files that all members on this one's host share. Also in orphans.lua."""
    of_object = scope and f"{xxhash.xxh3_128_hexdigest(scope.encode())[:16]}-"
    return f"{member[:8]}-host-{of_object}"


def run_files(epoch: str) -> list[str]:
    """The names of a run's files on this host, less their prefix."""
    prefix, names = file_prefix(epoch), []
    with ignoring(OSError):
        names = os.listdir(shm_directory())
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def file_path(epoch: str, name: str) -> str:
    return os.path.join(shm_directory(), file_prefix(epoch) + name)


def remove_files(epoch: str, names: list[str]) -> None:
    for name in names:
        with ignoring(OSError):  # already gone, or another user's
            os.unlink(file_path(epoch, name))
