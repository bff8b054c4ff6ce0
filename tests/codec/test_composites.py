import subprocess
import sys

import pytest
import torch
from tensordict import LazyStackedTensorDict, NonTensorStack, TensorDict

import rl_transport as rt
from rl_transport._values.codec import decode
from tests.codec.compare import fingerprint, frame_of, round_trip


def jagged(*shapes):
    rows = [torch.randn(shape).bfloat16() for shape in shapes]
    return torch.nested.nested_tensor(rows, layout=torch.jagged)


def ragged_axes(tensor):
    return [axis for axis, size in enumerate(tensor.shape) if not isinstance(size, int)]


def assert_same_rows(actual, expected):
    assert (actual.layout, ragged_axes(actual)) == (torch.jagged, ragged_axes(expected))
    assert fingerprint(actual.unbind()) == fingerprint(expected.unbind())


@pytest.mark.parametrize("widths", [[5, 9], [7, 7], [7], [0, 2]])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_jagged_tensor_keeps_its_ragged_axis_whatever_the_lengths(widths, transposed):
    tensor = jagged(*((width, 4) for width in widths))
    tensor = tensor.transpose(1, 2) if transposed else tensor
    assert_same_rows(round_trip(tensor), tensor)


def test_a_jagged_view_with_gaps_keeps_its_rows():
    starts, lengths = torch.tensor([1, 0]), torch.tensor([2, 3])
    view = torch.nested.narrow(torch.randn(2, 5), 1, starts, lengths, layout=torch.jagged)
    assert_same_rows(round_trip(view), view)


@pytest.mark.parametrize("offsets", [[0, 4], [-1, 2], [2, 1, 3]])
def test_offsets_that_leave_the_values_are_rejected(offsets):
    tensor = torch.nested.nested_tensor_from_jagged(torch.ones(3), torch.tensor(offsets))
    with pytest.raises(rt.CodecError, match="do not lie within"):
        round_trip(tensor)


@pytest.mark.parametrize("via", ["redis", "shm"])
def test_a_tensor_dict_travels_whole_without_pickle(join, via):
    sent = TensorDict(
        {
            "ids": torch.arange(20_000).reshape(2, -1),
            "inner": TensorDict({"mask": torch.ones(2, 3, dtype=torch.bool)}, [2, 3]),
            "logprobs": jagged(1, 3),
            "task": "sums",
            "prompts": NonTensorStack("1+1", {"text": "2+2"}),
        },
        [2],
    )
    sent.names = ["row"]
    reader = rt.Weights(join())
    rt.Weights(join(), via=via).publish(sent)
    got = reader.latest().value
    assert (type(got), got.batch_size, got.names, got.device) == (TensorDict, (2,), ["row"], None)
    assert list(got.keys()) == list(sent.keys())
    assert (got["inner"].batch_size, got["inner"].names) == ((2, 3), ["row", None])
    for key in ("ids", ("inner", "mask")):
        assert fingerprint(got[key]) == fingerprint(sent[key])
    assert_same_rows(got["logprobs"], sent["logprobs"])
    assert got["task"] == "sums"
    assert got.get("prompts").tolist() == ["1+1", {"text": "2+2"}]


def test_a_tensor_dict_goes_to_the_readers_device():
    frame = frame_of(TensorDict({"a": torch.ones(2)}, [], device="cpu"))
    assert decode(frame).device == torch.device("cpu")
    moved = decode(frame, device="meta")
    assert moved.device == moved["a"].device == torch.device("meta")


def test_a_lazy_stack_keeps_its_members():
    members = [TensorDict({"a": torch.ones(2, n)}, [2]) for n in (1, 3)]
    got = round_trip(LazyStackedTensorDict(*members, stack_dim=1, stack_dim_name="env"))
    assert (type(got), got.stack_dim, got.names) == (LazyStackedTensorDict, 1, [None, "env"])
    assert [member["a"].shape for member in got.tensordicts] == [(2, 1), (2, 3)]


def test_an_entry_that_cannot_travel_is_named():
    value = TensorDict()
    value.set_non_tensor("judge", object())
    with pytest.raises(rt.CodecError, match=r"\['judge'\].*builtins\.object"):
        frame_of(value)


def test_other_values_load_no_optional_library():
    program = """
import collections, sys
import rl_transport as rt
from rl_transport._values.codec import decode, encode
Step = collections.namedtuple("Step", "ids")
rt.register_type(Step, "Step")
decode(encode([rt.collate([Step([1])]), {1}], True).to_bytes(), allow_pickle=True)
assert not {"torch", "tensordict", "jax", "ml_dtypes", "PIL"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
