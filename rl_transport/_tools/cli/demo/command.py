"""The demo's options, and which of its parts this process runs."""

import contextlib
import functools
import importlib.util
import sys
import time

import click

import rl_transport as rt
from rl_transport._tools.cli.common import Mistake, run_option, url_option
from rl_transport._tools.cli.demo import display, roles
from rl_transport._tools.cli.launch.supervisor import Supervisor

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
        run = stack.enter_context(roles.join(url, run_name))
        if worker is not None:
            roles.work(run, worker, workers)
            return
        supervisor = None
        if role != "trainer":
            supervisor = stack.enter_context(Supervisor(url, run_name, {"OMP_NUM_THREADS": "1"}))
            program = [sys.executable, "-m", "rl_transport", "demo", "--role", "worker"]
            for index in range(workers):  # without restarts, to show how the others take over
                supervisor.add_worker(
                    [*program, f"--workers={workers}", f"--worker={index}"], index, 0
                )
            if role == "worker":
                _supervise(supervisor)
                return
        start = time.monotonic()
        with display.progress() as show:
            record = roles.train(
                run,
                workers,
                seed=seed,
                max_episodes=max_episodes,
                on_update=show,
                on_stall=functools.partial(_stalled, supervisor),
            )
        click.echo(display.summary(record, workers, time.monotonic() - start))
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


def _supervise(supervisor: Supervisor) -> None:
    supervisor.wait()
    if all(child.status for child in supervisor.children):
        raise click.ClickException("every worker has ended before the trainer finished")


def _stalled(supervisor: Supervisor | None, record: roles.Record, error: rt.TransportError) -> None:
    if supervisor is not None and not supervisor.is_running:
        raise click.ClickException("every worker has ended before CartPole was solved")
    if isinstance(error, rt.Timeout):
        print(f"Still waiting: {error}", file=sys.stderr)
    elif record.returns:  # before that, the dead are those of an earlier demo
        raise error
