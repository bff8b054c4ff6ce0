"""One sentence on why a run is idle: who waits for what, then which workers are in trouble."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from rl_transport._base.text import amount, duration, listing, shown
from rl_transport._run.activity import ACTIVITIES, is_pending, is_silent

_Data: TypeAlias = dict[str, Any]

_MOST_WAITS = 2
_MOST_ERROR = 160
_LONG_LEASE_SECONDS = 30.0
_TROUBLES = ACTIVITIES[: ACTIVITIES.index("slow") + 1]
_NOUNS = {
    "replay": "replay buffer",
    "trajectories": "trajectory buffer",
    "envs": "environment pool",
}


def diagnose(status: _Data) -> str:
    if not any(each["state"] == "alive" and not is_silent(each) for each in status["members"]):
        return "; ".join(["no process is connected", *_last_ending(status), *_stored_items(status)])
    mentioned: list[_Data] = []
    waits = [
        *(clause for entry in status["objects"] for clause in _fetch(status, entry, mentioned)),
        *(clause for entry in status["objects"] for clause in _blocked(entry)),
        *(clause for entry in status["objects"] for clause in _reads(status, entry)),
    ]
    clauses = [
        *list(dict.fromkeys(waits))[:_MOST_WAITS],
        *(clause for entry in status["objects"] for clause in _held_up(entry)),
        *_troubles(status, mentioned),
        *_lag(status),
    ]
    return "; ".join(clauses or _without_trouble(status))


def _title(entry: _Data) -> str:
    return f"{_NOUNS.get(entry['kind'], entry['kind'])} {shown(entry['name'])}"


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _condition(each: _Data) -> str:
    text: str = each["condition"]
    return text if len(text) <= _MOST_ERROR else f"{text[:_MOST_ERROR]}..."


def _worker_state(worker: _Data) -> str:
    """Words to follow "worker 1, "."""
    activity, silence = worker["activity"], duration(worker["silent_for"])
    if activity == "failed":
        return f"which {_condition(worker)}"
    if activity in ("dead", "silent"):
        return f"{'dead and ' * (activity == 'dead')}silent for {silence}"
    if activity == "stuck":
        return f"alive but stuck in one episode for {duration(worker['busy_for'])}"
    if activity == "slow":
        return f"slow but advancing at {duration(worker['episode_seconds'])} an episode"
    if activity == "starting":
        return f"in its first episode for {duration(worker['busy_for'])}"
    return "which has exited" if activity == "exited" else f"which is {activity}"


def _fetch(status: _Data, entry: _Data, mentioned: list[_Data]) -> Iterator[str]:
    """Describes the awaited episode whose worker is worst off, and adds that to `mentioned`."""
    awaited = [wait for wait in entry["waits"] if wait["for"] == "episode"]
    if not awaited:
        return
    peers = [worker for worker in status["workers"] if worker["episodes"] == entry["name"]]
    peers.sort(key=lambda worker: ACTIVITIES.index(worker["activity"]), reverse=True)
    by_index = {worker["worker"]: worker for worker in peers}

    def badness(wait: _Data) -> tuple[int, int]:
        worker = by_index.get(wait.get("worker"))
        return ACTIVITIES.index(worker["activity"]) if worker else -1, wait["number"]

    wait = min(awaited, key=badness)
    of = "" if entry["name"] == "episodes" else f" of {shown(entry['name'])}"
    start = f"the trainer waits for episode {wait['number']}{of}"
    if not peers or "worker" not in wait:
        yield f"{start}, but this run has never had a publisher"
    elif worker := by_index.get(wait["worker"]):
        mentioned.append(worker)
        yield f"{start} from worker {wait['worker']}, {_worker_state(worker)}"
    else:
        yield f"{start} from worker {wait['worker']}, which has never connected"


def _blocked(entry: _Data) -> Iterator[str]:
    stats, settings = entry["stats"], entry["settings"]
    if not (stats.get("blocked_workers") or stats.get("blocked_writers")):
        return
    held = f"{_some(stats['items'], 'item')}, {amount(stats['bytes'])}"
    if entry["kind"] == "episodes":
        budget = f"{amount(stats['bytes'])} of {amount(settings['max_bytes'])}"
        yield f"workers are blocked on a full episode budget ({budget})"
    elif entry["kind"] in ("replay", "trajectories"):
        yield f"workers are blocked until more is sampled from {_title(entry)}"
    else:
        backlog = {key[8:]: count for key, count in stats.items() if key.startswith("waiting:")}
        if len(backlog) > 1 and any(backlog.values()):
            part = "group" if entry["kind"] == "queue" else "stage"
            held += f", most for {part} {shown(max(backlog, key=backlog.__getitem__))}"
        yield f"workers are blocked on a full {entry['kind']}, {shown(entry['name'])} ({held})"


def _reads(status: _Data, entry: _Data) -> Iterator[str]:
    stats, title = entry["stats"], _title(entry)
    waits = [wait for wait in entry["waits"] if is_pending(entry, wait)]

    def rank(wait: _Data) -> tuple[bool, int, float]:
        """In a pipeline, the stage with the fewest rows still to come is furthest upstream. But one
        that has done all the rows of a full table is held up by the stages after it."""
        unready = stats.get(f"unready:{wait.get('name')}", 0)
        return bool(stats.get("blocked_writers")) and not unready, unready, -wait.get("seconds", 0)

    waits.sort(key=rank)
    cause = ""
    if waits and stats.get("writers") == 0 and not stats["finished"]:
        cause = ", and no writer is at work" + "".join(f" ({e})" for e in _last_ending(status))
    for wait in waits:
        what, number, name = wait["for"], wait.get("number", 0), wait.get("name", "")
        if what == "items" and entry["kind"] == "table":
            ready, unready = (stats.get(f"{state}:{name}", 0) for state in ("waiting", "unready"))
            rows = f"{ready} ready" + f", {unready} without all its columns" * bool(unready)
            yield f"stage {shown(name)} of {title} waits for {_some(number, 'row')} ({rows}){cause}"
        elif what == "items":
            who = "a reader" if name == "default" else f"group {shown(name)}"
            has = stats.get(f"waiting:{name}", 0)
            yield f"{who} waits for {_some(number, 'item')} of {title}, which has {has}{cause}"
        elif what == "cell":
            yield f"a reader waits for column {shown(name)} of row {number} of {title}{cause}"
        elif what == "samples":
            yield f"a reader waits for more in {title}, which has {stats['items']}{cause}"
        elif what == "pace":
            yield f"workers are held back by the pacing of {title} until the trainer moves on"
        elif what == "version" and stats["items"]:
            yield f"a reader waits for v{number} of {title}, which are at v{stats['version']}"
        elif what == "version":
            yield f"a reader finds no {title} to read"
        elif what == "reply":
            envs = f"environment{'s' * (len(wait['ids']) > 1)} {listing(wait['ids'])}"
            yield f"{title} has waited {duration(wait['seconds'])} for {envs}"
    if entry["kind"] == "envs" and {each["role"] for each in entry["handles"]} == {"pool"}:
        yield f"{title} has no server" + "".join(f" ({e})" for e in _last_ending(status))


def _held_up(entry: _Data) -> Iterator[str]:
    """The stages of a table that have rows and no reader, and its oldest lease if that is old."""
    stages, stats = entry.get("stages", {}), entry["stats"]
    for name, stage in stages.items():
        if not stage["readers"] and (rows := stats.get(f"waiting:{name}")):
            waiting = _some(rows, "row")
            yield f"stage {shown(name)} of {_title(entry)} has no reader for its {waiting}"
    leases = [
        (name, stage["oldest_lease"]) for name, stage in stages.items() if stage["oldest_lease"]
    ]
    name, lease = max(leases, key=lambda each: each[1]["seconds"], default=("", None))
    if lease and (lease["seconds"] > _LONG_LEASE_SECONDS or entry["waits"]):
        yield (
            f"{process_name(lease)} has held row {lease['first_row']} for stage {shown(name)} for "
            f"{duration(lease['seconds'])}"
        )


def process_name(member: _Data) -> str:
    if member["pid"] is None:
        return "a reader that is not connected"
    process = f"process {member['pid']} on {shown(member['host'])}"
    return f"{shown(member['role'])} ({process})" if member["role"] else process


def _troubles(status: _Data, mentioned: list[_Data]) -> Iterator[str]:
    """One worker for each kind of trouble."""
    ended = {
        entry["name"]
        for entry in status["objects"]
        if entry["kind"] == "episodes" and entry["stats"].get("finished")
    }
    workers = [w for w in status["workers"] if w["episodes"] not in ended and w not in mentioned]
    for activity in _TROUBLES:
        if found := [worker for worker in workers if worker["activity"] == activity]:
            state = _worker_state(found[0])
            verb = state.removeprefix("which ") if state.startswith("which ") else f"is {state}"
            yield f"worker {found[0]['worker']} {verb}{_likewise(found)}"


def _likewise(found: list[_Data]) -> str:
    others = sorted({worker["worker"] for worker in found} - {found[0]["worker"]})
    return f" (likewise {listing(others, 6)})" if others else ""


def _lag(status: _Data) -> Iterator[str]:
    behind = [
        (lag, name, worker)
        for worker in status["workers"]
        for name, lag in worker["lag"].items()
        if lag and worker["activity"] in ("advancing", "slow")
    ]
    if behind:
        _, name, worker = max(behind, key=lambda each: each[0])
        (stats,) = (
            each["stats"]
            for each in status["objects"]
            if (each["kind"], each["name"]) == ("weights", name)
        )
        versions = f"{shown(name)} v{worker['weights'][name]} (latest v{stats['version']})"
        yield f"worker {worker['worker']} is behind, on {versions}"


def _last_ending(status: _Data) -> Iterator[str]:
    """How the process that left last has ended, unless it closed cleanly."""
    gone = [each for each in status["members"] if each["state"] != "alive" or is_silent(each)]
    last = min(gone, key=lambda each: each["silent_for"], default=None)
    if last is not None and last["state"] != "closed":
        verb = {"failed": "", "dead": "is ", "alive": "has had "}[last["state"]]
        yield f"{process_name(last)} {verb}{_condition(last)}"


def _stored_items(status: _Data) -> Iterator[str]:
    objects = [entry for entry in status["objects"] if entry["kind"] != "weights"]
    if items := sum(entry["stats"]["items"] for entry in objects):
        yield f"{_some(items, 'item')} {'is' if items == 1 else 'are'} stored"


def _without_trouble(status: _Data) -> list[str]:
    objects = status["objects"]
    if any(wait["for"] == "request" for entry in objects for wait in entry["waits"]):
        if any(handle["role"] == "fetcher" for entry in objects for handle in entry["handles"]):
            return ["workers wait for the trainer to ask for more"]
        return ["workers wait for requests, and no trainer is connected", *_last_ending(status)]
    if finished := [entry for entry in objects if entry["stats"].get("finished")]:
        who = "the trainer" if finished[0]["kind"] == "episodes" else _title(finished[0])
        return [f"{who} has finished", *_stored_items(status)]
    return ["nobody is waiting", *_stored_items(status)]
