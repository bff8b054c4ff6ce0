import random

import pytest

import rl_transport as rt
from tests.queue.support import MOMENT, PATIENCE, blob, counters, drain, size_of, take
from tests.support import eventually

SIZE = size_of(blob(0))
room_for_three = pytest.mark.parametrize(
    "limit", [{"max_items": 3}, {"max_bytes": 3 * SIZE}], ids=["items", "bytes"]
)


def numbers(values):
    return [int(value[0]) for value in values]


@pytest.mark.core
@room_for_three
def test_a_writer_waits_for_an_acknowledgement(open_queue, background, limit):
    reader, writer = open_queue(**limit), open_queue()
    writer.put_many(map(blob, range(3)))
    with reader.get():
        with pytest.raises(rt.Timeout, match=r"no room.*1 are with readers"):
            writer.put(blob(9), timeout=MOMENT)
        put = background(writer.put, blob(3), timeout=PATIENCE)
    assert put.result() == 0
    assert numbers(drain(reader)) == [1, 2, 3]


@pytest.mark.core
@room_for_three
def test_drop_oldest_says_how_many_it_pushed_out(open_queue, limit):
    queue = open_queue(when_full="drop_oldest", **limit)
    assert [queue.put(blob(number)) for number in range(4)] == [0, 0, 0, 1]
    assert queue.put_many(map(blob, range(4, 9))) == 5
    assert numbers(drain(queue)) == [6, 7, 8]
    assert [drop["key"] for drop in queue.recent_drops()] == [1, 2, 3, 4, 5, 6]
    assert counters(queue, "produced", "dropped_overflow", "bytes") == (9, 6, 0)


@pytest.mark.core
def test_drop_oldest_spares_what_readers_hold(open_queue):
    queue = open_queue(when_full="drop_oldest", max_items=2)
    queue.put_many([0, 1])
    first = queue.get()
    assert queue.put(2) == 1
    second = queue.get()
    assert queue.put(3) == 1
    first.release(), second.release()
    assert drain(queue) == [0, 2]


def test_drop_oldest_pushes_out_nothing_in_vain(open_queue):
    queue = open_queue(when_full="drop_oldest", max_bytes=100_000)
    queue.put_many([blob(0, 60_000), blob(1, 10_000), blob(2, 10_000)])
    with queue.get():
        assert queue.put(blob(3, 50_000)) == 1
    assert numbers(drain(queue)) == [1, 2]


def test_drop_oldest_pushes_out_many_small_items_for_a_large_one(open_queue):
    queue = open_queue(when_full="drop_oldest", max_bytes=250 * SIZE + 122 * 512, groups=["a", "b"])
    queue.put_many(map(blob, range(250)))
    take(queue, 100, group="a")
    with queue.get(10, group="b"):
        large = blob(255, 150 * SIZE)
        pushed = queue.put(large)
    assert pushed == -(-size_of(large) // (SIZE + 512))  # each frees its bookkeeping too
    assert numbers(take(queue, 250 - 10 - pushed, group="b")) == list(range(10 + pushed, 250))


def test_drop_oldest_frees_large_payloads(open_queue):
    queue = open_queue(when_full="drop_oldest", max_bytes="7MB")
    assert [queue.put(blob(number, 3_000_000)) for number in range(4)] == [0, 0, 1, 1]
    assert numbers(drain(queue)) == [2, 3]


@pytest.mark.core
@room_for_three
def test_raise_lists_what_was_not_stored(open_queue, limit):
    queue = open_queue(when_full="raise", **limit)
    with pytest.raises(rt.Full) as caught:
        queue.put_many(map(blob, range(5)))
    assert (list(caught.value.unconfirmed), numbers(drain(queue))) == ([3, 4], [0, 1, 2])


def test_a_refused_unconfirmed_put_is_reported(open_queue):
    queue = open_queue(when_full="raise", max_items=1)
    with pytest.raises(rt.Full) as caught:
        queue.put(0, confirm=False), queue.put(1, confirm=False)
        queue.flush()
    assert list(caught.value.unconfirmed) == [1]


@pytest.mark.core
@pytest.mark.parametrize("when_full", ["wait", "drop_oldest", "raise"])
def test_an_item_larger_than_the_budget_is_refused(open_queue, when_full):
    queue = open_queue(max_bytes="10kB", when_full=when_full)
    queue.put("small")
    for size in (20_000, 3_000_000):
        with pytest.raises(rt.Full, match="can ever hold"):
            queue.put(blob(0, size), timeout=PATIENCE)
    assert drain(queue) == ["small"]


@pytest.mark.core
def test_a_read_beyond_max_items_raises_at_once(open_queue):
    with pytest.raises(rt.Full, match="never hold the 4 items"):
        open_queue(max_items=3).get(4, timeout=PATIENCE)


@pytest.mark.parametrize("when_full", ["wait", "drop_oldest"])
def test_a_read_that_the_bytes_cannot_meet_raises(open_queue, background, when_full):
    reader, writer = open_queue(max_bytes=3 * SIZE, when_full=when_full), open_queue()
    read = background(reader.get, 4, timeout=PATIENCE)
    put = background(writer.put_many, map(blob, range(4)), timeout=PATIENCE)
    with pytest.raises(rt.Full):
        read.result()
    assert len(take(reader, 3)) == 3
    assert put.result() == (when_full == "drop_oldest")


def test_a_slow_group_makes_a_fast_one_wait_rather_than_fail(open_queue):
    queue = open_queue(max_items=2, groups=["fast", "slow"])
    queue.put_many([0, 1])
    take(queue, 2, group="fast")
    with pytest.raises(rt.Timeout):
        queue.put(2, timeout=0)
    with pytest.raises(rt.Timeout):
        queue.get(group="fast", timeout=0)


def test_raising_a_limit_lets_a_writer_go_on(open_queue, background):
    queue = open_queue(max_items=1)
    put = background(open_queue().put_many, [0, 1], timeout=PATIENCE)
    eventually(lambda: queue.stats()["blocked_writers"])
    queue.configure(max_items=None)
    put.result()
    assert drain(queue) == [0, 1]


def test_two_named_limits_disagree(open_queue):
    open_queue(max_items=1)
    with pytest.raises(rt.ConfigMismatch, match="configure"):
        open_queue(max_items=2)


@pytest.mark.parametrize("via", ["redis", "shm"])
def test_mixed_sizes_stay_within_the_budget(open_queue, background, via):
    reader, writer = open_queue(max_bytes="32MB"), open_queue(via=via)
    dice = random.Random(0)
    sizes = [dice.choice([1000, 100_000, 3_000_000, 8_000_000]) for _ in range(30)]
    puts = background(lambda: [writer.put(blob(*each)) for each in enumerate(sizes)])
    for number, size in enumerate(sizes):
        eventually(lambda: puts.done() or reader.stats()["blocked_writers"])
        assert reader.stats()["bytes"] <= 32_000_000
        (value,) = take(reader)
        assert (value[0], len(value)) == (number, size)
    puts.result()
    assert writer.stats()["writer_wait_seconds"] > 0


@pytest.mark.core
def test_max_waiting_leaves_out_what_readers_hold(open_queue):
    queue = open_queue(max_waiting=2, when_full="raise")
    queue.put_many([0, 1])
    with pytest.raises(rt.Full):
        queue.put(2)
    assert queue.get().remaining == 1
    queue.put(2)
    assert counters(queue, "items", "depth") == (3, 2)


def test_a_read_beyond_max_waiting_raises(open_queue):
    with pytest.raises(rt.Full, match="never hold the 4 items"):
        open_queue(max_waiting=3).get(4, timeout=MOMENT)
