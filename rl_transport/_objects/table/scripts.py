"""The scripts and stored settings of tables."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from rl_transport._base.arguments import byte_size, integer, seconds
from rl_transport._base.errors import Gone, LeaseLost, Outdated
from rl_transport._delivery import pacing
from rl_transport._delivery import scripts as shared
from rl_transport._objects.table import replies
from rl_transport._run.client import ObjectType
from rl_transport._run.refusals import Refusal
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
    "max_attempts": Setting(None, optional(positive)),
    **pacing.SETTINGS,
}

_REFUSALS = {
    b"lost": Refusal(
        LeaseLost,
        "this batch of {title} is no longer held: its reader was taken for dead or replaced, its "
        "lease_timeout ran out, or its rows were cleared or given to another",
    ),
    b"gone": Refusal(
        Gone,
        "row {reply.row} of {title} has been finished, dropped or cleared. Row numbers are not "
        "used twice; allocate() gives new ones",
    ),
    b"mixed": Refusal(
        ValueError,
        "the rows of {title} are numbered by {numbered_by}(). add_groups and allocate cannot be "
        "mixed, since they would give out the same numbers",
    ),
    b"other_size": Refusal(
        ValueError, "the state has groups of {group_size} rows, and {title} of {reply.group_size}"
    ),
    b"no_stage": Refusal(ValueError, "{title} has no stage {stage!r}; it has {stages}"),
    b"no_redo_stage": Refusal(ValueError, "{title} has no stage {redo!r}; it has {stages}"),
    b"no_columns": Refusal(
        ValueError, "stage {stage!r} is declared without columns; pass columns=[...]"
    ),
    b"not_needed": Refusal(ValueError, "{column!r} is not among the columns of stage {stage!r}"),
    b"not_whole": Refusal(
        ValueError,
        "count must be a multiple of group_size, {reply.group_size}, not {count}; or pass "
        "whole_groups=False",
    ),
    b"outdated": Refusal(Outdated, "{held_back}"),
    b"overdrawn": Refusal(
        ValueError,
        "pacing of {title} will not admit the groups for {least} more rows at this version: take "
        "per_version groups in all, and then take with the next",
    ),
    b"other_trainer": Refusal(
        ValueError,
        "stage {other!r} of {title} already takes with the trainer's version, so {stage!r} cannot. "
        "Only two stages pass a version: the trainer, and the one that generates, whose rows must "
        "have no version yet",
    ),
    b"other_stage": Refusal(
        ValueError,
        "{title} is archived at stage {other!r}, and has only one archive. To end that, run "
        "`rl-transport archive` for that stage with --drain --leave",
    ),
    b"uncountable": Refusal(
        ValueError,
        "cannot count the tokens in {cell} of {title}, so nothing was taken. A cell of "
        "token_columns must be one sequence of numbers, such as token ids, and not text, a single "
        "number or several sequences. Write the ids, joined end to end, to a column of their own",
    ),
}

_kind = Kind("table")
TABLE = ObjectType(_kind, _SETTINGS, "Table", "rows", refusals=_REFUSALS)
WRITE = _kind.write("write", "token guard", long_input=True).replying(replies.CellsWritten)
READ = _kind.repeatable("read", "columns stage #partial #opened").replying(replies.CellsRead)
MISSING = _kind.repeatable("missing", "stage cursor").replying(replies.Missing)
RECORDS = _kind.repeatable("records").replying(replies.Records)
FREED = _kind.repeatable("freed").replying(replies.Freed)
USED = _kind.repeatable("used", "after").replying(replies.Used)
SKIP = _kind.job("skip", "#group_size").replying(replies.Skipped)
ALLOCATE = _kind.once("allocate", "#amount").replying(replies.Allocated)
DROP = _kind.job("drop", "outcome guard")
REISSUE = _kind.job("reissue", "stage guard").replying(replies.Reissued)
DROPS = _kind.repeatable("drops").replying(replies.Drops)
ARCHIVE = _kind.repeatable("archive", "action stage token #written #most_bytes").replying(
    replies.Unarchived
)
CLEAR = _kind.once("clear")
SURVEY = _kind.repeatable("survey", "#since cursor #watching").replying(replies.Surveyed)
CLAIM = _kind.job("claim", "stage #below").replying(replies.Claimed)
RESTAGE = _kind.job("restage", "stage #done guard")
ERASE = _kind.job("erase", "columns guard")
LOG = _kind.once("log", "key value #append #most", grows=True)
METRIC_NAMES = _kind.repeatable("metric_names", "cursor").replying(replies.MetricNames)
METRICS = _kind.repeatable("metrics", "#skip").replying(replies.Metrics)
FORGET = _kind.once("forget")
LEASES = shared.LeaseScripts(_kind, replies.RowsTaken)
for _script in WRITE, LEASES.take, LEASES.end_lease:
    _kind.add_common_case(_script)
