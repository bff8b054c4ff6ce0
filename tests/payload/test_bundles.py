"""Items that a writer has sent together are booked as one, and behave as if each were alone."""

import random
import threading

import numpy as np
import pytest

import rl_transport as rt
from rl_transport._objects.episodes.scripts import STORE
from rl_transport._objects.queue.scripts import PUT
from tests.proxy import AFTER, BEFORE, Proxy, calls
from tests.support import eventually

SIZES = {"tiny": (1, 4), "small": (1, 200), "tokens": (1000, 16_000), "mixed": (1, 90_000)}


def arrays(count, sizes="small"):
    choose = random.Random(count)
    return [np.full(choose.randint(*SIZES[sizes]), number) for number in range(count)]


def assert_equal(found, sent):
    assert [(len(each), each[0], each[-1]) for each in found] == [
        (len(each), each[0], each[-1]) for each in sent
    ]


def test_a_bundle_is_deleted_with_the_last_of_its_items(start_redis):
    server = start_redis()
    with rt.connect(server.url, "run") as run:
        queue, log = rt.Queue(run, "queue"), "rlt:{run}:queue:queue:log"
        queue.put_many(range(600))
        assert server.client.xlen(log) == 3
        batches = [queue.get(count) for count in (5, 1, 594)]
        assert [item.value for batch in batches for item in batch] == list(range(600))
        batches[0].ack()
        batches[2].ack()
        batches[1].release()
        assert (server.client.xlen(log), queue.stats()["items"]) == (1, 1)
        assert queue.stats()["bytes"] == len(rt.dumps(5))
        with queue.get(group="late") as late, queue.get() as again:
            assert late.values == again.values == [5]
        assert server.client.xlen(log) == 0
        assert not server.client.keys("*:masks") + server.client.keys("*:chunk:*")


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("via", ["auto", "redis", "shm"])
@pytest.mark.parametrize("sizes", SIZES)
def test_any_part_of_a_bundle_is_read_with_its_own_labels(join, sizes, via, copy):
    reader, sent = rt.Queue(join(), "queue"), arrays(150, sizes)
    writer = rt.Queue(join(), "queue", via=via)
    for number, value in enumerate(sent):
        writer.put(value, worker=number % 3, version=number // 60, confirm=False)
    writer.flush()
    found = []
    for count in (1, 7, 60, 2, 80):
        with reader.get(count, timeout=20, copy=copy) as batch:
            assert_equal(batch.values, sent[len(found) : len(found) + count])
            found += [(item.key, item.worker, item.version) for item in batch]
    assert found == [(number + 1, number % 3, number // 60) for number in range(150)]
    assert (reader.stats()["items"], reader.stats()["bytes"]) == (0, 0)


@pytest.mark.parametrize("sizes", ["small", "tokens"])
def test_a_caller_may_change_its_array_after_an_unconfirmed_write(join, sizes):
    fetcher, publisher = rt.TrainerFetcher(join()), rt.RolloutPublisher(join(), 0, 1)
    reused = np.zeros(SIZES[sizes][1], int)
    for number in range(300):
        reused[:] = number
        publisher.store(reused, steps=number, confirm=False)
    batch = fetcher.fetch(range(300), timeout=20)
    assert [(set(item.value), item.steps) for item in batch] == [({n}, n) for n in range(300)]


@pytest.mark.parametrize("limit", [1, 7, 100, 700])
def test_a_bundle_never_takes_a_queue_past_its_limit(join, background, limit):
    reader, sent = rt.Queue(join(), "queue", max_items=limit), arrays(limit + 300)
    writer = rt.Queue(join(), "queue", via="auto")
    for value in sent:
        writer.put(value, confirm=False)
    flushed, found = background(writer.flush), []
    eventually(lambda: reader.stats()["items"] == limit)  # what room there is, is used
    while len(found) < len(sent):
        with reader.get(50, at_least=1, timeout=20) as batch:
            assert reader.stats()["items"] <= limit
            found += batch.values
    flushed.result(20)
    assert_equal(found, sent)


def test_only_the_freed_and_the_duplicate_episodes_of_a_bundle_are_dropped(join):
    fetcher, publisher = rt.TrainerFetcher(join()), rt.RolloutPublisher(join(), 1, 2)
    numbers = range(1, 400, 2)
    fetcher.discard([101, 303])
    publisher.store("first", number=201)
    for number in numbers:
        publisher.store(number, number=number, confirm=False)
    publisher.flush()
    left = [number for number in reversed(numbers) if number not in (101, 303)]
    with fetcher.fetch(left, timeout=0) as batch:
        assert batch.values == ["first" if number == 201 else number for number in left]
    stats = fetcher.stats()
    assert (stats["dropped_duplicate"], stats["items"], stats["bytes"]) == (3, 0, 0)


def test_threads_that_share_a_bundle_each_keep_their_order(join):
    queue = rt.Queue(join(), "queue")

    def put(thread):
        for number in range(2000):
            queue.put((thread, number), confirm=False)

    threads = [threading.Thread(target=put, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    found = queue.get(8000, timeout=60).values
    for index in range(4):
        assert [number for thread, number in found if thread == index] == list(range(2000))


@pytest.mark.parametrize("where", [BEFORE, AFTER])
@pytest.mark.parametrize("sizes", ["small", "tokens"])
def test_a_bundle_whose_call_is_cut_is_stored_once(start_redis, where, sizes):
    server, sent = start_redis(), arrays(200, sizes)
    with Proxy(server.port) as proxy, rt.connect(proxy.url) as far, rt.connect(server.url) as run:
        reader, fetcher = rt.Queue(run, "queue"), rt.TrainerFetcher(run)
        queue, publisher = rt.Queue(far, "queue", via="auto"), rt.RolloutPublisher(far, 0, 1)
        for handle, write, script in (queue, queue.put, PUT), (publisher, publisher.store, STORE):
            write(sent[0], confirm=False)
            handle.flush()
            proxy.cut_once(where, calls(script))
            for value in sent[1:]:
                write(value, confirm=False)
            handle.flush()
        assert proxy.cuts == 2
        assert reader.stats()["produced"] == fetcher.stats()["produced"] == 200
        assert_equal(reader.get(200).values, sent)
        assert_equal(fetcher.fetch(range(200)).values, sent)


def payload_bytes(client):
    return sum(map(client.strlen, client.keys("*:chunk:*")))


def test_dead_letters_keep_no_more_bundles_alive_than_their_budget(start_redis):
    server = start_redis()
    with rt.connect(server.url) as run:
        queue = rt.Queue(run, "queue", max_bytes="4MiB", max_attempts=1)
        for _ in range(40):
            queue.put_many([np.zeros(1000)] * 100)
            queue.get().release()
            queue.get(99).ack()
        assert 10 < queue.stats()["dead_letters"] < 20
        assert payload_bytes(server.client) < 13 * 2**20


def test_episodes_that_are_left_over_count_with_the_bundles_that_they_keep_alive(start_redis):
    server = start_redis()
    with rt.connect(server.url) as run:
        fetcher = rt.TrainerFetcher(run, max_bytes="4MiB")
        publisher = rt.RolloutPublisher(run, 0, 1, via="redis")
        with pytest.raises(rt.Timeout):
            for first in range(0, 20_000, 100):
                for _ in range(100):
                    publisher.store(np.zeros(1000), confirm=False)
                publisher.flush(timeout=2)
                fetcher.discard(number for number in range(first, first + 100) if number % 10)
        assert payload_bytes(server.client) < 13 * 2**20
        fetcher.discard(range(first))
        publisher.flush(timeout=20)
