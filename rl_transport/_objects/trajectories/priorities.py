"""Priorities that learners have changed, as the server keeps them.

Keys are grouped in pages. Each page has a numbered list of updates, and an update is an array of
keys and priorities. A learner that finds a list long replaces its start by one update with the same
effect. One round trip serves many pages, since a sample's keys lie all over a large buffer.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rl_transport._objects.trajectories import scripts
from rl_transport._run.client import ObjectClient

PAGE_KEYS = 2**15  # also in log.lua
UPDATE = np.dtype([("key", "<i8"), ("priority", "<f8")])
_PAGES_IN_A_CALL, _KEYS_IN_A_CALL = 512, 2**18


def merged(updates: Sequence[Any]) -> Any:
    """One update, sorted by key, in which the last priority given for a key wins."""
    joined = np.concatenate(updates) if updates else np.zeros(0, UPDATE)
    _, last = np.unique(joined["key"][::-1], return_index=True)
    return joined[len(joined) - 1 - last]


class Priorities:
    """Reads and writes the server's lists of updates, and knows how far it has read each."""

    def __init__(self, client: ObjectClient) -> None:
        self.latest: dict[int, int] = {}
        """The number of each page's last update, as the server last listed them."""
        self.version = b""
        """Names that list."""
        self._client = client
        self._seen: dict[int, int] = {}
        """The page that has gone unread for longest comes first."""
        self._long: set[int] = set()

    def note(self, version: bytes, pages: list[bytes]) -> None:
        """`pages` has each page and its latest number, unless the version is the known one."""
        if version != self.version:
            self.latest = dict(zip(map(int, pages[::2]), map(int, pages[1::2]), strict=True))
            seen = {page: number for page, number in self._seen.items() if page in self.latest}
            self._seen = dict.fromkeys(self.latest.keys() - seen.keys(), 0) | seen
            self.version = version

    def unread(self, keys: range, numbers: Mapping[int, int] | None = None) -> list[int]:
        """The pages with some of these keys that it has not read up to their latest `numbers`."""
        numbers = self.latest if numbers is None else numbers
        pages = range(keys.start // PAGE_KEYS, -(-keys.stop // PAGE_KEYS) if keys else 0)
        return [
            page
            for page, seen in self._seen.items()
            if page in pages and seen < min(numbers.get(page, 0), self.latest.get(page, 0))
        ]

    def read(self, pages: Sequence[int]) -> Any:
        """What is new in as many of these pages as one round trip brings, from the first on."""
        updates = []
        for page, number, update in self._read({page: self._seen[page] for page in pages}):
            # A server that has lost updates counts on from an earlier number.
            del self._seen[page]
            self._seen[page], self.latest[page] = number, min(number, self.latest.get(page, 0))
            updates.append(update)
        return np.concatenate(updates)

    def _read(self, after: dict[int, int]) -> Iterator[tuple[int, int, Any]]:
        words = [word for pair in list(after.items())[:_PAGES_IN_A_CALL] for word in pair]
        reply = self._client.call(scripts.PRIORITIES, words)
        for page, (number, updates) in zip(after, reply.found, strict=False):
            update = merged([np.frombuffer(b"".join(updates), UPDATE)])
            yield page, number, update[update["key"] >= reply.floor]

    def write(self, update: Any) -> None:
        """`update` is merged."""
        while len(update):
            pages = update["key"][:_KEYS_IN_A_CALL] // PAGE_KEYS
            ends = [*(np.flatnonzero(np.diff(pages)) + 1), len(pages)][:_PAGES_IN_A_CALL]
            *parts, update = np.split(update, ends)
            self._write({int(part["key"][0]) // PAGE_KEYS: part for part in parts})

    def _write(self, parts: dict[int, Any]) -> None:
        top = repr(max(float(part["priority"].max()) for part in parts.values()))
        words = [word for page, part in parts.items() for word in (page, part.tobytes())]
        outcomes = list(map(int, self._client.call(scripts.PRIORITIZE, words, top=top).outcomes))
        for page, number, is_long in zip(parts, outcomes[::2], outcomes[1::2], strict=True):
            if number == self._seen.get(page, 0) + 1:
                self._seen[page] = number
            if is_long:
                self._long.add(page)

    def compact_some(self) -> None:
        """As many of the long pages as two round trips allow."""
        if self._long:
            found = list(self._read(dict.fromkeys(self._long, 0)))
            words = [
                word for page, number, whole in found for word in (page, number, whole.tobytes())
            ]
            self._client.call(scripts.COMPACT, words)
            self._long -= {page for page, _, _ in found}
