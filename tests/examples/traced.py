"""Runs an example and records what it does: python -m tests.examples.traced EXAMPLE ARGUMENTS...

Version labels are used again after a resume, so each publication also carries an origin: the number
of the job's start, and the label. Workers copy the origin that they have loaded into their data.

$TRACE is the file for the records, and $TRACE_START the start's number. $TRACE_HOLD, such as
"saving 2", stops the trainer at its second record of that kind.
"""

import collections
import importlib
import json
import os
import sys
import threading
import zlib
from pathlib import Path

import numpy as np
import torch

import rl_transport as rt
from rl_transport._objects.trajectories.writer import TrajectoryWriter
from tests.examples import tiny_model

START, RANK = int(os.environ["TRACE_START"]), int(os.environ.get("RANK", 0))
LABELS = 10**6  # an origin travels as start * LABELS + label
counts = collections.Counter()
state = {}


def record(kind, **fields):
    with open(os.environ["TRACE"], "a") as trace:
        trace.write(json.dumps({"kind": kind, "start": START, "rank": RANK, **fields}) + "\n")
    counts[kind] += 1
    if os.environ.get("TRACE_HOLD") == f"{kind} {counts[kind]}":
        threading.Event().wait()


def wrapped(original, wrapper):
    return lambda *arguments, **options: wrapper(original, *arguments, **options)


def around(owner, *names):
    """Replace methods with `wrapper(original, self, ...)`."""

    def install(wrapper):
        for name in names:
            setattr(owner, name, wrapped(getattr(owner, name), wrapper))
        return wrapper

    return install


@around(rt.Weights, "publish")
def publish(original, weights, value, *, version):
    tensors, digest = dict(value), 0
    for tensor in tensors.values():
        own = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        digest = zlib.crc32(own.float().numpy().tobytes(), digest)
    state["version"] = version
    record("publishing", version=version, digest=digest)
    tensors["origin"] = torch.tensor([START * LABELS + version])
    return original(
        weights, tensors if isinstance(value, dict) else iter(tensors.items()), version=version
    )


@around(rt.Weights, "latest", "poll")
def load(original, weights, *, into):
    if not hasattr(into, "origin"):
        into.register_buffer("origin", torch.tensor([-1]))
    item = original(weights, into=into)
    state["loaded"] = int(into.origin)
    return item


def origin():
    if state.get("played") != state["loaded"]:
        state["played"] = state["loaded"]
        record("played", origin=divmod(state["loaded"], LABELS))
    return state["loaded"]


def trained(origins, **fields):
    pairs = [divmod(each, LABELS) for each in np.unique(origins).tolist()]
    record("trained", version=state["version"], origins=pairs, **fields)


@around(rt.RolloutPublisher, "store")
@around(TrajectoryWriter, "append")
def write_value(original, writer, value, **options):
    return original(writer, {**value, "origin": origin()}, **options)


@around(rt.Table, "write")
def write_rows(original, table, rows, columns, **options):
    if "response" in columns:
        columns = {**columns, "origin": [origin()] * len(rows)}
    return original(table, rows, columns, **options)


@around(rt.TrainerFetcher, "fetch")
def fetch(original, *arguments, **options):
    batch = original(*arguments, **options)
    trained([episode["origin"] for episode in batch.values])
    return batch


@around(rt.TrajectoryBuffer, "transitions")
def transitions(original, *arguments, **options):
    sample = original(*arguments, **options)
    trained(sample.data["origin"])
    return sample


@around(rt.Table, "take")
def take(original, table, stage, *arguments, **options):
    batch = original(table, stage, *arguments, **options)
    if stage == "train":
        items = [item for item in batch if not item.is_filler]
        trained([item.value["origin"] for item in items], rows=[item.key for item in items])
    return batch


@around(rt.TrajectoryBuffer, "clear")
def clear(original, buffer):
    if "TRACE_KEEP_STEPS" not in os.environ:  # the mistake that shows that the audit can fail
        original(buffer)


@around(Path, "replace")
def replace(original, path, target):
    """A checkpoint counts from the moment at which a file gets one of these names."""
    if Path(target).name not in ("trainer.pt", "learner.pt", "progress.json"):
        return original(path, target)
    record("saving")
    result = original(path, target)
    record("saved")
    return result


if __name__ == "__main__":
    example = importlib.import_module(f"scripts.examples.{sys.argv.pop(1)}")
    if hasattr(example, "STAGES"):
        example.STAGES["train"].append("origin")
        example.load_tokenizer, example.load_model = tiny_model.Tokenizer, tiny_model.load
    example.main()
