"""A reader that is cut short costs no item, and an item that kills its readers is set aside."""

import contextlib
import random

import pytest

import rl_transport as rt
from tests.queue.support import PATIENCE, counters
from tests.support import eventually


def train(queue, size, deadly=()):
    """Reads to the end. A batch with a deadly item ends its reader, and the next one goes on."""
    trained = []
    while True:
        try:
            with queue.get(size, at_least=1, timeout=PATIENCE) as batch:
                if set(batch.values) & set(deadly):
                    raise SystemExit
                trained += batch.values
        except SystemExit:
            continue
        except rt.Finished:
            return trained


@pytest.mark.core
@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt])
def test_interrupted_readers_cost_no_item(queue, error):
    queue.put_many(range(40))
    queue.finish()
    for _ in range(12):
        with pytest.raises(error), queue.get(8):
            raise error
    assert counters(queue, "depth", "in_flight", "dead_letters") == (40, 0, 0)
    assert sorted(train(queue, 8)) == list(range(40))


def test_killed_readers_cost_no_item_even_if_there_is_only_one_batch(open_queue, elsewhere):
    queue = open_queue(max_attempts=2)
    queue.put_many(range(8))
    queue.finish()
    for _ in range(3):
        reader = elsewhere()
        assert sorted(reader.get(8)) == list(range(8))
        reader.process.kill()
        eventually(lambda: counters(queue, "in_flight") == (0,))
    assert sorted(train(queue, 8)) == list(range(8))


@pytest.mark.core
def test_only_the_item_that_kills_every_reader_is_set_aside(queue, caplog):
    queue.put_many(range(400))
    queue.finish()
    assert sorted(train(queue, 8, deadly=[3])) == [n for n in range(400) if n != 3]
    assert [letter.value for letter in queue.dead_letters()] == [3]
    assert caplog.text.count("has set 1 items aside") == 1


def test_a_deadly_item_in_the_last_batch_does_not_keep_readers_dying(queue):
    queue.put(3)
    queue.finish()
    assert train(queue, 8, deadly=[3]) == []
    assert [letter.value for letter in queue.dead_letters()] == [3]


def test_an_error_in_the_block_still_counts_against_its_items(queue, caplog):
    queue.put_many(["bad", "good"])
    for _ in range(5):
        with pytest.raises(ZeroDivisionError), queue.get():
            raise ZeroDivisionError
    assert queue.get().values == ["good"]
    assert [letter.value for letter in queue.dead_letters()] == ["bad"]
    assert "has set 1 items aside" in caplog.text


def test_items_under_suspicion_can_be_dropped_cleared_and_waited_for(open_queue):
    queue = open_queue(max_items=4, when_full="drop_oldest")
    queue.put_many(range(4))
    for _ in range(2):
        with pytest.raises(SystemExit), queue.get(4):
            raise SystemExit
    assert queue.stats()["oldest_age_seconds"] > 0
    assert queue.put_many([4, 5]) == 2
    with queue.get(4, timeout=PATIENCE) as batch:
        assert sorted(batch.values) == [2, 3, 4, 5]
    queue.put(6)
    for _ in range(2):
        with pytest.raises(SystemExit), queue.get():
            raise SystemExit
    queue.clear()
    assert counters(queue, "depth", "items") == (0, 0)


@pytest.mark.parametrize("seed", range(6))
def test_the_books_stay_right_whatever_happens_to_suspects(open_queue, seed):
    rng, groups = random.Random(seed), ["a", "b"][: 1 + seed % 2]
    queue = open_queue(groups=groups, max_items=12, when_full="drop_oldest", max_attempts=2)
    trained = {group: [] for group in groups}
    for _ in range(300):
        group, error = rng.choice(groups), rng.choice([SystemExit] * 4 + [ValueError, None, None])
        if rng.random() < 0.3:
            queue.put_many(range(rng.randint(1, 4)), version=rng.choice([1, 2, 2]))
        options = {"group": group, "at_least": 0, "min_version": rng.choice([2, *[None] * 8])}
        with contextlib.suppress(SystemExit, ValueError):
            with queue.get(rng.randint(1, 5), **options) as batch:
                if error:
                    raise error
            trained[group] += batch.keys
    for group in groups:
        waiting = queue.stats()[f"waiting:{group}"]
        with queue.get(100, at_least=0, group=group) as batch:
            assert len(batch) == waiting
        assert len({*trained[group], *batch.keys}) == len(trained[group]) + waiting
    stats = queue.stats()
    assert stats["items"] == 0 and stats["produced"] == stats["consumed"] + stats["dropped"]
