"""How the files in format-2 were written, by version 0.2.0. They must never be made again.

It ran as `python -m tests.release.stored_2 FOLDER`, with Redis 7.0 so that every server loads them.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import rl_transport as rt
from tests.support import RedisProcess

RUN = "stored"
STAGES = {"rollout": ["prompt"], "train": ["prompt", "response"]}


def value(number):
    """Every third is too large for a record."""
    return {
        "obs": np.full((3000 if number % 3 == 0 else 2, 4), number, np.float32),
        "reward": np.float32(number / 2),
        "info": {"text": f"é{number}", "pair": (number, None), "big": 2**70 + number},
    }


def model(version):
    weights = np.zeros(40_000, np.float32)
    weights[:version] = 1 + np.arange(version)
    return {"layer": weights, "step": version}


def step(number):
    frame = np.full((40, 40), number, np.uint8)
    return {"obs": frame, "action": number % 3, "reward": float(number)}


def write(run, folder):
    publisher = rt.RolloutPublisher(run, 0, 1, via="redis", compress=True)
    queue, replay = (
        rt.Queue(run, "samples", compress=True),
        rt.ReplayBuffer(run, "replay", max_items=9),
    )
    for number in range(4):
        publisher.store(value(number), version=number)
        queue.put(value(number), version=number)
        replay.add(value(number), priority=number + 1)
    rt.archive(replay, folder / "replay.parquet")
    rt.archive(replay, folder / "replay.jsonl")
    rt.archive(queue, folder / "queue.parquet", drain=True)

    weights = rt.Weights(run, delta=True, via="redis")
    for version in range(1, 6):
        weights.publish(model(version))
        if version == 2:
            weights.retain(version)

    buffer = rt.TrajectoryBuffer(run, "steps", sampler="prioritized")
    with buffer.writer() as writer:
        for number in range(6):
            writer.append(step(number), version=7)
        writer.end({"obs": step(6)["obs"]}, terminated=True)
    buffer.flush()
    buffer.set_priorities(range(6), [0, 0, 0, 0, 1, 0])
    buffer.flush()
    rt.archive(buffer, folder / "steps.parquet")

    table = rt.Table(run, "rows", stages=STAGES, group_size=2, lease_timeout={"rollout": 600})
    table.add_groups([0, 1, 2, 5], shared={"prompt": list("abcd")})
    table.drop([10])
    for version in (1, 1, 9):
        batch = table.take("rollout", 2)
        table.write(batch.keys, {"response": [[1, 2], [3]]}, completes=batch, version=version)
    trainer = rt.Table(run, "rows", reader="trainer")
    trainer.take("train", 2).ack()
    (folder / "checkpoint.json").write_text(json.dumps(trainer.state_dict()))


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir()
    with tempfile.TemporaryDirectory() as directory:
        server = RedisProcess(Path(directory))
        with rt.connect(server.url, RUN) as joined:
            write(joined, target)
        server.client.save()
        server.kill()
        shutil.copy(Path(directory, "dump.rdb"), target)
