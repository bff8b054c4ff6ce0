"""From a table to an archive."""

import contextlib
import math
import threading
import time

from rl_transport._objects.table import Table
from rl_transport._objects.table.archiving import ArchiveLog
from rl_transport._run.handle import client_of
from rl_transport._tools.archive.outline import outline
from rl_transport._tools.archive.places import Place, open_queue_sink
from rl_transport._tools.archive.rows import BATCH_BYTES, IDLE_SECONDS, Row, Value
from rl_transport._tools.archive.verbatim import origin_of
from rl_transport._values.codec import dumps


def _log_of(table: Table, stage: str) -> ArchiveLog:
    return ArchiveLog(client_of(table).run, table.name, stage, BATCH_BYTES)


def follow(table: Table, target: Place, stage: str, drain: bool, stop: threading.Event) -> int:
    """An entry of the table's log is freed only once it is safely written."""
    allow_pickle = client_of(table).membership.allow_pickle
    with (
        _log_of(table, stage) as log,
        contextlib.closing(open_queue_sink(target, origin_of(log))) as sink,
    ):
        written, page = 0, log.next_page(0)
        last = page.log_end if drain else math.inf
        while not stop.is_set():
            if page.items:
                for item in page.items:
                    frame = dumps(item.value, allow_pickle=allow_pickle)
                    item.value = Value(frame, outline(frame))
                origin = origin_of(log)
                written += sink.append([Row.of(origin, item) for item in page.items])
            elif drain or page.is_over:
                break
            else:
                time.sleep(IDLE_SECONDS)
            end, page = page.end, log.next_page(page.end)
            if end >= last:
                break
        return written


def leave(table: Table, stage: str) -> None:
    with _log_of(table, stage) as log:
        log.leave()
