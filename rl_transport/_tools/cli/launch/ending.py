"""When a job is over, and with which status."""

import contextlib
import signal
import socket
import time
from collections import Counter
from collections.abc import Iterator

from rl_transport._tools.cli.launch.link import Link
from rl_transport._tools.cli.launch.supervisor import Child, Supervisor

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHERS = (signal.SIGUSR1, signal.SIGUSR2)
_LEAVING_SECONDS = 5.0
_NOTICING_SECONDS = 5.0
_SAVING_SECONDS = 300.0
_INTERRUPTED_SECONDS = 15.0


@contextlib.contextmanager
def passing_signals_to(supervisor: Supervisor) -> Iterator[list[tuple[int, float]]]:
    """Yields the signals that have asked the job to end, each with its time."""
    received: list[tuple[int, float]] = []

    def pass_on(number: int, _: object) -> None:
        if number in _ENDING:
            supervisor.may_restart = False
            supervisor.output.hurry()
            received.append((number, time.monotonic()))
        is_insisting = number == signal.SIGINT and len(received) > 1
        supervisor.send(signal.SIGKILL if is_insisting else number)
        if number == signal.SIGINT and not is_insisting:
            supervisor.output.say("waiting for the job to end; Ctrl-C again kills it")

    # Under nohup, SIGHUP is ignored and must stay so.
    numbers = [
        n for n in _ENDING + _OTHERS if (n, signal.getsignal(n)) != (signal.SIGHUP, signal.SIG_IGN)
    ]
    before = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def with_trainer(supervisor: Supervisor, link: Link, trainer: Child) -> int:
    """After a signal, the trainer may take as long as it likes, since it may be saving."""

    def has_ended() -> bool:
        return trainer.status is not None

    supervisor.wait(lambda: has_ended() or bool(_lost_roles(supervisor, link)))
    failure = None
    if lost := _lost_roles(supervisor, link):
        failure = _announce_loss(supervisor, lost[0])
    if not has_ended():
        supervisor.wait(has_ended, _NOTICING_SECONDS)  # if it waits, it gets WorkerFailed
        if not has_ended() and supervisor.may_restart:
            supervisor.output.say(f"ending the trainer, which has {_SAVING_SECONDS:g} s to save")
            trainer.send(signal.SIGTERM)
        supervisor.wait(has_ended, _SAVING_SECONDS)
    supervisor.may_restart = False
    link.close(failure or (f"the trainer {trainer.outcome}" if trainer.status else None))
    if failure or trainer.status:
        return trainer.status or 1
    _let_workers_leave(supervisor, "the trainer has succeeded")
    return 0


def without_trainer(
    supervisor: Supervisor, link: Link, received: list[tuple[int, float]], earlier: str
) -> int:
    """`earlier` is the token of a launch that these workers do not serve."""
    own = {child.role.name for child in supervisor.children if child.role}

    def lost() -> list[str]:
        """If only other hosts' roles have failed, these workers stay for the next trainer."""
        return [name for name in _lost_roles(supervisor, link) if name in own]

    def has_ended_well() -> bool:
        token, status, *_ = link.latest
        if token == earlier or status is None or status["state"] != "closed":
            return False
        # One of these processes may have begun it, and may be saving after it has closed its run.
        return status["host"] != socket.gethostname() or not any(
            child.process and (child.name == status["role"] or child.process.pid == status["pid"])
            for child in supervisor.children
        )

    def is_over() -> bool:
        if received:
            return time.monotonic() > received[0][1] + _INTERRUPTED_SECONDS
        return has_ended_well() or bool(lost())

    supervisor.wait(is_over)
    if has_ended_well() and not received:
        _let_workers_leave(supervisor, "the launch has ended well")
        return 0
    if names := lost():
        _announce_loss(supervisor, names[0])
    if supervisor.children and all(child.status == 0 for child in supervisor.children):
        return 0
    return 128 + received[0][0] if received else 1


def _lost_roles(supervisor: Supervisor, link: Link) -> list[str]:
    """Those whose processes have all failed for good. None count once the job is ending."""
    if not supervisor.may_restart:
        return []
    failed = [child.role for child in supervisor.children if child.loss and child.role]
    counts = Counter((role.name, role.total) for role in failed)
    here = [name for (name, total), count in counts.items() if count == total]
    return here or [each["role"] for each in link.latest.losses if each["lost"] >= each["of"]]


def _announce_loss(supervisor: Supervisor, role: str) -> str:
    failure = f"every process of the role {role} has failed for good"
    supervisor.output.say(f"{failure}, so the job fails")
    return failure


def _let_workers_leave(supervisor: Supervisor, reason: str) -> None:
    supervisor.may_restart = False
    supervisor.wait(seconds=_LEAVING_SECONDS)
    if left := [child.name for child in supervisor.children if child.status is None]:
        others = f" and {len(left) - 1} more" * (len(left) > 1)
        supervisor.output.say(f"{reason}; ending {left[0]}{others}, still running")
