"""Priorities that learners have changed, as the server keeps them.

Keys are grouped in pages. Each page has a numbered list of updates, and an update is an array of
keys and priorities. A learner that finds a list long replaces its start by one update with the same
effect.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rl_transport._run.connection import Connection
from rl_transport._trajectories import scripts

PAGE_KEYS = 2**15  # also in log.lua
UPDATE = np.dtype([("key", "<i8"), ("priority", "<f8")])


def merged(updates: Sequence[Any]) -> Any:
    """One update, sorted by key, in which the last priority given for a key wins."""
    joined = np.concatenate(updates) if updates else np.zeros(0, UPDATE)
    _, last = np.unique(joined["key"][::-1], return_index=True)
    return joined[len(joined) - 1 - last]


class Priorities:
    """One reader's place in those lists."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._seen: dict[int, int] = {}

    def _read(self, page: int, after: int, deadline: float) -> tuple[int, Any]:
        reply = self._connection.call(scripts.PRIORITIES, deadline=deadline, page=page, after=after)
        return reply.number, merged([np.frombuffer(each, UPDATE) for each in reply.updates])

    def news(self, pages: list[bytes], deadline: float = math.inf) -> Iterator[Any]:
        """What has changed since the last call. `pages` has each page and its latest number."""
        latest = dict(zip(map(int, pages[::2]), map(int, pages[1::2]), strict=True))
        self._seen = {page: self._seen.get(page, 0) for page in latest}
        for page, number in latest.items():
            if number > self._seen[page]:
                yield self._read(page, self._seen[page], deadline)[1]
                # Later updates may name steps that this reader lacks, so it reads them again.
                self._seen[page] = number

    def write(self, update: Any) -> None:
        """`update` is merged."""
        pages = update["key"] // PAGE_KEYS
        for part in np.split(update, np.flatnonzero(np.diff(pages)) + 1) if len(update) else ():
            page, top = int(part["key"][0]) // PAGE_KEYS, repr(float(part["priority"].max()))
            named: dict[str, Any] = {"page": page, "top": top, "update": part.tobytes()}
            reply = self._connection.call(scripts.PRIORITIZE, **named)
            if reply.number == self._seen.get(page, 0) + 1:
                self._seen[page] = reply.number
            if reply.is_long:
                number, whole = self._read(page, 0, math.inf)
                self._connection.call(
                    scripts.COMPACT, page=page, number=number, update=whole.tobytes()
                )
