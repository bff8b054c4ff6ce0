"""Reading the server's log of chunks, a page at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rl_transport._base.errors import Damaged
from rl_transport._base.text import log
from rl_transport._objects.trajectories import scripts
from rl_transport._objects.trajectories.chunks import Chunk, ChunkDecoder, Event
from rl_transport._objects.trajectories.layout import Layout
from rl_transport._objects.trajectories.replies import LogPage
from rl_transport._payload.reader import Reader, Reading, drop_reason
from rl_transport._run.client import ObjectClient
from rl_transport._run.scripts import fields_of
from rl_transport._run.settings import stored_settings
from rl_transport._values.items import Item

_FIRST_PAGE_STEPS, _PAGE_STEPS = 2**14, 2**18
_PAGE_BYTES = 64 * 2**20
"""Of small fields, which are unpacked as soon as they are read."""
_PAGE_STEPS_WITH_FRAMES = 2**16
"""A frame may pack into less than the arrays that it takes to book it, and a page has both."""
_NO_PRIORITY = np.float64("nan").tobytes()


def place_of(entry: bytes) -> tuple[int, int]:
    """An entry's id in a form that sorts. The first number is the key after its last step."""
    key, _, time = entry.partition(b"-")
    return int(key or 0), int(time or 0)


class Log:
    """One reader's place in the log, with the layout and settings that it has last seen."""

    def __init__(self, client: ObjectClient) -> None:
        self.cursor = b""
        self.layout: Layout | None = None
        self.settings: dict[str, Any] = {}
        self.missed = 0
        """The key after the latest step that was evicted before this reader got to it."""
        self._client = client
        self._reader = Reader(client, decode=lambda data, **options: data, unpacks=False)
        self._layout_version = b""
        self._most_steps = _FIRST_PAGE_STEPS

    def next_page(self, updates: bytes = b"", **counts: int) -> LogPage:
        """Its status is "rebuild" if the server has lost entries that this reader has seen."""
        named: dict[str, Any] = {"updates": updates, "sampled": 0, "reported": 0, **counts}
        named.update(cursor=self.cursor, layout=self._layout_version, most_steps=self._most_steps)
        page = self._client.call(scripts.FOLLOW, **named)
        if page.status == b"ok":
            self.settings = stored_settings(fields_of(page.settings))
            if page.layout:
                self.layout = layout = Layout(page.layout)
                self._decoder, self._layout_version = ChunkDecoder(layout), page.layout_version
                size = sum(field.size for field in layout.fields if not field.rows_in_a_block)
                most = _PAGE_STEPS_WITH_FRAMES if any(layout.blocks) else _PAGE_STEPS
                self._most_steps = min(most, _PAGE_BYTES // max(1, size))
        return page

    def events(self, page: LogPage, least_top: float = -1.0, new_from: int = 0) -> Iterator[Event]:
        """Moves the cursor past each. From the key `new_from` on, a default priority is at least
        `least_top`, which this learner has set since the earlier steps were written."""
        next_key = int(page.entries[0][1].split()[0]) if page.entries else page.end
        if next_key > place_of(self.cursor)[0]:
            self.missed = next_key
        records = [record for _, _, record in page.entries if record]
        loaded = iter(self._reader.try_to_load(records, records, Reading()))
        for name, facts, record in page.entries:
            first, _, _, _, source, top = facts.split()
            chunk = self._decoded(name, next(loaded)) if record else None
            if chunk is not None:
                least = least_top if int(first) >= new_from else -1.0
                chunk = _with_priorities(chunk, max(float(top), least))
            if chunk is not None or not record:
                yield Event(int(source), int(first), chunk)
            self.cursor = name

    def _decoded(self, name: bytes, item: Any) -> Chunk | None:
        try:
            if isinstance(item, Item):
                return self._decoder.decode(item.value)
        except Damaged as error:
            item = error
        if reason := drop_reason(item):
            log.warning("some steps of %s cannot be read: %s", self._client.title, item)
            self._client.call(scripts.REJECT, entry=name, outcome=reason)
        else:
            self.missed = place_of(name)[0]
        return None


def _with_priorities(chunk: Chunk, top: float) -> Chunk:
    """A step without a priority gets the highest before it, or 1 if there is none."""
    given = chunk.priorities
    if given.tobytes() == _NO_PRIORITY * len(given):  # the usual case, in a fifth of the time
        return chunk._replace(priorities=np.full(len(given), 1.0 if top < 0 else top))
    if top < 0 and np.isnan(given[0]):
        top = 1.0
    highest = np.fmax(np.fmax.accumulate(given), top)
    return chunk._replace(priorities=np.where(np.isnan(given), highest, given))
