"""Workloads of trajectory buffers. A step's reward is its key."""

import tempfile

import numpy as np
import redis

import rl_transport as rt
from scripts.benchmarks.long_calls.site import PATIENCE, Site, check_stats, pieces, raises, workload


def filled(site: Site, steps: int, length: int, **settings: object) -> rt.TrajectoryBuffer:
    """Each episode is a chunk of its own."""
    buffer = rt.TrajectoryBuffer(site.run, "steps", **settings)  # type: ignore[arg-type]
    with buffer.writer() as writer:
        for keys in pieces(range(steps), length):
            writer.extend({"obs": np.zeros((len(keys), 4)), "reward": np.array(keys, float)})
            writer.end(terminated=True)
            buffer.flush()
    return buffer


@workload
def trajectories_evicted_and_cleared(site: Site) -> None:
    buffer = filled(site, site.size, site.size // min(site.many, 3000))
    with rt.Observer(site.url) as observer:
        observer.peek(site.run.name, "steps")
    buffer.configure(max_steps=site.size // 2)
    sample = buffer.transitions(1000, timeout=PATIENCE)
    assert (sample.data["reward"] == sample.keys).all() and sample.keys.min() >= site.size // 2
    buffer.clear()
    buffer.finish()
    with raises(rt.Finished):
        buffer.sample(1, timeout=PATIENCE)
    check_stats(buffer, items=0, bytes=0, dropped=site.size)


@workload
def trajectories_many_priorities(site: Site) -> None:
    pace = {"samples_per_insert": 1, "slack": 4 * site.stored}
    buffer = filled(site, site.stored, 1000, sampler="prioritized", **pace)
    keys = np.arange(min(site.stored, 32_000))
    for _ in range(2 + 200_000 // len(keys)):
        buffer.set_priorities(keys, np.where(keys == 7, 1e20, 1e-9))
        buffer.flush()
    late = rt.TrajectoryBuffer(site.run, "steps")
    assert set(late.sample(100, timeout=PATIENCE).keys) == {7}


@workload
def trajectories_widened_and_loaded(site: Site) -> None:
    # At full size, one step more than `stored` would pass the default max_steps and evict one.
    buffer = filled(site, site.stored - 1, 1000)
    with buffer.writer() as writer:
        writer.append({"obs": np.full(4, 1j), "reward": 0.0})
    copy = rt.TrajectoryBuffer(site.run, "copy")
    with tempfile.TemporaryDirectory() as folder:
        rt.archive(buffer, f"{folder}/steps.parquet")
        rt.load(f"{folder}/steps.parquet", copy)
    check_stats(copy, items=site.stored, dropped=0)


@workload
def trajectories_lost_chunks(site: Site) -> None:
    buffer = rt.TrajectoryBuffer(site.run, "steps")
    with buffer.writer() as writer:
        writer.extend({"obs": np.random.default_rng(0).random((site.size, 4))})
    buffer.flush()
    with redis.Redis.from_url(site.url) as client:
        client.delete(*client.keys(f"rlt:{site.run.name}:chunk:*"))
    buffer.sync(timeout=PATIENCE)
    assert buffer.stats()["dropped_lost"]
