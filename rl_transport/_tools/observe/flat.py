"""A run's status as numbers alone."""

from collections import Counter
from typing import Any

from rl_transport._objects.episodes.activity import ACTIVITIES
from rl_transport._run.conditions import is_silent
from rl_transport._run.object_status import objects_in

_STATES = ("alive", "silent", "closed", "failed", "dead")


def flat_stats(status: dict[str, Any]) -> dict[str, float]:
    """The numbers in a `Run.status()`, under names that TensorBoard and W&B take as they are.

    They are `<kind>/<name>/<key of stats()>`, `members/<state>` and `workers/<activity>`, and
    `weights/<name>/max_lag`: how many versions the living reader furthest behind lacks.
    """
    states = Counter("silent" if is_silent(each) else each["state"] for each in status["members"])
    activities = Counter(worker["activity"] for worker in status["workers"])
    flat: dict[str, float] = {f"members/{state}": states[state] for state in _STATES}
    flat.update((f"workers/{activity}", activities[activity]) for activity in ACTIVITIES)
    for each in objects_in(status):
        for key, value in each.flat_stats().items():
            flat[f"{each.kind}/{each.name}/{key}"] = value
    return flat
