"""`max_bytes` bounds what Redis really spends, also on very small items."""

import contextlib
import json

import pytest

import rl_transport as rt

BUDGET = 2 * 10**6


def fill_queue(run):
    queue = rt.Queue(run, "queue", max_bytes=BUDGET, when_full="raise")
    with pytest.raises(rt.Full, match="bookkeeping"):
        queue.put_many(range(50_000))
    return queue


def fill_queue_one_by_one(run):
    queue = rt.Queue(run, "queue", max_bytes=BUDGET, when_full="raise")
    with pytest.raises(rt.Full):
        for number in range(50_000):
            queue.put(number)
    return queue


def overflow_queue(run):
    queue = rt.Queue(run, "queue", max_bytes=BUDGET, when_full="drop_oldest")
    assert queue.put_many(range(8000)) > 0
    return queue


def fill_replay(run):
    buffer = rt.ReplayBuffer(run, "replay", max_bytes=BUDGET, sampler="prioritized")
    buffer.add_many(range(20_000))
    return buffer


def fill_episodes(run):
    fetcher, publisher = rt.TrainerFetcher(run, max_bytes=BUDGET), rt.RolloutPublisher(run, 0, 1)
    with contextlib.suppress(rt.Timeout):
        for number in range(50_000):
            publisher.store(number, timeout=1)
    return fetcher


@pytest.mark.parametrize(
    "fill", [fill_queue, fill_queue_one_by_one, overflow_queue, fill_replay, fill_episodes]
)
def test_small_items_take_no_more_memory_than_the_budget(server, join, run_name, fill):
    stored = fill(join()).stats()["items"]
    keys = server.client.keys(f"rlt:*{run_name}*")
    used = sum(server.client.memory_usage(key, samples=0) or 0 for key in keys)
    assert stored > 3000 and used <= BUDGET


def test_a_snapshot_that_filled_its_budget_without_bookkeeping_loads_whole(join, tmp_path):
    run, path = join(), tmp_path / "snapshot.jsonl"
    saved = rt.ReplayBuffer(run, "saved", max_bytes=BUDGET)
    saved.add_many(range(1000))
    rt.archive(saved, path)
    size = saved.stats()["bytes"]
    text = path.read_text()
    path.write_text(text.replace(json.dumps(BUDGET), json.dumps(size)))
    restored = rt.ReplayBuffer(run, "restored")
    assert rt.load(path, restored) == 1000
    assert [value for page in restored.scan() for value in page.values] == list(range(1000))
    restored.add(1000)  # it has the snapshot's limit, which now counts the bookkeeping
    assert restored.stats()["items"] < 1000
