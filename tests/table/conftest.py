import pytest

import rl_transport as rt


@pytest.fixture
def open_table(join):
    """Opens the test's table as a member of its own."""

    def opened(**options):
        return rt.Table(join(), "samples", **options)

    return opened
