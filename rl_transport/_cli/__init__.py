"""The rl-transport command."""

import click


@click.group()
def main() -> None:
    """Carry reinforcement-learning rollouts and weights over Redis."""
