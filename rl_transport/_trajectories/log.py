"""Reading the server's log of chunks, a page at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rl_transport._errors import Damaged
from rl_transport._items import Item
from rl_transport._payload.reader import Reader, Reading, drop_reason
from rl_transport._run.connection import Connection
from rl_transport._run.scripts import fields_of
from rl_transport._run.settings import stored_settings
from rl_transport._run.waiting import Wait
from rl_transport._server.script import Reply
from rl_transport._text import log
from rl_transport._trajectories import scripts
from rl_transport._trajectories.chunks import Chunk, decode_chunk
from rl_transport._trajectories.layout import Layout


class Event(NamedTuple):
    """A chunk. Without one, the handle `source` has left, or for 0 the buffer has finished."""

    source: int
    first_key: int
    chunk: Chunk | None


class Log:
    def __init__(self, connection: Connection) -> None:
        self.cursor = b""
        self.layout: Layout | None = None
        self.settings: dict[str, Any] = {}
        self._connection = connection
        self._reader = Reader(connection, decode=lambda data, **options: data, unpacks=False)

    def next_page(self, wait: Wait, updates: bytes = b"", **counts: int) -> Reply:
        """Its status is "rebuild" if the server has lost entries that this reader has seen."""
        named: dict[str, Any] = {"updates": updates, "sampled": 0, "reported": 0, **counts}
        named.update(cursor=self.cursor, has_layout=self.layout is not None)
        page = self._connection.call(scripts.FOLLOW, deadline=wait.deadline, **named)
        if page.status == b"ok":
            self.settings = stored_settings(fields_of(page.settings))
            if self.layout is None and page.layout:
                self.layout = Layout(page.layout)
        return page

    def events(self, page: Reply, wait: Wait, least_top: float = -1.0) -> Iterator[Event]:
        """Moves the cursor past each. A default priority is at least `least_top`."""
        records = [record for _, _, record in page.entries if record]
        loaded = iter(self._reader.try_to_load(records, records, Reading(), wait))
        for name, facts, record in page.entries:
            first, _, _, _, source, top = facts.split()
            chunk = self._decoded(name, next(loaded)) if record else None
            if chunk is not None:
                chunk = _with_priorities(chunk, max(float(top), least_top))
            if chunk is not None or not record:
                yield Event(int(source), int(first), chunk)
            self.cursor = name

    def _decoded(self, name: bytes, item: Any) -> Chunk | None:
        assert self.layout is not None
        try:
            if isinstance(item, Item):
                return decode_chunk(self.layout, item.value)
        except Damaged as error:
            item = error
        if reason := drop_reason(item):
            log.warning("some steps of %s cannot be read: %s", self._connection.title, item)
            self._connection.call(scripts.REJECT, entry=name, outcome=reason)
        return None


def _with_priorities(chunk: Chunk, top: float) -> Chunk:
    """A step without a priority gets the highest before it, or 1 if there is none."""
    given = chunk.priorities
    if top < 0 and len(given) and np.isnan(given[0]):
        top = 1.0
    highest = np.fmax(np.fmax.accumulate(given), top)
    return chunk._replace(priorities=np.where(np.isnan(given), highest, given))
