"""What the commands share: the options that name a run, finding runs, and printing.

The exit code is 1 for a failure, 2 for a mistake in the command line, and 128 plus the number of a
signal that stopped the command.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click

import rl_transport as rt
from rl_transport._base.text import printable, shown

_CommandT = TypeVar("_CommandT", bound=Callable[..., Any])
any_run_option = click.option(
    "--run",
    "run_name",
    envvar="RL_TRANSPORT_RUN",
    metavar="NAME",
    help="The run.  [default: $RL_TRANSPORT_RUN, else all on the server]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Mistake(click.ClickException):
    """A fault in what the user asked for, shown without click's usage text."""

    exit_code = 2


def url_option(
    without: str = "local port 6379", meaning: str = "The Redis server"
) -> Callable[[_CommandT], _CommandT]:
    about = f"{meaning}.  [default: $RL_TRANSPORT_URL, else {without}]"
    return click.option("--url", envvar="RL_TRANSPORT_URL", metavar="URL", help=about)


def run_option(default: str = "default") -> Callable[[_CommandT], _CommandT]:
    return click.option(
        "--run",
        "run_name",
        envvar="RL_TRANSPORT_RUN",
        default=default,
        show_default=False,
        metavar="NAME",
        help=f"The run.  [default: $RL_TRANSPORT_RUN, else {default}]",
    )


def connect(url: str | None, run_name: str, **options: Any) -> rt.Run:
    """`rt.connect`, with a malformed URL or name as the user's mistake."""
    try:
        return rt.connect(url, run_name, **options)
    except ValueError as error:
        raise Mistake(str(error)) from None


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
