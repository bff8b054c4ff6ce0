"""Finds where one launch has reached into another.

A call takes effect at an unknown time between its start and its end. So one thing counts as after
another only if its call started after the other's had ended.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from scripts.chaos_run.history import OK, Call


def check_launches(calls: Mapping[str, Sequence[Call]]) -> Iterator[tuple[str, set[Any], str]]:
    """`calls` is by operation. Yields each kind of finding, its cases and what those are."""
    begins, loads, published, takes = (
        [call for call in calls.get(op, ()) if call.outcome == OK]
        for op in ("begin", "load", "publish", "take")
    )
    superseded_at = {
        begin.launch: min((b.ended for b in begins if b.started > begin.ended), default=math.inf)
        for begin in begins
    }

    def is_late(launch: int, call: Call) -> bool:
        return call.started > superseded_at.get(launch, math.inf)

    stale = {load.ids[0] for load in loads if is_late(load.launch, load)}
    yield "earlier weights", stale, "reads that left a worker with an earlier launch's weights"

    load_of = {load.ids[0]: load for load in loads}
    rollouts = {
        load
        for take in takes
        for load, launch in zip(take.ids, take.parts, strict=True)
        if is_late(launch, load_of[load])
    }
    yield "earlier weights", rollouts, "rollouts in a later launch's data, made after such a read"

    landed = {call.ids[0] for call in published} | {load.parts[0] for load in loads}
    late = {call.ids[0] for call in calls.get("publish", ()) if is_late(call.launch, call)}
    yield "superseded trainer", late & landed, "publications stored in a later launch"

    active_at: dict[int, float] = {}
    for call in (*begins, *published, *takes):
        active_at[call.launch] = max(call.started, active_at.get(call.launch, call.started))
    pairs = {
        (one.launch, other.launch)
        for one, other in itertools.combinations(begins, 2)
        if active_at[one.launch] > other.ended and active_at[other.launch] > one.ended
    }
    yield "two launches", pairs, "pairs of launches that were live at once"
