"""How the files in format-3 were written, by version 0.3.0. They must never be made again.

It ran as `python -m tests.release.stored_3 FOLDER`, with Redis 7.0 so that every server loads them.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import rl_transport as rt
from tests.release.stored_2 import RUN, STAGES, model
from tests.support import RedisProcess

COUNT = 300
"""More than one bundle holds."""


def value(number):
    return {"obs": np.full(1 + number % 7, number, np.float32), "info": {"text": f"é{number}"}}


def write_bundles(run):
    """Each object has bundles that are partly freed."""
    publisher, fetcher = rt.RolloutPublisher(run, 1, 2, via="redis"), rt.TrainerFetcher(run)
    for number in range(1, 2 * COUNT, 2):
        assert publisher.store(value(number), version=number, steps=3, confirm=False) == number
    publisher.flush()
    fetcher.fetch([1, 101, 103]).ack()

    queue = rt.Queue(run, "samples", max_attempts=1)
    queue.put_many(map(value, range(COUNT)), version=4)
    queue.get(10).ack()
    queue.get().release()
    return queue.get(5)


def write_table(run, folder):
    table = rt.Table(run, "rows", stages=STAGES, group_size=4, max_lag=1, per_version=2)
    table.add_groups(range(4), shared={"prompt": list("abcd")})
    for kept in 4, 3, 2:
        batch = table.take("rollout", 4, version=0)
        responses = {"response": [np.arange(1 + row) for row in batch.keys[:kept]]}
        table.write(batch.keys[:kept], responses, completes=batch, version=0, trim=True)
    trainer = rt.Table(run, "rows", reader="trainer")
    trainer.take("train", 4, version=0).ack()
    (folder / "checkpoint.json").write_text(json.dumps(trainer.state_dict()))


def write_steps(run, folder):
    """An observation is ten times its environment plus its time. Only the second one ends."""
    buffer = rt.TrajectoryBuffer(run, "steps")
    with buffer.vector_writer(2, autoreset="same_step") as writer:
        for time in range(4):
            writer.append(
                {"obs": np.array([time, 10 + time]), "reward": np.ones(2)},
                terminated=np.array([False, time == 1]),
                truncated=np.zeros(2, bool),
                last={"obs": np.array([-1, 99])},
                version=7,
            )
    rt.archive(buffer, folder / "steps.parquet")


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir()
    with tempfile.TemporaryDirectory() as directory:
        server = RedisProcess(Path(directory))
        with rt.connect(server.url, RUN) as joined:
            joined.begin()
            rt.Weights(joined, via="redis").publish(model(3), version=3)
            write_table(joined, target)
            write_steps(joined, target)
            leased = write_bundles(joined)
            leased.put_back()
        server.client.save()
        server.kill()
        shutil.copy(Path(directory, "dump.rdb"), target)
