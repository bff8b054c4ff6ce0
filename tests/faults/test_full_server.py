"""What a server at its maxmemory must not leave behind."""

import pytest

import rl_transport as rt
from tests.support import eventually


def test_numbers_that_a_full_server_refused_are_used_next(start_redis, join):
    server = start_redis()
    run = join(server.url)
    publisher = rt.RolloutPublisher(run, 0, 1)

    def refused_after_numbering():
        server.client.config_set("maxmemory", 0)
        stored.append(publisher.store("stored", confirm=False))
        publisher.flush()
        server.client.config_set("maxmemory", 1)
        return refusal().unconfirmed

    def refusal():
        with pytest.raises(rt.Full) as failure:
            publisher.store("refused", confirm=False)
            publisher.flush()
        return failure.value

    stored = []
    eventually(refused_after_numbering)
    refusal()  # now even the question about the next number is refused
    server.client.config_set("maxmemory", 0)
    assert publisher.store("stored", confirm=False) == len(stored)
    publisher.flush()
    numbers = range(len(stored) + 1)
    assert set(rt.TrainerFetcher(run).fetch(numbers, timeout=20).values) == {"stored"}
