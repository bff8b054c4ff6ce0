"""Makes a small stored run that has every kind of object.

    python -m tests.release.stored DIRECTORY

A directory that has been released is never made again: later versions must open it as it is. Use
Redis 7.0, whose snapshots every supported server can load.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import rl_transport as rt
from tests.support import RedisProcess

RUN = "stored run"
STAGES = {"rollout": ["prompt"], "train": ["prompt", "response"]}


def value(number):
    """Every third one is too large for a record."""
    obs = np.full((3000 if number % 3 == 0 else 4, 2), number, np.float32)
    return {"obs": obs, "note": f"naïve {number}", "pair": (number, None), "big": 2**70 + number}


class Counter:
    def reset(self, seed=None):
        return seed, {}


def store_episodes(run):
    fetcher = rt.TrainerFetcher(run, max_bytes="1MB")
    for worker in range(2):
        with rt.RolloutPublisher(run, worker, 2, via="redis") as publisher:
            for number in range(worker, 6, 2):
                publisher.store(value(number), steps=number, version=7)
    fetcher.fetch([0, 1]).ack()
    fetcher.request([6])
    weights = rt.Weights(run, via="redis")
    for number in (2, 3):
        weights.publish(value(number))


def store_queue(run):
    """Returns the trainer's checkpoint, which covers items 0 and 1."""
    queue = rt.Queue(run, "samples", groups=["default", "audit"], max_attempts=1)
    for number in range(6):
        queue.put(value(number), version=number)
    queue.get(group="audit").release()
    trainer = rt.Queue(run, "samples", reader="trainer")
    trainer.get(2).ack()
    state = trainer.state_dict()
    trainer.get(2).ack()
    return state


def store_table(run):
    table = rt.Table(run, "rows", stages=STAGES, group_size=2)
    rows = table.allocate(4)
    table.write(rows, shared={"prompt": [value(0), value(1)]})
    responses = [np.arange(row + 1) for row in rows]
    partial = [False, False, False, True]
    table.write(rows, {"response": responses}, partial=partial, completes=table.take("rollout", 4))
    table.log("reward", 0.5, append=True)


def store_the_rest(run):
    replay = rt.ReplayBuffer(run, "replay", sampler="prioritized", max_items=3)
    replay.add_many(map(value, range(4)), priorities=[9, 1, 3, 4])
    with rt.EnvPool(run, 1, make_env=Counter, threads=1) as pool:
        pool.reset(seeds=5)
        pool.receive()


def main(directory):
    directory.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        server = RedisProcess(Path(scratch))
        try:
            with rt.connect(server.url, RUN) as run:
                store_episodes(run)
                state = store_queue(run)
                store_table(run)
                store_the_rest(run)
                rt.archive(rt.ReplayBuffer(run, "replay"), directory / "replay.jsonl")
            for key in server.client.keys("*:member:*"):
                if server.client.type(key) == b"hash" and server.client.hexists(key, "host"):
                    server.client.hset(key, "host", "example")
            server.client.save()
        finally:
            server.kill()
        shutil.copy(Path(scratch) / "dump.rdb", directory)
    (directory / "checkpoint.json").write_text(json.dumps(state) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
