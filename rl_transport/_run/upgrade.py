"""The format of a stored run, and bringing a run of an earlier format up to it."""

import time

from rl_transport._base.errors import ConfigMismatch
from rl_transport._base.text import log, shown
from rl_transport._run import scripts
from rl_transport._run.member import Member

RUN_FORMAT = 3
_EARLIER = (b"1", b"upgrading", b"2", b"upgrading to 3")


def check_format(run: str, stored: bytes) -> None:
    if stored not in (*_EARLIER, b"%d" % RUN_FORMAT):
        raise ConfigMismatch(
            f"run {shown(run)} is stored in format {stored.decode(errors='replace')}, and this "
            f"version of rl_transport reads up to format {RUN_FORMAT}; upgrade it"
        )


def upgrade(member: Member, run: str, stored: bytes) -> None:
    """Takes a few seconds if processes have only just left the run without closing it."""
    check_format(run, stored)
    since = None
    while (reply := member.call(scripts.UPGRADE, since=since)).status == b"more":
        since = reply.since
        time.sleep(0.05)
    if reply.status == b"in_use":
        raise ConfigMismatch(
            f"run {shown(run)} is in use by an earlier version of rl_transport, in process "
            f"{int(reply.pid)} on {shown(reply.host.decode(errors='replace'))}. Stop all such "
            "processes first: this version converts the run to a format that they cannot use"
        )
    log.info("run %s has been converted to format %d", shown(run), RUN_FORMAT)
