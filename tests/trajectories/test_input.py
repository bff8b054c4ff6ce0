"""Steps whose numbers change their dtype, rewards by agent, and steps that are past the limits."""

import functools
import itertools
import tracemalloc

import numpy as np
import pytest
import torch

import rl_transport as rt
from rl_transport._objects.trajectories.layout import Layout, TooNarrow
from tests.trajectories.steps import fill, keys_of, step


def window(learner, length):
    learner.sync(20)
    return learner.sample(1, length, timeout=20).data


@pytest.mark.core
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([np.zeros(2), np.full(2, 0.5, "f4")], "f8"),
        ([np.full(2, 0.5, "f4"), np.full(2, 0.1), np.ones(2, "f2")], "f8"),
        ([np.full(2, 0.5, "f4"), np.full(2, 0.25)], "f4"),
        ([np.float32(0), np.float64(1700000001.5)], "f8"),
        ([np.float32(0), np.float64(0.5)], "f4"),
        ([np.zeros((1, 1), "f4"), [np.array([1700000001.5])]], "f8"),
        ([np.zeros(2, "f4"), [0.5, np.float64(0.1)]], "f8"),
        ([np.zeros(2, "f4"), [0.5, 2**24 + 1]], "f8"),
        ([0, -3, 0.1], "f8"),
        ([np.int8(-1), 300, True], "i8"),
        ([False, np.uint8(200), np.int8(-1)], "i2"),
        ([np.int32(2**24 + 1), np.float32(0.5)], "f8"),
        ([1, 2**62 + 1], "i8"),
        ([[0, 1], [0.5, 2]], "f8"),
        ([np.float16(1), np.nan, 1e300], "f8"),
        ([np.full((40, 40), 7, "u1"), np.full((40, 40), 0.1, "f4"), np.ones((40, 40), "u1")], "f4"),
    ],
)
def test_every_value_comes_back_exactly(open_buffer, values, dtype):
    actor, early = open_buffer(), open_buffer()
    with actor.writer() as writer:
        for value in values:
            writer.append({"x": value})
            actor.flush()
            window(early, 1)
    for learner in (early, open_buffer()):
        (got,) = window(learner, len(values))["x"]
        assert got.dtype == dtype
        np.testing.assert_equal(got.tolist(), [np.asarray(value).tolist() for value in values])


def test_python_floats_take_the_width_of_their_field(open_buffer):
    buffer = open_buffer()
    with buffer.writer() as writer:
        writer.append({"reward": np.float32(1), "action": np.ones(1, "f4")})
        writer.append({"reward": 0.1, "action": [0.3]})
    data = window(buffer, 2)
    assert data["reward"].dtype == data["action"].dtype == np.float32
    assert data["reward"][0, 1] == np.float32(0.1) and data["action"][0, 1, 0] == np.float32(0.3)


def test_nested_lists_of_python_floats_are_rounded_too():
    (data,) = Layout.of({"x": np.ones((2, 2), "f4")}).pack({"x": [[0.1, 0.2], [0, 0.3]]})
    assert data == np.array([0.1, 0.2, 0, 0.3], "f4").tobytes()


def test_no_pair_of_dtypes_changes_a_value():
    def extremes(name):
        if name == "?":
            return [np.array([False, True])]
        info = (np.finfo if name[0] == "f" else np.iinfo)(name)
        middle = [0.1, info.tiny] if name[0] == "f" else [0, 1]
        return [np.array(pair, name) for pair in ([info.min, info.max], middle)]

    names = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
    for first, second in itertools.product([a for name in names for a in extremes(name)], repeat=2):
        layout = narrow = Layout.of({"x": first})
        try:
            layout.pack({"x": second})
        except TooNarrow as error:
            layout = error.wider
        except ValueError:
            assert any(a.dtype.name.endswith("int64") and a.max() > 2**53 for a in (first, second))
            continue
        (field,), (data,) = layout.fields, layout.pack({"x": second})
        assert np.frombuffer(data, field.storage).tolist() == second.tolist()
        assert field.converted(first, narrow.fields[0]).tolist() == first.tolist()


def test_tensors_widen_too_also_by_extend_and_end(open_buffer):
    buffer = open_buffer()
    with buffer.writer() as writer:
        writer.append({"obs": torch.tensor([1.5], dtype=torch.bfloat16)})
        writer.extend({"obs": torch.tensor([[1.001], [2.0]])})
        writer.end({"obs": np.array([0.1])}, terminated=True)
    got = window(buffer, 4)["obs"]
    assert got.dtype == torch.float64
    assert got.flatten().tolist() == [1.5, float(np.float32(1.001)), 2, 0.1]


def test_handles_that_widen_different_fields_agree(open_buffer):
    first = {"a": 0, "b": np.float16(0)}
    later = [{"a": 0.1, "b": 1}, {"a": 2, "b": np.array(0.3)}, {"a": 3, "b": 4}]
    writers = [open_buffer().writer() for _ in later]
    for writer in writers:
        writer.append(first)
    for writer, each in zip(writers, later, strict=True):
        writer.append(each)
        writer.close()
    data = open_buffer().sample(200, 2, timeout=20).data
    pairs = np.stack([data["a"][:, 1], data["b"][:, 1]], 1)
    assert np.unique(pairs, axis=0).tolist() == [[0.1, 1], [2, 0.3], [3, 4]]


def test_a_refused_step_widens_nothing(open_buffer):
    buffer = open_buffer()
    with buffer.writer() as writer:
        writer.append({"a": 1, "id": 2**60 + 1})
        with pytest.raises(ValueError, match=r"step\['id'\].*without rounding"):
            writer.append({"a": 0.5, "id": 0.5})
    data = window(buffer, 1)
    assert (data["a"].dtype, data["id"].item()) == (np.int64, 2**60 + 1)


@pytest.mark.parametrize(
    "form", [lambda a, b: {"red": a, "blue": b}, lambda a, b: np.array([a, b]), lambda a, b: [a, b]]
)
def test_rewards_by_agent_are_summed_for_each(open_buffer, form):
    buffer = open_buffer()
    with buffer.writer() as writer:
        for number, rewards in enumerate([(0, 1), (0.5, -2), (4, 8)]):
            writer.append({"obs": number, "reward": form(*rewards)})
        writer.end(terminated=True)
    data = buffer.transitions(100, n_step=2, gamma=0.5, timeout=20).data
    rewards = data["reward"]
    rewards = np.stack([*rewards.values()], 1) if isinstance(rewards, dict) else rewards
    assert (rewards == np.array([[0.25, 0], [2.5, 2], [4, 8]])[data["obs"]]).all()
    assert (data["discount"] == np.array([0.25, 0, 0])[data["obs"]]).all()


def test_integer_rewards_are_discounted_as_floats(open_buffer):
    buffer = open_buffer()
    with buffer.writer() as writer:
        writer.extend({"obs": np.arange(3), "reward": np.full(3, 101, np.int8)})
    data = buffer.transitions(4, n_step=2, gamma=0.5, timeout=20).data
    assert (data["reward"] == np.array([151.5, 101])[data["obs"]]).all()


def looped(*start):
    value = [*start]
    value += [value, value]
    return value


def doubled(times, pair=lambda x: [x, x]):
    return functools.reduce(lambda value, _: pair(value), range(times), 1.0)


HUGE = {
    "a list in itself": looped,
    "a list in itself, after a number": lambda: looped(1.0),
    "a list doubled 40 times": lambda: doubled(40),
    "a list doubled 27 times": lambda: doubled(27),
    "a tuple doubled 24 times": lambda: doubled(24, lambda x: (x, x)),
    "a dict doubled 22 times": lambda: doubled(22, lambda x: {"a": x, "b": x}),
    "one row many times": lambda: [[0.5] * 10**5] * 10**5,
    "one text many times": lambda: ["x" * 1000] * 10**6,
    "one array many times": lambda: [np.zeros(2**20)] * 10**5,
    "a long range": lambda: [range(10**12)],
    "a broadcast array": lambda: np.broadcast_to(1, (10**6, 10**6)),
    "an expanded tensor": lambda: torch.ones(1).expand(10**6, 10**6),
}


@pytest.mark.parametrize("name", HUGE)
def test_a_step_past_the_limits_is_refused_before_it_is_expanded(open_buffer, name):
    buffer, huge = open_buffer(), step(0) | {"obs": HUGE[name]()}
    writer = buffer.writer()
    cause = "contains itself|too large|more than|the limit is|differ in shape|has one array"
    with pytest.raises((rt.CodecError, ValueError), match=cause):
        writer.append(huge)
    fill(buffer, 1)
    writer.append(step(1))
    tracemalloc.start()
    try:
        with pytest.raises((rt.CodecError, ValueError), match=cause):
            writer.extend(huge)
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()
    writer.close()
    assert keys_of(buffer) == [0, 1]
