"""Statistics, accounts, and what a buffer keeps on the server."""

import math
from collections import Counter

import pytest

import rl_transport as rt


def normalized(weights):
    total = math.fsum(weights.values())
    return {key: weight / total for key, weight in weights.items() if weight}


def fits(counts, chances):
    """Pearson's test, which true chances fail about once in a million seeds."""
    draws, freedom = sum(counts.values()), len(chances) - 1
    statistic = sum((counts[key] - draws * p) ** 2 / (draws * p) for key, p in chances.items())
    spread = 2 / (9 * freedom)  # the cube root of the statistic is close to normal
    return counts.keys() <= chances.keys() and (
        (statistic / freedom) ** (1 / 3) < 1 - spread + 4.75 * math.sqrt(spread)
    )


def assert_draws_follow(buffer, weights, draws=6000):
    """Both the reported probabilities and the frequencies are those of `weights`."""
    chances, counts = normalized(weights), Counter()
    for _ in range(draws // 1000):
        sample = buffer.sample(1000, timeout=20)
        assert list(sample.probabilities) == pytest.approx([chances[key] for key in sample.keys])
        counts.update(sample.keys)
    assert fits(counts, chances)


def stored(buffer):
    return [value for page in buffer.scan() for value in page.values]


def priorities_of(buffer):
    return {
        key: priority
        for page in buffer.scan()
        for key, priority in zip(page.keys, page.priorities, strict=True)
    }


def assert_accounted(buffer):
    stats = buffer.stats()
    assert stats["produced"] == stats["items"] + stats["consumed"] + stats["dropped"]
    assert stats["items"] == len(stored(buffer))


def add_until_held_up(buffer):
    for added in range(1000):
        try:
            buffer.add(added, timeout=0)
        except rt.Timeout:
            return added
    raise AssertionError("the limiter lets everything in")


def sample_until_held_up(buffer):
    for sampled in range(1000):
        try:
            buffer.sample(1, timeout=0)
        except rt.Timeout:
            return sampled
    raise AssertionError("the limiter lets everything out")


def entries(server, run_name):
    """How many fields, members or elements the run has on the server, over all its keys."""
    client = server.client
    sizes = {b"hash": client.hlen, b"zset": client.zcard, b"set": client.scard}
    sizes |= {b"list": client.llen, b"stream": client.xlen}
    return sum(sizes.get(client.type(key), bool)(key) for key in client.keys(f"*{run_name}*"))
