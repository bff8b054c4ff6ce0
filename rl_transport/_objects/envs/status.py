"""An environment pool's part of a run's status."""

from collections.abc import Iterator
from typing import ClassVar

from rl_transport._base.text import duration, listing
from rl_transport._run.conditions import Data, last_ending
from rl_transport._run.object_status import Clause, ObjectStatus, Topic
from rl_transport._run.status import NOTE_SECONDS


class EnvsStatus(ObjectStatus, kind="envs"):
    """Tells which environments are slow to reply, and whether the pool has any server."""

    noun = "environment pool"
    item_noun = "message"
    role_titles: ClassVar = {"server": "env server"}
    stores_items = False

    @staticmethod
    def read_wait(fields: dict[str, str], now: int) -> Data:
        ids = [int(number) for number in fields["ids"].split()]
        return {"seconds": max(0, now - int(fields["since"])) / 1e6, "ids": ids}

    def is_pending(self, wait: Data) -> bool:
        return bool(wait["seconds"] > NOTE_SECONDS)

    def clauses(self) -> Iterator[Clause]:
        for wait in sorted(self.pending_waits(), key=lambda wait: -wait["seconds"]):
            envs = f"environment{'s' * (len(wait['ids']) > 1)} {listing(wait['ids'])}"
            waited = duration(wait["seconds"])
            yield Topic.READERS_WAIT, f"{self.title} has waited {waited} for {envs}"
        if {handle["role"] for handle in self.entry["handles"]} == {"pool"}:
            endings = "".join(f" ({ending})" for ending in last_ending(self.status))
            yield Topic.READERS_WAIT, f"{self.title} has no server{endings}"
