import pytest

import rl_transport as rt


@pytest.fixture(params=["auto", "redis"])
def via(request):
    return request.param


@pytest.fixture
def service(join, via):
    """Opens one more handle, in a member of its own."""
    return lambda **options: rt.Service(join(**options), "echo", via=via)
