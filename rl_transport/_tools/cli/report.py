"""A run's status as lines of text, for `status` and `top`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from rl_transport._base.text import amount, duration, printable, short_duration, shown
from rl_transport._run.conditions import Data, is_silent
from rl_transport._run.object_status import ObjectStatus, Row, objects_in
from rl_transport._tools.cli.common import plain


class Column(NamedTuple):
    """How one column looks, and how it gives way in a narrow terminal."""

    title: str
    expendable: int = 0
    """The highest goes first, and 0 never does."""
    numeric: bool = False
    shortest: int | None = None
    """How far its text may be cut before a column has to go."""
    styles: Mapping[str, str] = {}
    """For cells that are one of these words."""


_STYLES = {
    **dict.fromkeys(("failed", "dead", "silent", "stuck"), "bold red"),
    **dict.fromkeys(("exited", "slow", "blocked"), "yellow"),
    **dict.fromkeys(("advancing", "alive"), "green"),
}
_OBJECT_COLUMNS = (
    Column("OBJECT", shortest=14),
    Column("KIND", 4),
    Column("DEPTH", numeric=True),
    Column("BYTES", 2, numeric=True),
    Column("LIMIT", 9, numeric=True),
    Column("IN/S", numeric=True),
    Column("IN", 1),
    Column("OUT/S", numeric=True),
    Column("OUT", 5),
    Column("PRODUCED", 11, numeric=True),
    Column("CONSUMED", 10, numeric=True),
    Column("LAG", 6, numeric=True),
    Column("WAIT", 6, numeric=True),
    Column("WORK", 6, numeric=True),
    Column("DROPPED", 3, shortest=12),
    Column("VIA", 7),
    Column("NOTE", 8, shortest=20),
)
_MEMBER_COLUMNS = (
    Column("MEMBER", shortest=12),
    Column("STATE", styles=_STYLES),
    Column("PROCESS", 4, shortest=16),
    Column("LAST", 2, numeric=True),
    Column("WEIGHTS", 1, shortest=16),
    Column("NOTE", 3, shortest=24),
)
_MOST_ENDED, _MOST_TRACEBACKS = 5, 3
_GAP = 2


def heading(status: Data) -> list[Text]:
    states = Counter(_state(member) for member in status["members"])
    members = ", ".join(f"{count} {state}" for state, count in sorted(states.items()))
    members += ", and earlier ones that are forgotten" * status["omits_members"]
    title = Text.assemble((plain(f"run {shown(status['run'])}"), "bold"), f"  ({members})")
    if launch := status["launch"]:
        title.append(f"  launch {launch['state']}, begun {duration(launch['age'])} ago")
    return [title, Text(plain(status["diagnosis"]), style="cyan")]


def object_lines(
    status: Data, width: int | None = None, more: Callable[[ObjectStatus], Row] = lambda each: {}
) -> list[Text]:
    """`more` gives an object's cells beyond those that its status has."""
    rows = []
    for each in objects_in(status):
        rows += [{**_object_row(each), **each.cells(), **more(each)}, *each.detail_rows()]
    return _grid(_OBJECT_COLUMNS, rows, width)


def _object_row(each: ObjectStatus) -> Row:
    stats, limit = each.stats, each.entry["settings"].get("max_bytes")
    drops = [(key.removeprefix("dropped_"), stats[key]) for key in stats if "dropped_" in key[:8]]
    notes = [f"v{stats['version']}"] if "version" in stats else []
    notes += [f"{stats[key]} {words}" for key, words in each.noted.items() if stats.get(key)]
    return {
        "OBJECT": shown(each.name),
        "KIND": each.kind,
        "DEPTH": f"{stats['items']:,}",
        "BYTES": amount(stats["bytes"]),
        "LIMIT": amount(limit) if limit else "",
        "PRODUCED": f"{stats['produced']:,}",
        "CONSUMED": f"{stats.get(each.outflow, 0):,}",
        "DROPPED": ", ".join(f"{count} {why.replace('_', '-')}" for why, count in drops if count),
        "VIA": ", ".join(sorted(key[4:] for key in stats if key.startswith("via_"))),
        "NOTE": ", ".join(notes + ["finished"] * bool(stats.get("finished"))),
    }


def _state(member: Data) -> str:
    return "silent" if is_silent(member) else str(member["state"])


def member_lines(status: Data, width: int | None = None, worst_first: bool = False) -> list[Text]:
    """Every worker, every other living process, and the last few that have ended badly."""
    members = {member["id"]: member for member in status["members"]}
    several = len({(worker["episodes"], worker["agent"]) for worker in status["workers"]}) > 1
    rows = [_worker_row(w, members.get(w["member"]), several) for w in status["workers"]]
    roles: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for each in objects_in(status):
        for handle in each.entry["handles"]:
            role = each.role_titles.get(handle["role"], f"on {shown(each.name)}")
            roles[handle["member"]][role] = None
    working = {worker["member"] for worker in status["workers"]}
    others = [member for member in members.values() if member["id"] not in working]
    living = [member for member in others if member["state"] == "alive"]
    ended = [member for member in others if member["state"] in ("failed", "dead")]
    living.sort(key=lambda member: (member["host"], member["pid"], member["id"]))
    for member in living + ended[-_MOST_ENDED:]:
        its = roles[member["id"]]
        title = "trainer" if "trainer" in its else ", ".join(its).replace(", on ", ", ")
        title = shown(member["role"]) if member["role"] else title
        note = "" if member["condition"] == "alive" else member["condition"]
        rows.append(
            {"MEMBER": title or "-", "STATE": _state(member), "NOTE": note, **_process(member)}
        )
    if worst_first:
        order = {state: position for position, state in enumerate(_STYLES)}
        rows.sort(key=lambda row: min(order.get(row["STATE"], len(order)), order["advancing"]))
    left_out = len(ended) - _MOST_ENDED
    return _grid(_MEMBER_COLUMNS, rows, width) + _omission(left_out, "that failed or died earlier")


def _omission(count: int, what: str) -> list[Text]:
    return [Text(f"... and {count} more {what}; status --json has them", style="dim")] * (count > 0)


def _process(member: Data) -> Row:
    versions = [
        (f"{shown(name)} " if len(member["weights"]) > 1 else "")
        + f"v{version}"
        + (f" ({lag} behind)" if (lag := member["lag"][name]) > 0 else "")
        for name, version in member["weights"].items()
    ]
    return {"PROCESS": f"{member['pid']}@{member['host']}", "WEIGHTS": ", ".join(versions)}


def _worker_row(worker: Data, member: Data | None, several: bool) -> Row:
    activity, notes = worker["activity"], []
    if activity in ("failed", "dead", "silent"):
        notes.append(worker["condition"].removeprefix("dead, "))
    elif activity in ("stuck", "starting"):
        which = worker.get("playing")
        episode = "one episode" if which in (None, worker.get("last")) else f"episode {which}"
        notes.append(f"in {episode} for {duration(worker['busy_for'])}")
    if worker["episode_seconds"] is not None and activity in ("stuck", "slow", "advancing"):
        took = short_duration(worker["episode_seconds"])
        notes.append(f"usually {took}" if activity == "stuck" else f"{took} an episode")
    which = f" ({shown(worker['episodes'])}, {shown(worker['agent'])})" if several else ""
    return {
        "MEMBER": f"worker {worker['worker']}{which}",
        "STATE": activity,
        "LAST": str(worker.get("last", "")),
        "NOTE": ", ".join(notes),
        **(_process(member) if member else {}),
    }


def traceback_lines(status: Data) -> list[Text]:
    """The last three different tracebacks."""
    errors = {
        m["error"]: m["role"] or f"process {m['pid']}" for m in status["members"] if m["error"]
    }
    errors |= {w["error"]: f"worker {w['worker']}" for w in status["workers"] if w["error"]}
    lines = []
    for error, who in list(errors.items())[-_MOST_TRACEBACKS:]:
        lines += [Text(), Text(plain(f"In {who}:"), style="bold")]
        lines += [Text(f"  {line}") for line in printable(error).splitlines()]
    return lines + _omission(len(errors) - _MOST_TRACEBACKS, "of the tracebacks")


def _grid(columns: Sequence[Column], rows: Sequence[Row], width: int | None) -> list[Text]:
    """A heading and a line for each row. A column that is empty throughout is left out."""
    cells = [{title: plain(cell) for title, cell in row.items()} for row in rows]
    kept = [column for column in columns if any(row.get(column.title) for row in cells)]
    cells.insert(0, {column.title: column.title for column in kept})
    sizes = {c.title: max(cell_len(row.get(c.title, "")) for row in cells) for c in kept}
    if width is not None:
        kept = _fit(kept, sizes, width)
    lines = []
    for row in cells:
        texts = [_cell(column, row.get(column.title, ""), sizes[column.title]) for column in kept]
        lines.append(Text(" " * _GAP).join(texts))
        lines[-1].rstrip()
    lines[0].stylize("dim")
    return lines if rows else []


def _fit(columns: list[Column], sizes: dict[str, int], width: int) -> list[Column]:
    """The columns that stay. Lowers `sizes` where that is needed."""

    def least(column: Column) -> int:
        return min(sizes[column.title], column.shortest or sizes[column.title])

    for column in sorted(columns, key=lambda column: -column.expendable):
        if column.expendable and sum(least(each) + _GAP for each in columns) - _GAP > width:
            columns = [each for each in columns if each is not column]
    for column in reversed(columns):
        excess = sum(sizes[each.title] + _GAP for each in columns) - _GAP - width
        sizes[column.title] = max(least(column), sizes[column.title] - max(0, excess))
    return columns


def _cell(column: Column, content: str, size: int) -> Text:
    text = Text(content, style=column.styles.get(content, ""))
    text.truncate(size, overflow="ellipsis")
    text.align("right" if column.numeric else "left", size)
    return text
