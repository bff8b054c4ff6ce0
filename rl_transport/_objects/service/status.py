"""A service's part of a run's status."""

from collections.abc import Iterator
from typing import ClassVar

from rl_transport._run.conditions import Data, last_ending
from rl_transport._run.diagnosis import counted
from rl_transport._run.object_status import Clause, ObjectStatus, Row, Topic


class ServiceStatus(ObjectStatus, kind="service"):
    """Tells who waits for a server, and whether the servers have anything to do."""

    item_noun = "request"
    totals = ("failed", "batches")
    noted: ClassVar = {"servers": "serving", "failed": "failed"}
    stores_items = False

    def is_pending(self, wait: Data) -> bool:
        return wait["for"] != "server" or not self.stats.get("servers")

    def clauses(self) -> Iterator[Clause]:
        waits = [wait["for"] for wait in self.pending_waits()]
        if callers := waits.count("server"):
            endings = "".join(f" ({ending})" for ending in last_ending(self.status))
            who = counted(callers, "caller")
            yield Topic.READERS_WAIT, f"{self.title} has {who} and no server{endings}"
        elif "calls" in waits and (unanswered := self.stats.get("unanswered")):
            held = counted(unanswered, "request")
            yield Topic.READERS_WAIT, f"{self.title} waits for calls, but has yet to answer {held}"
        elif "calls" in waits:
            yield Topic.IDLE, f"{self.title} waits for calls"

    def cells(self) -> Row:
        return {"DEPTH": f"{self.stats.get('unanswered', 0):,}"}
