"""A job's processes: starting them, restarting those that fail, and ending them all."""

import contextlib
import math
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rl_transport._base.environment import variable_of
from rl_transport._tools.cli.launch import reaper
from rl_transport._tools.cli.launch.output import Output

_POLL_SECONDS = 0.05
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0


@dataclass(eq=False)
class Child:
    """One command of the job, through all its restarts."""

    role: str
    command: Sequence[str]
    environment: Mapping[str, str]
    most_restarts: int = 0
    reads_input: bool = False
    restarts: int = 0
    process: subprocess.Popen[bytes] | None = None
    mark: str = ""
    restart_at: float | None = None
    status: int | None = None
    """As a shell gives it, once the child has ended for good."""


def say(message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"[launch] {message}\n".encode(errors="backslashreplace"))


def _how(code: int) -> str:
    return f"exited with status {code}" if code >= 0 else f"was ended by signal {-code}"


class Supervisor:
    """Runs the children of a job. None of their processes outlives it, however it ends."""

    def __init__(self, url: str, run_name: str, more: Mapping[str, str] | None = None) -> None:
        self.children: list[Child] = []
        self.may_restart = True
        self._leaderless: set[int] = set()
        self._mark = secrets.token_hex(8)
        named = {variable_of("url"): url, variable_of("run"): run_name}
        self._environment = {"PYTHONUNBUFFERED": "1", **os.environ, **named, **(more or {})}
        self._environment.pop(variable_of("worker"), None)
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, self._mark],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        self._output = Output()

    def add_worker(self, command: Sequence[str], index: int, most_restarts: int) -> Child:
        own = {variable_of("worker"): str(index)}
        return self.add(Child(f"worker {index}", command, own, most_restarts))

    def add(self, child: Child) -> Child:
        self.children.append(child)
        self._start(child)
        return child

    def _start(self, child: Child) -> None:
        child.mark, child.restart_at = f"{self._mark}-{secrets.token_hex(4)}", None
        own = {variable_of("role"): child.role, reaper.MARK: child.mark, **child.environment}
        try:
            child.process = process = subprocess.Popen(
                child.command,
                stdin=None if child.reads_input else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**self._environment, **own},
                start_new_session=True,  # or Ctrl-C would reach it twice: directly, and from us
            )
        except OSError as error:
            say(f"{child.role} cannot start {child.command[0]!r}: {error.strerror}")
            child.status = 127
            return
        assert process.stdout is not None and process.stderr is not None
        self._tell_reaper(process.pid)
        self._output.follow(process.stdout, child.role, 1)
        self._output.follow(process.stderr, child.role, 2)

    def _tell_reaper(self, group: int) -> None:
        assert self._reaper.stdin is not None
        with contextlib.suppress(OSError):
            os.write(self._reaper.stdin.fileno(), b"%d\n" % group)

    def poll(self) -> None:
        # A group's number may be given to a stranger once its last process has gone.
        for group in [each for each in self._leaderless if not reaper.is_in_use(each)]:
            self._leaderless.remove(group)
            self._tell_reaper(-group)
        for child in self.children:
            if child.restart_at is not None and not self.may_restart:
                child.restart_at, child.status = None, 1
            elif child.restart_at is not None and time.monotonic() >= child.restart_at:
                self._start(child)
            elif child.process is not None and (code := child.process.poll()) is not None:
                self._note_end(child, code)

    def _note_end(self, child: Child, code: int) -> None:
        assert child.process is not None
        group, child.process = child.process.pid, None
        self._leaderless.add(group)
        if code and self.may_restart and child.restarts < child.most_restarts:
            pause = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(child.restarts, 10))
            child.restarts, child.restart_at = child.restarts + 1, time.monotonic() + pause
            say(f"{child.role} {_how(code)}; restart {child.restarts} of {child.most_restarts}")
            reaper.end_marked(child.mark, {group})  # its simulators would be in its successor's way
            return
        child.status = code if code >= 0 else 128 - code
        if code and self.may_restart:
            spent = ", and has used up its restarts" if child.restarts else ""
            say(f"{child.role} {_how(code)}{spent}")

    @property
    def is_running(self) -> bool:
        self.poll()
        return any(child.status is None for child in self.children)

    def wait(self, is_over: Callable[[], bool] = lambda: False, seconds: float = math.inf) -> None:
        """Until all have ended, or `is_over()`, or the time is up."""
        limit = time.monotonic() + seconds
        while self.is_running and not is_over() and time.monotonic() < limit:
            time.sleep(_POLL_SECONDS)

    def send(self, number: int) -> None:
        for child in self.children:
            if (process := child.process) is not None:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, number)

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *outcome: object) -> None:
        self.may_restart = False
        try:
            self.send(signal.SIGTERM)
            self.wait(seconds=reaper.STOPPING_SECONDS)
        finally:
            self.send(signal.SIGKILL)
            self.wait(seconds=reaper.STOPPING_SECONDS)
            self._reaper.communicate()
            self._output.close()
