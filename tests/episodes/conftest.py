import pytest

import rl_transport as rt


@pytest.fixture
def fetcher(join):
    return rt.TrainerFetcher(join())


@pytest.fixture
def publisher(join):
    """Opens a publisher as a member of its own: publisher(2, 4, agent="left")."""

    def open_publisher(worker=0, num_workers=1, **options):
        return rt.RolloutPublisher(join(), worker, num_workers, **options)

    return open_publisher
