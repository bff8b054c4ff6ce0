"""What each worker is doing, judged by its heartbeat, its own pace and that of the others."""

import statistics

from rl_transport._run.conditions import Data, is_silent

TROUBLES = ("failed", "dead", "silent", "stuck", "exited", "slow")
ACTIVITIES = (*TROUBLES, "blocked", "starting", "idle", "advancing")
"""Worst first."""

_STUCK_FACTOR, _STUCK_SECONDS = 5, 5.0
_SLOW_FACTOR, _SLOW_SECONDS = 3, 0.1


class Classifier:
    """Finds the activity of each worker of one set of episodes, by comparing it with its peers."""

    def __init__(self, peers: list[Data], waits: list[Data], idle_members: set[str]) -> None:
        self._idle_members = idle_members
        self._blocked = {wait["worker"] for wait in waits if wait["for"] == "room"}
        self._owing = {wait.get("worker") for wait in waits if wait["for"] == "episode"}
        timed = [worker for worker in peers if worker["episode_seconds"] is not None]
        paces = [worker["episode_seconds"] for worker in timed]
        self._typical = statistics.median_low(paces) if paces else None
        self._latest = min((worker["busy_for"] for worker in timed), default=0.0)

    def activity(self, worker: Data) -> str:
        if worker["state"] != "alive":
            return worker["state"] if worker["state"] in ("failed", "dead") else "exited"
        if is_silent(worker):
            return "silent"
        if worker["worker"] in self._blocked:
            return "blocked"
        has_claim = "playing" in worker and worker["playing"] != worker.get("last")
        if worker["member"] in self._idle_members and not has_claim:
            return "idle"
        if self._typical is None:
            return "starting"
        own, busy = worker["episode_seconds"], worker["busy_for"]
        if busy > max(_STUCK_SECONDS, _STUCK_FACTOR * max(own or 0, self._typical)):
            # If all workers have paused together and nothing is asked of them, none is stuck.
            is_missed = has_claim or worker["worker"] in self._owing or self._latest < busy / 2
            return "stuck" if is_missed else "idle"
        if own is None:
            return "starting"
        return "slow" if own > max(_SLOW_SECONDS, _SLOW_FACTOR * self._typical) else "advancing"
