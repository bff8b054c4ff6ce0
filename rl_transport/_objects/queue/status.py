"""A queue's part of a run's status."""

from collections.abc import Iterator
from typing import ClassVar

from rl_transport._base.text import duration, shown
from rl_transport._delivery.status import BacklogStatus, missing_writers
from rl_transport._run.diagnosis import counted
from rl_transport._run.object_status import Clause, Row, Topic


class QueueStatus(BacklogStatus, kind="queue"):
    """Tells how far its groups are behind, and who waits for items or for the pacing."""

    totals = ("late",)
    noted: ClassVar = {
        "in_flight": "in flight",
        "blocked_writers": "blocked",
        "dead_letters": "dead letters",
    }

    def clauses(self) -> Iterator[Clause]:
        yield from super().clauses()
        for wait in self.pending_waits():
            if wait["for"] == "items":
                group, items = wait["name"], counted(wait["number"], "item")
                who = "a reader" if group == "default" else f"group {shown(group)}"
                has = f"which has {self.backlog().get(group, 0)}{missing_writers(self)}"
                yield Topic.READERS_WAIT, f"{who} waits for {items} of {self.title}, {has}"

    def cells(self) -> Row:
        depth, age = self.stats.get("depth", 0), self.stats.get("oldest_age_seconds")
        return {"DEPTH": f"{depth:,}", "LAG": duration(age) if age else ""}
