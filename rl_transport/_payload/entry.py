"""A value on its way to the server, and how many of them go in one commit."""

from collections.abc import Iterable
from dataclasses import dataclass, field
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
    """A value and its way through a `Writer`. An object's subclass adds what its script needs."""

    frame: Frame
    labels: Labels
    number: int = field(default=0, init=False)
    """What errors list it by, among those that are unconfirmed."""
    staged: Location | None = field(default=None, init=False)
    is_packed: bool = field(default=False, init=False)
    """Whether compressing its frame has been tried."""
    admitted: bool = field(default=False, init=False)
    """Whether the server has said that there is room for it."""
    confirmed: bool = field(default=False, init=False)
    author: Any = field(default=None, init=False)
    """For an unconfirmed write, the thread or task that is to be told if it fails."""

    def arguments(self) -> tuple[bytes, ...]:
        """The words that follow its size, location and record in the write script's input."""
        return ()


def front(pending: Iterable[Entry], *, joins_large: bool) -> list[Entry]:
    """What goes in one commit. Joining large entries keeps a slow network busy."""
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
