"""What holds for every object, and the mistakes that a newcomer makes."""

import inspect
import pickle
import re

import numpy as np
import pytest
import torch

import rl_transport as rt
from rl_transport import aio
from rl_transport._base.operations import operation
from rl_transport._objects.queue.slots import Slot
from rl_transport._run.handle import Handle
from tests.commands import ROOT

NO_OPERATIONS = {
    "Weights.follow",
    # These never talk to the server.
    "Batch.count",
    "Batch.index",
    "Batch.pack",
    "Batch.stack",
    "Slot.watch_entry",
    "TrajectoryBuffer.vector_writer",
    "TrajectoryBuffer.writer",
    # These hand all their work to one operation.
    "Run.stats",
    "Slot.close",
    # These only make an iterator, which gets each item from an operation.
    "Queue.batches",
    "ReplayBuffer.batches",
    "Service.batches",
    "Table.batches",
    "Table.watch",
    "TrainerFetcher.batches",
    "TrajectoryBuffer.batches",
}


def test_every_public_method_is_an_operation():
    """Outside an operation, the steps that clean up after an interrupt are silently left out."""
    wrappers = {operation(each).__code__ for each in (lambda: None, lambda: (yield))}
    classes = [found for name in rt.__all__ if inspect.isclass(found := getattr(rt, name))]
    handles = [kind for kind in classes if issubclass(kind, Handle)]
    assert {rt.EnvPool, rt.Queue} < set(handles)
    bare = {
        f"{kind.__name__}.{name}"
        for kind in (*handles, rt.Run, rt.Batch, Slot)
        for name, method in inspect.getmembers(kind, inspect.isfunction)
        if not name.startswith("_") and method.__code__ not in wrappers
    }
    assert bare == NO_OPERATIONS


def test_a_device_that_is_missing_consumes_nothing(join):
    queue = rt.Queue(join(), "queue")
    queue.put_many([torch.ones(1)] * 4)
    with pytest.raises(rt.CodecError, match="cuda:99"):
        queue.get(2, device="cuda:99", timeout=5)
    assert queue.dead_letters(copy=True, device="cpu") == []
    assert [item.attempt for item in queue.get(4, timeout=5)] == [1] * 4


def test_a_slot_takes_its_own_version_only(join):
    queue = rt.Queue(join(), "queue")
    with queue.reserve(version=1) as slot:
        with pytest.raises(ValueError, match="version"):
            slot.put("other", version=2)
        slot.put("own", version=1)
    assert [(item.value, item.version) for item in queue.get()] == [("own", 1)]


def test_a_run_sums_the_statistics_of_its_objects(join):
    run = join()
    rt.Queue(run, "queue").put(1)
    rt.ReplayBuffer(run, "replay").add_many([1, 2])
    assert run.stats()["items"] == run.stats()["produced"] == 3


def test_columns_given_as_a_set_have_one_order(join):
    columns = {f"column {number}" for number in range(20)}
    rt.Table(join(), "table", stages={"stage": columns})
    table = rt.Table(join(), "table", stages={"stage": sorted(columns)})
    table.write([0], {column: [0] for column in columns})
    assert list(table.take("stage", 1).values[0]) == sorted(columns)


def test_pickling_a_handle_points_to_the_run(join):
    with pytest.raises(TypeError, match="run"):
        pickle.dumps(rt.Queue(join(), "queue"))


def test_collate_takes_a_batch_for_its_values(join):
    queue = rt.Queue(join(), "queue")
    queue.put_many([np.arange(1), np.arange(3)])
    padded, lengths = rt.collate(queue.get(2))
    assert (padded.tolist(), lengths.tolist()) == ([[0, 0, 0], [0, 1, 2]], [1, 3])


def test_aio_has_the_same_errors():
    assert (aio.Timeout, aio.Finished) == (rt.Timeout, rt.Finished)


def test_no_pattern_is_compiled_during_a_call():
    """`re` takes a signal handler's IndexError for the end of the pattern, and caches that."""
    compiles = re.compile(r"^ +.*\bre\.(compile|search|(full)?match|find\w+|subn?|split)\(", re.M)
    sources = [path for path in (ROOT / "rl_transport").rglob("*.py") if "_tools" not in path.parts]
    assert sources and [path for path in sources if compiles.search(path.read_text())] == []
