"""The command that removes a run."""

import click

from rl_transport._base.text import amount, shown
from rl_transport._tools.cli import looking
from rl_transport._tools.cli.common import connect, url_option


@click.command("delete")
@url_option()
@click.option("--run", "run_name", required=True, metavar="NAME", help="The run.")
@click.option("--yes", is_flag=True, help="Do not ask.")
def run_delete(url: str | None, run_name: str, yes: bool) -> None:
    """Remove one run's keys, and its files on this host, after asking.

    Processes that are still in the run get Unavailable. The exit code is 1 if nothing was removed.
    """
    with looking.observing(url) as observer:
        status = looking.status_of(observer, run_name)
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
    with connect(url, run_name) as run:
        run.delete()
    click.echo(f"Deleted {title}.")
