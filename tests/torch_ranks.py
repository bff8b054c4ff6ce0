"""What each rank runs under torchrun: it trains on each kind of source, and writes what it saw."""

import json
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import rl_transport as rt
from rl_transport.torch import RolloutDataset


def train(batches):
    """Each step is a collective, so unequal step counts would hang or pair up the wrong steps."""
    seen = []
    for step, batch in enumerate(batches):
        total = torch.tensor(step)
        dist.all_reduce(total)
        assert total == step * dist.get_world_size()
        seen.append(batch["x"].tolist())
    return seen


def warnings_for(source):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        iter(RolloutDataset(source, 1))
    return [str(warning.message) for warning in caught]


def main(url, name, directory):
    dist.init_process_group("gloo")
    ranks = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
    report = {}
    with rt.connect(url, name) as run:
        sources = {
            "episodes": (rt.TrainerFetcher(run, **ranks), {}),
            "queue": (rt.Queue(run, "queue", **ranks), {}),
            "table": (rt.Table(run, "table", **ranks), {"stage": "train"}),
            "replay": (rt.ReplayBuffer(run, "replay"), {"steps": 3}),
        }
        dist.barrier()
        sources["episodes"][0].finish()  # an end from before they opened is not theirs
        for kind, (source, options) in sources.items():
            dataset = RolloutDataset(source, 2, timeout=60, **options)
            report[kind] = {"seen": train(dataset), "remainder": dataset.remainder}

        # Only one rank runs out of patience.
        starved = rt.Queue(run, "starved", **ranks)
        try:
            train(RolloutDataset(starved, 1, timeout=600 if ranks["rank"] else 0.2, steps=1))
        except rt.Timeout as error:
            report["timeout"] = str(error)

        report["warnings"] = {
            "ranked": warnings_for(starved),
            "unranked": warnings_for(rt.Queue(run, "queue")),
            "replay": warnings_for(sources["replay"][0]),
        }
        dist.barrier()
    Path(directory, f"{ranks['rank']}.json").write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
