"""A job that ends well logs no warning, and its workers end without an error."""

import contextlib
import functools
import subprocess
import sys

import numpy as np
import pytest

import rl_transport as rt

WRITERS = {
    "queue": 'functools.partial(rt.Queue(run, "data").put, 1, confirm=False)',
    "replay": 'functools.partial(rt.ReplayBuffer(run, "data").add, 1, confirm=False)',
    "steps": 'functools.partial(rt.TrajectoryBuffer(run, "data").writer().append, {"obs": 1.0})',
    "episodes": "functools.partial(rt.RolloutPublisher(run, 0, 1).store, 1, confirm=False)",
}
ENDINGS = {
    "caught around the run": "with contextlib.suppress(rt.Finished), run:\n  while True: write()",
    "caught in the run": "with run, contextlib.suppress(rt.Finished):\n  while True: write()",
    "left open": "with contextlib.suppress(rt.Finished):\n  while True: write()",
    "left open before hearing": "input()\nwith contextlib.suppress(rt.Finished): write()",
    "exit": "with run:\n  input()\n  with contextlib.suppress(rt.Finished): write()\n  sys.exit()",
}


@pytest.mark.parametrize(
    "kind", [k if k == "steps" else pytest.param(k, marks=pytest.mark.slow) for k in WRITERS]
)
def test_writers_that_finish_has_stopped(kind, join, server, run_name, caplog):
    program = (
        "import contextlib, functools, logging, sys, rl_transport as rt\n"
        "logging.basicConfig()\n"
        f"run = rt.connect({server.url!r}, {run_name!r})\n"
        f"write = {WRITERS[kind]}\nwrite()\nprint(flush=True)\n"
    )
    run = join()
    opener = {"queue": rt.Queue, "replay": rt.ReplayBuffer, "steps": rt.TrajectoryBuffer}.get(kind)
    handle = opener(run, "data") if opener else rt.TrainerFetcher(run)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with contextlib.ExitStack() as stack:
        workers = {}
        for index, (name, ending) in enumerate(ENDINGS.items()):
            own = program.replace("(run, 0, 1)", f"(run, 0, 1, name='e{index}')")
            workers[name] = subprocess.Popen([sys.executable, "-c", own + ending], **pipes)
            stack.callback(workers[name].kill)
        for worker in workers.values():
            worker.stdout.readline()
        handle.finish()
        for index in range(len(ENDINGS)) if kind == "episodes" else ():
            rt.TrainerFetcher(run, name=f"e{index}").finish()
        ends = {name: (w.communicate(b"\n", 60)[1], w.returncode) for name, w in workers.items()}
    assert ends == dict.fromkeys(ENDINGS, (b"", 0))
    assert caplog.messages == []


@pytest.mark.parametrize("kind", ["queue", "table", "episodes"])
def test_ranks_that_cannot_share_the_last_item(kind, join, background, caplog):
    run, ranks = join(), [{"rank": rank, "world_size": 2} for rank in range(2)]
    if kind == "queue":
        source = rt.Queue(run, "data")
        source.put_many(range(3))
        reads = [rt.Queue(join(), "data", **rank).batches(1) for rank in ranks]
    elif kind == "table":
        table = functools.partial(rt.Table, name="data", stages={"train": ["x"]})
        source = table(run)
        source.write(source.allocate(3), {"x": np.arange(3)})
        reads = [table(join(), **rank).batches("train", 1) for rank in ranks]
    else:
        publisher, source = rt.RolloutPublisher(run, 0, 1), rt.TrainerFetcher(run)
        for number in range(3):
            publisher.store(number)
        reads = [rt.TrainerFetcher(join(), **rank).batches(1) for rank in ranks]
    source.finish()

    def count(batches):
        return len([batch.ack() for batch in batches])

    assert [each.result(60) for each in [background(count, read) for read in reads]] == [1, 1]
    assert caplog.messages == []


def test_steps_that_come_too_late_are_still_raised(join, caplog):
    buffer = rt.TrajectoryBuffer(join(), "data")
    writer = buffer.writer()
    writer.append({"obs": 0.0})
    buffer.finish()
    writer.extend({"obs": np.zeros(3)})
    with pytest.raises(rt.Finished) as end:
        buffer.flush()
    assert list(end.value.unconfirmed) == [1, 2, 3]
    assert caplog.messages == []
