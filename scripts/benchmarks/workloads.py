"""The episodes that the benchmarks send."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

Episode = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    shape: tuple[int, ...]
    dtype: str
    batch: int
    """How many a consumer takes at once, where its system has batches."""
    depth: int
    """How many may wait between producer and consumer, in every system."""

    def _variants(self) -> list[Episode]:
        random = np.random.default_rng(0)
        steps = self.shape[0]
        size = int(np.prod(self.shape)) * np.dtype(self.dtype).itemsize
        return [
            {
                "obs": np.frombuffer(bytearray(random.bytes(size)), self.dtype).reshape(self.shape),
                "action": random.integers(0, 18, steps, dtype=np.int32),
                "reward": random.random(steps, dtype=np.float32),
                "done": random.random(steps) < 0.01,
            }
            for _ in range(3)
        ]

    def episodes(self) -> Iterator[Episode]:
        return itertools.cycle(self._variants())

    def distinct_checksums(self) -> list[int]:
        return [checksum(episode) for episode in self._variants()]

    def checksums(self) -> Iterator[int]:
        return itertools.cycle(self.distinct_checksums())

    @property
    def budget(self) -> int:
        return self.depth * sum(array.nbytes + 64 for array in next(self.episodes()).values())


def checksum(episode: Episode) -> int:
    """Reads every byte of the observations."""
    return int(np.bitwise_xor.reduce(np.frombuffer(np.asarray(episode["obs"]), np.uint64)))


WORKLOADS = {
    "control": Workload((32, 4), "float32", batch=256, depth=4096),
    "tokens": Workload((4096,), "int64", batch=32, depth=256),
    "pixels": Workload((256, 4, 84, 84), "uint8", batch=2, depth=8),
}
