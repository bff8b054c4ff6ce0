"""Targets that hold plain objects, plain values, TensorDicts and JAX arrays."""

import dataclasses
import types
from collections import deque, namedtuple

import numpy as np
import pytest

from tests.weights.support import fills, refuses


@pytest.fixture
def join(join):
    return lambda: join(allow_pickle=True)


class Normaliser:
    def __init__(self, mean, count):
        self.mean, self.count, self.itself = np.full(2, mean, float), count, self
        self.recent = deque([count], maxlen=2)


@pytest.mark.parametrize("view", [lambda each: each, vars], ids=["object", "attributes"])
def test_a_plain_object_is_filled_in_place(pair, view):
    ours = Normaliser(0, 1e-4)
    mean, recent = ours.mean, ours.recent
    fills(pair, {"rms": view(Normaliser(7, 500))}, {"rms": ours})
    assert (mean.tolist(), ours.count, list(recent)) == ([7, 7], 500, [500])
    assert ours.mean is mean and ours.itself is ours


def test_an_object_that_does_not_fit_names_its_attribute(pair):
    ours, theirs = Normaliser(0, 1), Normaliser(7, 500)
    theirs.mean = np.ones(3)
    refuses(pair, [theirs], [ours], r"into\[0\]\.mean has the shape")
    refuses(pair, ["text"], [ours], r"into\[0\] is a Normaliser")
    assert ours.count == 1


def test_an_object_that_is_there_twice_takes_only_one_state(pair):
    shared = types.SimpleNamespace(count=0)
    refuses(pair, [{"count": 1}, {"count": 2}], [shared, shared], "also into")
    refuses(pair, [{"count": 0}, {"count": 2}], [shared, shared], "also into")
    fills(pair, [{"count": 3}, {"count": 3}], [shared, shared])
    assert shared.count == 3


class Schedule:
    def __init__(self):
        self.step, self.rate = 0, 1.0

    def state_dict(self):
        return {"step": self.step, "rate": self.rate}

    def load_state_dict(self, state):
        vars(self).update(state)
        assert self.rate > 0, "the rate must be positive"


def test_an_object_loads_its_own_state_or_is_restored(pair):
    first, second = target = [Schedule(), Schedule()]
    good = {"step": 5, "rate": 0.5}
    refuses(pair, [good, {"step": 5, "rate": -1}], target, r"into\[1\] .*must be positive")
    refuses(pair, [good, {"step": 5}], target, r"into\[1\] .*'rate'")
    assert vars(first) == vars(second) == {"step": 0, "rate": 1}
    refuses(pair, [good, {"step": 9, "other": 1}], target, "'rate'.*'other'", strict=False)
    fills(pair, [good, {"step": 9}], target, strict=False)
    assert (vars(first), vars(second)) == (good, {"step": 9, "rate": 1})


@pytest.mark.parametrize(
    ("ours", "theirs"), [(0, "text"), (0.0, np.ones(2)), ("text", 1), (0, {"a": 1}), (b"", "text")]
)
def test_a_plain_value_is_not_swapped_for_another_kind(pair, ours, theirs):
    refuses(pair, {"leaf": theirs}, {"leaf": ours}, r"into\['leaf'\] is a")


def test_plain_values_are_replaced(pair):
    target = {"step": 0, "name": "", "best": 1.0, "any": None, "shape": (1, 2)}
    source = {"step": np.float32(2), "name": "a", "best": None, "any": [1], "shape": (3, 4)}
    assert fills(pair, source, target) is target
    assert target == source


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (1, 0),
        ((np.ones(1), 1), (np.zeros(1), 0)),
        ([np.random.default_rng(1)], [np.random.default_rng(0).bit_generator]),
    ],
)
def test_what_cannot_be_changed_in_place_is_a_type_error_too(pair, source, target):
    assert isinstance(refuses(pair, source, target, "in place"), TypeError)


def test_without_strict_all_levels_together_must_be_a_part_of_the_other_side(pair):
    target = {"actor": {"w": np.zeros(1), "b": np.zeros(1)}, "step": 0}
    refuses(pair, {"actor": {"v": np.ones(1)}, "step": 1}, target, "'w'.*'v'", strict=False)
    crossed = {"actor": {"w": np.ones(1)}, "step": 1, "critic": 2}
    refuses(pair, crossed, target, r"'b'\] in into\['actor'\].*'critic'", strict=False)
    assert target == {"actor": {"w": 0, "b": 0}, "step": 0}
    fills(pair, {"actor": {"w": np.ones(1)}}, target, strict=False)
    assert target == {"actor": {"w": 1, "b": 0}, "step": 0}
    more = {"actor": {"w": np.full(1, 2), "b": np.full(1, 3), "v": 1}, "step": 4, "critic": 2}
    fills(pair, more, target, strict=False)
    assert target == {"actor": {"w": 2, "b": 3}, "step": 4}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def tensordict():
    return pytest.importorskip("tensordict")


@pytest.mark.parametrize("theirs", ["state dict", "TensorDict"])
@pytest.mark.parametrize("ours", ["module", "state dict", "TensorDict", "locked", "params"])
def test_modules_and_tensor_dicts_fill_each_other(pair, torch, tensordict, theirs, ours):
    forms = {
        "module": lambda module: module,
        "state dict": lambda module: module.state_dict(),
        "TensorDict": lambda module: tensordict.TensorDict.from_module(module).data,
        "locked": lambda module: tensordict.TensorDict.from_module(module, lock=True),
        "params": lambda module: tensordict.TensorDict.from_module(module, as_module=True),
    }
    model, policy = (torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()) for _ in "ab")
    fills(pair, forms[theirs](model), forms[ours](policy))
    assert torch.equal(policy(torch.ones(2)), model(torch.ones(2)))


def test_a_tensor_dict_takes_text_and_names_what_does_not_fit(pair, torch, tensordict):
    def make(fill, size, task):
        return tensordict.TensorDict({"task": task, "inner": {"w": torch.full((size,), fill)}})

    target = make(0.0, 2, "old").lock_()
    refuses(pair, make(1.0, 3, "new"), target, r"into\['inner\.w'\] has the shape")
    assert target["task"] == "old"
    fills(pair, make(1.0, 2, "new"), target)
    assert (target["task"], target["inner", "w"].tolist()) == ("new", [1, 1])


def test_a_lazy_stack_is_filled_in_its_members(pair, torch, tensordict):
    members = [tensordict.TensorDict(w=torch.zeros(2)) for _ in range(2)]
    target = tensordict.TensorDict(ensemble=tensordict.lazy_stack(members))
    weights = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    fills(pair, {"ensemble": tensordict.TensorDict(w=weights, batch_size=[2])}, target)
    assert [member["w"].tolist() for member in members] == weights.tolist()


def test_a_tensorclass_is_filled(pair, torch, tensordict):
    @tensordict.tensorclass
    class Policy:
        w: torch.Tensor
        task: str

    target = Policy(w=torch.zeros(2), task="old")
    assert fills(pair, {"w": torch.ones(2), "task": "new"}, target) is target
    assert (target.w.tolist(), target.task) == ([1, 1], "new")


Layer = namedtuple("Layer", "w b")


@dataclasses.dataclass(frozen=True)
class State:
    layers: tuple
    step: int


def fill_jax_trees(pipe, url, name):
    """In a process of its own, since a process that has started JAX cannot fork safely."""
    import jax
    import jax.numpy as jnp

    import rl_transport as rt

    with rt.connect(url, name) as run:
        pair = rt.Weights(run), rt.Weights(run)
        old = State((Layer(jnp.zeros(2, jnp.bfloat16), jnp.zeros(1, jnp.float16)),), 0)

        def source(w, b):
            return {"layers": [(np.array(w), np.array(b))], "step": 4}

        refuses(pair, source([1.0], [3.0]), old, r"into\.layers\[0\]\[0\] has the shape")
        refuses(pair, source([1.0, 2.0], [1e6]), old, r"into\.layers\[0\]\[1\] .*cannot hold")
        new = fills(pair, source([1.0, 2.0], [3.0]), old)
        (layer,) = new.layers
        assert (type(new), new.step, type(layer), old.step) == (State, 4, Layer, 0)
        assert isinstance(layer.w, jax.Array) and layer.w.dtype == jnp.bfloat16
        assert not old.layers[0].w.any()
        params = {"w": jnp.zeros(2)}
        assert fills(pair, {"w": np.ones(2)}, params) is params
        bare = fills(pair, np.full(2, 5.0), jnp.zeros(2))
    pipe.send([each.tolist() for each in (layer.w, layer.b, params["w"], bare)])


def test_jax_arrays_come_back_in_a_new_tree(server, run_name, spawn):
    pytest.importorskip("jax")
    assert spawn(fill_jax_trees, server.url, run_name).receive() == [[1, 2], [3], [1, 1], [5, 5]]
