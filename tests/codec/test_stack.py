from collections import OrderedDict

import numpy as np
import pytest
import torch

import rl_transport as rt
from tests.codec.compare import fingerprint
from tests.codec.strategies import Span, Transition


def stack(*values):
    return rt.Batch([rt.Item(value, key) for key, value in enumerate(values)]).stack()


def test_each_leaf_gains_a_first_axis_in_the_same_structure():
    def episode(n):
        step = Transition(np.full(2, n, np.uint8), Span(n / 2, torch.tensor(n, dtype=torch.int16)))
        return OrderedDict(step=step, rest=(n == 1, [n, n], f"note {n}"))

    expected = OrderedDict(
        step=Transition(
            np.array([[0, 0], [1, 1]], np.uint8),
            Span(np.array([0.0, 0.5]), torch.tensor([0, 1], dtype=torch.int16)),
        ),
        rest=(np.array([False, True]), np.array([[0, 0], [1, 1]]), ["note 0", "note 1"]),
    )
    assert fingerprint(stack(episode(0), episode(1))) == fingerprint(expected)


def test_fields_are_matched_by_name():
    assert stack({"a": 1, "b": 2}, {"b": 4, "a": 3})["a"].tolist() == [1, 3]


def test_different_shapes_name_the_field():
    with pytest.raises(ValueError, match=r"value\['obs'\].*\(4, 5\) and \(4, 9\)"):
        stack({"obs": np.zeros((4, 5))}, {"obs": np.zeros((4, 9))})


def test_a_ragged_list_of_arrays_names_the_field():
    with pytest.raises(ValueError, match=r"value\['obs'\]"):
        stack({"obs": [np.zeros(2), np.zeros(3)]}, {"obs": [np.zeros(2), np.zeros(4)]})


def test_different_fields_name_the_item():
    with pytest.raises(ValueError, match=r"\['a'\] in item 0 and \['b'\] in item 1"):
        stack({"a": 1}, {"b": 1})


def test_an_empty_batch_cannot_be_stacked():
    with pytest.raises(ValueError, match="no values"):
        stack()
