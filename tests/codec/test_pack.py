"""Sorting rows into micro-batches without padding."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rl_transport as rt


def row(number, length):
    return {"ids": np.full(length, number), "logits": np.ones((length, 2)), "reward": number / 2}


@given(st.lists(st.integers(0, 40)), st.none() | st.integers(8, 64), st.sampled_from([1, 8]))
def test_every_row_lies_in_one_micro_batch_within_the_budget(lengths, budget, multiple):
    rows = [row(number, length) for number, length in enumerate(lengths)]
    packed = rt.pack(rows, max_tokens=budget, multiple_of=multiple)
    assert sorted(n for each in packed for n in each.rows) == list(range(len(rows)))
    for each in packed:
        size, ends = len(each.data["ids"]), each.cu_seqlens
        assert size == len(each.position_ids) == len(each.data["logits"]) and not size % multiple
        assert budget is None or size <= budget or len(each.rows) == 1
        assert ends.dtype == np.int32 and size - multiple < ends[-1] <= size
        assert each.data["reward"].tolist() == [n / 2 for n in each.rows]
        for number, start, end in zip(each.rows, ends[:-1], ends[1:], strict=True):
            assert each.data["ids"][start:end].tolist() == [number] * lengths[number]
            assert each.position_ids[start:end].tolist() == list(range(lengths[number]))
        assert each.position_ids[ends[-1] :].tolist() == list(range(size - ends[-1]))


def test_it_makes_few_micro_batches():
    lengths = np.random.default_rng(0).lognormal(5, 1, 512).astype(int).clip(1, 2048)
    packed = rt.pack([np.zeros(length) for length in lengths], max_tokens=4096)
    assert len(packed) == -(-lengths.sum() // 4096)


def test_tensors_text_and_keys():
    rows = [{"ids": torch.arange(n), "text": f"t{n}", "prompt": [0] * 9} for n in (2, 3)]
    (packed,) = rt.pack(rows, keys=["ids", "text"])
    assert packed.data["text"] == ["t2", "t3"] and packed.cu_seqlens.dtype == torch.int32
    assert torch.equal(packed.position_ids, packed.data["ids"])


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        ([{"a": [1], "b": [1, 2]}], {}, r"row 0, value\['a'\] has length 1 and value\['b'\] has 2"),
        ([{"a": [1]}, {"a": 1}], {}, "single value in row 1"),
        ([{"a": 1}], {}, "no array"),
        ([[1]], {"max_tokens": 4, "multiple_of": 8}, "below multiple_of"),
        ([[1]], {"max_tokens": 0}, "max_tokens"),
    ],
)
def test_bad_arguments(rows, options, words):
    with pytest.raises(ValueError, match=words):
        rt.pack(rows, **options)
