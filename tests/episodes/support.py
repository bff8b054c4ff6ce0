"""Episodes whose content can be checked, and small workers."""

import numpy as np

PATIENCE = 20.0
"""For waits that should succeed."""
MOMENT = 0.1
"""For waits that should run out."""


def episode(number, size=1000):
    return np.full(size, number % 251, np.uint8)


def is_episode(item, size=1000):
    return np.array_equal(item.value, episode(item.key, size))


def serve(publisher, play=episode, **options):
    """Play what is requested until the trainer finishes. Returns the numbers played."""
    played = []
    for number in publisher.requests(timeout=PATIENCE):
        played.append(number)
        publisher.store(play(number), number=number, timeout=PATIENCE, **options)
    return played


def crash(handle, message="bad reward"):
    """End a handle as a `with` block does when its body raises."""
    try:
        with handle:
            raise RuntimeError(message)
    except RuntimeError:
        pass


def counters(handle, *names):
    stats = handle.stats()
    return tuple(stats[name] for name in names)
