import pytest

import rl_transport as rt
from rl_transport._run import waiting
from tests.scale.servers import Sentinel, make_certificate
from tests.support import eventually


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"), "server")


@pytest.fixture
def start_sentinel(tmp_path_factory):
    started = []

    def start(*arguments, **keywords):
        started.append(Sentinel(tmp_path_factory.mktemp("sentinel"), *arguments, **keywords))
        return started[-1]

    yield start
    for sentinel in started:
        sentinel.kill()


@pytest.fixture
def no_polling(monkeypatch):
    """Waits end only by a wake-up, whose loss polling would otherwise hide."""
    monkeypatch.setattr(waiting, "POLL_SECONDS", 600.0)


@pytest.fixture
def wake_up(no_polling, background):
    """Checks that a store wakes a waiting fetch, with `meanwhile` called during the wait."""

    def check(writing, reading, meanwhile=lambda: None):
        fetcher = rt.TrainerFetcher(reading, name="awaited")
        with fetcher, rt.RolloutPublisher(writing, 0, 1, name="awaited") as publisher:
            fetch = background(fetcher.fetch, [0])
            eventually(lambda: fetcher.stats()["awaited"])
            meanwhile()
            publisher.store("woken")
            assert fetch.result(40).values == ["woken"]

    return check
