"""What a table adds to a checkpoint: the groups that it has been through."""

from collections.abc import Iterable, Mapping
from typing import Any

from rl_transport._base.arguments import integer
from rl_transport._base.interrupts import unless_interrupt
from rl_transport._delivery.consumer import Consumer
from rl_transport._delivery.resume import Checkpoints
from rl_transport._objects.table import scripts
from rl_transport._run.client import ObjectClient

Spans = list[list[int]]
"""Runs of consecutive numbers, each as its first and its last."""


def _united(spans: Iterable[list[int]]) -> Spans:
    united: Spans = []
    for first, last in sorted(spans):
        if united and first <= united[-1][1] + 1:
            united[-1][1] = max(united[-1][1], last)
        else:
            united.append([first, last])
    return united


class TableCheckpoints(Checkpoints):
    """A table on a new server knows nothing of the old one's groups, so the state lists them."""

    def __init__(self, client: ObjectClient, consumer: Consumer[Any]) -> None:
        super().__init__(client, consumer)
        self._rows: Spans = []
        """Those of the last state. Some may be committed, and yet stored for another stage."""

    def save(self) -> dict[str, Any]:
        state = super().save()
        # A reader of several stages is through with a row only once it is freed.
        teams = list(state["groups"].values())
        rows = [*self._rows, *(teams[0]["trained"] if len(teams) == 1 else ())]
        after = -1
        while (reply := self._client.call(scripts.USED, after=after)).bounds:
            bounds = list(map(int, reply.bounds))
            rows += map(list, zip(bounds[::2], bounds[1::2], strict=True))
            after = bounds[-1]
        if size := reply.group_size:
            self._rows = _united(rows)
            whole = ([-(-first // size), (last + 1) // size - 1] for first, last in self._rows)
            state["used"] = {"group_size": size, "groups": [s for s in whole if s[0] <= s[1]]}
        return state

    def load(self, state: Mapping[str, Any]) -> None:
        size, groups = _used_groups(state)
        super().load(state)
        self._rows = [[first * size, (last + 1) * size - 1] for first, last in groups]
        if groups and not self.is_of_this_object(state):
            bounds = [bound for span in groups for bound in span]
            reply = self._client.call(scripts.SKIP, bounds, group_size=size)
            self._client.check(reply, numbered_by="allocate", group_size=size)


def _used_groups(state: Any) -> tuple[int, Spans]:
    if not isinstance(state, Mapping) or "used" not in state:
        return 0, []
    try:
        size = integer("group_size", state["used"]["group_size"], 1)
        spans = [
            [integer("index", first), integer("index", last, first, 10**15 // size)]
            for first, last in state["used"]["groups"]
        ]
    except unless_interrupt(KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the state is damaged: {error!r}") from None
    return size, _united(spans)
