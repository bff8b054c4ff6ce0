"""The command that checks a server and this host."""

import sys

import click

from rl_transport._tools.cli import looking
from rl_transport._tools.cli.common import url_option

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


@click.command("doctor")
@url_option()
@looking.any_run_option
@looking.json_option
@click.option("--strict", is_flag=True, help="Let a warning count as a problem.")
def run_doctor(url: str | None, run_name: str | None, as_json: bool, strict: bool) -> None:
    """Check the server and this host, and say how to fix what is wrong.

    It checks the server's version, round-trip time, eviction policy, persistence and memory cap,
    and this host's shared memory, leftover files and CUDA IPC. It fixes nothing itself. The exit
    code is 1 if there is a problem.
    """
    with looking.observing(url) as observer:
        results = observer.check(run_name)
    if as_json:
        looking.print_json({"checks": results})
    for result in () if as_json else results:
        level = click.style(f"{result['level']:<9}", fg=_COLOURS[result["level"]])
        click.echo(f"{level}{result['check']:<16}{looking.plain(result['finding'])}")
        if result["fix"]:
            click.echo(f"{'':<25}Fix: {looking.plain(result['fix'])}")
    failing = ("problem", "warning") if strict else ("problem",)
    sys.exit(int(any(result["level"] in failing for result in results)))
