"""The demo's options, which of its parts this process runs, and what it shows."""

import contextlib
import functools
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

import rl_transport as rt
from rl_transport._tools.cli.common import Mistake, connect, run_option, url_option
from rl_transport._tools.cli.demo.learning import ENVIRONMENT
from rl_transport._tools.cli.demo.roles import GOAL, WINDOW, Record, train, work
from rl_transport._tools.cli.launch.roles import WORKER_ROLE, Role
from rl_transport._tools.cli.launch.supervisor import Supervisor

_HEARTBEAT_SECONDS = 3.0
_LEAVING_SECONDS = 10.0


@click.command("demo", context_settings={"show_default": True})
@url_option(without="a private server")
@run_option("demo")
@click.option(
    "--workers", type=click.IntRange(1, 256), default=4, metavar="N", help="Workers in the run."
)
@click.option("--role", type=click.Choice(["trainer", "worker"]), help="Run only this part.")
@click.option(
    "--worker",
    type=click.IntRange(0),
    metavar="INDEX",
    help="With --role worker: be this one worker, and not all of them.",
)
@click.option("--seed", type=click.IntRange(0, 2**32), default=0, metavar="N", help="Random seed.")
@click.option(
    "--max-episodes",
    type=click.IntRange(1),
    default=3000,
    metavar="N",
    help="Give up after this many episodes.",
)
def run_demo(
    url: str | None,
    run_name: str,
    workers: int,
    role: str | None,
    worker: int | None,
    seed: int,
    max_episodes: int,
) -> None:
    """Solve CartPole-v1 with a trainer and several worker processes.

    Succeeds at a mean return of 475 over the last 100 episodes.
    """
    _check(url, workers, role, worker)
    with contextlib.ExitStack() as stack:
        url = url or stack.enter_context(rt.local_server()).url
        run = stack.enter_context(connect(url, run_name, heartbeat_timeout=_HEARTBEAT_SECONDS))
        if worker is not None:
            work(run, worker, workers)
            return
        supervisor = None
        if role != "trainer":
            supervisor = stack.enter_context(Supervisor(url, run_name, workers + 1))
            program = [sys.executable, "-m", "rl_transport", "demo", "--role", "worker"]
            for index in range(workers):  # without restarts, to show how the others take over
                command = [*program, f"--workers={workers}", f"--worker={index}"]
                supervisor.add_role(Role(WORKER_ROLE, command, range(index, index + 1), workers), 0)
            if role == "worker":
                supervisor.wait()
                if all(child.status for child in supervisor.children):
                    raise click.ClickException("every worker has ended before the trainer finished")
                return
        start = time.monotonic()
        with _progress() as show:
            record = train(
                run,
                workers,
                seed=seed,
                max_episodes=max_episodes,
                on_update=show,
                on_stall=functools.partial(_stalled, supervisor),
            )
        click.echo(_summary(record, workers, time.monotonic() - start))
        if supervisor is not None:
            supervisor.wait(seconds=_LEAVING_SECONDS)
    if not record.solved:
        raise click.ClickException(f"CartPole is not solved after {max_episodes} episodes")


def _check(url: str | None, workers: int, role: str | None, worker: int | None) -> None:
    if worker is not None and role != "worker":
        raise Mistake("--worker needs --role worker; the number of workers is --workers")
    if worker is not None and worker >= workers:
        raise Mistake(f"--worker must be from 0 to {workers - 1}, as --workers is {workers}")
    if role and not url:
        raise Mistake("--role needs a server that both parts reach: give --url")
    if role != "trainer" and importlib.util.find_spec("gymnasium") is None:
        raise click.ClickException("the demo needs Gymnasium; install the extra [demo]")


def _stalled(supervisor: Supervisor | None, record: Record, error: rt.TransportError) -> None:
    if supervisor is not None and not supervisor.is_running:
        raise click.ClickException("every worker has ended before CartPole was solved")
    if isinstance(error, rt.Timeout):
        print(f"Still waiting: {error}", file=sys.stderr)
    elif record.returns:  # before that, the dead are those of an earlier demo
        raise error


def _standing(record: Record) -> str:
    return f"mean return {record.mean_return:5.1f} of {GOAL}, {len(record.returns)} episodes"


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[Record], None]]:
    """A bar on a terminal, and one line for each update anywhere else."""
    console = Console()
    if not console.is_interactive:
        yield lambda record: click.echo(_standing(record))
        return
    columns = (ENVIRONMENT, BarColumn(), TextColumn("{task.description}"), TimeElapsedColumn())
    with Progress(*columns, console=console) as bar:
        task = bar.add_task("waiting for workers", total=GOAL)
        yield lambda record: bar.update(
            task, completed=record.mean_return, description=_standing(record)
        )


def _summary(record: Record, num_workers: int, seconds: float) -> str:
    episodes = len(record.returns)
    shares = ", ".join(str(record.episodes_by_worker[worker]) for worker in range(num_workers))
    rows = {
        "mean return": f"{record.mean_return:.1f} over the last {min(WINDOW, episodes)} episodes",
        "episodes": f"{episodes} ({record.steps:,} steps, {record.updates} updates)",
        "by worker": shares,
        "taken over": f"{record.taken_over} episodes",
    }
    verdict = "Solved" if record.solved else "Did not solve"
    lines = [f"  {label:<13}{text}" for label, text in rows.items()]
    return "\n".join([f"{verdict} {ENVIRONMENT} in {seconds:.1f} s", *lines])
