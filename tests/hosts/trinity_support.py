"""What the tests of both versions of Trinity-RFT share."""

import json
import random

import torch
from trinity.common.experience import EID, Experience


def group(task, size=1, version=0):
    return [
        Experience(
            eid=EID(task=task, run=run, suffix="-"),
            tokens=torch.arange(6, dtype=torch.int32) + task,
            logprobs=torch.full((4,), -0.25),
            prompt_length=2,
            reward=float(run),
            prompt_text=f"tâche {task}",
            response_text="…",
            info={"model_version": version, "use_count": 0},
        )
        for run in range(size)
    ]


def tasks(experiences):
    return [experience.eid.task for experience in experiences]


def contents(experiences):
    def plain(value):
        if isinstance(value, dict):
            return {name: plain(field) for name, field in value.items()}
        return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value

    return [plain(vars(each)) for each in experiences]


def lines(path):
    """Without the use count: the host's mirror may see a group after its first use."""
    found = [json.loads(line) for line in path.read_text().splitlines()]
    return [{**line, "info": {**line["info"], "use_count": None}} for line in found]


def random_calls(seed, count=200):
    """("put", task, size, version) and ("get", batch size)."""
    chance = random.Random(seed)
    for task in range(count):
        if chance.random() < 0.55:
            yield "put", task, chance.randint(1, 4), chance.randint(0, 3) + task // 20
        else:
            yield "get", chance.randint(1, 4)
