"""How the files in format-2-midway were written, by version 0.2.0. They must never be made again.

The process is ended in the middle of its work: each large call has stored its job and done only the
first page of it, and ranks are at different steps. It ran on Redis 7.0, so that every server loads
the dump, as `python -m tests.release.stored_2_midway FOLDER`.
"""

import json
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np

import rl_transport as rt
from tests.support import RedisProcess, eventually

RUN = "midway"
MANY = 2500
JOBS = ["drop", "end_lease", "erase", "evict", "free", "sample", "take", "write"]


def own_values():
    """Frames name these by the module in which the library has defined them."""
    (packed,) = rt.pack([{"tokens": np.arange(3)}])
    return [rt.Item("value", 7, version=2), rt.Step(1, 0.5, 1.0, False, True, {}, False), packed]


def table_of(run, name, *, is_full=True):
    table = rt.Table(run, name, stages={"train": ["cell"]})
    if is_full:
        table.write(range(MANY), {"cell": list(range(MANY))})
    return table


def large_calls(run):
    queues = [rt.Queue(run, name) for name in ("acknowledged", "taken")]
    for queue in queues:
        queue.put_many(range(MANY))
    fetcher, publisher = rt.TrainerFetcher(run), rt.RolloutPublisher(run, 0, 1)
    for number in range(MANY):
        publisher.store(number, confirm=False)
    publisher.flush()
    evicting, sampled = rt.ReplayBuffer(run, "evicting"), rt.ReplayBuffer(run, "sampled")
    for buffer in (evicting, sampled):
        buffer.add_many(range(MANY))
    evicting.configure(max_items=10)
    written = table_of(run, "written", is_full=False)
    dropped, erased = table_of(run, "dropped"), table_of(run, "erased")
    return [
        queues[0].get(MANY - 1).ack,
        lambda: queues[1].get(MANY - 1),
        fetcher.fetch(range(MANY - 1)).ack,
        lambda: evicting.add(MANY),
        lambda: sampled.sample(MANY),
        lambda: written.write(range(MANY), {"cell": list(range(MANY))}),
        lambda: dropped.drop(range(MANY - 1)),
        lambda: erased.erase(range(MANY - 1), ["cell"]),
    ]


def ranks_at_different_steps(run, folder):
    """Both ranks have trained step 0, which the checkpoints cover. Only rank 0 has read step 1."""
    named = [{"reader": "trainer", "rank": rank, "world_size": 2} for rank in range(2)]
    queues = [rt.Queue(run, "ranks", **options) for options in named]
    queues[0].put_many(range(12))
    tables = [rt.Table(run, "ranks", stages={"train": ["cell"]}, **options) for options in named]
    tables[0].write(range(12), {"cell": list(range(12))})
    for queue, table in zip(queues, tables, strict=True):
        queue.get(2).ack()
        table.take("train", 2).ack()
    states = {"queue": queues[0].state_dict(), "table": tables[0].state_dict()}
    (folder / "checkpoint.json").write_text(json.dumps(states))
    queues[0].get(2).ack()
    held = [tables[0].take("train", 2)]

    unnamed = [rt.Queue(run, "unnamed", rank=rank, world_size=2) for rank in range(2)]
    unnamed[0].put_many(range(8))
    unnamed[0].get(2).ack()
    held.append(unnamed[1].get(2))

    fetchers = [rt.TrainerFetcher(run, name="ranks", rank=rank, world_size=2) for rank in range(2)]
    with rt.RolloutPublisher(run, 0, 1, name="ranks") as publisher:
        for number in range(4):
            publisher.store(number)
    fetchers[0].fetch(range(4)).ack()

    weights = [rt.Weights(run, via="redis", rank=rank, world_size=2) for rank in range(2)]
    other = threading.Thread(target=weights[1].publish, args=({"second": np.ones(2)},))
    other.start()
    weights[0].publish({"first": np.zeros(2)})
    other.join()
    threading.Thread(target=weights[0].publish, args=({"first": np.ones(2)},), daemon=True).start()
    return queues, tables, unnamed, fetchers, weights, held


def write(server, folder):
    from rl_transport._run.member import Member

    run = rt.connect(server.url, RUN, heartbeat_timeout=2)
    rt.Queue(run, "own values").put_many(own_values())
    handles, calls = ranks_at_different_steps(run, folder), large_calls(run)
    Member._continue_jobs = lambda *arguments: threading.Event().wait()
    for call in calls:
        threading.Thread(target=call, daemon=True).start()

    def stored_jobs():
        keys = server.client.keys("*:jobs")
        return sorted(json.loads(server.client.lindex(key, 0))["name"] for key in keys)

    eventually(lambda: stored_jobs() == JOBS)
    server.client.save()
    return handles


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir()
    with tempfile.TemporaryDirectory() as directory:
        redis = RedisProcess(Path(directory))
        try:
            kept = write(redis, target)
            shutil.copy(Path(directory, "dump.rdb"), target)
        finally:
            redis.kill()
    os._exit(0)
