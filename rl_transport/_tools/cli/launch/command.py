"""The options of `launch`, and the order in which a job starts."""

import contextlib
import os
import secrets
import shlex
import sys
import time

import click

import rl_transport as rt
from rl_transport._base.environment import variable_of
from rl_transport._base.text import shown
from rl_transport._server.address import parse_address
from rl_transport._server.names import checked_name
from rl_transport._tools.cli.common import Mistake, url_option
from rl_transport._tools.cli.launch.ending import passing_signals_to, with_trainer, without_trainer
from rl_transport._tools.cli.launch.kept import kept_server
from rl_transport._tools.cli.launch.leftovers import clear_shared_memory
from rl_transport._tools.cli.launch.link import Link
from rl_transport._tools.cli.launch.output import say
from rl_transport._tools.cli.launch.resources import allow_open_files
from rl_transport._tools.cli.launch.roles import (
    MOST_PROCESSES,
    WORKER_ROLE,
    check_programs,
    parse_roles,
    parse_trainer,
)
from rl_transport._tools.cli.launch.supervisor import Supervisor

_REPLACEMENT_SECONDS = 60


@click.command("launch", context_settings={"allow_interspersed_args": False})
@url_option(without="a private server")
@click.option(
    "--run",
    "run_name",
    envvar=variable_of("run"),
    metavar="NAME",
    help="The run.  [default: $RL_TRANSPORT_RUN, else a new name]",
)
@click.option("--fresh", is_flag=True, help="Empty the run first. Needs --trainer.")
@click.option(
    "--trainer",
    "trainers",
    multiple=True,  # or a second one would silently replace the first
    metavar="COMMAND",
    help="The trainer's command line, in quotes.",
)
@click.option(
    "--role",
    "role_texts",
    multiple=True,
    metavar="NAME[:COUNT]=COMMAND",
    help="Another kind of worker, with indices of its own. May be repeated.",
)
@click.option(
    "--workers",
    type=click.IntRange(0, MOST_PROCESSES),
    metavar="N",
    help="How many run COMMAND here.  [default: 1]",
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
    fresh: bool,
    trainers: tuple[str, ...],
    role_texts: tuple[str, ...],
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
    trainer = parse_trainer(trainers)
    roles = parse_roles(role_texts, command, workers, first_worker, num_workers)
    check_programs(trainer, roles)
    here = sum(len(role.indices) for role in roles if role.name == WORKER_ROLE)
    if fresh and not trainer:
        raise Mistake("--fresh needs --trainer: only the host that begins a launch empties the run")
    if num_workers and not (here or trainer):
        raise Mistake(f"--num-workers applies to the role {WORKER_ROLE}, which is not given")
    _check_place(url, run_name, is_spread=num_workers not in (None, here))
    processes = bool(trainer) + sum(len(role.indices) for role in roles)
    file_limits = allow_open_files(processes)
    more = {variable_of("num_workers"): str(num_workers or here)} if num_workers or here else {}
    if restarts and not os.environ.get(variable_of("replacement_timeout")):
        more[variable_of("replacement_timeout")] = str(_REPLACEMENT_SECONDS)
    os.environ.pop(variable_of("launch"), None)  # it would make this job a part of another

    is_private, is_lasting = not url, bool(url or run_name)
    # The signals are handled to the very end, so that none cuts the tidying short.
    with contextlib.ExitStack() as signals, contextlib.ExitStack() as stack:
        url, run_name, news = _find_server(stack, url, run_name, fresh)
        link = Link(url, run_name)
        stack.push(lambda kind, error, _: link.close(repr(error) if error else None))
        link.reach_server()
        if trainer:
            link.begin(fresh)
            more[variable_of("launch")] = link.token
        for line in news:
            say(line)
        if not (trainer or is_private or link.await_launch()):
            say("a launch has begun and ended well meanwhile, so no worker is needed")
            return
        if is_lasting:
            stack.callback(_tidy_up, url, run_name)
        link.take_back(roles)
        earlier = link.latest.token if is_private else ""
        supervisor = Supervisor(url, run_name, processes, more, file_limits)
        received = signals.enter_context(passing_signals_to(supervisor))
        stack.enter_context(supervisor)
        lead = supervisor.add_trainer(trainer) if trainer else None
        for role in roles:
            supervisor.add_role(role, restarts)
        link.watch(supervisor.children)
        if lead:
            status = with_trainer(supervisor, link, lead)
        else:
            status = without_trainer(supervisor, link, received, earlier)
    sys.exit(status)


def _check_place(url: str | None, run_name: str | None, is_spread: bool) -> None:
    if is_spread and not (url and run_name):
        raise Mistake("the hosts of one job must be given the same --url and --run")
    try:
        checked_name("--run", run_name or "")
        if url:
            parse_address(url)
    except ValueError as error:
        raise Mistake(str(error)) from None


def _find_server(
    stack: contextlib.ExitStack, url: str | None, given_name: str | None, fresh: bool
) -> tuple[str, str, list[str]]:
    """The URL, the run's name, and the lines that tell the user of them."""
    name = given_name or f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    if url:
        return url, name, [f"run {shown(name)} at {parse_address(url)}"]
    keeping: list[str] = []
    if given_name:
        url, *keeping = stack.enter_context(kept_server(name, fresh))
    else:
        url = stack.enter_context(rt.local_server()).url
    watch = shlex.join(["rl-transport", "top", "--url", url, "--run", name])
    return url, name, [f"run {shown(name)} on a private server; to watch it: {watch}", *keeping]


def _tidy_up(url: str, run_name: str) -> None:
    try:
        clear_shared_memory(url, run_name)
    except rt.TransportError as error:
        say(f"files of the run may be left in shared memory: {error}")
