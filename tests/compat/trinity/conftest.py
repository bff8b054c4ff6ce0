import pytest

from rl_transport.compat import trinity
from rl_transport.compat._site import Site
from tests.compat.trinity.stand_ins import stand_in_buffer_config, stand_in_storage_config


@pytest.fixture(autouse=True)
def installed(server, run_name):
    trinity.install(server.url, run_name)
    yield
    Site(server.url, run_name).disconnect()


@pytest.fixture
def make(tmp_path):
    """make(DBWrapper, path=...) calls it with stand-ins for the host's two configurations."""

    def build(constructor=trinity.QueueWrapper, train_batch_size=4, **fields):
        config = stand_in_buffer_config(tmp_path, train_batch_size)
        return constructor(stand_in_storage_config(**fields), config)

    return build
