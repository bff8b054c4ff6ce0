"""Batches by token budget: how full and how even they are, and what a take costs by depth."""

import argparse
import contextlib
import functools
import statistics
import time
from typing import Any

import numpy as np

import rl_transport as rt
from scripts.benchmarks.harness import clean_slate, in_turn, ratio, redis_server

GROUP_SIZE, GROUPS_A_RANK, LONGEST = 8, 16, 8192
STAGES = {"train": ["prompt", "response"]}
COUNTED = ["prompt", "response"]
# The spread of log lengths within a group, and that which all responses to one prompt share.
SPREADS = {"independent": (1.0, 0.0), "by prompt": (0.7, 0.7)}


def lengths(groups: int, within: float, shared: float) -> tuple[Any, Any]:
    """Of each group's prompt, and of its responses: log-normal, with a median of 500 tokens."""
    random = np.random.default_rng(groups)
    logs = random.normal(0, within, (groups, GROUP_SIZE)) + random.normal(0, shared, (groups, 1))
    return random.integers(50, 300, groups), (500 * np.exp(logs)).astype(int).clip(1, LONGEST)


def add(table: rt.Table, prompts: Any, responses: Any) -> None:
    for start in range(0, len(prompts), 128):
        part = slice(start, start + 128)
        table.write(
            table.allocate(responses[part].size),
            {"response": [np.zeros(length, np.int8) for length in responses[part].flat]},
            shared={"prompt": [np.zeros(length, np.int8) for length in prompts[part]]},
            version=1,
        )


def budget_for(prompts: Any, responses: Any) -> int:
    return int(GROUPS_A_RANK * (GROUP_SIZE * prompts + responses.sum(1)).mean())


def fill_and_balance(url: str, ranks: int, spreads: tuple[float, float]) -> str:
    groups, loads = lengths(max(3200, 800 * ranks), *spreads), []
    options = {"max_tokens": budget_for(*groups), "token_columns": COUNTED, "timeout": 0}
    with clean_slate(url), rt.connect(url) as run:
        shape = {"stages": STAGES, "group_size": GROUP_SIZE, "world_size": ranks}
        tables = [rt.Table(run, "table", rank=rank, **shape) for rank in range(ranks)]
        add(tables[0], *groups)
        with contextlib.suppress(rt.Timeout):
            while True:
                batches = [table.take("train", 80_000, **options) for table in tables]
                loads.append([sum(batch.tokens.values()) for batch in batches])
                for batch in batches:
                    batch.ack()
    shares = np.array(loads) / options["max_tokens"]
    return (
        f"{shares.mean():>10.1%}{(shares.max(1) / shares.mean(1)).max() - 1:>28.1%}{len(loads):>9}"
    )


def take_cost(table: rt.Table, budget: int) -> float:
    options = {"min_version": 0, "max_version": 1, "redo": "train", "token_columns": COUNTED}
    seconds = []
    for _ in range(50):
        started = time.perf_counter()
        batch = table.take("train", 80_000, max_tokens=budget, **options)
        seconds.append((time.perf_counter() - started) / len(batch))
        batch.put_back()
    return statistics.median(seconds) * 1e6


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with redis_server() as url:
        print(f"\n{'lengths':<14}ranks  mean fill  heaviest over mean, at worst  batches")
        for name, spreads in SPREADS.items():
            for ranks in (1, 2, 8):
                print(f"{name:<14}{ranks:>5} {fill_and_balance(url, ranks, spreads)}", flush=True)
        with clean_slate(url), rt.connect(url) as run:
            prompts, responses = lengths(100_000 // GROUP_SIZE, *SPREADS["independent"])
            turns = {}
            for rows in (1000, 100_000):
                table = rt.Table(run, str(rows), stages=STAGES, group_size=GROUP_SIZE)
                add(table, prompts[: rows // GROUP_SIZE], responses[: rows // GROUP_SIZE])
                turns[str(rows)] = functools.partial(
                    take_cost, table, budget_for(prompts, responses)
                )
            few, many = in_turn(turns, 5).values()
    print(
        f"\nA take costs {statistics.median(few):.0f} us a row with 1,000 rows waiting, and "
        f"{ratio(many, few):.2f} times that with 100,000."
    )


if __name__ == "__main__":
    main()
