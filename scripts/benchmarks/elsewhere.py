"""Measuring a system in another Python environment, in turn with those in this one.

    with Environment("ray", preload=["ray"]) as ray:
        rate = ray.call(function, *arguments)

The name is that of a file of pins in environments/, which `scripts/benchmark --install-peers`
installs. The function is pickled by name, so it cannot live in the module that runs as the program.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from scripts.benchmarks import harness

_ROOT = Path(__file__).parents[2]
_PREFIXES = _ROOT / ".tools" / "peers"
_LONGEST_CALL_SECONDS = 900


def require_loopback_only() -> None:
    """Peers listen on every address, and some look for services outside."""
    # Besides lo, a new network namespace has only the kernel's unconfigured tunnel devices.
    unused = ("tunl", "sit", "gre", "erspan", "ip6", "ip_vti")
    if any(name != "lo" and not name.startswith(unused) for _, name in socket.if_nameindex()):
        raise RuntimeError("peers run only with loopback as their network: use scripts/benchmark")


class Environment:
    """An interpreter that starts at the first call and keeps its state and daemons for the next.

    Between calls, it and all that it has started are stopped, so they use no processor time.
    `name=None` is this environment, for a system whose imports would burden the others.
    `preload` is imported once for all the processes that `harness.child` starts there.
    """

    def __init__(self, name: str | None, preload: Sequence[str] = ()) -> None:
        self.installed = name is None or (_PREFIXES / name / "installed").exists()
        self._python = sys.executable if name is None else str(_PREFIXES / name / "bin" / "python")
        self._preload = preload
        self._process: subprocess.Popen[bytes] | None = None
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "Environment":
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
        self._process = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._process is None:
            self._start()
        self._signal(signal.SIGCONT)
        try:
            self._pipe.send((function, arguments))
            return harness.answer(self._pipe, _LONGEST_CALL_SECONDS)
        finally:
            self._signal(signal.SIGSTOP)

    def _start(self) -> None:
        require_loopback_only()
        if not self.installed:
            raise SystemExit(f"{self._python} is missing: run scripts/benchmark --install-peers")
        for ending in (signal.SIGTERM, signal.SIGHUP):  # stopped processes cannot end themselves
            signal.signal(ending, signal.default_int_handler)
        scratch = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rlt-"))
        self._pipe, theirs = Pipe()
        program = f"import {__name__} as module; module.serve({theirs.fileno()})"
        with theirs:
            self._process = subprocess.Popen(
                [self._python, "-c", program, *self._preload],
                cwd=_ROOT,
                env={**os.environ, "HOME": scratch, "TMPDIR": scratch, "PYTHONPATH": str(_ROOT)},
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._cleanup.callback(self._process.wait)
        self._cleanup.callback(self._signal, signal.SIGKILL)

    def _signal(self, number: signal.Signals) -> None:
        """To each process of the session: daemons leave their parent's process group."""
        assert self._process is not None
        reached: set[int] = set()
        while others := _session(self._process.pid) - reached:  # one may have forked meanwhile
            for pid in others:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            reached |= others


def _session(leader: int) -> set[int]:
    members = set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == leader:
                members.add(pid)
    return members


def serve(descriptor: int) -> None:
    """The far end of an `Environment`."""
    os.set_inheritable(descriptor, False)
    parent = Connection(descriptor)
    harness.preload("numpy", "redis", *sys.argv[1:])
    try:
        while True:
            function, arguments = parent.recv()
            parent.send(function(*arguments))
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)  # a peer's exit handlers may wait for ever
