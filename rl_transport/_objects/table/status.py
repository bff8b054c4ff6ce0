"""A table's part of a run's status."""

from collections.abc import Iterator
from typing import Any, ClassVar

from rl_transport._base.text import duration, per_second, short_duration, shown
from rl_transport._delivery.status import BacklogStatus, missing_writers
from rl_transport._run.conditions import Data, process_name
from rl_transport._run.diagnosis import counted
from rl_transport._run.member import member_of
from rl_transport._run.object_status import Clause, Row, Sample, Topic
from rl_transport._server.names import unescape

_LONG_LEASE_SECONDS = 30.0
_PACE = ("rows_per_second", "mean_waited_seconds", "mean_worked_seconds")


class TableStatus(BacklogStatus, kind="table"):
    """Adds `stages`: each one's readers and recent pace, and who holds its oldest lease."""

    item_noun = "row"
    part_noun = "stage"
    totals = ("redone", "lease_timeouts", "taken", "completed", "waited_seconds", "worked_seconds")
    noted: ClassVar = {
        "in_flight": "in flight",
        "blocked_writers": "blocked",
        "unarchived": "to archive",
    }
    metric_help: ClassVar = {
        "readers": "Living handles that have taken for a stage.",
        "oldest_lease_seconds": "For how long a stage's oldest lease has been held, and by whom.",
        "taken": "Rows that a stage has taken.",
        "waited_seconds": "The summed time for which those rows were ready before they were taken.",
        "completed": "Rows that a stage has completed.",
        "worked_seconds": "The summed time from the taking of those rows to their completion.",
        "rows_per_second": "How fast a stage has lately completed rows.",
        "mean_waited_seconds": "How long a row has lately waited for a stage.",
        "mean_worked_seconds": "How long a row has lately spent in a stage.",
    }

    @staticmethod
    def read_seat(fields: dict[str, str], now: int) -> Data:
        taken = [name.removeprefix("takes ") for name in fields if name.startswith("takes ")]
        return {"stages": sorted(map(unescape, taken))}

    def complete(self, contents: list[Any]) -> None:
        members = {member["id"]: member for member in self.status["members"]}
        living = [handle for handle in self.entry["handles"] if handle["state"] == "alive"]
        stages = self.entry["stages"] = {}
        for stage in map(unescape, self.entry["settings"].get("stages", ())):
            readers = sum(stage in handle["stages"] for handle in living)
            stages[stage] = {"readers": readers, "oldest_lease": None, **dict.fromkeys(_PACE)}
        oldest, flows = contents or ([], [])
        for stage, *numbers in flows:
            elapsed, taken, waited, completed, worked = map(int, numbers)
            stages[unescape(stage)].update(
                rows_per_second=1000 * completed / elapsed,
                mean_waited_seconds=waited / taken / 1000 if taken else None,
                mean_worked_seconds=worked / completed / 1000 if completed else None,
            )
        for stage, age, seat, rows, first in oldest:
            holder = members.get(member_of(seat.decode()), {})
            stages[unescape(stage)]["oldest_lease"] = {
                "seconds": int(age) / 1e6,
                "rows": int(rows),
                "first_row": int(first),
                "member": holder.get("id"),
                **{field: holder.get(field) for field in ("role", "pid", "host")},
            }

    def clauses(self) -> Iterator[Clause]:
        yield from super().clauses()
        for wait in sorted(self.pending_waits(), key=self._upstream_first):
            if wait["for"] != "pace":
                yield Topic.READERS_WAIT, self._describe(wait) + missing_writers(self)
        if self.stats.get("blocked_writers") and (rows := self.stats.get("unarchived")):
            yield Topic.ITEMS_HELD_UP, f"{self.title} keeps {counted(rows, 'row')} for its archive"
        for text in self._held_up():
            yield Topic.ITEMS_HELD_UP, text

    def _upstream_first(self, wait: Data) -> tuple[bool, int]:
        """In a pipeline, the stage with the fewest rows still to come is furthest upstream. But one
        that has done all the rows of a full table is held up by the stages after it."""
        unready = self.stats.get(f"unready:{wait.get('name')}", 0)
        return bool(self.stats.get("blocked_writers")) and not unready, unready

    def _describe(self, wait: Data) -> str:
        name, number = wait["name"], wait["number"]
        if wait["for"] == "cell":
            return f"a reader waits for column {shown(name)} of row {number} of {self.title}"
        rows = f"{self.backlog().get(name, 0)} ready"
        if unready := self.stats.get(f"unready:{name}"):
            rows += f", {unready} without all its columns"
        return f"stage {shown(name)} of {self.title} waits for {counted(number, 'row')} ({rows})"

    def _held_up(self) -> Iterator[str]:
        """The stages that have rows and no reader, and the oldest lease if that is old."""
        leases = []
        for name, stage in self.entry["stages"].items():
            if not stage["readers"] and (rows := self.backlog().get(name)):
                waiting = counted(rows, "row")
                yield f"stage {shown(name)} of {self.title} has no reader for its {waiting}"
            if stage["oldest_lease"]:
                leases.append((name, stage["oldest_lease"]))
        name, lease = max(leases, key=lambda each: each[1]["seconds"], default=("", None))
        if lease and (lease["seconds"] > _LONG_LEASE_SECONDS or self.entry["waits"]):
            held = f"row {lease['first_row']} for stage {shown(name)}"
            yield f"{process_name(lease)} has held {held} for {duration(lease['seconds'])}"

    def cells_of(self, part: str) -> Row:
        rate, waited, worked = map(self.entry["stages"].get(part, {}).get, _PACE)
        return {
            "OUT/S": "" if rate is None else per_second(rate),
            "WAIT": "" if waited is None else short_duration(waited),
            "WORK": "" if worked is None else short_duration(worked),
            "NOTE": ", ".join(self._notes_on(part)),
        }

    def _notes_on(self, part: str) -> list[str]:
        stage = self.entry["stages"].get(part, {})
        notes = ["no reader"] if stage.get("readers") == 0 else []
        if lease := stage.get("oldest_lease"):
            notes.append(f"held by {_holder(lease)} for {duration(lease['seconds'])}")
        counts = {word: self.stats.get(f"{word}:{part}") for word in ("unready", "leased")}
        return notes + [f"{count} {word}" for word, count in counts.items() if count]

    def samples(self) -> Iterator[Sample]:
        for name, stage in self.entry["stages"].items():
            yield "readers", {"stage": name}, stage["readers"]
            yield from (
                (key, {"stage": name}, stage[key]) for key in _PACE if stage[key] is not None
            )
            if lease := stage["oldest_lease"]:
                holder = {key: str(lease[key] or "") for key in ("role", "host", "pid")}
                yield "oldest_lease_seconds", {"stage": name, **holder}, lease["seconds"]


def _holder(lease: Data) -> str:
    if lease["pid"] is None:
        return "an absent reader"
    return f"{shown(lease['role']) + ' ' if lease['role'] else ''}{lease['pid']}@{lease['host']}"
