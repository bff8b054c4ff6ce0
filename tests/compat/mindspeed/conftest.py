import pytest

from rl_transport.compat import mindspeed
from rl_transport.compat.mindspeed._board import installation


@pytest.fixture(autouse=True)
def installed(server, run_name, monkeypatch):
    monkeypatch.setattr(installation, "site", None)
    monkeypatch.setattr(installation, "timeout", installation.timeout)
    mindspeed.install(server.url, run_name)
    yield
    installation.site.disconnect()
