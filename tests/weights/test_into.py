import dataclasses

import numpy as np
import pytest

import rl_transport as rt


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def network(torch, outputs=2):
    layers = torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, outputs)
    return torch.nn.Sequential(*layers)


def contents(module):
    return {key: value.tolist() for key, value in module.state_dict().items()}


@pytest.mark.core
@pytest.mark.parametrize("size", [3, 200_000])
def test_arrays_are_filled_in_place(trainer, worker, size):
    matrix, strided = np.zeros(size, np.float32), np.zeros(4)
    target = {"layers": [matrix, (strided[::2],)], "step": 0}
    assert worker.poll(into=target) is None
    trainer.publish({"step": 7, "layers": [np.ones(size), (np.array([1.0, 2.0]),)]})
    assert worker.poll(into=target).value is target
    assert (matrix == 1).all()
    assert (strided.tolist(), target["step"], worker.version) == ([1, 0, 2, 0], 7, 1)


@dataclasses.dataclass(frozen=True)
class Policy:
    matrix: np.ndarray
    extra: object


rt.register_type(Policy, "tests.weights.Policy")


def test_a_dataclass_is_filled_and_owns_what_it_is_given(trainer, worker):
    matrix = np.zeros(2)
    target = Policy(matrix, None)
    worker.poll()
    trainer.publish(Policy(np.ones(2), np.ones(200_000)))
    worker.latest(into=target)
    target.extra[0] = 5
    assert (matrix.tolist(), worker.latest().value.extra[0]) == ([1, 1], 1)


MISFITS = {
    "shape": np.ones((2, 1)),
    "broadcastable shape": np.ones(1),
    "dtype": np.ones(2, np.complex64),
    "text": "weights",
    "container": {"w": np.ones(2)},
}


@pytest.mark.parametrize("misfit", MISFITS)
def test_one_leaf_that_does_not_fit_leaves_all_unchanged(trainer, worker, misfit):
    target = {"step": 0, "first": np.zeros(2), "last": np.zeros(2)}
    trainer.publish({"step": 1, "first": np.ones(2), "last": MISFITS[misfit]})
    with pytest.raises(ValueError, match=r"into\['last'\]"):
        worker.poll(into=target)
    assert (target["step"], target["first"].any(), target["last"].any()) == (0, False, False)
    assert worker.version is None
    assert worker.poll().version == 1


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ({}, "'b'"),
        ({"b": [np.zeros(2)], "c": np.zeros(2)}, "'c'"),
        ({"b": [np.zeros(2), np.zeros(2)]}, "2 elements"),
        ({"b": [np.broadcast_to(0.0, 2)]}, "read-only"),
    ],
)
def test_a_target_that_does_not_fit_stays_unchanged(trainer, worker, rest, cause):
    first = np.zeros(2)
    trainer.publish({"a": np.ones(2), "b": [np.ones(2)]})
    with pytest.raises(ValueError, match=cause):
        worker.latest(into={"a": first, **rest})
    assert not first.any()


def test_a_failed_read_leaves_no_version_pinned(trainer, worker):
    trainer.publish(np.ones(2))
    with pytest.raises(ValueError, match="shape"):
        worker.poll(into=np.zeros(3))
    for _ in range(3):
        trainer.publish(np.ones(2))
    assert trainer.stats()["items"] == 2


def test_tensors_and_arrays_fill_each_other(trainer, worker, torch):
    with torch.inference_mode():
        frozen = torch.zeros(2)
    leaf = torch.zeros(2, requires_grad=True)
    target = [leaf, frozen, torch.zeros(2, dtype=torch.bfloat16), np.zeros(2)]
    trainer.publish([torch.ones(2), torch.ones(2), np.ones(2), torch.ones(2)])
    worker.latest(into=target)
    assert [element.tolist() for element in target] == [[1, 1]] * 4
    assert target[0] is leaf
    assert (leaf.requires_grad, leaf.grad_fn, target[2].dtype) == (True, None, torch.bfloat16)


@pytest.mark.parametrize("misfit", ["shape", "dtype", "overlapping"])
def test_one_tensor_that_does_not_fit_leaves_all_unchanged(trainer, worker, torch, misfit):
    first = torch.zeros(2)
    last = {
        "shape": torch.zeros(3),
        "dtype": torch.zeros(2, dtype=torch.int64),
        "overlapping": torch.zeros(1).expand(2),
    }[misfit]
    trainer.publish([torch.ones(2), torch.ones(2)])
    with pytest.raises(ValueError, match=r"into\[1\]"):
        worker.latest(into=[first, last])
    assert not first.any()


@pytest.mark.parametrize("as_arrays", [False, True])
def test_a_module_is_filled_in_place_with_its_buffers(trainer, worker, torch, as_arrays):
    source, target = network(torch), network(torch)
    source(torch.randn(8, 3))
    addresses = [parameter.data_ptr() for parameter in target.parameters()]
    state = source.state_dict()
    trainer.publish({key: value.numpy() for key, value in state.items()} if as_arrays else state)
    assert worker.poll(into=target).value is target
    assert contents(target) == contents(source)
    assert [parameter.data_ptr() for parameter in target.parameters()] == addresses


@pytest.mark.parametrize("misfit", ["shape", "missing", "surplus"])
def test_a_module_that_does_not_fit_stays_unchanged(trainer, worker, torch, misfit):
    target = network(torch)
    before = contents(target)
    state = network(torch, outputs=5 if misfit == "shape" else 2).state_dict()
    if misfit == "missing":
        del state["2.weight"]
    if misfit == "surplus":
        state["3.weight"] = torch.ones(1)
    trainer.publish(state)
    with pytest.raises(ValueError, match=r"[23]\.weight"):
        worker.poll(into=target)
    assert (contents(target), worker.version) == (before, None)
