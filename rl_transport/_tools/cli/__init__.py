"""The rl-transport command."""

import ctypes
import logging
import re
import signal
import sys
from pathlib import Path
from typing import Any

import click

import rl_transport as rt
from rl_transport._base.text import log
from rl_transport._tools.cli.archives import run_archive, run_load
from rl_transport._tools.cli.common import Mistake
from rl_transport._tools.cli.demo.command import run_demo
from rl_transport._tools.cli.launch.command import run_launch
from rl_transport._tools.cli.metrics import run_metrics
from rl_transport._tools.cli.peek import run_peek
from rl_transport._tools.cli.runs import run_delete, run_doctor, run_status
from rl_transport._tools.cli.serve import run_serve
from rl_transport._tools.cli.top import run_top

# A login ends with @, and options may hold one too. A password may contain anything, so all that
# follows the scheme is hidden, up to the end of the argument.
_AFTER_SCHEME = re.compile(rb"(?<=://)[^\0]*[@?][^\0]*")
_ARGUMENTS = slice(45, 47)  # arg_start and arg_end in /proc/self/stat, after the program's name


def _hide_passwords() -> None:
    """Overwrite them in the process list, which every user can read. `sys.argv` keeps its copy."""
    if sys.platform == "linux" and _AFTER_SCHEME.search(" ".join(sys.argv).encode(errors="ignore")):
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        start, end = map(int, fields[_ARGUMENTS])
        for found in _AFTER_SCHEME.finditer(ctypes.string_at(start, end - start)):
            ctypes.memset(start + found.start(), ord("*"), len(found[0]))


class _Notices(logging.Handler):
    """Prints the library's warnings on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        # Looks sys.stderr up each time, as a live display replaces it to keep lines above itself.
        print(self.format(record), file=sys.stderr, flush=True)


class _Commands(click.Group):
    """Shows the library's warnings, unwinds on a signal, and gives expected errors as messages."""

    def invoke(self, ctx: click.Context) -> Any:
        notices = _Notices(logging.WARNING)
        log.addHandler(notices)
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            return super().invoke(ctx)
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


@click.group(cls=_Commands)
@click.version_option(package_name="rl_transport")
def main() -> None:
    """Carry reinforcement-learning rollouts and weights over Redis."""
    _hide_passwords()


main.add_command(run_archive)
main.add_command(run_delete)
main.add_command(run_demo)
main.add_command(run_doctor)
main.add_command(run_launch)
main.add_command(run_load)
main.add_command(run_metrics)
main.add_command(run_peek)
main.add_command(run_serve)
main.add_command(run_status)
main.add_command(run_top)
