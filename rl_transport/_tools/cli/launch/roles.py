"""What a job runs on this host, as the command line gives it."""

import re
import shlex
import shutil
from collections.abc import Sequence
from typing import NamedTuple

from rl_transport._base.text import shown
from rl_transport._run.launch import TRAINER_ROLE
from rl_transport._tools.cli.common import Mistake

WORKER_ROLE = "worker"
MOST_PROCESSES = 10_000


class Role(NamedTuple):
    """Processes that run one command. `indices` are this host's, and `total` counts all hosts'."""

    name: str
    command: Sequence[str]
    indices: range
    total: int


def parse_trainer(lines: Sequence[str]) -> list[str] | None:
    if len(lines) > 1:
        raise Mistake("a job has one --trainer; give other programs with --role NAME=COMMAND")
    return _words("--trainer", lines[0]) if lines else None


def parse_roles(
    texts: Sequence[str], command: Sequence[str], workers: int | None, first: int, total: int | None
) -> list[Role]:
    """The roles that have processes here. `first` and `total` concern only the role "worker"."""
    roles = [_parse_role(text) for text in texts]
    if command:
        count = 1 if workers is None else workers
        roles.append(Role(WORKER_ROLE, command, range(count), count))
    elif workers:
        raise Mistake("the workers have no command; give it after --, or count a --role as NAME:N")
    by_name: dict[str, Role] = {}
    for role in roles:
        if by_name.setdefault(role.name, role) is not role:
            also = ": the command after -- is that role" * (role.command is command)
            raise Mistake(f"the role {role.name} is given twice{also}")
    if first and total is None:
        raise Mistake("--first-worker needs --num-workers, the workers of all hosts together")
    if (shared := by_name.get(WORKER_ROLE)) is None:
        if first:
            raise Mistake(f"--first-worker applies to the role {WORKER_ROLE}, which is not given")
    elif total is not None:
        if (end := first + shared.total) > total:
            raise Mistake(f"--first-worker plus the workers here is {end}, above --num-workers")
        by_name[WORKER_ROLE] = shared._replace(indices=range(first, end), total=total)
    return [role for role in by_name.values() if role.indices]


def check_programs(trainer: list[str] | None, roles: Sequence[Role]) -> None:
    if not (trainer or roles):
        raise Mistake(
            "there is nothing to run: give --trainer, --role, or the workers' command after --"
        )
    commands = trainer, *(role.command for role in roles)
    for words in commands:
        if words and shutil.which(words[0]) is None:
            is_unquoted = any(
                other and other is not words and len(other) == 1 for other in commands
            )
            raise Mistake(
                f"{shown(words[0])} is not a program on PATH, or is not executable"
                + ". If it belongs to --trainer or --role, put that whole command in quotes"
                * is_unquoted
            )


def _parse_role(text: str) -> Role:
    if not (found := re.fullmatch(r"(\w[\w.-]{0,63})(?::([0-9]{1,9}))?=(.*)", text, re.DOTALL)):
        raise Mistake(
            "--role must look like NAME=COMMAND or NAME:COUNT=COMMAND, with a name of up to 64 "
            f"letters, digits, '_', '-' and '.', and not like {shown(text)}"
        )
    name, count = found[1], int(found[2] or 1)
    if name == TRAINER_ROLE:
        raise Mistake("no --role may be named trainer; give that command with --trainer")
    if count > MOST_PROCESSES:
        raise Mistake(f"--role {name} has {count} processes; the limit is {MOST_PROCESSES}")
    return Role(name, _words(f"--role {name}", found[3]), range(count), count)


def _words(option: str, line: str) -> list[str]:
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise Mistake(f"{option} is no command line: {error}") from None
    if not words:
        raise Mistake(f"{option} is empty")
    return words
