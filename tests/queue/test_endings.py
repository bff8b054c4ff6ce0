"""`finish`, and producers that come and go."""

import pytest

import rl_transport as rt
from tests.queue.support import MOMENT, PATIENCE, take
from tests.support import cut_off, eventually


def fail_as_producer(queue, *values):
    with pytest.raises(ValueError), queue.producer():
        queue.put_many(values)
        raise ValueError("bad reward")


def has_not_ended(queue):
    with pytest.raises(rt.Timeout):
        queue.get(timeout=MOMENT)
    return True


@pytest.mark.core
def test_readers_drain_after_finish_and_writers_are_refused(queue):
    for number in range(5):
        queue.put(number, confirm=False)
    queue.finish()
    for refused in (lambda: queue.put(5), queue.reserve, queue.producer):
        with pytest.raises(rt.Finished):
            refused()
    assert [batch.values for batch in queue.batches(2, timeout=PATIENCE)] == [[0, 1], [2, 3], [4]]
    with pytest.raises(rt.Finished):
        queue.get(timeout=PATIENCE)


def test_finish_ends_waiting_readers_and_writers(open_queue, background):
    queue = open_queue(max_items=1, groups=["a", "b"])
    queue.put(0)
    take(queue, group="a")
    read = background(open_queue().get, group="a", timeout=PATIENCE)
    put = background(open_queue().put, 1, timeout=PATIENCE)
    eventually(lambda: queue.stats()["blocked_writers"])
    queue.finish()
    assert [type(call.exception()) for call in (read, put)] == [rt.Finished] * 2


@pytest.mark.core
def test_the_end_waits_for_what_another_reader_holds(open_queue):
    first, second = open_queue(), open_queue()
    first.put_many([0, 1])
    first.finish()
    kept, returned = first.get(), first.get()
    assert has_not_ended(second)
    returned.release()
    assert take(second) == [1]
    kept.ack()
    with pytest.raises(rt.Finished):
        second.get(timeout=PATIENCE)


def test_a_read_of_at_least_nothing_never_waits(open_queue):
    first, second = open_queue(), open_queue()
    first.put(0)
    first.finish()
    with first.get():
        assert second.get(4, at_least=0, timeout=MOMENT).values == []


@pytest.mark.core
def test_the_last_producer_to_leave_finishes_the_queue(open_queue):
    reader, first, second = open_queue(), open_queue(), open_queue()
    with first.producer():
        with second.producer():
            assert reader.stats()["producers"] == 2
        assert has_not_ended(reader)
        first.put("last", confirm=False)
    assert [batch.values for batch in reader.batches(4, timeout=PATIENCE)] == [["last"]]


@pytest.mark.core
def test_the_queue_waits_for_every_expected_producer(open_queue):
    queue = open_queue(producers=3)
    for _ in range(3):
        assert has_not_ended(queue)
        open_queue().producer().close()
    with pytest.raises(rt.Finished):
        queue.get(timeout=PATIENCE)


def test_a_producer_that_enters_as_another_leaves_does_not_hide_it(open_queue, background):
    queue = open_queue(producers=8 * 50)

    def come_and_go():
        for _ in range(50):
            queue.producer().close()

    for thread in [background(come_and_go) for _ in range(8)]:
        thread.result()
    with pytest.raises(rt.Finished):
        queue.get(timeout=0)


@pytest.mark.core
def test_a_failure_is_reported_after_draining_when_no_producer_is_left(open_queue):
    reader = open_queue()
    with open_queue().producer():
        fail_as_producer(open_queue(), 0, 1, 2)
        with pytest.raises(rt.Timeout):
            reader.get(4, timeout=MOMENT)
    assert take(reader, 4) == [0, 1, 2]
    with pytest.raises(rt.WorkerFailed, match="ValueError: bad reward"):
        reader.get(timeout=PATIENCE)


@pytest.mark.parametrize("settings", [{}, {"producers": 1}])
def test_a_replacement_makes_up_for_a_failed_producer(open_queue, settings):
    reader = open_queue(**settings)
    fail_as_producer(open_queue())
    with open_queue().producer():
        assert has_not_ended(reader)
    with pytest.raises(rt.Finished):
        reader.get(timeout=PATIENCE)


def test_a_failure_from_before_a_reader_opened_does_not_end_it(open_queue):
    fail_as_producer(open_queue())
    assert has_not_ended(open_queue())


def test_a_writer_that_fails_outside_a_producer_block_is_reported(open_queue):
    reader = open_queue()
    with pytest.raises(ValueError), open_queue() as writer:
        writer.put(0)
        raise ValueError("bad reward")
    assert take(reader) == [0]
    with pytest.raises(rt.WorkerFailed, match="bad reward"):
        reader.get(timeout=PATIENCE)


def test_a_killed_producer_is_reported_and_its_items_stay(queue, elsewhere):
    producer = elsewhere(mortal=True)
    producer.producer()
    producer.put_many(range(3))
    producer.process.kill()
    assert take(queue, 8) == [0, 1, 2]
    with pytest.raises(rt.WorkerFailed, match=f"process {producer.process.pid} .*dead"):
        queue.get(timeout=PATIENCE)


def test_a_producer_that_was_taken_for_dead_counts_again(server, queue, elsewhere):
    producer = elsewhere(mortal=True)
    producer.producer()
    cut_off(server.url, producer.process.pid)
    with pytest.raises(rt.WorkerFailed):
        queue.get(timeout=PATIENCE)
    producer.process.resume()
    producer.put("back")
    assert queue.stats()["producers"] == 1
    producer.close()
    assert [batch.values for batch in queue.batches(4, timeout=PATIENCE)] == [["back"]]
