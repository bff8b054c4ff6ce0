"""The rl-transport command."""

import click

from rl_transport._tools.cli.archives import run_archive, run_load
from rl_transport._tools.cli.common import Commands
from rl_transport._tools.cli.delete import run_delete
from rl_transport._tools.cli.demo.command import run_demo
from rl_transport._tools.cli.doctor import run_doctor
from rl_transport._tools.cli.launch.command import run_launch
from rl_transport._tools.cli.metrics import run_metrics
from rl_transport._tools.cli.peek import run_peek
from rl_transport._tools.cli.process_list import hide_passwords
from rl_transport._tools.cli.serve import run_serve
from rl_transport._tools.cli.status import run_status
from rl_transport._tools.cli.top import run_top


@click.group(cls=Commands)
@click.version_option(package_name="rl_transport")
def main() -> None:
    """Carry reinforcement-learning rollouts and weights over Redis."""
    hide_passwords()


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
