"""Saying why a fetch has not got its episodes."""

from collections import defaultdict
from typing import Any

from rl_transport._base.text import amount, listing, printable, shown
from rl_transport._server.names import unescape

_MOST_LINES = 8


def shortfall(
    status: dict[str, Any],
    name: str,
    asked: int,
    missing: list[int],
    partial: list[list[bytes]],
    elapsed: str,
) -> str:
    found = next(o for o in status["objects"] if (o["kind"], o["name"]) == ("episodes", name))
    run = shown(status["run"])
    what = "episodes" if name == "episodes" else f"episodes of {name!r}"
    lines = [
        f"run {run} has {asked - len(missing)} of {asked} {what} after {elapsed}; "
        f"missing {listing(missing)}."
    ]
    for number, *agents in partial:
        names = ", ".join(sorted({shown(unescape(agent)) for agent in agents}))
        lines.append(f"episode {int(number)} has only the parts of {names}")
    workers = [worker for worker in status["workers"] if worker["episodes"] == name]
    if workers:
        lines += _worker_lines(status, workers, found["settings"]["num_workers"], missing)
    else:
        lines.append(f"run {run} has never had a publisher of {name!r}; is the run's name right?")
    stats = found["stats"]
    lines[-1] += "" if lines[-1].endswith("?") else "."
    lines[-1] += f" Stored {amount(stats['bytes'])} of {amount(found['settings']['max_bytes'])}."
    for reason in ("lost", "corrupt", "stale"):
        if stats[f"dropped_{reason}"]:
            lines[-1] += f" Dropped as {reason}: {stats[f'dropped_{reason}']}."
    return "\n  ".join(lines)


def tracebacks(status: dict[str, Any], name: str) -> str:
    failed = [w for w in status["workers"] if w["episodes"] == name and w["state"] == "failed"]
    first_with = {worker["error"]: worker["worker"] for worker in reversed(failed)}
    causes = [
        f"In worker {worker}:\n{printable(error.rstrip())}"
        for error, worker in list(first_with.items())[::-1][:3]
    ]
    causes = causes or [loss["cause"] for loss in status["losses"]]
    return "".join(f"\n\n{cause}" for cause in causes)


def _worker_lines(
    status: dict[str, Any], workers: list[dict[str, Any]], count: int, missing: list[int]
) -> list[str]:
    latest = {
        o["name"]: o["stats"].get("version") for o in status["objects"] if o["kind"] == "weights"
    }
    owing = {number % count for number in missing}
    several_agents = len({worker["agent"] for worker in workers}) > 1
    detailed: list[str] = []
    others: defaultdict[str, set[int]] = defaultdict(set)
    # Those in trouble first, since the lines are few.
    for worker in sorted(workers, key=lambda worker: worker["condition"] == "alive"):
        state = worker["condition"]
        if len(detailed) < _MOST_LINES and (worker["worker"] in owing or state != "alive"):
            agent = f", agent {shown(worker['agent'])}" if several_agents else ""
            facts = ", ".join([state, *_progress(worker, latest)])
            detailed.append(f"worker {worker['worker']}{agent}: {facts}")
        else:
            others[worker["state"]].add(worker["worker"])
    if unseen := owing - {worker["worker"] for worker in workers}:
        others["never connected"] = unseen
    return detailed + [
        f"worker{'s' * (len(indices) > 1)} {listing(sorted(indices))}: {state}"
        for state, indices in others.items()
    ]


def _progress(worker: dict[str, Any], latest: dict[str, int | None]) -> list[str]:
    facts = [f"last episode {worker['last']}" if "last" in worker else "no episode yet"]
    if "playing" in worker and worker["playing"] != worker.get("last"):
        facts.append(f"playing {worker['playing']}")
    for name, version in worker["weights"].items():
        behind = f" (latest v{latest[name]})" if worker["lag"][name] else ""
        facts.append(f"weights v{version}{behind}")
    return facts
