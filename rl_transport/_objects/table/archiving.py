"""Reading the log that a table keeps for its archive."""

import re
import secrets
from typing import NamedTuple

from rl_transport._base.operations import operation
from rl_transport._objects.table import scripts
from rl_transport._objects.table.reading import Listing
from rl_transport._objects.table.replies import Unarchived
from rl_transport._objects.table.table import Table
from rl_transport._payload.reader import reading
from rl_transport._run.run import Run
from rl_transport._server.names import unescape, word
from rl_transport._values.items import Item

_SOURCE = re.compile(rb" \d+:(\d+):")


class LogPage(NamedTuple):
    """Some of the log. Each value has the row's cells, its `_group`, and why it was `_dropped`."""

    items: list[Item]
    end: int
    """The number of the entry that follows these."""
    log_end: int
    is_over: bool
    """Whether nothing will be added to the log any more."""


class ArchiveLog(Table):
    """The handle of a table's archive. From its first read on, the table keeps a log for it."""

    def __init__(self, run: Run, name: str, stage: str, page_bytes: int) -> None:
        self._stage, self._page_bytes = word("stage", stage), page_bytes
        self._token, self._has_begun = secrets.token_hex(8), False
        super().__init__(run, name)

    @operation
    def next_page(self, written: int) -> LogPage:
        """Free the entries before the number `written`, and read the next."""
        self._client.as_reader()
        while True:
            reply = self._call("read", written)
            if (items := self._items(reply)) is not None:
                end, log_end = reply.first + len(reply.entries), reply.first + reply.stored
                return LogPage(items, end, log_end, reply.is_over)

    @operation
    def leave(self) -> None:
        """End the log, and free what it has."""
        reply = self._call("read", 0)
        while (reply := self._call("leave", reply.first + len(reply.entries))).stored:
            pass

    def _call(self, action: str, written: int) -> Unarchived:
        reply = self._client.call(
            scripts.ARCHIVE,
            action=action if self._has_begun else "begin",
            stage=self._stage,
            token=self._token,
            written=written,
            most_bytes=self._page_bytes,
        )
        facts = self._source.facts_of_stage(self._stage)
        self._client.check(reply, other=lambda: unescape(reply.other), **facts)
        self._has_begun = True
        return reply

    def _items(self, reply: Unarchived) -> list[Item] | None:
        """None if the table was cleared meanwhile."""
        reasons = {}
        for entry in reply.entries:
            if entry.startswith(b"dropped_"):
                reasons[int(entry.split(b";")[1].split()[0])] = entry.split()[0].decode()
        stretches = b"".join(entry[entry.index(b";") :] for entry in reply.entries)
        sources = b" ".join(dict.fromkeys(_SOURCE.findall(stretches)))
        found = self._source.rows_in(Listing(b"", stretches, sources, []), reading(True, None))
        if found is None:
            return None
        items, rejects = found
        reasons.update(rejects)
        items += [Item({}, row) for row, _ in rejects]
        for item in items:
            reason = None if item.value else reasons.get(item.key)
            item.value["_group"] = item.key // reply.group_size
            item.value["_dropped"] = reason.removeprefix("dropped_") if reason else ""
        return items
