"""Named tuples, enums, dataclasses and tensorclasses, which travel by their class's name."""

import collections
import contextlib
import dataclasses
import pickle
import subprocess
import sys
import types
from typing import Any

import numpy as np
import pytest
import torch
from tensordict import tensorclass

import rl_transport as rt
from rl_transport._tools.archive.outline import outline
from rl_transport._tools.observe.structure import header_of, structure
from rl_transport._values.codec import frame as layout
from tests.codec.compare import round_trip
from tests.codec.frames import format_2, tag
from tests.codec.strategies import Ending, Pair, Step

Renamed = collections.namedtuple("Transition", "obs")
calls = []


@dataclasses.dataclass
class Scaled:
    reward: float

    def __post_init__(self):
        calls.append("post_init")
        self.doubled = 2 * self.reward

    def __setattr__(self, name, value):
        calls.append("setattr")
        super().__setattr__(name, value)

    @dataclasses.dataclass
    class Inner:
        value: int


@dataclasses.dataclass(eq=False)
class Node:
    board: Any
    parent: Any = None
    children: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Cached:
    cache: Any

    def __getstate__(self):
        return {"cache": None}


@tensorclass
class Rollout:
    obs: torch.Tensor
    task: str
    hidden: torch.Tensor = None


@pytest.fixture
def module(tmp_path, monkeypatch):
    """A module that can be imported, and is."""
    source = "import dataclasses\n@dataclasses.dataclass\nclass Step:\n    obs: int\n"
    (tmp_path / "simulator_types.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("simulator_types")
    sys.modules.pop("simulator_types", None)


def instance(name, form, fields, others=None):
    return format_2([tag(layout.INSTANCE), name, form, fields, others, True])


def test_no_constructor_or_setter_runs_and_what_they_added_arrives():
    frame = rt.dumps(Scaled(1.5))
    calls.clear()
    assert vars(rt.loads(frame)) == {"reward": 1.5, "doubled": 3.0} and not calls


def test_a_class_is_found_inside_another_and_under_a_variable_of_another_name():
    assert round_trip([Scaled.Inner(1), Renamed(2)]) == [Scaled.Inner(1), Renamed(2)]
    assert type(round_trip(Renamed(2))) is Renamed


def test_a_tensorclass_keeps_its_batch_size_and_its_other_fields():
    got = round_trip(Rollout(torch.arange(6).view(3, 2), "stack", batch_size=[3]))
    assert type(got) is Rollout and got.batch_size == (3,)
    assert (got[1].obs.tolist(), got.task, got.hidden) == ([2, 3], "stack", None)


def test_a_class_from_inside_a_function_is_refused_with_the_remedy():
    @dataclasses.dataclass
    class Local:
        obs: int

    with pytest.raises(rt.CodecError, match=r"value\[0\].*Local.*top of a module"):
        rt.dumps([Local(1)])


def test_an_unknown_class_imports_nothing_and_stays_stored(join, module):
    queue = rt.Queue(join(), "steps")
    queue.put(module.Step(7))
    del sys.modules["simulator_types"]
    with pytest.raises(rt.CodecError, match="import 'simulator_types' before reading"):
        queue.get(1, timeout=5)
    assert "simulator_types" not in sys.modules
    imported = __import__("simulator_types")
    assert queue.get(1, timeout=5).values == [imported.Step(7)]


@pytest.mark.parametrize(("writer", "reader"), [(True, False), (False, True), (True, True)])
def test_a_read_imports_only_if_both_ends_allow_pickle(module, writer, reader):
    frame = rt.dumps(module.Step(7), allow_pickle=writer)
    del sys.modules["simulator_types"]
    with contextlib.suppress(rt.CodecError):
        assert rt.loads(frame, allow_pickle=reader).obs == 7
    assert ("simulator_types" in sys.modules) == (writer and reader)


def test_a_lazy_module_is_not_asked_for_the_class(monkeypatch):
    lazy = types.ModuleType("lazy")
    lazy.__getattr__ = calls.append
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    calls.clear()
    with pytest.raises(rt.CodecError, match="has no such class"):
        rt.loads(instance("lazy:Step", "dataclass", {}))
    assert not calls


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (instance("subprocess:Popen", "dataclass", {}), "but not here"),
        (instance("builtins:print", "dataclass", {}), "no such class"),
        (instance(f"{Pair.__module__}:Pair", "dataclass", {}), "but not here"),
        (instance(f"{Pair.__module__}:Pair", "named tuple", {"left": 1}), r"\['left', 'right'\]"),
        (instance(f"{Step.__module__}:Step", "dataclass", {"old": 1}), r"\['old'\].*\['obs'"),
        (instance(f"{Ending.__module__}:Ending", "enum", "CRASHED"), "no member 'CRASHED'"),
        (instance(7, "enum", "CRASHED"), "malformed"),
    ],
    ids=range(7),
)
def test_a_class_that_differs_from_the_writers_is_named(frame, message):
    with pytest.raises(rt.CodecError, match=message):
        rt.loads(frame)


def test_a_class_of_the_main_script_travels_both_ways_under_spawn(tmp_path):
    (script := tmp_path / "main.py").write_text("""
import concurrent.futures, dataclasses, multiprocessing
import rl_transport as rt

@dataclasses.dataclass
class Step:
    obs: int

def child(frame):
    return rt.dumps(Step(rt.loads(frame).obs + 1))

if __name__ == "__main__":
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert rt.loads(pool.submit(child, rt.dumps(Step(1))).result()) == Step(2)
""")
    subprocess.run([sys.executable, script], check=True)


def test_objects_that_refer_to_each_other_need_pickle_and_then_stay_linked():
    root = Node(np.zeros(3))
    root.children += [Node(np.ones(3), root), Node(np.ones(3), root)]
    value = [np.arange(2), root, np.arange(3)]
    with pytest.raises(rt.CodecError, match="contains itself"):
        rt.dumps(value)
    before, got, after = rt.loads(rt.dumps(value, allow_pickle=True), allow_pickle=True)
    assert [child.parent for child in got.children] == [got, got]
    assert (before.tolist(), after.tolist()) == ([0, 1], [0, 1, 2])


def test_a_class_with_its_own_way_to_be_pickled_keeps_it_where_pickle_is_allowed():
    frame = rt.dumps(Cached("large"), allow_pickle=True)
    assert rt.loads(frame, allow_pickle=True) == pickle.loads(pickle.dumps(Cached("large")))
    assert round_trip(Cached("large")) == Cached("large")


def test_tools_describe_an_instance_without_its_class(module):
    frame = rt.dumps(module.Step(7))
    del sys.modules["simulator_types"]
    assert outline(frame).value == {"obs": 7}
    assert structure(header_of(frame))["type"] == "simulator_types.Step"
