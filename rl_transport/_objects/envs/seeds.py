"""The forms in which `EnvPool.reset` takes seeds."""

from collections.abc import Iterable, Mapping

from rl_transport._base.arguments import integer

_MAX_SEED = 2**256  # Gymnasium gives an unseeded environment a seed of 128 bits
Seeds = int | Iterable[int | None] | Mapping[int, int | None] | None


def each_seed(seeds: Seeds, ids: list[int]) -> list[int | None]:
    if seeds is None:
        return [None] * len(ids)
    if isinstance(seeds, Mapping):
        each = [seeds.get(number) for number in ids]
    elif isinstance(seeds, Iterable):
        each = list(seeds)
    else:
        each = [integer("seeds", seeds, 0, _MAX_SEED) + number for number in ids]
    if len(each) != len(ids):
        raise ValueError(f"there are {len(each)} seeds for {len(ids)} environments")
    return [None if seed is None else integer("seeds", seed, 0, _MAX_SEED) for seed in each]
