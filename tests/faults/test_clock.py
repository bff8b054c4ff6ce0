"""A server's clock can be set back. Here it is first ahead by way of the run's `skew`."""

import contextlib

import pytest

import rl_transport as rt

HOUR = 3600 * 10**6


@pytest.fixture
def clock_ahead(server, run_name, join):
    join()
    (key,) = server.client.keys(f"rlt:{{*{run_name}*}}:run")

    @contextlib.contextmanager
    def ahead():
        server.client.hset(key, "skew", HOUR)
        yield
        server.client.hdel(key, "skew")

    return ahead


def test_a_reader_hears_of_a_failure_after_the_clock_has_gone_back(join, clock_ahead):
    with clock_ahead():
        reader = rt.Queue(join(replacement_timeout=0), "queue")
    writer = rt.Queue(join(), "queue")
    with pytest.raises(ZeroDivisionError), writer, writer.producer():
        raise ZeroDivisionError
    with pytest.raises(rt.WorkerFailed, match="ZeroDivisionError"):
        reader.get(timeout=20)


def test_publishers_hear_of_the_end_after_the_clock_has_gone_back(join, clock_ahead):
    with clock_ahead():
        publisher = rt.RolloutPublisher(join(), 0, 1)
    rt.TrainerFetcher(join()).finish()
    assert list(publisher.requests(timeout=20)) == []
