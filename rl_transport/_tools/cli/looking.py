"""What the commands that only look share: their options, and finding the runs."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import click

import rl_transport as rt
from rl_transport._base.text import printable, shown
from rl_transport._tools.cli.common import Mistake

any_run_option = click.option(
    "--run", "run_name", metavar="NAME", help="The run.  [default: all on the server]"
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@contextlib.contextmanager
def observing(url: str | None) -> Iterator[rt.Observer]:
    """An observer, with a malformed URL or name as the user's mistake."""
    try:
        with rt.Observer(url) as observer:
            yield observer
    except ValueError as error:
        raise Mistake(str(error)) from None


def status_of(observer: rt.Observer, run_name: str) -> dict[str, Any]:
    """For a run that is not there, the error names those that are."""
    try:
        return observer.status(run_name)
    except rt.Gone as error:
        runs = [shown(name) for name in observer.runs()]
        more = f" and {len(runs) - 10} more" if runs[10:] else ""
        raise rt.Gone(f"{error}; it has {', '.join(runs[:10]) or 'none'}{more}") from None


def statuses(observer: rt.Observer, run_name: str | None) -> list[dict[str, Any]]:
    """Of the named run if it is there, or of all."""
    found = []
    for name in observer.runs() if run_name is None else [run_name]:
        with contextlib.suppress(rt.Gone):
            found.append(observer.status(name))
    return found


def plain(text: str) -> str:
    """Another process's text as one line that a terminal will only show."""
    return printable(text).replace("\n", "\\n")


def print_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))
