"""A job's processes: starting them, restarting those that fail, and ending them all."""

import contextlib
import functools
import math
import os
import resource
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rl_transport._base.environment import variable_of
from rl_transport._run.launch import TRAINER_ROLE
from rl_transport._tools.cli.launch import exits, reaper
from rl_transport._tools.cli.launch.output import Output, Stream
from rl_transport._tools.cli.launch.resources import thread_variables
from rl_transport._tools.cli.launch.roles import Role

_POLL_SECONDS = 0.05
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0


@dataclass(eq=False)
class Child:
    """One command of the job, through all its restarts."""

    name: str
    command: Sequence[str]
    role: Role | None = None
    """None for the trainer."""
    index: int = 0
    most_restarts: int = 0
    restarts: int = 0
    process: subprocess.Popen[bytes] | None = None
    errors: Stream | None = None
    mark: str = ""
    restart_at: float | None = None
    clearing: threading.Thread | None = None
    """Ends what the last try has left behind."""
    status: int | None = None
    """As a shell gives it, once the child has ended for good."""
    outcome: str = ""
    loss: str = ""
    """The cause, if it is a worker that has failed for good."""

    def send(self, number: int) -> None:
        if (process := self.process) is not None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, number)


class Supervisor:
    """Runs the children of a job. None of their processes outlives it, however it ends.

    `processes` is how many share this host's cores. `file_limits` are the children's limits on
    open files, if they differ from ours.
    """

    def __init__(
        self,
        url: str,
        run_name: str,
        processes: int,
        more: Mapping[str, str] | None = None,
        file_limits: tuple[int, int] | None = None,
    ) -> None:
        self.children: list[Child] = []
        self.may_restart = True
        self._processes = processes
        self._leaderless: set[int] = set()
        self._mark = secrets.token_hex(8)
        not_theirs = variable_of("worker"), variable_of("launch")
        inherited = {name: text for name, text in os.environ.items() if name not in not_theirs}
        named = {variable_of("url"): url, variable_of("run"): run_name}
        self._environment = {"PYTHONUNBUFFERED": "1", **inherited, **named, **(more or {})}
        self._restore_limits = file_limits and functools.partial(
            resource.setrlimit, resource.RLIMIT_NOFILE, file_limits
        )
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, self._mark],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        self.output = Output()

    def add_trainer(self, command: Sequence[str]) -> Child:
        self.children.append(child := Child(TRAINER_ROLE, command))
        self._start(child)
        return child

    def add_role(self, role: Role, most_restarts: int) -> None:
        for index in role.indices:
            if self.may_restart:  # or a signal has come meanwhile
                child = Child(f"{role.name} {index}", role.command, role, index, most_restarts)
                self.children.append(child)
                self._start(child)

    def _start(self, child: Child) -> None:
        child.mark, child.restart_at = f"{self._mark}-{secrets.token_hex(4)}", None
        own = thread_variables(self._processes, child.command)
        own |= {variable_of("role"): child.name, reaper.MARK: child.mark}
        if child.role is not None:
            own[variable_of("worker")] = str(child.index)
            own[variable_of("num_workers")] = str(child.role.total)
        try:
            child.process = process = subprocess.Popen(
                child.command,
                stdin=subprocess.DEVNULL if child.role else None,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**self._environment, **own},
                start_new_session=True,  # or Ctrl-C would reach it twice: directly, and from us
                preexec_fn=self._restore_limits,
            )
        except OSError as error:
            self._give_up(child, 127, f"cannot start {child.command[0]!r}: {error.strerror}", "")
            return
        assert process.stdout is not None and process.stderr is not None
        self._tell_reaper(process.pid)
        self.output.follow(process.stdout, child.name, 1)
        child.errors = self.output.follow(process.stderr, child.name, 2)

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
                if not (child.clearing and child.clearing.is_alive()):
                    self._start(child)
            elif child.process is not None and (code := child.process.poll()) is not None:
                self._note_end(child, code)

    def _note_end(self, child: Child, code: int) -> None:
        assert child.process is not None and child.errors is not None
        group, child.process = child.process.pid, None
        self._leaderless.add(group)
        errors = self.output.last_words(child.errors) if code else ""
        if not code:
            child.status = 0
        elif child.role and exits.is_uncaught_finished(code, errors):
            child.status = 0
            self.output.say(f"{child.name} has stopped at Finished, which is no failure")
        elif self.may_restart and child.restarts < child.most_restarts:
            self._plan_restart(child, group)
            count = f"restart {child.restarts} of {child.most_restarts}"
            self.output.say(f"{child.name} {exits.how(code)}; {count}")
        else:
            spent = ", and has used up its restarts" if child.restarts else ""
            self._give_up(child, code if code > 0 else 128 - code, exits.how(code) + spent, errors)

    def _plan_restart(self, child: Child, group: int) -> None:
        pause = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(child.restarts, 10))
        child.restarts, child.restart_at = child.restarts + 1, time.monotonic() + pause
        # Its simulators would be in its successor's way. They may take seconds to end, and the
        # other children must not wait for that.
        child.clearing = threading.Thread(
            target=reaper.end_marked, args=(child.mark, {group}), daemon=True
        )
        child.clearing.start()

    def _give_up(self, child: Child, status: int, outcome: str, errors: str) -> None:
        child.status, child.outcome = status, outcome
        if self.may_restart:
            self.output.say(f"{child.name} {outcome}")
            if child.role is not None:
                process = f"{child.name} on {socket.gethostname()}"
                child.loss = f"{process} {outcome}\n{exits.last_lines(errors)}".rstrip()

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
            child.send(number)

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
            self.output.close()
