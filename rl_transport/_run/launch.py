"""A process's part in a launch, and what is known of a run's latest. launches.lua has the rules."""

import multiprocessing
import os
from collections.abc import Sequence
from typing import NamedTuple

from rl_transport._base.environment import variable_of
from rl_transport._base.text import printable
from rl_transport._run import scripts
from rl_transport._run.conditions import Data
from rl_transport._run.member import Member
from rl_transport._server.names import escape, unescape

TRAINER_ROLE = "trainer"


class Standing(NamedTuple):
    """Which launch a membership belongs to, and whether it trains in it."""

    token: str = ""
    is_trainer: bool = False

    @classmethod
    def from_environment(cls) -> "Standing":
        """What `rl-transport launch` has told this process.

        The children that a trainer starts through multiprocessing inherit its variables, but are
        most likely its workers.
        """
        token = os.environ.get(variable_of("launch"), "")
        is_trainer = os.environ.get(variable_of("role")) == TRAINER_ROLE
        return cls(token, bool(token) and is_trainer and multiprocessing.parent_process() is None)


class Launch(NamedTuple):
    """A run's latest launch. The token is empty, and `status` None, if there has been none."""

    token: str
    status: Data | None
    losses: list[Data]
    """For each role with processes that have failed for good: how many, and the latest cause."""
    has_ended: bool
    """Whether a launch that the asking member belongs to is over."""

    @property
    def is_under_way(self) -> bool:
        return self.status is not None and self.status["state"] == "running"


def read_launch(member: Member, asking_about: str | None = None) -> Launch:
    """`asking_about` is for `has_ended`: the launch that the member has seen under way, or ""."""
    reply = member.call(scripts.LAUNCH, asks=asking_about is not None, token=asking_about)
    fields, status = scripts.fields_of(reply.fields), None
    if "began" in fields:
        status = {
            "state": fields.get("ended", "running"),
            "age": max(0, reply.now - int(fields["began"])) / 1e6,
            "role": unescape(fields["role"]) if fields["role"] else None,
            "host": fields["host"],
            "pid": int(fields["pid"]),
        }
    losses = []
    for role, text in sorted(scripts.fields_of(reply.roles).items()):
        lost, total, cause = text.split(" ", 2)
        losses.append(
            {"role": unescape(role), "lost": int(lost), "of": int(total), "cause": printable(cause)}
        )
    return Launch(reply.token.decode(), status, losses, reply.has_ended)


def report_loss(member: Member, role: str, index: int, total: int, cause: str) -> None:
    """Tell the run that one of a role's `total` processes has failed, and will not come back."""
    words = cause.encode(errors="backslashreplace")
    member.call(scripts.LOSE, [index], role=escape(role), total=total, cause=words)


def take_back_losses(member: Member, role: str, indices: Sequence[int], total: int) -> None:
    """These processes are being started anew."""
    for page in scripts.pages(indices):
        member.call(scripts.LOSE, page, role=escape(role), total=total, cause=None)
