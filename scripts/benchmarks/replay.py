"""A prioritized replay buffer with 169-byte transitions: its rates beside Reverb's, and the cost of
each operation in a small buffer and in a large one."""

import argparse
import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np

import rl_transport as rt
from scripts.benchmarks import replay_peers
from scripts.benchmarks.elsewhere import Environment
from scripts.benchmarks.harness import clean_slate, in_turn, ratio, redis_server, report
from scripts.benchmarks.replay_peers import BATCH, check, priorities, rate, transitions

WaitingLock = dict[str, Callable[[], float]]

INSERT_GOAL, SAMPLE_GOAL = 3, 1
OPERATIONS = ["add", "sample", "update"]
FILL_BATCH = 1000


def prioritized(run: rt.Run, capacity: int) -> rt.ReplayBuffer:
    return rt.ReplayBuffer(
        run,
        f"of-{capacity}",
        sampler="prioritized",
        exponent=replay_peers.EXPONENT,
        max_items=capacity,
    )


@contextlib.contextmanager
def empty_buffer(url: str) -> Iterator[rt.ReplayBuffer]:
    with clean_slate(url), rt.connect(url) as run:
        yield prioritized(run, replay_peers.CAPACITY)


def add_each(buffer: rt.ReplayBuffer, confirm: bool) -> None:
    for transition, priority in zip(transitions(), priorities().tolist(), strict=True):
        buffer.add(transition, priority=priority, confirm=confirm)


def add_batch(buffer: rt.ReplayBuffer) -> None:
    buffer.add_many(transitions(), priorities=priorities())


def inserts(url: str, write: Callable[[rt.ReplayBuffer], None], seconds: float) -> float:
    with empty_buffer(url) as buffer:
        return rate(functools.partial(write, buffer), seconds, buffer.flush)


def samples(url: str, items: int, seconds: float) -> float:
    with empty_buffer(url) as buffer:
        for _ in range(items // BATCH):
            add_batch(buffer)

        def step() -> None:
            sample = buffer.sample(BATCH)
            check(sample.stack())
            buffer.set_priorities(sample.keys, priorities())

        return rate(step, seconds)


def compare(title: str, ours: WaitingLock, peers: WaitingLock, goal: float, rounds: int) -> None:
    """The goal is for the first of `ours`, against the fastest of `peers`."""
    rates = in_turn({**peers, **ours}, rounds)
    report(title, "items/s", rates, list(peers))
    if peers:
        rival = max(peers, key=lambda name: statistics.median(rates[name]))
        times = ratio(rates[next(iter(ours))], rates[rival])
        print(f"Goal {goal} x {rival}: {times:.2f}, {'met' if times >= goal else 'missed'}")


def report_rates(url: str, options: argparse.Namespace) -> None:
    seconds, items = options.seconds, options.items
    writes = {
        "add confirm=False": functools.partial(add_each, confirm=False),
        "add": functools.partial(add_each, confirm=True),
        "add_many": add_batch,
    }
    with Environment("reverb", [replay_peers.__name__, "reverb"]) as reverb:

        def peers(
            measure: Callable[..., float], kinds: list[str], *arguments: float
        ) -> WaitingLock:
            return {
                f"Reverb {kind}": functools.partial(reverb.call, measure, kind, *arguments)
                for kind in kinds
                if reverb.installed
            }

        ours: WaitingLock = {
            n: functools.partial(inserts, url, w, seconds) for n, w in writes.items()
        }
        theirs = peers(replay_peers.reverb_inserts, ["writer", "trajectories"], seconds)
        compare("inserts", ours, theirs, INSERT_GOAL, options.rounds)
        ours = {"sample, set_priorities": functools.partial(samples, url, items, seconds)}
        theirs = peers(replay_peers.reverb_samples, ["client", "dataset"], items, seconds)
        compare(f"samples of {BATCH}, updated", ours, theirs, SAMPLE_GOAL, options.rounds)
        if not reverb.installed:
            print("Not measured: Reverb. Run scripts/benchmark --install-peers.")


def filled(run: rt.Run, size: int) -> rt.ReplayBuffer:
    buffer = prioritized(run, size)
    for start in range(0, size, FILL_BATCH):
        count = min(FILL_BATCH, size - start)
        buffer.add_many(transitions(count), priorities=priorities(count))
    return buffer


def costs(buffer: rt.ReplayBuffer, count: int) -> np.ndarray:
    """The median microseconds of an add that evicts, and of a sample and an update of one batch."""
    moments = []
    for _ in range(count):
        [transition], [priority], updated = transitions(1), priorities(1).tolist(), priorities()
        started = time.perf_counter()
        buffer.add(transition, priority=priority)
        added = time.perf_counter()
        keys = buffer.sample(BATCH).keys
        sampled = time.perf_counter()
        buffer.set_priorities(keys, updated)
        moments.append((started, added, sampled, time.perf_counter()))
    return np.median(np.diff(moments), axis=0) * 1e6


def report_costs(url: str, options: argparse.Namespace) -> None:
    with clean_slate(url), rt.connect(url) as run:
        turns = {
            f"{size:,}": functools.partial(costs, filled(run, size), options.operations)
            for size in sorted(set(options.sizes))
        }
        found = {name: np.array(rows).T for name, rows in in_turn(turns, options.rounds).items()}
    smallest = next(iter(found))
    headings = (f"{name + ', us':>12}{'x ' + smallest:>10}" for name in OPERATIONS)
    print(f"\nOne add, and batches of {BATCH}\n{'stored':>10}" + "".join(headings))
    for name, rows in found.items():
        pairs = zip(rows, found[smallest], strict=True)
        cells = (f"{np.median(own):>12.0f}{ratio(own, base):>10.2f}" for own, base in pairs)
        print(f"{name:>10}" + "".join(cells))


def main() -> None:
    parts = {"rates": report_rates, "costs": report_costs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each rate")
    parser.add_argument("--items", type=int, default=5120, help="stored while sampling is timed")
    parser.add_argument("--sizes", nargs="+", type=int, default=[1000, 1_000_000], help="for costs")
    parser.add_argument("--operations", type=int, default=50, help="of each kind in each round")
    options = parser.parse_args()
    if options.items < BATCH or min(options.rounds, options.operations, *options.sizes) < 1:
        parser.error(f"--items must be at least {BATCH}, and other counts at least 1")
    with redis_server() as url:
        for part in options.parts:
            parts[part](url, options)


if __name__ == "__main__":
    main()
