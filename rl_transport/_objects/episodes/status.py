"""The part that episodes have in a run's status."""

from collections.abc import Iterator
from typing import Any, ClassVar

from rl_transport._base.text import amount, duration, listing, shown
from rl_transport._objects.episodes.activity import ACTIVITIES, TROUBLES, Classifier
from rl_transport._run.conditions import Data, last_ending, short_condition
from rl_transport._run.object_status import Clause, ObjectStatus, Topic, objects_in
from rl_transport._server.names import unescape


class EpisodesStatus(ObjectStatus, kind="episodes"):
    """Lists its publishers among the run's `workers`, and tells which of them are in trouble."""

    item_noun = "episode"
    noted: ClassVar = {"awaited": "awaited", "blocked_workers": "blocked"}
    role_titles: ClassVar = {"fetcher": "trainer"}
    seat_numbers = ("worker", "last", "playing")

    @staticmethod
    def read_seat(fields: dict[str, str], now: int) -> Data:
        if fields["role"] != "publisher":
            return {}
        return {
            "agent": unescape(fields["agent"]),
            "busy_for": max(0, now - int(fields.get("began") or fields["opened"])) / 1e6,
            "episode_seconds": int(fields["usual"]) / 1e6 if "usual" in fields else None,
        }

    @staticmethod
    def read_wait(fields: dict[str, str], now: int) -> Data:
        return {name: int(fields[name]) for name in ("number", "worker") if fields.get(name)}

    def complete(self, contents: list[Any]) -> None:
        members = {member["id"]: member for member in self.status["members"]}
        publishers = [handle for handle in self.entry["handles"] if handle["role"] == "publisher"]
        idle_members = {
            wait["member"]
            for each in objects_in(self.status)
            for wait in each.pending_waits()
            if wait["for"] in ("request", "version")
        }
        classifier = Classifier(publishers, self.entry["waits"], idle_members)
        workers = self.status["workers"]
        for handle in publishers:
            # The worker shares these dicts with its member, since weights may fill them in later.
            member = members.get(handle["member"], {})
            versions = {key: member.get(key, {}) for key in ("weights", "lag")}
            activity = classifier.activity(handle)
            workers.append({"episodes": self.name, **handle, **versions, "activity": activity})
        workers.sort(key=lambda worker: (worker["episodes"], worker["worker"], worker["agent"]))

    def clauses(self) -> Iterator[Clause]:
        if wait := self._worst_wait():
            of = "" if self.name == "episodes" else f" of {shown(self.name)}"
            awaited = f"episode {wait['number']}{of}{self._source_of(wait)}"
            yield Topic.TRAINER_WAITS, f"the trainer waits for {awaited}"
        if self.stats.get("blocked_workers"):
            used, most = amount(self.stats["bytes"]), amount(self.entry["settings"]["max_bytes"])
            full = f"a full episode budget ({used} of {most})"
            yield Topic.WRITERS_WAIT, f"workers are blocked on {full}"

    def _workers(self) -> dict[int | None, Data]:
        """By index. Of a worker with several agents, this has the one that is worst off."""
        workers = [worker for worker in self.status["workers"] if worker["episodes"] == self.name]
        workers.sort(key=lambda worker: ACTIVITIES.index(worker["activity"]), reverse=True)
        return {worker["worker"]: worker for worker in workers}

    def _worst_wait(self) -> Data:
        """The awaited episode whose worker is worst off. Empty if none is awaited."""
        workers = self._workers()

        def badness(wait: Data) -> tuple[int, int]:
            worker = workers.get(wait.get("worker"))
            return ACTIVITIES.index(worker["activity"]) if worker else -1, wait["number"]

        awaited = [wait for wait in self.entry["waits"] if wait["for"] == "episode"]
        return min(awaited, key=badness, default={})

    def _source_of(self, wait: Data) -> str:
        workers = self._workers()
        if not workers or "worker" not in wait:
            return ", but this run has never had a publisher"
        worker = workers.get(wait["worker"])
        state = _worker_state(worker) if worker else "which has never connected"
        return f" from worker {wait['worker']}, {state}"

    @staticmethod
    def run_clauses(status: Data) -> Iterator[Clause]:
        objects = [each for each in objects_in(status) if isinstance(each, EpisodesStatus)]
        ended = {each.name for each in objects if each.stats.get("finished")}
        named = [each._workers().get(each._worst_wait().get("worker")) for each in objects]
        others = [w for w in status["workers"] if w["episodes"] not in ended and w not in named]
        for activity in TROUBLES:
            if found := [worker for worker in others if worker["activity"] == activity]:
                yield Topic.WORKERS_IN_TROUBLE, _trouble(found)
        if not any(wait["for"] == "request" for each in objects for wait in each.entry["waits"]):
            return
        if any(handle["role"] == "fetcher" for each in objects for handle in each.entry["handles"]):
            yield Topic.IDLE, "workers wait for the trainer to ask for more"
        else:
            yield Topic.IDLE, "workers wait for requests, and no trainer is connected"
            yield from ((Topic.IDLE, ending) for ending in last_ending(status))

    def who_finishes(self) -> str:
        return "the trainer"


def _trouble(workers: list[Data]) -> str:
    """Describes the first of some workers that have the same trouble, and lists the others."""
    index, state = workers[0]["worker"], _worker_state(workers[0])
    verb = state.removeprefix("which ") if state.startswith("which ") else f"is {state}"
    others = sorted({worker["worker"] for worker in workers} - {index})
    return f"worker {index} {verb}" + (f" (likewise {listing(others, 6)})" if others else "")


def _worker_state(worker: Data) -> str:
    """Words to follow "worker 1, "."""
    activity, silence = worker["activity"], duration(worker["silent_for"])
    if activity == "failed":
        return f"which {short_condition(worker)}"
    if activity in ("dead", "silent"):
        return f"{'dead and ' * (activity == 'dead')}silent for {silence}"
    if activity == "stuck":
        return f"alive but stuck in one episode for {duration(worker['busy_for'])}"
    if activity == "slow":
        return f"slow but advancing at {duration(worker['episode_seconds'])} an episode"
    if activity == "starting":
        return f"in its first episode for {duration(worker['busy_for'])}"
    return "which has exited" if activity == "exited" else f"which is {activity}"
