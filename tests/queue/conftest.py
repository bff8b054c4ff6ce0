import pytest

import rl_transport as rt
from tests.proxy import Proxy
from tests.queue.support import Remote


@pytest.fixture
def open_queue(join):
    """Opens the test's queue as a member of its own."""
    return lambda **options: rt.Queue(join(), "rollouts", **options)


@pytest.fixture
def queue(open_queue):
    return open_queue()


@pytest.fixture
def elsewhere(server, run_name, spawn):
    """Opens a handle in another process. A `mortal` one is soon taken for dead."""

    def start(kind=rt.Queue, *, mortal=False, remote=False, **options):
        arguments = (1.0 if mortal else 30.0, kind, {"name": "rollouts", **options})
        return Remote(spawn, server.url, run_name, *arguments, remote=remote)

    return start


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy
