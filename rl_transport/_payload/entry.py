"""A value on its way to the server, and how many of them go in one commit."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from rl_transport._payload.record import Labels, Location
from rl_transport._values.codec import Frame

LARGE_BYTES = 2**20
_COMMIT_ENTRIES = 640  # of up to 6 arguments each; some services refuse 4,000 in a request
_COMMIT_BYTES = 4 * 2**20
PIPELINED_BYTES = 32 * 2**20


@dataclass(slots=True, eq=False)
class Entry:
    frame: Frame
    labels: Labels
    extras: tuple[bytes, ...] = ()
    """What the object's write script needs to know besides."""
    key: Any = None
    result: Any = 0
    """What the write script has said about it."""
    staged: Location | None = None
    is_packed: bool = False
    """Whether compressing its frame has been tried."""
    admitted: bool = False
    """Whether the server has said that there is room for it."""
    confirmed: bool = False
    author: Any = None
    """For an unconfirmed write, who is to be told if it fails."""


def front(pending: Iterable[Entry], *, joins_large: bool) -> list[Entry]:
    """What goes in one commit. Joining large entries keeps a slow link busy."""
    group: list[Entry] = []
    small = large = 0
    for entry in islice(pending, _COMMIT_ENTRIES):
        if (size := entry.frame.size) <= LARGE_BYTES:
            small += size
        else:
            large += size
        if group and (small > _COMMIT_BYTES or large > (PIPELINED_BYTES if joins_large else 0)):
            break
        group.append(entry)
    return group
