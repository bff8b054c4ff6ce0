import asyncio
import json
import pickle
import sys
from asyncio import run
from types import ModuleType, SimpleNamespace

import pytest

import rl_transport as rt
from rl_transport.compat import trinity
from rl_transport.compat.trinity import DBWrapper, QueueStorage, QueueWrapper
from tests.compat.trinity.stand_ins import (
    StandInExperience,
    group,
    letters,
    stand_in_buffer_config,
    stand_in_storage_config,
)
from tests.support import eventually


def put(queue, *groups, version=0):
    for names in groups:
        run(queue.put_batch(group(names, version)))


def get(queue, size, timeout=30):
    return letters(run(queue.get_batch(size, timeout)))


def test_groups_go_in_and_single_experiences_come_out_of_any_copy(make):
    queue = make()
    put(queue, "abc", "", "de", "fgh")
    assert queue.length() == 3
    assert get(queue, 4) == "abcd"
    assert queue.length() == 1
    assert get(pickle.loads(pickle.dumps(queue)), 2) == "ef"
    handle = make(QueueWrapper.get_wrapper)
    assert letters(handle.get_batch.remote(2, timeout=30).result()) == "gh"


def test_names_and_namespaces_keep_queues_apart(make):
    put(make(ray_namespace="one"), "a")
    assert make(ray_namespace="one").length() == 1
    assert make(ray_namespace="two").length() == make(ray_namespace="one", name="b").length() == 0


def test_a_full_queue_holds_its_writer_and_a_batch_may_exceed_it(make):
    queue = make(capacity=2)
    put(queue, "a", "b")

    async def scenario():
        async def write():
            for name in "cde":
                await queue.put_batch(group(name))

        writer = asyncio.create_task(write())
        assert not (await asyncio.wait([writer], timeout=0.3))[0]
        assert queue.length() == 2
        return letters((await asyncio.gather(queue.get_batch(5, 30), writer))[0])

    assert run(scenario()) == "abcde"


def test_a_read_that_times_out_or_is_cancelled_loses_nothing(make):
    queue = make()
    put(queue, "ab")
    assert get(queue, 3, timeout=0.1) == ""
    put(queue, "c")
    with pytest.raises(asyncio.TimeoutError):
        run(asyncio.wait_for(queue.get_batch(4, 30), 0.2))
    assert get(queue, 3) == "abc"


@pytest.mark.parametrize("priority", [False, True])
def test_the_last_release_closes_it_after_its_full_batches(make, priority):
    queue = make(use_priority_queue=priority)
    assert [run(queue.acquire()), run(queue.acquire()), run(queue.release())] == [1, 2, 1]
    put(queue, "abc")
    assert run(queue.release()) == 0
    with pytest.raises(rt.Finished):
        put(queue, "late")
    with pytest.raises(rt.Finished, match="run name"):
        run(queue.acquire())
    assert get(queue, 2) == "ab"
    with pytest.raises(StopAsyncIteration):
        get(queue, 2)


def test_the_highest_priority_comes_first_and_ties_in_order(make):
    queue = make(use_priority_queue=True)
    for names, version in [("a", -1), ("bc", 2), ("d", 0), ("e", 2)]:
        put(queue, names, version=version)
    batch = run(queue.get_batch(5, 30))
    assert letters(batch) == "bceda"
    assert [experience.info["use_count"] for experience in batch] == [1] * 5
    assert queue.length() == 0


def test_a_full_priority_queue_drops_its_lowest_and_mirrors_all(make, tmp_path):
    queue = make(use_priority_queue=True, train_batch_size=1)
    put(queue, "a", "b", "c", version=1)
    put(queue, "d", version=0)
    assert queue.length() == 2
    assert get(queue, 2) == "bc"
    lines = (tmp_path / "buffer.jsonl").read_text().splitlines()
    assert [json.loads(line)["prompt_text"] for line in lines] == list("abcd")


def test_a_reused_group_sinks_until_closing_ends_reuse(make):
    queue = make(
        use_priority_queue=True, reuse_cooldown_time=0, replay_buffer_kwargs={"decay": 0.6}
    )
    put(queue, "a", version=1)
    put(queue, "b", version=0)
    batch = run(queue.get_batch(4, 30))
    assert letters(batch) == "aaba"
    assert [experience.info["use_count"] for experience in batch] == [1, 2, 1, 3]
    run(queue.release())
    assert get(queue, 2) == "ba"
    with pytest.raises(StopAsyncIteration):
        get(queue, 1)


def test_a_cooling_group_is_out_of_sight_and_takes_no_place(make):
    queue = make(use_priority_queue=True, capacity=1, reuse_cooldown_time=3600)
    put(queue, "a", version=5)
    assert get(queue, 1) == "a"
    assert (queue.length(), get(queue, 1, timeout=0.1)) == (0, "")
    put(queue, "b", version=0)
    assert get(queue, 1) == "b"


def test_a_waiting_reader_gets_a_group_that_has_cooled_down(make):
    queue = make(use_priority_queue=True, reuse_cooldown_time=0.3)
    put(queue, "a")
    assert get(queue, 2) == "aa"


def test_the_path_chooses_the_mirror(make, tmp_path, caplog):
    url = f"sqlite:///{tmp_path}/mirror.db"
    put(make(path=url), "ab")
    assert letters(make(DBWrapper, path=url).read(2)) == "ba"
    put(make(path=str(tmp_path / "mirror.txt")), "c")
    assert "no mirror" in caplog.text
    assert [path.name for path in tmp_path.iterdir()] == ["mirror.db"]


def test_bad_arguments_are_named(make):
    with pytest.raises(ValueError, match="'best'"):
        make(use_priority_queue=True, replay_buffer_kwargs={"priority_fn": "best"})
    with pytest.raises(ValueError, match="cache_dir"):
        QueueWrapper(stand_in_storage_config(), stand_in_buffer_config(None))
    with pytest.raises(TypeError, match="list of experiences"):
        run(make().put_batch("abc"))
    with pytest.raises(ValueError, match="batch_size"):
        get(make(), -1)
    with pytest.raises(rt.CodecError):
        run(make().put_batch([SimpleNamespace()]))


@pytest.fixture
def storage(monkeypatch):
    """Makes the queue of 0.6, for a stand-in of its host."""
    stand_in = ModuleType("trinity.common.experience")
    stand_in.Experience = StandInExperience
    monkeypatch.setattr("rl_transport.compat.trinity._experience._register", lambda module: None)
    monkeypatch.setitem(sys.modules, stand_in.__name__, stand_in)
    return lambda **fields: QueueStorage.get_wrapper(stand_in_storage_config(**fields))


def test_stale_experiences_are_dropped_also_from_a_split_group(storage):
    queue = storage()

    async def scenario():
        for names, version in [("abc", 1), ("d", 1), ("e", 2), ("f", 0), ("g", 3)]:
            await queue.put_batch.remote(rt.dumps(group(names, version)))
        first = await queue.get_batch.remote(1, timeout=30)
        return first, await queue.get_batch.remote(2, timeout=30, min_model_version=1.5)

    assert [letters(rt.loads(batch)) for batch in run(scenario())] == ["a", "eg"]


def test_a_limit_on_uses_ends_reuse(storage):
    replay = SimpleNamespace(
        enable=True,
        priority_fn="decay_limit_randomization",
        priority_fn_args={"use_count_limit": 2},
        reuse_cooldown_time=0,
    )
    queue = storage(replay_buffer=replay)
    queue.put_batch.remote(rt.dumps(group("a"))).result()
    assert letters(rt.loads(queue.get_batch.remote(2, 30).result())) == "aa"
    assert queue.length.remote().result() == 0


def in_child(url, run_name, cache_dir):
    trinity.install(url, run_name, heartbeat_timeout=2)
    return QueueWrapper(stand_in_storage_config(), stand_in_buffer_config(cache_dir))


def train(pipe, *place):
    queue = in_child(*place)
    pipe.send([get(queue, 2), get(queue, 3)])
    pipe.recv()


def test_a_killed_trainer_gives_back_its_last_batch(make, server, run_name, tmp_path, spawn):
    queue = make()
    put(queue, "ab", "cd", "ef", "gh")
    trainer = spawn(train, server.url, run_name, tmp_path)
    assert trainer.receive() == ["ab", "cde"]
    trainer.kill()
    eventually(lambda: queue.length() == 3)
    assert get(queue, 6) == "cdefgh"


def explore(pipe, *place):
    queue = in_child(*place)
    pipe.send(run(queue.acquire()))
    put(queue, "ab")
    pipe.send(None)
    pipe.recv()


def test_a_killed_explorer_does_not_keep_it_open(make, server, run_name, tmp_path, spawn, join):
    queue = make()
    explorer = spawn(explore, server.url, run_name, tmp_path)
    assert explorer.receive() == 1
    explorer.receive()
    explorer.kill()
    books = rt.Queue(join(), "queue-buffer")
    eventually(lambda: books.stats()["producers"] == 0)
    assert get(queue, 3, timeout=0.1) == ""
    assert run(queue.acquire()) == 1
    put(queue, "c")
    assert run(queue.release()) == 0
    assert get(queue, 3) == "abc"
    with pytest.raises(StopAsyncIteration):
        get(queue, 1)
