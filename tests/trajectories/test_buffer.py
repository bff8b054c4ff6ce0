"""Trajectory buffers: what a step may be, waiting, pacing, ranks and limits."""

import asyncio
import contextlib
import gc

import gymnasium
import ml_dtypes
import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rl_transport as rt
from rl_transport import aio
from rl_transport._values.collate import stack
from rl_transport.torch import RolloutDataset
from tests.episodes.support import MOMENT, PATIENCE, crash
from tests.support import eventually
from tests.trajectories.steps import fill, keys_of, step


@pytest.mark.core
def test_steps_reach_a_learner_unasked_in_mid_episode(open_buffer):
    learner, writer = open_buffer(sampler="prioritized"), open_buffer().writer(worker=3)
    writer.append(step(0), version=7)
    writer.append(step(1))
    sample = learner.transitions(2, timeout=PATIENCE)
    assert (sample.keys.tolist(), sample.versions.tolist()) == ([0, 0], [7, 7])
    assert sample.data["next_obs"].tolist() == [[1] * 3] * 2
    assert learner.set_priorities(sample.keys, [2, 3]) == 2
    writer.append(step(2))
    eventually(lambda: 1 in learner.transitions(100).keys)
    assert learner.sample(200).versions.min() == -1


def test_stacks_are_those_of_gymnasium(open_buffer):
    env = gymnasium.wrappers.FrameStackObservation(gymnasium.make("CartPole-v1"), 4)
    buffer, seen = open_buffer(), []
    writer, (stacked, _) = buffer.writer(), env.reset(seed=0)
    while len(seen) < 100:
        following, reward, terminated, truncated, _ = env.step(action := len(seen) // 3 % 2)
        writer.append({"obs": stacked[-1], "action": action, "reward": reward})
        seen.append((stacked, following, terminated))
        stacked = following
        if terminated or truncated:
            writer.end({"obs": following[-1]}, terminated=terminated)
            stacked, _ = env.reset()
    buffer.flush()
    sample = buffer.transitions(500, stack=4, gamma=0.5)
    obs, next_obs, terminated = map(np.array, zip(*(seen[key] for key in sample.keys), strict=True))
    assert np.array_equal(sample.data["obs"], obs) and terminated.any()
    assert np.array_equal(sample.data["next_obs"], next_obs)
    assert np.array_equal(sample.data["discount"], 0.5 * ~terminated)


def test_leaves_come_back_as_what_they_were(open_buffer):
    buffer = open_buffer()
    rich = {
        "obs": (torch.arange(4.0).bfloat16(), {7: np.ones((2, 600), ">i2")}),
        "half": np.ones(2, ml_dtypes.bfloat16),
        "reward": np.array([1, 2], np.float32),
        "empty": np.ones((0, 3)),
        "flags": [True, False],
    }
    with buffer.writer() as writer:
        for _ in range(3):
            writer.append(rich)
    buffer.flush()
    data = buffer.transitions(5, n_step=2, gamma=0.5).data
    assert torch.equal(data["next_obs"][0], rich["obs"][0].expand(5, 4))
    assert data["obs"][1][7].shape == (5, 2, 600) and (data["obs"][1][7] == 1).all()
    assert (data["half"].dtype, data["empty"].shape) == (ml_dtypes.bfloat16, (5, 0, 3))
    assert set(map(tuple, data["reward"].tolist())) <= {(1.5, 3), (1, 2)}
    assert data["flags"].tolist() == [[True, False]] * 5


def test_tensordicts_come_back_as_tensordicts(open_buffer):
    buffer = open_buffer()
    steps = TensorDict({"obs": {"x": torch.arange(6.0)}, "reward": torch.ones(6)}, [6])
    writer = buffer.writer()
    writer.extend(steps)
    writer.append(steps[0])
    buffer.flush()
    assert buffer.sample(4, 7).data["obs", "x"][0].tolist() == [0, 1, 2, 3, 4, 5, 0]
    assert buffer.transitions(4).data.batch_size == (4,)


def test_single_numbers_are_converted_where_they_fit(open_buffer):
    buffer = open_buffer()
    writer = buffer.writer()
    for reward, action in [(0, np.int8(1)), (0.5, 2), (np.float32(2), True), (torch.tensor(3), 4)]:
        writer.append({"action": action, "reward": reward})
    buffer.flush()
    data = buffer.sample(1, 4).data
    assert (data["reward"].tolist(), data["action"].tolist()) == ([[0, 0.5, 2, 3]], [[1, 2, 1, 4]])
    assert data["action"].dtype == np.int8


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"obs": np.zeros(4, np.float32)}, r"step\['obs'\] has the shape \(4,\).*\(3,\)"),
        ({"obs": {"x": 1}}, r"step\['obs'\] is a dict"),
        ({"reward": 2**53 + 1}, r"step\['reward'\] has dtype int64.*without rounding"),
        ({"action": 2**70}, r"step\['action'\]"),
        ({"action": "left"}, r"step\['action'\] is str"),
        ({"info": 1}, r"step\['info'\] is no field"),
        ({"reward": ...}, r"step\['reward'\] is missing"),
    ],
)
@pytest.mark.parametrize("is_first", [True, False], ids=["of another handle", "of this one"])
def test_another_layout_is_refused_and_the_writer_carries_on(open_buffer, change, cause, is_first):
    buffer = open_buffer()
    fill(open_buffer() if is_first else buffer, 1)
    writer = buffer.writer()
    with pytest.raises((ValueError, rt.CodecError), match=cause):
        writer.append({key: each for key, each in (step(9) | change).items() if each is not ...})
    writer.append(step(1))
    with pytest.raises(ValueError, match=r"last\['obs'\] has the shape"):
        writer.end({"obs": np.zeros(1, np.float32)}, terminated=True)
    writer.append(step(2))
    buffer.flush()
    assert buffer.sample(1, 2).data["action"].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("error", "cause", "call"),
    [
        (TypeError, "must be a dict", lambda b: b.writer().append(np.zeros(3))),
        (ValueError, "time axis", lambda b: b.writer().extend(step(0) | {"obs": 1.0})),
        (ValueError, "priority", lambda b: b.writer().append(step(0), priority=np.nan)),
        (TypeError, "terminated", lambda b: b.writer().end(terminated="no")),
        (ValueError, "count", lambda b: b.sample(0)),
        (ValueError, "length", lambda b: b.sample(1, 0)),
        (ValueError, "gamma", lambda b: b.transitions(1, gamma=2)),
        (ValueError, "2 priorities for 1", lambda b: b.set_priorities([0], [1, 2])),
        (ValueError, "priority", lambda b: b.set_priorities([0], np.array([-1.0]))),
        (ValueError, "min_steps is above", lambda b: b.configure(max_steps=2, min_steps=3)),
        (rt.ConfigMismatch, "cannot change", lambda b: b.configure(sampler="prioritized")),
    ],
)
def test_bad_input_is_refused_by_name(open_buffer, error, cause, call):
    fill(buffer := open_buffer(), 2)
    with pytest.raises(error, match=cause):
        call(buffer)
    assert keys_of(buffer) == [0, 1]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [(["obs"], "need the field 'reward'"), (["obs", "reward", "discount"], "rename")],
)
def test_transitions_say_which_fields_they_need(open_buffer, fields, cause):
    buffer = open_buffer()
    buffer.writer().append(dict.fromkeys(fields, 1.0))
    with pytest.raises(ValueError, match=cause):
        buffer.transitions(1, timeout=PATIENCE)


def test_a_wait_says_why_and_ends_with_the_buffer(open_buffer, background):
    actor, learner = open_buffer(min_steps=5), open_buffer()
    fill(actor, 4)
    with pytest.raises(rt.Timeout, match=r"it needs 5 steps. It holds 4"):
        learner.sample(1, timeout=MOMENT)
    writer = actor.writer()
    writer.append(step(4))
    assert len(learner.sample(3, 4, timeout=PATIENCE)) == 3
    with pytest.raises(rt.Timeout, match=r"window of 9 steps.*long enough"):
        learner.sample(1, 9, timeout=MOMENT)
    waiting = background(list, learner.batches(1, length=9))
    actor.finish()
    assert waiting.result(PATIENCE) == []
    assert 4 in learner.sample(200, 9, pad=True).keys
    with pytest.raises(rt.Finished):
        writer.append(step(5))
        actor.flush()
    learner.clear()
    fill(actor, 5)
    assert keys_of(learner) == [5, 6, 7, 8, 9]


def test_a_learner_hears_that_all_writers_have_failed(open_buffer):
    learner, actor = open_buffer(min_steps=5), open_buffer()
    fill(actor, 1)
    crash(actor)
    with pytest.raises(rt.WorkerFailed):
        learner.sample(1, timeout=PATIENCE)


def test_a_dropped_writer_truncates_its_episode(open_buffer):
    buffer = open_buffer()
    buffer.writer().append(step(0))
    gc.collect()
    sample = buffer.sample(1, 2, pad=True, timeout=PATIENCE)
    assert (sample.is_last.tolist(), sample.is_terminal.any()) == ([[True, False]], False)


def test_max_bytes_evicts_and_an_unreachable_minimum_raises(open_buffer):
    buffer, random = open_buffer(max_bytes="100kB", min_steps=500), np.random.default_rng(0)
    writer = buffer.writer()
    for _ in range(30):
        writer.extend({"x": random.random((10, 100))})
        buffer.flush()
    stats = buffer.stats()
    assert 80_000 < stats["bytes"] <= 100_000 and stats["items"] + stats["dropped_overflow"] == 300
    with pytest.raises(rt.Full, match="can never hold the 500 steps"):
        buffer.sample(1, timeout=PATIENCE)
    buffer.configure(min_steps=1, max_steps=7)
    assert keys_of(buffer) == list(range(293, 300))


@pytest.mark.parametrize("learners", [1, 2])
def test_pacing_keeps_both_sides_in_step(open_buffer, background, learners):
    actor = open_buffer(samples_per_insert=4, slack=256, min_steps=50)

    def act():
        with contextlib.suppress(rt.Finished), actor.writer() as writer:
            for number in range(10**6):
                writer.append(step(number))

    def learn(buffer):
        for _ in range(200 // learners):
            buffer.transitions(64, timeout=PATIENCE)
        buffer.flush()

    acting = background(act)
    for learning in [background(learn, open_buffer()) for _ in range(learners)]:
        learning.result(PATIENCE)
    eventually(lambda: actor.stats()["blocked_writers"])
    stats = actor.stats()
    assert stats["sampled"] == 12_800 and abs(stats["produced"] - 50 - 3200) <= 200
    (last := open_buffer()).finish()
    acting.result(PATIENCE)
    assert len(list(last.batches(64))) < 20


def test_a_learner_without_a_start_lets_writers_in(open_buffer, background):
    actor = open_buffer(samples_per_insert=1, slack=1)
    writer = actor.writer()
    acting = background(lambda: [writer.append(step(n), timeout=PATIENCE) for n in range(200)])
    assert open_buffer().sample(1, 200, timeout=PATIENCE).keys.tolist() == [0]
    acting.result(PATIENCE)
    with pytest.raises(rt.Timeout, match="samples lag behind"):
        for number in range(100):
            writer.append(step(number), timeout=MOMENT)


def test_ranks_share_out_the_episodes(open_buffer):
    actor = open_buffer(min_steps=60, sampler="prioritized")
    writer = actor.writer()
    for first in range(0, 60, 5):
        writer.extend(stack([step(first + n) for n in range(5)]))
        writer.end({"obs": np.zeros(3, np.float32)}, terminated=False)
    actor.flush()
    ranks = [open_buffer(rank=rank, world_size=3) for rank in range(3)]
    shares = list(map(keys_of, ranks))
    assert sorted(key for share in shares for key in share) == list(range(60))
    assert all(len({key // 5 for key in share}) == 4 for share in shares)
    assert ranks[0].set_priorities(shares[1][:1], [21]) == 1
    ranks[0].flush()
    ranks[1].sync()
    assert ranks[1].sample(100).probabilities.max() == pytest.approx(21 / 40)


def test_the_dataset_and_the_awaited_twin(open_buffer):
    async def use(buffer):
        async with buffer.writer() as writer:
            for number in range(4):
                await writer.append(step(number))
        await buffer.flush()
        return await anext(buffer.batches(2, length=4))

    buffer = open_buffer()
    assert asyncio.run(use(aio.wrap(buffer))).data["action"].tolist() == [[0, 1, 2, 3]] * 2
    dataset = RolloutDataset(buffer, 8, n_step=2, steps=3)
    for batch in dataset:
        assert torch.equal(batch["action"], torch.from_numpy(dataset.batch.keys))
        assert batch["next_obs"].shape == (8, 3)
    (windows,) = RolloutDataset(buffer, 8, length=3, steps=1)
    assert windows["obs"].shape == (8, 3, 3)


def test_status_and_peek_show_the_buffer(server, run_name, join, background):
    run = join()
    fill(buffer := rt.TrajectoryBuffer(run, "replay", min_steps=9), 3)
    with rt.Observer(server.url) as observer:
        (part,) = observer.peek(run_name, "replay")["parts"]
        with pytest.raises(rt.Gone):
            observer.peek(run_name, "replay", 3)
    obs = {"key": "'obs'", "type": "ndarray", "dtype": "float32", "shape": [3]}
    assert (part["bytes"], part["structure"]["children"][0]) == (28, obs)
    background(buffer.sample, 1)
    eventually(lambda: "more in trajectory buffer replay, which has 3" in run.status()["diagnosis"])


def test_frequencies_match_probabilities_in_a_buffer_with_a_deep_tree(join):
    buffer = rt.TrajectoryBuffer(join(), "deep", sampler="prioritized", seed=0)
    priorities = np.zeros(100_000)
    priorities[[0, 31, 32, 1025, 70_000, 99_999]] = [1, 2, 3, 4, 5, 6]
    buffer.writer().extend({"at": np.arange(100_000)}, priorities=priorities)
    buffer.flush()
    buffer.sync()
    first = buffer.sample(64)
    buffer.set_priorities(first.keys, np.where(first.data["at"][:, 0] == 70_000, 0, 7))
    priorities[first.data["at"][:, 0]], priorities[70_000] = 7, 0
    sample = buffer.sample(50_000)
    drawn, expected = sample.data["at"][:, 0], priorities / priorities.sum()
    assert np.allclose(sample.probabilities, expected[drawn]) and expected[drawn].all()
    assert np.allclose(np.bincount(drawn, minlength=100_000) / 50_000, expected, atol=0.01)
