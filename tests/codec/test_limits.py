"""Values that are small in memory and huge as a frame are refused before they are written out."""

import dataclasses
import resource
from pathlib import Path

import numpy as np
import pytest

import rl_transport as rt


@dataclasses.dataclass
class Pair:
    first: object
    second: object


def doubled(wrap, leaf=1.0):
    for _ in range(40):
        leaf = wrap(leaf)
    return leaf


HUGE = {
    "lists": lambda: doubled(lambda x: [x, x]),
    "tuples": lambda: doubled(lambda x: (x, x)),
    "dicts": lambda: doubled(lambda x: {"a": x, "b": x}),
    "dataclasses": lambda: doubled(lambda x: Pair(x, x)),
    "text": lambda: ["x" * 1000] * 10**7,
    "keys": lambda: [{"x" * 1000: 1}] * 10**7,
    "bytes": lambda: [b"x" * 2**27] * 600,
    "arrays": lambda: [np.zeros(2**27, np.uint8)] * 600,
}


def refuse(pipe, name):
    value = HUGE[name]()
    room = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 2**30
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    try:
        rt.dumps(value)
    except Exception as error:
        pipe.send(error)


@pytest.mark.parametrize("name", HUGE)
def test_a_huge_value_is_refused_in_little_memory(spawn, name):
    error = spawn(refuse, name).receive()
    assert isinstance(error, rt.CodecError) and ("256 MiB" in str(error) or "64 GiB" in str(error))


def test_a_value_that_repeats_a_part_within_the_limits_travels():
    row = list(range(1000))
    value = {"rows": [row] * 5000, "text": ["é" * 2000] * 100}
    assert rt.loads(rt.dumps(value)) == value
