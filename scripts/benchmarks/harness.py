"""What every benchmark shares: a server, systems measured in turn, and a table of ratios."""

import contextlib
import multiprocessing
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import redis

PROCESSES = multiprocessing.get_context("spawn")
STALLED_SECONDS = 120

_FORKS = multiprocessing.get_context("forkserver")
_Result = TypeVar("_Result")


def preload(*modules: str) -> None:
    """Import these once, before the first `child`, so that each child starts at once."""
    _FORKS.set_forkserver_preload(list(modules))


preload("numpy", "redis", "rl_transport")


@contextlib.contextmanager
def child(function: Callable[..., object], *arguments: Any) -> Iterator[Connection]:
    """Runs `function(pipe, *arguments)` in a process until the block ends. Yields the other end."""
    ours, theirs = _FORKS.Pipe()
    process = _FORKS.Process(target=_enter, args=(dict(os.environ), function, theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def _enter(environment: dict[str, str], function: Callable[..., object], *arguments: Any) -> None:
    os.environ.update(environment)  # the fork server has those of the time when it started
    function(*arguments)


def answer(pipe: Connection, seconds: float = STALLED_SECONDS) -> Any:
    if not pipe.poll(seconds):
        raise RuntimeError(f"a measured process has been silent for {seconds:g} s")
    try:
        return pipe.recv()
    except EOFError:
        raise RuntimeError("a measured process has failed; its error is above") from None


def resident_bytes(measure: str) -> int:
    """This process's memory: "VmRSS" is what it has now, and "VmHWM" its peak."""
    return int(Path("/proc/self/status").read_text().split(f"{measure}:")[1].split()[0]) * 1024


def label(name: str, options: Mapping[str, object]) -> str:
    return " ".join([name, *(f"{key}={value}" for key, value in options.items())])


@contextlib.contextmanager
def redis_server(*more_addresses: str, most_clients: int = 10_000) -> Iterator[str]:
    """A real server on loopback TCP, without persistence. Yields its URL."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    program = shutil.which("redis-server") or shutil.which("valkey-server") or "redis-server"
    command = [program, "--bind", "127.0.0.1", *more_addresses, "--port", str(port), "--save", ""]
    command += ["--maxclients", str(most_clients)]
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as process,
    ):
        try:
            url = f"redis://127.0.0.1:{port}"
            while True:
                with contextlib.suppress(redis.ConnectionError), redis.from_url(url) as client:
                    version = client.info()["redis_version"]
                    break
                if process.poll() is not None:
                    raise RuntimeError(f"{program} did not start")
                time.sleep(0.02)
            print(f"{os.cpu_count()} cores, Redis {version}, Python {sys.version.split()[0]}")
            yield url
        finally:
            process.kill()


@contextlib.contextmanager
def clean_slate(url: str) -> Iterator[None]:
    """One measurement leaves nothing for the next, though its processes are killed."""
    with tempfile.TemporaryDirectory(prefix="rlt-benchmark-", dir="/dev/shm") as directory:
        os.environ["RL_TRANSPORT_SHM_DIR"] = directory
        try:
            yield
        finally:
            with redis.from_url(url, socket_timeout=None) as client:
                client.flushall()


def in_turn(systems: Mapping[str, Callable[[], _Result]], rounds: int) -> dict[str, list[_Result]]:
    """Rates drift on a shared machine, so only those of one round are compared."""
    rates: dict[str, list[_Result]] = {name: [] for name in systems}
    for _ in range(rounds):
        for name, measure in systems.items():
            rates[name].append(measure())
    return rates


def ratio(own: Sequence[float], other: Sequence[float]) -> float:
    """The median of the round-by-round ratios."""
    return statistics.median(a / b for a, b in zip(own, other, strict=True))


def report(title: str, unit: str, rates: Mapping[str, list[float]], peers: list[str]) -> None:
    """Each system's median rate, and its ratio to each peer."""
    peers = [peer for peer in peers if peer in rates]
    width = max(map(len, [title, *rates]))
    print(f"\n{title:<{width}}  {unit:>12}" + "".join(f"  x {peer}" for peer in peers))
    for name, own in rates.items():
        line = f"{name:<{width}}  {statistics.median(own):>12,.{1 if max(own) < 100 else 0}f}"
        for peer in peers if name not in peers else ():
            line += f"  {ratio(own, rates[peer]):>{len(peer) + 2}.2f}"
        print(line, flush=True)
