"""The command that says once what is happening."""

import click
from rich.console import Console
from rich.text import Text

from rl_transport._tools.cli import looking, report
from rl_transport._tools.cli.common import url_option


@click.command("status")
@url_option()
@looking.any_run_option
@looking.json_option
def run_status(url: str | None, run_name: str | None, as_json: bool) -> None:
    """Show runs, their objects and members, and why they are idle.

    It joins no run and changes none. The exit code is 1 if the server cannot be reached or the
    named run is not there, and else 0, whatever state the runs are in.
    """
    with looking.observing(url) as observer:
        if run_name is None:
            found = looking.statuses(observer, None)
        else:
            found = [looking.status_of(observer, run_name)]
    if as_json:
        return looking.print_json({"runs": found})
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
