"""The rl-transport command."""

import click

from rl_transport._cli.archives import run_archive, run_load
from rl_transport._cli.common import Commands
from rl_transport._cli.demo.command import run_demo


@click.group(cls=Commands)
@click.version_option(package_name="rl_transport")
def main() -> None:
    """Carry reinforcement-learning rollouts and weights over Redis."""


main.add_command(run_archive)
main.add_command(run_demo)
main.add_command(run_load)
