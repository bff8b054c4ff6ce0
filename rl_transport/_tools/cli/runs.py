"""The commands that look after a server's runs: status, doctor and delete."""

import sys

import click
from click.core import ParameterSource
from rich.console import Console
from rich.text import Text

import rl_transport as rt
from rl_transport._base.text import amount, shown
from rl_transport._tools.cli import common, report

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


@click.command("status")
@common.url_option()
@common.any_run_option
@common.json_option
def run_status(url: str | None, run_name: str | None, as_json: bool) -> None:
    """Show runs, their objects and members, and why they are idle.

    It joins no run and changes none. The exit code is 1 if the server cannot be reached or the
    named run is not there, and else 0, whatever state the runs are in.
    """
    with common.observing(url) as observer:
        if run_name is None:
            found = common.statuses(observer, None)
        else:
            found = [common.status_of(observer, run_name)]
    if as_json:
        return common.print_json({"runs": found})
    blocks = [
        block
        for status in found
        for block in (
            report.heading(status),
            report.object_lines(status),
            report.member_lines(status) + report.traceback_lines(status),
        )
        if block
    ]
    text = Text("\n\n").join(Text("\n").join(block) for block in blocks)
    Console().print(text or Text("The server has no runs."), soft_wrap=True)


@click.command("doctor")
@common.url_option()
@common.any_run_option
@common.json_option
@click.option("--strict", is_flag=True, help="Let a warning count as a problem.")
def run_doctor(url: str | None, run_name: str | None, as_json: bool, strict: bool) -> None:
    """Check the server and this host, and say how to fix what is wrong.

    It checks the server's version, round-trip time, eviction policy, persistence and memory cap,
    and this host's shared memory, leftover files and CUDA IPC. It fixes nothing itself. The exit
    code is 1 if there is a problem.
    """
    with common.observing(url) as observer:
        source = click.get_current_context().get_parameter_source("run_name")
        try:
            results = observer.check(run_name)
        except rt.Gone:
            if source != ParameterSource.ENVIRONMENT:
                raise
            results = observer.check()  # a host is checked before its job has made the run
    if as_json:
        common.print_json({"checks": results})
    for result in () if as_json else results:
        level = click.style(f"{result['level']:<9}", fg=_COLOURS[result["level"]])
        click.echo(f"{level}{result['check']:<16}{common.plain(result['finding'])}")
        if result["fix"]:
            click.echo(f"{'':<25}Fix: {common.plain(result['fix'])}")
    failing = ("problem", "warning") if strict else ("problem",)
    sys.exit(int(any(result["level"] in failing for result in results)))


@click.command("delete")
@common.url_option()
@click.option(
    "--run",
    "run_name",
    required=True,
    metavar="NAME",
    help="The run. It must be named here, whatever $RL_TRANSPORT_RUN says.",
)
@click.option("--yes", is_flag=True, help="Do not ask.")
def run_delete(url: str | None, run_name: str, yes: bool) -> None:
    """Remove one run's keys, and its files on this host, after asking.

    Processes that are still in the run get Unavailable. The exit code is 1 if nothing was removed.
    """
    with common.observing(url) as observer:
        status = common.status_of(observer, run_name)
    items = sum(entry["stats"]["items"] for entry in status["objects"])
    size = amount(sum(entry["stats"]["bytes"] for entry in status["objects"]))
    title = f"run {shown(run_name)} ({items:,} item{'s' * (items != 1)}, {size})"
    if not yes:
        if living := sum(member["condition"] == "alive" for member in status["members"]):
            who = "1 process is" if living == 1 else f"{living} processes are"
            click.echo(f"{who} still in this run.", err=True)
        try:
            click.confirm(f"Delete {title}?", abort=True, err=True)
        except click.Abort:
            raise click.ClickException("nothing was deleted; --yes skips the question") from None
    with common.connect(url, run_name) as run:
        run.delete()
    click.echo(f"Deleted {title}.")
