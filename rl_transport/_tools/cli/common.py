"""What all commands share: the options that name a run, messages, and the ways to end.

The exit code is 1 for a failure, 2 for a mistake in the command line, and 128 plus the number of a
signal that stopped the command.
"""

import contextlib
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click

import rl_transport as rt

_CommandT = TypeVar("_CommandT", bound=Callable[..., Any])


class Mistake(click.ClickException):
    """A fault in what the user asked for, shown without click's usage text."""

    exit_code = 2


def url_option(without: str = "local port 6379") -> Callable[[_CommandT], _CommandT]:
    return click.option(
        "--url",
        envvar="RL_TRANSPORT_URL",
        metavar="URL",
        help=f"The Redis server.  [default: $RL_TRANSPORT_URL, else {without}]",
    )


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


class _Notices(logging.Handler):
    """Prints the library's warnings on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        # Looks sys.stderr up each time, as a live display replaces it to keep lines above itself.
        print(self.format(record), file=sys.stderr, flush=True)


@contextlib.contextmanager
def plain_endings() -> Iterator[None]:
    """Show the library's warnings, unwind on a signal, and turn expected errors into messages."""
    log, notices = logging.getLogger("rl_transport"), _Notices(logging.WARNING)
    log.addHandler(notices)
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except click.UsageError as error:
        raise Mistake(error.format_message()) from None
    except rt.TransportError as error:
        raise click.ClickException(str(error)) from None
    except KeyboardInterrupt:
        click.echo("Interrupted.", err=True)
        sys.exit(128 + signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, previous)
        log.removeHandler(notices)


class Commands(click.Group):
    """A group whose commands all run under `plain_endings`."""

    def invoke(self, ctx: click.Context) -> Any:
        with plain_endings():
            return super().invoke(ctx)
