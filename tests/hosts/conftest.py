"""Tests against the real hosts. `scripts/test --hosts` names each file in its own environment."""

import pytest

from rl_transport.compat import _site

collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def ray_cluster():
    from scripts.benchmarks.ray_peers import start_ray

    ray = start_ray()
    yield ray
    ray.shutdown()


@pytest.fixture(autouse=True)
def disconnected(server):
    """The adapters stay connected until the process exits, which is after the server has."""
    yield
    for site in list(_site._runs):
        site.disconnect()
