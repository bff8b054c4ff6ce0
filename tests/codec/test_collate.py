import collections
import dataclasses
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

import rl_transport as rt
from rl_transport._values.collate import stack
from tests.codec.compare import fingerprint
from tests.codec.strategies import Span, Transition, seeded


def assert_same(actual, expected):
    assert fingerprint(actual) == fingerprint(expected)


@pytest.mark.parametrize(
    ("row", "array"),
    [
        (list, np.array),
        (lambda x: np.array(x, np.int16), lambda x: np.array(x, np.int16)),
        (lambda x: torch.tensor(x).bfloat16(), lambda x: torch.tensor(x).bfloat16()),
    ],
    ids=["lists", "arrays", "tensors"],
)
def test_rows_are_padded_at_the_end_and_keep_their_dtype(row, array):
    padded, lengths = rt.collate(map(row, [[], [1, 2, 3], [4]]), pad_value=-1, multiple_of=2)
    assert_same(padded, array([[-1] * 4, [1, 2, 3, -1], [4, -1, -1, -1]]))
    assert_same(lengths, (torch if torch.is_tensor(padded) else np).asarray([0, 3, 1]))


@pytest.mark.parametrize("widths", [[5, 9], [7, 7], [7]])
@pytest.mark.parametrize("library", [np, torch])
def test_equal_lengths_change_neither_the_type_nor_the_ragged_axis(library, widths):
    rows = [library.ones((4, width)) for width in widths]
    for axis, expected in ((0, [4] * len(rows)), (1, widths), (-1, widths)):
        padded, lengths = rt.collate(rows, axis=axis)
        assert type(padded) is type(lengths) is type(rows[0])
        assert padded.shape == (len(rows), 4, max(widths))
        assert lengths.tolist() == expected
        assert padded.sum((1, 2)).tolist() == [4 * width for width in widths]


@settings(seeded, max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=4),
    st.integers(1, 4),
    st.booleans(),
)
def test_every_row_can_be_cut_out_again_and_all_else_is_padding(shapes, multiple, packed):
    rows = [np.arange(a * b).reshape(a, b) + 100 * n for n, (a, b) in enumerate(shapes)]
    padded, lengths = rt.collate(rows, pad_value=-1, multiple_of=multiple, packed=packed)
    pieces = np.split(padded, np.cumsum(lengths))[:-1] if packed else padded
    for row, piece, length in zip(rows, pieces, lengths, strict=True):
        assert_same(piece[:length, : row.shape[1]], row)
    assert (padded != -1).sum() == sum(row.size for row in rows)
    needed = lengths.sum() if packed else lengths.max()
    assert padded.shape[-2] == -(-needed // multiple) * multiple


def test_containers_keep_their_structure_and_each_key_has_its_pad_value():
    def sample(n):
        step = Transition(Span([n] * n, np.ones(n, bool)), n / 2)
        return OrderedDict(step=step, text=f"row {n}")

    pad_value = {"step": {"observation": {0: -100}}}
    padded, lengths = rt.collate([sample(1), sample(2)], pad_value=pad_value)
    rows = Span(np.array([[1, -100], [2, 2]]), np.array([[True, False], [True, True]]))
    step = Transition(rows, np.array([0.5, 1.0]))
    assert_same(padded, OrderedDict(step=step, text=["row 1", "row 2"]))
    counts = Transition(Span(np.array([1, 2]), np.array([1, 2])), np.array([1, 1]))
    assert_same(lengths, OrderedDict(step=counts, text=None))


@pytest.mark.parametrize(("keys", "order"), [(None, "abc"), (["c", "b"], "cb")])
def test_keys_in_different_orders_are_sorted_or_come_as_given(keys, order):
    rows = [{"b": [1], "a": [2], "c": [3]}, {"c": [6], "a": [5], "b": [4]}]
    padded, lengths = rt.collate(rows, keys=keys)
    assert list(padded) == list(lengths) == list(order)
    assert padded["b"].tolist() == [[1], [4]]


def test_tensor_dicts_are_collated_into_a_tensor_dict():
    rows = [TensorDict({"ids": torch.arange(n), "text": str(n)}, [n]) for n in (1, 2)]
    padded, lengths = rt.collate(rows, pad_value={"ids": -1}, keys=["text", "ids"])
    assert padded.batch_size == (2, 2) and padded["ids"].tolist() == [[0, -1], [0, 1]]
    assert padded[1]["text"] == "2" and lengths["ids"].tolist() == [1, 2]
    packed, _ = rt.collate(rows, packed=True)
    assert packed["ids"].tolist() == [0, 0, 1] and packed["text"] == ["1", "2"]


def test_a_field_that_some_rows_lack_is_a_list_and_may_have_a_pad_value():
    padded, lengths = rt.collate([{"a": [1]}, {"a": [2, 3], "b": [4]}], pad_value={"b": -1})
    assert_same(padded, {"a": np.array([[1, 0], [2, 3]]), "b": [None, [4]]})
    assert_same(lengths, {"a": np.array([1, 2]), "b": None})


def test_lists_of_steps_and_of_mixed_numbers_become_one_array():
    assert rt.collate([[1], [0.5, 2]])[0].tolist() == [[1, 0], [0.5, 2]]
    assert rt.collate([[[1, 2]], []])[0].tolist() == [[[1, 2]], [[0, 0]]]
    assert_same(rt.collate([[torch.ones(1)], []])[0], torch.tensor([[[1.0]], [[0.0]]]))


def test_the_result_shares_no_memory_with_a_single_row():
    row = np.ones(3)
    for packed in (False, True):
        assert not np.shares_memory(rt.collate([row], packed=packed)[0], row)


@pytest.mark.parametrize(
    ("rows", "options", "error", "message"),
    [
        ([], {}, ValueError, "no values"),
        ({"a": [1]}, {}, TypeError, "list of rows"),
        ([[1]], {"multiple_of": 0}, ValueError, "multiple_of"),
        ([[1]], {"axis": 1}, ValueError, "no axis 1"),
        ([[1]], {"pad_value": "0"}, TypeError, "pad_value"),
        ([[1]], {"pad_value": 0.5}, ValueError, "does not fit"),
        ([[1]], {"pad_value": float("nan")}, ValueError, "does not fit"),
        ([{"a": np.ones(1, "u1")}], {"pad_value": -1}, ValueError, r"fit value\['a'\].*uint8"),
        ([torch.ones(1).byte()], {"pad_value": -1}, ValueError, "does not fit"),
        ([torch.ones(1).bool()], {"pad_value": 2}, ValueError, "does not fit"),
        ([np.ones(1, "f2")], {"pad_value": -1e9}, ValueError, "does not fit"),
        ([{"ids": [1]}], {"pad_value": {"id": 1}}, ValueError, "names 'id'"),
        ([{"a": [1]}, {"b": [1]}], {"keys": ["c"]}, ValueError, r"lacks the keys \['c'\]"),
        ([[1]], {"keys": ["a"]}, TypeError, "for dicts"),
        ([np.ones(1, "f4"), np.ones(1)], {}, ValueError, "float32 in item 0.*float64 in item 1"),
        ([np.ones(1), np.ones((1, 1))], {}, ValueError, "2-dimensional float64 in item 1"),
        ([np.ones(1), torch.ones(1)], {}, TypeError, "a tensor in some items"),
        ([{"a": [[1], [1, 2]]}], {}, ValueError, r"value\['a'\] is a list whose elements differ"),
    ],
)
def test_bad_input_names_its_cause(rows, options, error, message):
    with pytest.raises(error, match=message):
        rt.collate(rows, **options)


@dataclasses.dataclass
class Scored:
    rewards: np.ndarray

    def __post_init__(self):
        self.total = float(self.rewards.sum())


def test_what_a_dataclass_derives_is_joined_like_a_field():
    rows = [Scored(np.ones(2)), Scored(np.full(3, 5.0))]
    rows[1].note = "only here"
    padded, _ = rt.collate(rows)
    assert padded.total.tolist() == [2.0, 15.0]
    assert padded.note == [None, "only here"]


@pytest.mark.parametrize("seeds", [[2**63 + 1, 5], [2**63 + 1, -5]])
def test_integers_beyond_int64_are_not_rounded(seeds):
    assert rt.collate(seeds)[0].tolist() == seeds
    assert rt.collate([seeds])[0].tolist() == [seeds]


def test_pad_value_and_keys_take_named_and_optional_fields():
    row = collections.namedtuple("Row", "tokens mask")
    padded, _ = rt.collate([row([1], [1]), row([1, 2], [1, 1])], pad_value={"tokens": -1})
    assert (padded.tokens.tolist(), padded.mask.tolist()) == ([[1, -1], [1, 2]], [[1, 0], [1, 1]])
    padded, _ = rt.collate([{"a": 1, "b": 2, "c": 3}, {"a": 1}], keys=["a", "b"])
    assert list(padded) == ["a", "b"] and padded["b"] == [2, None]


def test_a_pad_value_that_would_become_nan_is_refused():
    rows = [np.ones(size, ml_dtypes.float8_e4m3fn) for size in (1, 2)]
    with pytest.raises(ValueError, match="does not fit"):
        rt.collate(rows, pad_value=-1e4)


def test_unlike_agents_in_a_lazy_stack_keep_their_own_entries():
    tensordict = pytest.importorskip("tensordict")

    def step(number):
        scout = {"obs": torch.full((2,), number), "radar": torch.full((1,), number)}
        agents = map(tensordict.TensorDict, [scout, {"obs": torch.full((3,), number)}])
        return tensordict.TensorDict(agents=tensordict.lazy_stack(list(agents)))

    agents = rt.collate([step(number) for number in range(3)])[0]["agents"]
    assert agents.batch_size == (3, 2)
    assert agents[:, 0]["radar"].tolist() == [[0], [1], [2]]
    assert agents[2, 1]["obs"].tolist() == [2, 2, 2]


def test_nested_tensors_come_as_a_list():
    rows = [torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)] * 2
    padded, lengths = rt.collate(rows)
    assert lengths is None and padded[1] is rows[1]


def test_keys_select_within_each_of_unlike_agents():
    tensordict = pytest.importorskip("tensordict")
    members = [{"obs": torch.ones(4, width), "reward": torch.arange(4.0)} for width in (2, 3)]
    row = tensordict.lazy_stack([tensordict.TensorDict(each, [4]) for each in members])
    padded, _ = rt.collate([row] * 3, keys=["reward"])
    assert padded.batch_size == (3, 2, 4) and list(padded.keys()) == ["reward"]
    assert padded["reward"][2, 1].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("empty", [[], np.array([]), np.array([[]])], ids=repr)
def test_an_empty_row_has_no_length_along_any_axis(empty):
    padded, lengths = rt.collate([empty, np.array([[5, 6]])], axis=-1)
    assert_same(padded, np.array([[[0, 0]], [[5, 6]]]))
    assert lengths.tolist() == [0, 2]


@pytest.mark.parametrize("packed", [False, True])
def test_images_are_not_rounded_up_with_the_tokens(packed):
    row = {"ids": [[1, 2, 3]], "pixel_values": np.ones((3, 5, 5)), "image_grid_thw": [[1, 2, 6]]}
    padded, _ = rt.collate([row, row], multiple_of=8, axis=-1, packed=packed)
    assert padded["ids"].shape[-1] == 8
    assert padded["pixel_values"].shape == ((6, 5, 5) if packed else (2, 3, 5, 5))
    assert padded["image_grid_thw"].reshape(-1, 3).tolist() == [[1, 2, 6]] * 2


@pytest.mark.parametrize("join", [stack, rt.collate, rt.pack])
def test_a_value_that_contains_itself_is_refused(join):
    numbers, fields, twice = [1], {"ids": [1]}, [[1]]
    numbers += [numbers, numbers]
    fields["inner"] = (fields, fields)
    for value in (numbers, fields, {"deep": collections.deque([numbers])}):
        with pytest.raises(ValueError, match="contains itself"):
            join([value, value])
    shared = {"ids": [1], "twice": twice}
    join([{"a": shared, "b": shared}] * 2)
