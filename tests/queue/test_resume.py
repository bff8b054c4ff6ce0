"""A named reader's checkpoints."""

import json

import pytest

import rl_transport as rt
from tests.queue.support import PATIENCE, blob, counters, drain, size_of, take, together
from tests.support import cut_off, eventually

STEPS = ("get", "ack", "state_dict", "save", "commit")


@pytest.fixture
def trainer(open_queue):
    queue = open_queue(reader="trainer")
    queue.put_many(range(20))
    return queue


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("last", STEPS)
def test_a_crash_at_any_point_leaves_what_the_checkpoint_lacks(queue, elsewhere, last, world_size):
    def launch():
        options = {"reader": "trainer", "world_size": world_size}
        return [elsewhere(rank=rank, **options) for rank in range(world_size)]

    queue.configure(max_attempts=1)
    queue.put_many(range(20))
    ranks, done = launch(), STEPS[: STEPS.index(last) + 1]
    together(ranks, "take", 8 // world_size)
    saved = ranks[0].state_dict()
    ranks[0].commit()
    together(ranks, "get", 4 // world_size)
    if "ack" in done:
        ranks[-1].ack()
    if "state_dict" in done:
        state = ranks[-1].state_dict()
    if "save" in done:
        saved = state
    if "commit" in done:
        ranks[-1].commit()
    for rank in ranks:
        rank.process.kill()

    queue.finish()
    ranks = launch()
    assert together(ranks, "load_state_dict", json.loads(json.dumps(saved))) == [None] * world_size
    shares = together(ranks, "steps", 2)
    trained = [value for step in zip(*shares, strict=True) for share in step for value in share]
    assert trained == list(range(12 if "save" in done else 8, 20))
    ranks[0].commit(ranks[0].state_dict())
    assert counters(queue, "consumed", "dropped", "bytes", "in_flight") == (20, 0, 0, 0)


@pytest.mark.core
def test_loading_counts_no_attempt_and_may_be_repeated(trainer, open_queue):
    take(trainer, 8)
    state = trainer.state_dict()
    take(trainer, 2), trainer.get(2)
    for _ in range(2):
        trainer = open_queue(reader="trainer")
        trainer.load_state_dict(state)
        assert [(i.value, i.attempt) for i in trainer.get(12)] == [(n, 1) for n in range(8, 20)]


@pytest.mark.core
def test_a_state_leaves_out_open_and_released_batches(trainer):
    held, released, used = trainer.get(2), trainer.get(2), trainer.get(2)
    released.release(), used.ack()
    trainer.load_state_dict(trainer.state_dict())
    with pytest.raises(rt.LeaseLost):
        held.ack()
    assert take(trainer, 6) == [0, 1, 2, 3, 6, 7]


@pytest.mark.core
def test_commit_frees_only_what_the_state_covers(trainer):
    take(trainer, 8)
    trainer.state_dict()
    take(trainer, 4)
    trainer.commit(), trainer.commit()
    assert counters(trainer, "items", "kept_bytes") == (8, 4 * size_of(0))


def test_committing_the_empty_state_frees_nothing(trainer):
    take(trainer, 8)
    trainer.state_dict()
    trainer.commit({})
    trainer.load_state_dict({})
    assert trainer.get(20, timeout=PATIENCE).values == list(range(20))


@pytest.mark.core
def test_trained_items_count_against_bytes_only(open_queue):
    queue = open_queue(reader="t", max_items=2, max_bytes=4 * size_of(blob(0)), when_full="raise")
    for _ in range(2):
        queue.put_many([blob(0)] * 2)
        take(queue, 2)
    for call in (lambda: queue.put(blob(0)), lambda: queue.get(timeout=PATIENCE)):
        with pytest.raises(rt.Full, match=r"wait for commit\(\)"):
            call()
    queue.commit(queue.state_dict())
    assert queue.put(blob(0)) == 0


def test_leases_outlive_a_named_reader(server, queue, join, elsewhere):
    queue.put_many(range(4))
    reader = elsewhere(mortal=True, reader="trainer")
    reader.get(2)
    cut_off(server.url, reader.process.pid)
    run = join()
    eventually(lambda: any(member["state"] == "dead" for member in run.status()["members"]))
    assert drain(queue) == [2, 3]
    reader.process.resume()
    reader.ack()
    reader.commit(reader.state_dict())
    assert counters(queue, "consumed", "bytes") == (4, 0)


@pytest.mark.core
def test_starting_without_a_state_gets_all_that_is_not_committed(trainer, open_queue):
    take(trainer, 8)
    trainer.commit(trainer.state_dict())
    take(trainer, 4)
    assert drain(open_queue(reader="trainer")) == list(range(8, 20))
    with pytest.raises(rt.LeaseLost, match="newer reader"):
        trainer.get(timeout=PATIENCE)


def test_a_replaced_reader_cannot_checkpoint_its_successors_batches(trainer, open_queue):
    take(trainer, 2)
    successor = open_queue(reader="trainer")
    held = successor.get(8)
    with pytest.raises(rt.LeaseLost):
        trainer.commit(trainer.state_dict())
    held.release()
    assert drain(successor) == list(range(20))


@pytest.mark.parametrize("trained", [4, 0])
def test_a_checkpoint_older_than_a_commit_is_refused(trainer, open_queue, trained):
    if trained:
        take(trainer, trained)
    old = trainer.state_dict()
    take(trainer, 3)
    trainer.commit(trainer.state_dict())
    with pytest.raises(rt.Gone, match="freed 3 items"):
        open_queue(reader="trainer").load_state_dict(old)


def test_commit_after_a_load_forgets_the_abandoned_state(trainer):
    take(trainer, 4)
    saved = trainer.state_dict()
    take(trainer, 4)
    trainer.state_dict()
    trainer.load_state_dict(saved)
    trainer.commit()
    assert drain(trainer) == list(range(4, 20))


def test_one_state_covers_several_groups(open_queue):
    trainer = open_queue(reader="trainer", groups=["a", "b"])
    trainer.put_many(range(4))
    take(trainer, 3, group="a"), take(trainer, 1, group="b")
    state = trainer.state_dict()
    take(trainer, 2, group="b")
    trainer = open_queue(reader="trainer")
    trainer.load_state_dict(state)
    assert (drain(trainer, group="a"), drain(trainer, group="b")) == ([3], [1, 2, 3])


def test_a_state_of_a_removed_group_frees_nothing(open_queue):
    trainer = open_queue(reader="trainer", groups=["a", "b"])
    trainer.put_many(range(4))
    take(trainer, 3, group="a")
    state = trainer.state_dict()
    trainer.remove_group("a")
    trainer.commit(state)
    assert drain(trainer, group="b") == [0, 1, 2, 3]


def test_a_state_covers_nothing_of_a_run_that_was_made_anew(trainer, join, open_queue):
    take(trainer, 8)
    state = trainer.state_dict()
    join().delete()
    trainer = open_queue(reader="trainer")
    trainer.put_many(range(3))
    trainer.load_state_dict(state)
    assert drain(trainer) == [0, 1, 2]


def test_a_long_checkpoint_interval_gives_a_small_state(open_queue):
    trainer = open_queue(reader="trainer")
    trainer.put_many(range(4500))
    take(trainer, 4499)
    state = trainer.state_dict()
    assert len(json.dumps(state)) < 300
    trainer.load_state_dict(state)
    assert drain(trainer) == [4499]


def test_wrong_states_are_refused(trainer, open_queue):
    take(trainer)
    with pytest.raises(ValueError, match="state_dict"):
        trainer.commit()
    state = trainer.state_dict()
    with pytest.raises(ValueError, match="named reader"):
        open_queue().state_dict()
    with pytest.raises(ValueError, match="its reader is 'trainer'"):
        open_queue(reader="other").load_state_dict(state)
    with pytest.raises(TypeError):
        trainer.load_state_dict([state])
    endless = {"trainer:default": {"committed": 0, "trained": [[0, 10**14]]}}
    for groups in (None, {"trainer:default": {}}, endless):
        with pytest.raises(ValueError, match="damaged"):
            trainer.load_state_dict({**state, "groups": groups})
    assert trainer.stats()["kept_bytes"] == size_of(0)
