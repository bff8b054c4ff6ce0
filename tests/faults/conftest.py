import pytest

from tests.proxy import Proxy


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy
