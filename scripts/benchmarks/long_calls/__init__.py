"""Workloads that reach the loops of the library's Lua, through the public API alone.

`tests/scale/test_script_bounds.py` counts what their scripts do, and `scripts/benchmark scripts`
times them. Each one also checks its own results, so it fails if work that is split over several
scripts loses, repeats or reorders something.
"""

from scripts.benchmarks.long_calls import (
    agents,
    episodes,
    launches,
    others,
    queues,
    replay,
    tables,
    trajectories,
)
from scripts.benchmarks.long_calls.site import WORKLOADS, Site

__all__ = [
    "WORKLOADS",
    "Site",
    "agents",
    "episodes",
    "launches",
    "others",
    "queues",
    "replay",
    "tables",
    "trajectories",
]
