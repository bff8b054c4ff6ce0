"""Running a command in this process, and a run that has every kind of object."""

import json
import sys
import textwrap

import numpy as np
from click.testing import CliRunner

import rl_transport as rt
from rl_transport._tools.cli import main

HOSTILE = '[bold]a\x1b[31m\n"{b}" :smile:'
SLEEPS = "print('up', os.getpid()); time.sleep(100)"


def python(code):
    """The words of a command that runs this."""
    prelude = "import os, signal, subprocess, sys, time\n"
    return [sys.executable, "-c", prelude + textwrap.dedent(code)]


def command(url, *words, code=0, answer=None, **environment):
    """What the command printed, on both streams."""
    arguments = [words[0], "--url", url, *map(str, words[1:])]
    result = CliRunner().invoke(main, arguments, answer, environment, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def as_json(url, *words, code=0):
    return json.loads(command(url, *words, "--json", code=code))


def line_with(text, output):
    """The one line that starts with `text`, with single spaces."""
    lines = [" ".join(line.split()) for line in output.splitlines()]
    (line,) = (line for line in lines if line.startswith(f"{text} "))
    return line


def furnish(run):
    """Stores something in each kind of object that keeps things. Returns the handles."""
    weights, publisher = rt.Weights(run), rt.RolloutPublisher(run, 0, 1)
    weights.publish({"layer": np.zeros((4, 2), np.float32)})
    for _ in range(3):
        publisher.store({"obs": np.zeros((5, 3), np.uint8)}, version=1, steps=5)
    queue = rt.Queue(run, "jobs", max_items=2, when_full="drop_oldest", groups=["train", "log"])
    queue.put_many([{"n": n} for n in range(3)])
    table = rt.Table(run, "rows", stages={"reward": ["prompt"], "train": ["prompt", "score"]})
    table.write(table.allocate(2), {"prompt": [np.arange(3), np.arange(7)]})
    replay = rt.ReplayBuffer(run, "memory")
    replay.add((1.5, "text"))
    return weights, publisher, queue, table, replay
