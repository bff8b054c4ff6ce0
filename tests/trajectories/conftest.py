import pytest

import rl_transport as rt


@pytest.fixture
def open_buffer(join):
    return lambda **options: rt.TrajectoryBuffer(join(), "replay", **options)
