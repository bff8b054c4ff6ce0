"""The scripts and stored settings of tables."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from rl_transport._base.arguments import byte_size, integer, seconds
from rl_transport._delivery import scripts as shared
from rl_transport._run.client import ObjectType
from rl_transport._run.scripts import Kind
from rl_transport._run.settings import Setting, optional, positive
from rl_transport._server.names import word


def column_words(name: str, columns: Any) -> list[str]:
    if isinstance(columns, str | bytes) or not isinstance(columns, Iterable):
        raise TypeError(f"{name} must be a list of column names, not {type(columns).__name__}")
    words = list(dict.fromkeys(word("a column's name", column) for column in columns))
    # A set's order differs from process to process.
    return sorted(words) if isinstance(columns, set | frozenset) else words


def _stages(name: str, stages: Any) -> dict[str, Any]:
    if not isinstance(stages, Mapping):
        raise TypeError(
            f"{name} must map each stage to its columns, not be a {type(stages).__name__}"
        )
    return {
        word("a stage's name", stage): "*"
        if needs is None
        else column_words(f"stages[{stage!r}]", needs)
        for stage, needs in stages.items()
    }


def _lease_timeout(name: str, value: Any) -> Any:
    if not isinstance(value, Mapping):
        return min(seconds(name, value, 0.001), 1e8)
    return {
        word("a stage's name", stage): min(seconds(f"{name}[{stage!r}]", each, 0.001), 1e8)
        for stage, each in value.items()
        if each is not None
    }


_SETTINGS = {
    "stages": Setting({}, _stages, shapes_data=True),
    "group_size": Setting(1, functools.partial(integer, low=1, high=4096), shapes_data=True),
    "max_rows": Setting(None, optional(positive)),
    "max_bytes": Setting(2 * 2**30, byte_size),
    "lease_timeout": Setting(None, optional(_lease_timeout)),
}

_kind = Kind("table")
TABLE = ObjectType(_kind, _SETTINGS, "Table", "rows")
WRITE = _kind.write(
    "write",
    "token guard",
    "too_large: #taken #size | gone: #taken #row | ok: #taken added | any: #taken",
    long_input=True,
)
READ = _kind.repeatable(
    "read",
    "columns stage #partial #opened",
    "ok: cells covered | waiting: missing | gone: #row | workers_failed: notes",
)
MISSING = _kind.repeatable("missing", "stage cursor", "ok: cursor missing")
RECORDS = _kind.repeatable("records", "", "ok: records")
FREED = _kind.repeatable("freed", "", "ok: rows")
ALLOCATE = _kind.once("allocate", "#amount", "ok: #first")
DROP = _kind.job("drop", "outcome guard")
REISSUE = _kind.job("reissue", "stage guard", "ok: #rows")
DROPS = _kind.repeatable("drops", "", "ok: #group_size drops")
CLEAR = _kind.once("clear")
SURVEY = _kind.repeatable(
    "survey", "#since cursor #watching", "ok: #revision is_first cursor has_more lines"
)
CLAIM = _kind.job("claim", "stage #below", "ok: number")
RESTAGE = _kind.job("restage", "stage #done guard")
ERASE = _kind.job("erase", "columns guard")
LOG = _kind.once("log", "key value #append #most", grows=True)
METRIC_NAMES = _kind.repeatable("metric_names", "cursor", "ok: cursor names")
METRICS = _kind.repeatable("metrics", "#skip", "ok: lists has_more")
FORGET = _kind.once("forget")
LEASES = shared.LeaseScripts(
    _kind, "not_needed: column | not_whole: #group_size | uncountable: cell"
)
