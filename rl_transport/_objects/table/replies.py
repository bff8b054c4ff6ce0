"""What the scripts of tables answer. Each script says what its fields mean."""

from typing import Any

from rl_transport._delivery.replies import Taken
from rl_transport._run.replies import Page, Written
from rl_transport._server.replies import Reply


class CellsWritten(Written, gone="taken row", ok="taken added"):
    row: int
    added: bytes


class RowsTaken(
    Taken,
    not_needed="column",
    not_whole="group_size",
    uncountable="cell",
    outdated="version",
    other_trainer="other",
):
    column: bytes
    group_size: int
    cell: bytes
    version: int
    other: bytes


class Unarchived(Reply, ok="first stored is_over group_size entries", other_stage="other"):
    first: int
    stored: int
    is_over: bool
    group_size: int
    entries: list[bytes]
    other: bytes


class CellsRead(Reply, ok="cells covered", waiting="missing", gone="row", workers_failed="notes"):
    cells: list[Any]
    covered: int
    missing: list[bytes]
    row: int
    notes: list[bytes]


class Missing(Page, ok="cursor missing"):
    missing: list[bytes]


class Records(Reply, ok="records"):
    records: list[bytes | None]


class Freed(Reply, ok="rows"):
    rows: list[bytes]


class Used(Reply, ok="group_size bounds"):
    group_size: int
    bounds: list[bytes]


class Skipped(Reply, other_size="group_size"):
    group_size: int


class Allocated(Reply, ok="first"):
    first: int


class Reissued(Reply, ok="rows"):
    rows: int


class Drops(Reply, ok="group_size drops"):
    group_size: int
    drops: list[bytes]


class Surveyed(Reply, ok="revision is_first cursor has_more lines"):
    revision: int
    is_first: bool
    cursor: bytes
    has_more: bool
    lines: bytes


class Claimed(Reply, ok="number"):
    number: bytes


class MetricNames(Page, ok="cursor names"):
    names: list[bytes]


class Metrics(Reply, ok="lists has_more"):
    lists: list[Any]
    has_more: bool
