"""The parts of a status that queues and tables share, and those that both kinds of buffer share."""

from collections.abc import Iterator
from typing import ClassVar

from rl_transport._base.text import amount, shown
from rl_transport._run.conditions import Data, last_ending
from rl_transport._run.diagnosis import counted
from rl_transport._run.object_status import Clause, ObjectStatus, Row, Topic


def missing_writers(waited_on: ObjectStatus) -> str:
    """The end of a clause on a waiting reader, if no writer is left to end its wait."""
    if waited_on.stats.get("writers") != 0 or waited_on.stats["finished"]:
        return ""
    endings = "".join(f" ({ending})" for ending in last_ending(waited_on.status))
    return f", and no writer is at work{endings}"


class BacklogStatus(ObjectStatus):
    """An object whose items wait for each of its groups or stages, which are its parts."""

    def backlog(self) -> dict[str, int]:
        keys = [key for key in self.stats if key.startswith("waiting:")]
        return {key.removeprefix("waiting:"): self.stats[key] for key in keys}

    def is_pending(self, wait: Data) -> bool:
        return bool(wait["for"] != "items" or self.backlog().get(wait["name"], 0) < wait["number"])

    def clauses(self) -> Iterator[Clause]:
        if any(wait["for"] == "pace" for wait in self.entry["waits"]):
            paced = f"workers are held back by the pacing of {self.title}"
            yield Topic.READERS_WAIT, f"{paced} until the trainer moves on"
        if not self.stats.get("blocked_writers"):
            return
        held = f"{counted(self.stats['items'], 'item')}, {amount(self.stats['bytes'])}"
        backlog = self.backlog()
        if len(backlog) > 1 and any(backlog.values()):
            held += f", most for {self.part_noun} {shown(max(backlog, key=backlog.__getitem__))}"
        full = f"a full {self.kind}, {shown(self.name)}"
        yield Topic.WRITERS_WAIT, f"workers are blocked on {full} ({held})"

    def detail_rows(self) -> Iterator[Row]:
        backlog = self.backlog()
        for part in sorted(backlog) if list(backlog) != ["default"] else ():
            yield {
                "OBJECT": f"  {shown(part)}",
                "KIND": self.part_noun,
                "DEPTH": f"{backlog[part]:,}",
                **self.cells_of(part),
            }

    def cells_of(self, part: str) -> Row:
        return {}


class BufferStatus(ObjectStatus):
    """An object whose items are sampled, and stay."""

    totals: tuple[str, ...] = ("sampled",)
    noted: ClassVar = {"blocked_writers": "blocked"}
    outflow = "sampled"

    def clauses(self) -> Iterator[Clause]:
        if self.stats.get("blocked_writers"):
            yield Topic.WRITERS_WAIT, f"workers are blocked until more is sampled from {self.title}"
        if any(wait["for"] == "samples" for wait in self.entry["waits"]):
            has = f"which has {self.stats['items']}{missing_writers(self)}"
            yield Topic.READERS_WAIT, f"a reader waits for more in {self.title}, {has}"
