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


@pytest.mark.parametrize("lengths", [(5, 3, 6), (3,), (3, 3), (4, 0, 4), (9, 0)], ids=str)
@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_each_field_is_joined_along_its_token_axis(make, lengths):
    def sample(ids):
        return {
            "position_ids": make([ids, [-n for n in ids], [0] * len(ids)]),
            "input_ids": make([ids]),
            "logprobs": make([[n / 2 for n in ids]]),
            "top": make([[n / 2, 0.0] for n in ids]),
        }

    ids = [list(range(10 * row + 1, 10 * row + 1 + length)) for row, length in enumerate(lengths)]
    packed = rt.pack(map(sample, ids), max_tokens=8, multiple_of=4)
    assert sorted(row for each in packed for row in each.rows) == list(range(len(ids)))
    for each in packed:
        flat = [n for row in each.rows for n in ids[row]]
        assert each.cu_seqlens[-1] == len(flat) and (len(flat) <= 8 or len(each.rows) == 1)
        for key, expected in sample(flat + [0] * (-len(flat) % 4)).items():
            assert each.data[key].tolist() == expected.tolist()
            assert each.data[key].dtype == sample([1])[key].dtype


@pytest.mark.parametrize("make", [list, np.array, torch.tensor])
def test_an_empty_response_has_the_dtype_of_the_others_even_if_it_comes_alone(make):
    rows = [{"ids": make(ids), "logprobs": make([-0.5] * len(ids))} for ids in ([], [5, 6, 7])]
    alone, _ = rt.pack(rows, max_tokens=2)
    assert alone.rows == [0] and alone.cu_seqlens.tolist() == [0, 0]
    for data in (alone.data, rt.collate(rows)[0]):
        assert [np.asarray(column).dtype.kind for column in data.values()] == ["i", "f"]


def test_images_pass_through_whatever_their_shapes_are():
    def sample(tokens):
        return {
            "image_mask": torch.ones(tokens),
            "pixel_values": torch.ones(tokens, 6),
            "image_grid_thw": torch.tensor([[1, 2, 6]]),
            "images": [torch.ones(3, 4, 4), torch.ones(3, 2, 2)],
            "second_per_grid_ts": [0.5],
            "patches": torch.ones(12, 6),
            "input_ids": torch.arange(tokens),
        }

    for rows in (
        [sample(3)],
        [sample(3), sample(7)],
        [sample(3), sample(7), {"input_ids": torch.arange(6)}],
    ):
        for each in rt.pack(rows, max_tokens=12, multiple_of=4):
            assert len(each.data["input_ids"]) == len(each.position_ids)
            for key in each.data.keys() - {"input_ids", "image_mask"}:
                assert list(map(id, each.data[key])) == [id(rows[n].get(key)) for n in each.rows]
    (packed,) = rt.pack([sample(3), sample(7)], multiple_of=4)
    assert packed.data["image_mask"].tolist() == [1] * 10 + [0] * 2


def test_steps_with_frames_are_joined_along_their_first_axis():
    rows = [{"image": np.ones((n, 8, 8), np.uint8), "action": np.ones((n, 2))} for n in (2, 3)]
    (packed,) = rt.pack(rows)
    assert packed.data["image"].shape == (5, 8, 8) and packed.data["action"].shape == (5, 2)


@pytest.mark.parametrize("shape", [(24, 24, 3), (24, 32, 3), (24, 24)], ids=str)
def test_a_picture_as_high_as_the_row_is_long_is_not_joined(shape):
    (packed,) = rt.pack([{"ids": np.arange(24), "image": np.ones(shape, np.uint8)}] * 2)
    assert [each.shape for each in packed.data["image"]] == [shape] * 2


@pytest.mark.parametrize("lengths", [(10, 20, 30), (10, 300), (10, 10), (10,), (128, 128)], ids=str)
@pytest.mark.parametrize("others", [(), ("reward",), ("action_mask", "image")], ids=str)
def test_episodes_of_integers_are_counted_in_steps_however_short(lengths, others):
    shapes = {"obs": (128,), "reward": (), "action_mask": (10,), "image": (10, 10, 3)}
    keys = ["obs", *others]
    (packed,) = rt.pack([{key: np.ones((n, *shapes[key]), int) for key in keys} for n in lengths])
    assert np.diff(packed.cu_seqlens).tolist() == list(lengths)
    assert all(packed.data[key].shape == (sum(lengths), *shapes[key]) for key in keys)


def test_bare_arrays_of_integers_are_counted_along_the_axis_that_varies():
    (packed,) = rt.pack([np.ones((n, 64), int) for n in (10, 20)])
    assert packed.cu_seqlens.tolist() == [0, 10, 30]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([np.ones((3, 700), int)] * 2, "cannot tell how many tokens"),
        ([np.ones((1, 700))] * 2, "cannot tell how many tokens"),
        ([np.ones((2, n)) for n in (5, 6)], "cannot tell how many tokens"),
        ([[[1] * 9] * turns for turns in (2, 3)], "cannot tell how many tokens"),
        ([[[1, 2, 3], [4]]], "elements differ in shape"),
        ([{"ids": [[1] * 9], "reward": [0.5]}], r"has length 9 and value\['reward'\] has 1"),
        ([{"turns": [[1] * 9] * 2, "scores": [1, 0, 1]}], r"has the shape \(2, 9\)"),
        ([{"ids": [1] * n, "mask": np.ones((n, n))} for n in (2, 3)], "several axes"),
        ([{"ids": [1] * 4, "mask": np.ones((4, 4), bool)}] * 2, "several axes"),
        ([{"embeds": np.ones((4, 8)), "attention_mask": np.ones((1, 4, 4))}], "several axes"),
        ([{"obs": np.ones((n, 17)), "task": np.array([3])} for n in (70, 60)], "one length"),
        ([{"obs": np.ones((70, 17)), "task": np.array([3, 4])}] * 2, "one length"),
        ([{"image": np.ones((n, 8, 8)), "task": [3]} for n in (70, 60)], "one length"),
        ([{"ids": np.ones((2, 90), int), "rewards": [0.0, 1.0]}] * 3, "cannot tell how many"),
        ([{"ids": np.ones((n, 90), int), "roles": [0] * n} for n in (2, 3)], "cannot tell how"),
        ([np.ones(2), np.ones((1, 2))], "more axes in some rows"),
    ],
)
def test_rows_whose_tokens_are_unclear_are_refused(rows, words):
    with pytest.raises(ValueError, match=words):
        rt.pack(rows, max_tokens=100)
