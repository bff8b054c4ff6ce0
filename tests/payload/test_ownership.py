"""Values never change under their owner, and nothing outlives its use."""

import logging
import threading

import numpy as np
import pytest

import rl_transport as rt
from rl_transport._payload import chunks
from tests.payload.tools import chunk_keys, episode, files, number_in, numbers_in, segments
from tests.support import eventually


@pytest.mark.parametrize("confirm", [True, False])
@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("via", ["inline", "redis", "shm"])
def test_a_value_is_untouched_by_its_source_and_by_later_traffic(join, via, copy, confirm):
    publisher, fetcher = rt.RolloutPublisher(join(), 0, 1, via=via), rt.TrainerFetcher(join())
    source = np.ones(10_000)
    publisher.store({"nested": [source]}, confirm=confirm)
    source[:] = 2
    with fetcher.fetch([0], copy=copy, timeout=20) as batch:
        kept = batch.values[0]["nested"][0][5:]
    del batch
    for _ in range(100):
        number = publisher.store({"nested": [source]})
        fetcher.fetch([number], copy=copy, timeout=20).ack()
    assert (kept == 1).all()
    assert kept.flags.writeable == (copy or via != "shm")


def test_a_view_outlives_its_run(join):
    run = join()
    rt.RolloutPublisher(run, 0, 1, via="shm").store(episode(7))
    (view,) = rt.TrainerFetcher(run).fetch([0], copy=False, timeout=20).values
    run.delete()
    run.close()
    assert number_in(view) == 7


@pytest.mark.parametrize("via", ["redis", "shm"])
def test_changing_a_value_does_not_change_what_is_stored(join, via):
    run = join()
    rt.RolloutPublisher(run, 0, 1, via=via).store(episode(7))
    fetcher = rt.TrainerFetcher(run)
    fetcher.fetch([0], timeout=20).values[0][:] = 0
    assert numbers_in(fetcher.fetch([0], timeout=20)) == [7]


@pytest.mark.parametrize("ending", ["ack", "discard", "restart"])
@pytest.mark.parametrize("writer_leaves_first", [True, False])
@pytest.mark.parametrize("via", ["redis", "shm"])
def test_freeing_and_closing_leave_no_chunk_or_file(
    server, join, run_name, shm, via, writer_leaves_first, ending
):
    writer, reader = join(), join()
    publisher, fetcher = rt.RolloutPublisher(writer, 0, 1, via=via), rt.TrainerFetcher(reader)
    for number in (0, 1, 1):
        publisher.store(episode(number, 2_500_000), number=number)
    assert chunk_keys(server, run_name) or segments(shm)
    if writer_leaves_first:
        writer.close()
    if ending == "ack":
        fetcher.fetch([0, 1], timeout=20).ack()
    elif ending == "discard":
        fetcher.discard([0, 1])
    else:
        fetcher.restart()
    writer.close()
    reader.close()
    assert (chunk_keys(server, run_name), files(shm)) == ([], [])


def test_delete_leaves_no_key_or_file_and_stops_other_members(server, join, run_name, shm):
    run, other = join(), join()
    rt.TrainerFetcher(run).request(range(9))
    publishers = [rt.RolloutPublisher(other, n, 2, via=v) for n, v in enumerate(["redis", "shm"])]
    for publisher in publishers:
        publisher.store(episode(0))
    rt.Weights(run).publish(episode(1))
    run.delete()
    assert (server.client.keys(f"*{run_name}*"), files(shm)) == ([], [])
    for publisher in publishers:
        with pytest.raises(rt.Unavailable, match="deleted"):
            publisher.store(episode(0, 500_000))
    other.close()
    run.close()
    assert (server.client.keys(f"*{run_name}*"), files(shm)) == ([], [])


def test_a_write_that_lands_after_its_run_was_deleted_leaves_nothing(
    server, join, run_name, monkeypatch
):
    run, other = join(), join()
    publisher = rt.RolloutPublisher(other, 0, 1, via="redis")
    write, swept = chunks.commands, threading.Event()

    def write_late(*arguments):
        run.delete()
        eventually(lambda: other._membership.lost)
        with other._membership.lock.take():
            other._membership.upkeep.defer(swept.set)
        assert swept.wait(20)
        return write(*arguments)

    monkeypatch.setattr(chunks, "commands", write_late)
    with pytest.raises(rt.Unavailable) as raised:
        publisher.store(episode(0))
    assert chunk_keys(server, run_name) == []
    assert "deleted" in str(raised.value)


@pytest.mark.parametrize("loss", ["chunk deleted", "chunk cut short", "file deleted"])
def test_a_lost_payload_is_counted_and_requested_again(
    server, join, run_name, shm, background, caplog, loss
):
    with join() as run:
        via = "shm" if loss == "file deleted" else "redis"
        rt.RolloutPublisher(run, 0, 1, via=via).store(episode(5, 2_500_000))
    if loss == "file deleted":
        segments(shm)[0].unlink()
    elif loss == "chunk deleted":
        server.client.delete(chunk_keys(server, run_name)[0])
    else:
        server.client.set(chunk_keys(server, run_name)[0], b"short")
    publisher, fetcher = rt.RolloutPublisher(join(), 0, 1), rt.TrainerFetcher(join())

    with caplog.at_level(logging.WARNING):
        fetch = background(fetcher.fetch, [0], timeout=30)
        for number in publisher.requests(timeout=20):
            publisher.store(episode(6), number=number)
            break
        assert numbers_in(fetch.result()) == [6]
    assert "episode 0" in caplog.text and "lost" in caplog.text
    assert fetcher.stats()["dropped_lost"] == 1
    eventually(lambda: not chunk_keys(server, run_name))


def test_a_living_writer_rescues_a_payload_whose_file_was_deleted(join, shm):
    publisher = rt.RolloutPublisher(join(), 0, 1, via="shm")
    publisher.store(episode(5))
    segments(shm)[0].unlink()
    assert numbers_in(rt.TrainerFetcher(join()).fetch([0], timeout=20)) == [5]
    assert publisher.stats()["dropped_lost"] == 0
