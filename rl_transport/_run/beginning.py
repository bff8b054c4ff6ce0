"""Beginning a launch."""

import secrets

from rl_transport._base.errors import ConfigMismatch, Fenced
from rl_transport._base.fork import PerProcess
from rl_transport._base.text import shown
from rl_transport._run import scripts
from rl_transport._run.conditions import process_name
from rl_transport._run.launch import Standing, read_launch
from rl_transport._run.membership import Membership
from rl_transport._run.replies import Begun
from rl_transport._run.waiting import Signal, rounds

_process = PerProcess(lambda: secrets.token_hex(8))
"""Names this process. A host's name and a pid would not: containers may share both."""


class _Impatient(Signal):
    """Nothing announces a heartbeat, and a start should not take a second longer than it must."""

    poll_seconds = 0.1


def begin(membership: Membership, fresh: bool = False) -> None:
    token = _own_launch(membership)
    if fresh and token != membership.standing.token:
        membership.delete()
        token = _own_launch(membership)
    membership.standing = Standing(token, is_trainer=True)


def _ask(membership: Membership, since: int | None) -> Begun:
    while True:
        member = membership.member()
        try:
            reply = member.call(
                scripts.BEGIN, token=membership.standing.token, process=_process.here, since=since
            )
        except Fenced as fenced:
            membership.recover(member, fenced)
        else:
            if reply.status != b"more":
                return reply


def _own_launch(membership: Membership) -> str:
    """The token of the launch that this membership belongs to, which is begun if there is none."""
    run, since = shown(membership.name), None

    def owner() -> str:
        status = read_launch(membership.member()).status
        return process_name(status) if status else "another process"

    def describe(elapsed: str) -> str:
        return (
            f"run {run} was launched by {owner()}, which has sent no heartbeat for over {elapsed}. "
            "It is not yet known whether that process has died"
        )

    for _ in rounds(_Impatient(), describe):
        if (reply := _ask(membership, since)).status == b"ok":
            break
        if reply.owner_lives:
            raise ConfigMismatch(
                f"run {run} has been launched by {owner()}, which is still running. End that job, "
                "or give this one another run name. Of a trainer's ranks, only one may begin a "
                "launch, unless `rl-transport launch` has started them"
            )
        since = since or reply.now
    return reply.token.decode()
