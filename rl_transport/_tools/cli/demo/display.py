"""The demo's progress bar and summary."""

import contextlib
from collections.abc import Callable, Iterator

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from rl_transport._tools.cli.demo.learning import ENVIRONMENT
from rl_transport._tools.cli.demo.roles import GOAL, WINDOW, Record


def _standing(record: Record) -> str:
    return f"mean return {record.mean_return:5.1f} of {GOAL}, {len(record.returns)} episodes"


@contextlib.contextmanager
def progress() -> Iterator[Callable[[Record], None]]:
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


def summary(record: Record, num_workers: int, seconds: float) -> str:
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
