"""Which carrier a payload takes, and how it gets to a reader on another host."""

import pytest

import rl_transport as rt
from tests.payload.tools import episode, numbers_in, segments, serve_fetches, store_and_stay
from tests.support import eventually


@pytest.fixture
def remote_reader(spawn, server, run_name):
    def start():
        reader = spawn(serve_fetches, server.url, run_name, remote=True)
        assert reader.receive() == "open"
        return reader

    return start


def fetched_by(reader, numbers):
    reader.send(numbers)
    return reader.receive()


@pytest.mark.core
def test_auto_shares_memory_only_with_a_known_reader(join):
    publisher = rt.RolloutPublisher(join(), 0, 1)
    publisher.store(episode(0))
    fetcher = rt.TrainerFetcher(join())
    publisher.store(episode(1))
    publisher.store(episode(2, size=800))
    fetcher.close()
    publisher.store(episode(3))
    batch = rt.TrainerFetcher(join()).fetch(range(4), timeout=20)
    assert [item.via for item in batch] == ["redis", "shm", "inline", "redis"]
    assert numbers_in(batch) == [0, 1, 2, 3]


def test_auto_avoids_shared_memory_while_one_reader_is_remote(join, remote_reader):
    publisher, fetcher = rt.RolloutPublisher(join(), 0, 1), rt.TrainerFetcher(join())
    publisher.store(episode(0))
    reader = remote_reader()
    publisher.store(episode(1))
    reader.send(None)
    assert reader.join() == 0
    publisher.store(episode(2))
    assert [item.via for item in fetcher.fetch(range(3), timeout=20)] == ["shm", "redis", "shm"]


def test_auto_uses_redis_where_the_directory_is_missing(join, monkeypatch, shm):
    monkeypatch.setenv("RL_TRANSPORT_SHM_DIR", str(shm / "missing"))
    fetcher = rt.TrainerFetcher(join())
    rt.RolloutPublisher(join(), 0, 1).store(episode(0))
    assert fetcher.fetch([0], timeout=20)[0].via == "redis"


def test_bad_carriers_are_refused(join):
    with pytest.raises(ValueError, match="via must be one of"):
        rt.RolloutPublisher(join(), 0, 1, via="tcp")
    with pytest.raises(ValueError, match="via='inline' carries at most"):
        rt.RolloutPublisher(join(), 0, 1, via="inline").store(episode(0, 10**6))


def test_the_writer_moves_payloads_for_a_late_remote_reader(join, remote_reader):
    publisher = rt.RolloutPublisher(join(), 0, 1, via="shm")
    for number in range(3):
        publisher.store(episode(number, 3 * 10**6))
    assert fetched_by(remote_reader(), [0, 1, 2]) == ([(n, "redis") for n in range(3)], 0)


def test_a_closing_writer_moves_payloads_for_a_known_remote_reader(join, remote_reader, shm):
    reader = remote_reader()
    with join() as run:
        rt.RolloutPublisher(run, 0, 1, via="shm").store(episode(0))
    assert segments(shm) == []
    assert fetched_by(reader, [0]) == ([(0, "redis")], 0)


def test_a_neighbour_moves_the_payloads_of_a_closed_writer(join, remote_reader, shm):
    join(heartbeat_timeout=5)
    with join() as run:
        rt.RolloutPublisher(run, 0, 1, via="shm").store(episode(0))
    assert fetched_by(remote_reader(), [0]) == ([(0, "redis")], 0)
    eventually(lambda: not segments(shm))


def test_a_neighbour_moves_the_payloads_of_a_dead_writer(
    server, join, spawn, run_name, remote_reader, shm
):
    join(heartbeat_timeout=5)
    writer = spawn(store_and_stay, server.url, run_name, "shm", 2, 1.0)
    writer.receive()
    writer.kill()
    assert fetched_by(remote_reader(), [0, 1]) == ([(0, "redis"), (1, "redis")], 0)
    eventually(lambda: not segments(shm))


def test_an_episode_on_a_lost_host_is_counted_and_played_again(server, join, spawn, run_name):
    fetcher = rt.TrainerFetcher(join())
    writer = spawn(store_and_stay, server.url, run_name, "shm", 1, 1.0, remote=True)
    writer.receive()
    writer.kill()
    successor = rt.RolloutPublisher(join(), 0, 1)
    assert not fetcher.fetch([0], at_least=0, timeout=20)
    assert fetcher.stats()["dropped_lost"] == 1
    number = next(successor.requests(timeout=20))
    successor.store(episode(number), number=number)
    assert numbers_in(fetcher.fetch([0], timeout=20)) == [0]
