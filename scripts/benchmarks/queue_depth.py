"""The cost of one put, get and acknowledgement in a short queue and in a long one."""

import argparse
import functools
import itertools
import time

import numpy as np

import rl_transport as rt
from scripts.benchmarks.harness import clean_slate, in_turn, ratio, redis_server
from scripts.benchmarks.workloads import prompts

OPERATIONS = ["put", "get", "ack"]
FILL_BATCH = 1000


def filled(run: rt.Run, depth: int) -> rt.Queue:
    queue, values = rt.Queue(run, f"depth-{depth}", max_bytes="1TB"), prompts()
    for start in range(0, depth, FILL_BATCH):
        queue.put_many(list(itertools.islice(values, min(FILL_BATCH, depth - start))))
    return queue


def measure(queue: rt.Queue, depth: int, count: int) -> np.ndarray:
    """The median microseconds of each operation, while the depth stays the same."""
    moments = []
    for value in itertools.islice(prompts(), count):
        started = time.perf_counter()
        queue.put(value)
        put = time.perf_counter()
        batch = queue.get()
        got = time.perf_counter()
        batch.ack()
        moments.append((started, put, got, time.perf_counter()))
    if queue.stats()["items"] != depth:
        raise AssertionError(f"the queue no longer holds {depth:,} items")
    return np.median(np.diff(moments), axis=0) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    # Each depth must outlast all rounds. A shorter queue runs out of the bundles that filled it,
    # and then hands out single items, which cost less.
    parser.add_argument("--depths", nargs="+", type=int, default=[10_000, 1_000_000])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--operations", type=int, default=500, help="of each kind in each round")
    options = parser.parse_args()
    with redis_server() as url, clean_slate(url), rt.connect(url) as run:
        turns = {
            f"{depth:,}": functools.partial(measure, filled(run, depth), depth, options.operations)
            for depth in sorted(set(options.depths))
        }
        costs = {name: np.array(rows).T for name, rows in in_turn(turns, options.rounds).items()}
    shortest = next(iter(costs))
    headings = (f"{name + ', us':>10}{'x ' + shortest:>10}" for name in OPERATIONS)
    print(f"\n{'queued':>10}" + "".join(headings))
    for name, rows in costs.items():
        pairs = zip(rows, costs[shortest], strict=True)
        cells = (f"{np.median(own):>10.0f}{ratio(own, base):>10.2f}" for own, base in pairs)
        print(f"{name:>10}" + "".join(cells))


if __name__ == "__main__":
    main()
