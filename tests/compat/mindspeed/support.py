"""Stand-ins for what MindSpeed-RL brings, and short ways to put and get."""

import pickle

import torch


class StandInMetric:
    def __init__(self):
        self.metric = {}


class StandInRay:
    """Calls a handle as `ray.get(handle.method.remote(...))` does."""

    def __init__(self, handle):
        self.handle = handle

    def __getattr__(self, name):
        return lambda *args, **named: getattr(self.handle, name).remote(*args, **named).result()


def elsewhere(dock):
    """The copy of a handle that a worker would be sent."""
    return StandInRay(pickle.loads(pickle.dumps(dock.handle)))


def rows(*values):
    return [torch.tensor(value) for value in values]


def fill(dock, indexes, *columns, **options):
    """Each cell holds its own index."""
    cells = rows(*([index] for index in indexes))
    dock.put_experience(dict.fromkeys(columns, cells), list(indexes), **options)


def claim(dock, consumer, count, columns=("prompts",), **options):
    return dock.get_experience(consumer, list(columns), count, **options)[1]


def firsts(batch, column):
    return batch[column][:, 0].tolist()
