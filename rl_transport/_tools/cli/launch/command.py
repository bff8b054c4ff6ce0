"""The options of `launch`, and how a job ends."""

import contextlib
import math
import os
import secrets
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Iterator

import click

import rl_transport as rt
from rl_transport._base.environment import variable_of
from rl_transport._base.text import shown
from rl_transport._server.address import parse_address
from rl_transport._server.names import checked_name
from rl_transport._tools.cli.common import Mistake, url_option
from rl_transport._tools.cli.launch.leftovers import clear_shared_memory
from rl_transport._tools.cli.launch.stall import Stall
from rl_transport._tools.cli.launch.supervisor import Child, Supervisor, say

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHERS = (signal.SIGUSR1, signal.SIGUSR2)
_REPLACEMENT_SECONDS = 60
_STALLED_SECONDS = _REPLACEMENT_SECONDS + 15
"""By then a trainer whose workers had connected has had `WorkerFailed`, and could act on it."""
_LEAVING_SECONDS = 5.0
_INTERRUPTED_SECONDS = 15.0


@click.command("launch", context_settings={"allow_interspersed_args": False})
@url_option(without="a private server")
@click.option(
    "--run",
    "run_name",
    envvar=variable_of("run"),
    metavar="NAME",
    help="The run.  [default: $RL_TRANSPORT_RUN, else a new name]",
)
@click.option("--trainer", metavar="COMMAND", help="The trainer's command line, in quotes.")
@click.option(
    "--workers",
    type=click.IntRange(0, 10_000),
    metavar="N",
    help="Workers to run here.  [default: 1]",
)
@click.option(
    "--restarts",
    type=click.IntRange(0),
    default=3,
    show_default=True,
    metavar="K",
    help="How often each worker is started again after it has failed.",
)
@click.option(
    "--first-worker",
    type=click.IntRange(0),
    default=0,
    show_default=True,
    metavar="INDEX",
    help="In a job on several hosts: the index of this host's first worker.",
)
@click.option(
    "--num-workers",
    type=click.IntRange(1),
    metavar="N",
    help="In a job on several hosts: the workers of all hosts together.",
)
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def run_launch(
    url: str | None,
    run_name: str | None,
    trainer: str | None,
    workers: int | None,
    restarts: int,
    first_worker: int,
    num_workers: int | None,
    command: tuple[str, ...],
) -> None:
    """Run a trainer and workers, each of which runs COMMAND.

    \b
        rl-transport launch --trainer "python train.py" --workers 8 -- python roll_out.py

    They find the server, the run and their index in RL_TRANSPORT_ variables, which connect() and
    RolloutPublisher read. It ends with the trainer's status or, without one, when all workers have.
    """
    workers = int(bool(command)) if workers is None else workers
    try:
        trainer_words = None if trainer is None else shlex.split(trainer)
    except ValueError as error:
        raise Mistake(f"--trainer is no command line: {error}") from None
    _check_commands(trainer_words, command, workers)
    _check_share(url, run_name, workers, first_worker, num_workers)
    run_name = run_name or f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    more = (
        {variable_of("num_workers"): str(num_workers or workers)} if num_workers or workers else {}
    )
    if restarts and not os.environ.get(variable_of("replacement_timeout")):
        more[variable_of("replacement_timeout")] = str(_REPLACEMENT_SECONDS)

    with contextlib.ExitStack() as stack:
        is_private = not url
        if url:
            stack.callback(_tidy_up, url, run_name)
            say(f"run {shown(run_name)} at {parse_address(url)}")
        else:
            url = stack.enter_context(rt.local_server()).url
            watch = shlex.join(["rl-transport", "top", "--url", url, "--run", run_name])
            say(f"run {shown(run_name)} on a private server; to watch it: {watch}")
        supervisor = Supervisor(url, run_name, more)
        received = stack.enter_context(_passing_signals_to(supervisor))
        stack.enter_context(supervisor)
        lead = trainer_words and Child("trainer", trainer_words, {}, reads_input=True)
        if lead:
            supervisor.add(lead)
        for index in range(first_worker, first_worker + workers):
            if not received:
                supervisor.add_worker(command, index, restarts)
        if lead:
            patience = _STALLED_SECONDS if is_private else math.inf
            status = _with_trainer(supervisor, lead, Stall(url, run_name, patience))
        else:
            status = _without_trainer(supervisor, received)
    sys.exit(status)


def _check_commands(trainer: list[str] | None, command: tuple[str, ...], workers: int) -> None:
    if trainer == []:
        raise Mistake("--trainer is empty")
    if workers and not command:
        raise Mistake("the workers have no command; give it after --")
    if not (workers or trainer):
        raise Mistake("there is nothing to run: give --trainer, or the workers' command after --")
    for words in (trainer, workers and command):
        if words and shutil.which(words[0]) is None:
            is_unquoted = words is not trainer and trainer and len(trainer) == 1
            raise Mistake(
                f"{shown(words[0])} is not a program on PATH, or is not executable"
                + ". If it belongs to --trainer, put that whole command in quotes"
                * bool(is_unquoted)
            )


def _check_share(
    url: str | None, run_name: str | None, workers: int, first: int, total: int | None
) -> None:
    if first and total is None:
        raise Mistake("--first-worker needs --num-workers, the workers of all hosts together")
    if total is not None and first + workers > total:
        raise Mistake(f"--first-worker plus --workers is {first + workers}, above --num-workers")
    if total not in (None, workers) and not (url and run_name):
        raise Mistake("the hosts of one job must be given the same --url and --run")
    try:
        checked_name("--run", run_name or "")
        if url:
            parse_address(url)
    except ValueError as error:
        raise Mistake(str(error)) from None


@contextlib.contextmanager
def _passing_signals_to(supervisor: Supervisor) -> Iterator[list[tuple[int, float]]]:
    """Yields the signals that have asked the job to end, each with its time."""
    received: list[tuple[int, float]] = []

    def pass_on(number: int, _: object) -> None:
        if number in _ENDING:
            supervisor.may_restart = False
            received.append((number, time.monotonic()))
        is_insisting = number == signal.SIGINT and len(received) > 1
        supervisor.send(signal.SIGKILL if is_insisting else number)
        if number == signal.SIGINT and not is_insisting:
            say("waiting for the job to end; Ctrl-C again kills it")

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


def _with_trainer(supervisor: Supervisor, trainer: Child, stall: Stall) -> int:
    """The trainer may take as long as it likes to end, since it may be saving a checkpoint."""
    workers = [child for child in supervisor.children if child is not trainer]

    def have_all_failed() -> bool:
        return bool(workers) and supervisor.may_restart and all(each.status for each in workers)

    supervisor.wait(lambda: trainer.status is not None or have_all_failed())
    if trainer.status is None:
        say("every worker here has failed, so the trainer may wait in vain; Ctrl-C ends the job")
    supervisor.wait(
        lambda: trainer.status is not None or (have_all_failed() and stall.has_lasted())
    )
    if trainer.status is None:
        say(f"ending the job, since nothing has moved for {stall.seconds:g} s: {stall.diagnosis}")
        return 1
    supervisor.may_restart = False
    if not trainer.status:  # the workers have probably been told to finish
        supervisor.wait(seconds=_LEAVING_SECONDS)
        if left := [each.role for each in workers if each.status is None]:
            others = f" and {len(left) - 1} more" * (len(left) > 1)
            say(f"the trainer has succeeded; ending {left[0]}{others}, still running")
    return trainer.status or 0


def _without_trainer(supervisor: Supervisor, received: list[tuple[int, float]]) -> int:
    def has_waited_enough() -> bool:
        return time.monotonic() > (received[0][1] if received else math.inf) + _INTERRUPTED_SECONDS

    supervisor.wait(has_waited_enough)
    if all(child.status == 0 for child in supervisor.children):
        return 0
    return 128 + received[0][0] if received else 1


def _tidy_up(url: str, run_name: str) -> None:
    try:
        clear_shared_memory(url, run_name)
    except rt.TransportError as error:
        say(f"files of the run may be left in shared memory: {error}")
