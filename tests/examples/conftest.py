import pytest

from tests.commands import launch

__all__ = ["launch"]


@pytest.fixture(autouse=True)
def one_thread_each(monkeypatch):
    """Parts that are started by hand have no launcher to share the cores among them."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
