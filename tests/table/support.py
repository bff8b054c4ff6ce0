"""A three-stage table, and short ways to fill it."""

import numpy as np

STAGES = {"rollout": ["prompt"], "reward": ["response"], "train": ["prompt", "response", "reward"]}
TRAIN = {"train": ["x"]}


def add(table, count, column="x", **options):
    """Writes `count` new rows, each with its own number in `column`."""
    rows = table.allocate(count)
    table.write(rows, {column: list(rows)}, **options)
    return list(rows)


def cells(batch, column):
    return [value[column] for value in batch.values]


def ready(table, stage, count=1024, **options):
    """What the stage can take now."""
    return table.take(stage, count, at_least=0, **options)


def consume(table, stage, count=1024, **options):
    with ready(table, stage, count, **options) as batch:
        return batch.keys


def counters(table, *names):
    stats = table.stats()
    return tuple(stats[name] for name in names)


def tokens(row, length=None):
    return np.full(3 + row % 7 if length is None else length, row, np.int64)
