"""Vector writers with real environments, large blocks and mistakes, and the ways to sample them."""

import asyncio
import itertools
import os
import pickle
import sys
import threading

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rl_transport as rt
from rl_transport import aio
from tests.episodes.support import PATIENCE, crash


def rows(time, size=3):
    """An observation is the moment and the environment. Nothing ends."""
    obs = np.stack(np.broadcast_arrays(np.asarray(time)[..., None], np.arange(size)), -1)
    no = np.zeros(obs.shape[:-1], bool)
    steps = {"obs": obs.astype(np.float32), "reward": np.ones(no.shape)}
    return {"steps": steps, "terminated": no, "truncated": no}


def drawn(buffer, count=500, **options):
    buffer.flush()
    buffer.sync()
    return buffer.transitions(count, timeout=PATIENCE, **options).data


def test_gymnasiums_mode_and_its_final_dicts_are_taken_as_they_come(open_buffer):
    def make():
        env = gymnasium.make("CartPole-v1", max_episode_steps=5)
        half = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
        space = gymnasium.spaces.Dict(cart=half, pole=gymnasium.spaces.Tuple([half]))
        return gymnasium.wrappers.TransformObservation(
            env, lambda obs: {"cart": obs[:2], "pole": (obs[2:],)}, space
        )

    envs = gymnasium.vector.SyncVectorEnv([make] * 3, autoreset_mode="SameStep")
    buffer, finals = open_buffer(seed=0), set()
    envs.reset(seed=0)
    envs.step(np.zeros(3, int))
    obs, _ = envs.reset(options={"reset_mask": np.array([False, True, False])})
    with buffer.vector_writer(3, autoreset=envs.autoreset_mode) as writer:
        for _ in range(5):
            following, reward, terminated, truncated, info = envs.step(np.zeros(3, int))
            last = {"obs": info["final_obs"]} if "final_obs" in info else None
            steps, obs = {"obs": obs, "reward": reward}, following
            writer.append(steps, terminated=terminated, truncated=truncated, last=last)
            finals |= {each["pole"][0].tobytes() for each in info.get("final_obs", ()) if each}
    found = {row.tobytes() for row in drawn(buffer)["next_obs"]["pole"][0]}
    assert len(finals) == 3 and finals <= found


@pytest.mark.parametrize("limit", [{"max_steps": 4000}, {"max_bytes": "60KB"}])
def test_a_burst_evicts_the_oldest_steps_and_not_whole_environments(open_buffer, limit):
    buffer = open_buffer(seed=0, **limit)
    with buffer.vector_writer(64) as writer:
        for time in range(400):
            writer.append(**rows(time, 64))
    moments, environments = drawn(buffer, 5000)["obs"].T
    assert len(set(environments)) == 64
    assert moments.min() >= 400 - 1.25 * buffer.stats()["items"] / 64 > 0


@pytest.mark.parametrize("autoreset", ["next_step", "same_step"])
def test_transitions_are_those_of_gymnasiums_physics(open_buffer, autoreset):
    mode = {"autoreset_mode": gymnasium.vector.AutoresetMode[autoreset.upper()]}
    envs = gymnasium.make_vec("CartPole-v1", 4, "sync", mode, max_episode_steps=15)
    buffer, random = open_buffer(seed=0), np.random.default_rng(0)
    with buffer.vector_writer(4, autoreset=autoreset) as writer:
        obs, _ = envs.reset(seed=0)
        for action in random.integers(2, size=(80, 4)):
            following, reward, terminated, truncated, info = envs.step(action)
            last = {"obs": info["final_obs"]} if "final_obs" in info else None
            steps, obs = {"obs": obs, "action": action, "reward": reward}, following
            writer.append(steps, terminated=terminated, truncated=truncated, last=last)
    data, env = drawn(buffer, 1000), gymnasium.make("CartPole-v1").unwrapped
    assert (data["reward"] == 1).all() and (data["discount"] == 0).any()
    for at in range(1000):
        env.state, env.steps_beyond_terminated = data["obs"][at], None
        following, _, terminated, _, _ = env.step(data["action"][at])
        assert terminated == (data["discount"][at] == 0)
        assert np.allclose(following, data["next_obs"][at], atol=1e-5)


@pytest.mark.parametrize("autoreset", ["next_step", "same_step"])
@pytest.mark.parametrize(("moments", "size"), [(700, 2), (4, 900)])
def test_a_block_is_cut_to_fit_a_small_buffer(open_buffer, autoreset, moments, size):
    buffer, block = open_buffer(max_bytes="150KB"), rows(range(moments), size)
    block["truncated"] = block["steps"]["obs"].sum(-1) % 3 == 0
    if autoreset == "same_step":
        block["last"] = {"obs": block["steps"]["obs"] + [1, 0]}
    with buffer.vector_writer(size, autoreset=autoreset) as writer:
        writer.extend(**block)
    data = drawn(buffer, 5000)
    assert (data["next_obs"] - data["obs"] == [1, 0]).all()
    resets = block["truncated"][:-1].sum() if autoreset == "next_step" else 0
    assert buffer.stats()["produced"] == moments * size - resets


def test_no_python_runs_for_each_environment(join):
    """Lines are counted in every thread that the handle starts: its sender and its follower."""

    def lines_for(size):
        lines = itertools.count()

        def trace(frame, event, _):
            if "_objects/trajectories" in frame.f_code.co_filename:
                next(lines)
                return trace

        buffer, block = rt.TrajectoryBuffer(join(), f"{size}"), rows(range(3), size)
        block["terminated"] = block["steps"]["obs"].sum(-1) % 2 == 0
        threading.settrace(trace)
        sys.settrace(trace)
        try:
            with buffer.vector_writer(size) as writer:
                writer.extend(**block)
            drawn(buffer)
            buffer.sample(8, 2, across_episodes=True)
        finally:
            sys.settrace(None)
            threading.settrace(None)
        return next(lines)

    assert 0 < lines_for(10_000) < lines_for(4) + 5000


def test_a_single_step_of_tensors_takes_the_short_way_of_arrays(join):
    def calls_for(name, convert):
        writer, events = rt.TrajectoryBuffer(join(), name).writer(), []
        step = {"obs": convert(np.zeros(17, np.float32)), "action": convert(np.array(1))}
        writer.append(step)
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            writer.append(step)
        finally:
            sys.setprofile(None)
        return events.count("call")

    assert calls_for("tensors", torch.as_tensor) < 1.5 * calls_for("arrays", np.asarray)


def test_tensors_and_named_fields(open_buffer):
    buffer, obs = open_buffer(), torch.arange(8.0).reshape(4, 2, 1)
    steps = TensorDict({"observation": obs, "next": {"reward": obs.clone()}}, (4, 2))
    done = obs >= 6
    with buffer.vector_writer(2, autoreset="same_step") as writer:
        writer.extend(steps, terminated=done, truncated=done, last={"observation": obs + 2})
    names = {"obs_key": "observation", "reward_key": ("next", "reward")}
    data = drawn(buffer, n_step=2, gamma=0.5, **names)
    start, is_final = data["observation"], data["observation"] >= 6
    assert torch.equal(data["next_obs"], torch.where(is_final, start + 2, start + 4))
    assert torch.equal(data["next", "reward"], start + ~is_final * (start + 2) / 2)
    assert torch.equal(data["discount"], (start[:, 0] < 4) * 0.25)
    for keys, message in [
        ({}, "need the field 'obs'.*obs_key"),
        ({**names, "reward_key": ("next", "r")}, r"\('next', 'r'\).*reward_key"),
        ({**names, "obs_key": "next"}, "share a field"),
        ({**names, "obs_key": ["observation"]}, "obs_key must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            buffer.transitions(1, **keys)


def test_an_observation_that_last_lacks_is_never_made_up(open_buffer, join, tmp_path):
    buffer, copy = open_buffer(), rt.TrajectoryBuffer(join(), "copy")
    with buffer.writer() as writer:
        for first, names in [(10, ["obs"]), (20, ["obs", "state"]), (30, ["state"])]:
            writer.append({"obs": first, "state": first, "reward": 0.0})
            writer.end(dict.fromkeys(names, first + 1), terminated=False)
    rt.archive(buffer, tmp_path / "steps.parquet")
    rt.load(tmp_path / "steps.parquet", copy)
    for each in (buffer, copy):
        assert set(drawn(each)["next_obs"]) == {11, 21}
        assert set(drawn(each, obs_key="state")["next_obs"]) == {21, 31}


def test_mistakes_are_named_and_cost_nothing(open_buffer):
    buffer = open_buffer()
    writer = buffer.vector_writer(3, autoreset="same_step")
    ended = {"terminated": [True, False, False]}
    for time in range(2):  # before the buffer has a layout, and after
        for wrong, message in [
            ({"steps": rows(0, 4)["steps"]}, r"steps\['obs'\] has the shape \(4, 2\)"),
            ({"steps": [1, 2, 3]}, "must be a dict"),
            ({"terminated": False}, r"terminated has the shape \(\); this writer needs \(3,\)"),
            ({"truncated": [0, 2, 0]}, "truncated must be True or False"),
            ({"priorities": [1, -1, 1]}, "a priority must be"),
            ({"priorities": [1]}, "priorities has the shape"),
            ({"version": "1"}, "version must be"),
            ({**ended, "last": {"obs": np.zeros((1, 2))}}, "a row for every environment"),
            ({**ended, "last": {"obs": np.zeros((3, 5))}}, r"last\['obs'\] has the shape"),
            ({**ended, "last": {"other": np.zeros(3)}}, "no field of this buffer"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                writer.append(**{**rows(time), **wrong})
        writer.append(**rows(time))
    for attempt, message in [
        (lambda: writer.extend(**rows(0)), r"needs \(time, 3\)"),
        (lambda: buffer.vector_writer(3).append(**rows(0), last={}), "same_step"),
        (lambda: buffer.vector_writer(0), "size must be"),
        (lambda: buffer.vector_writer(1, autoreset="disabled"), "autoreset must be"),
        (lambda: buffer.sample(1, 2, pad=True, across_episodes=True), "leave out pad"),
        (lambda: open_buffer(rank=0, world_size=2).sample(1, across_episodes=True), "its share"),
        (lambda: pickle.dumps(writer), "VectorWriter cannot be pickled"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            attempt()
    data = drawn(buffer)
    assert buffer.stats()["items"] == 6 and (data["next_obs"] - data["obs"] == [1, 0]).all()
    writer.close()
    with pytest.raises(ValueError, match="closed"):
        writer.append(**rows(2))


def test_only_the_last_rows_that_are_read_widen_a_field(open_buffer):
    buffer = open_buffer()
    writer, last = buffer.vector_writer(3, autoreset="same_step"), np.full((3, 2), 0.1)
    last[0] = 5
    writer.append(**{**rows(0), "truncated": [1, 0, 0]}, last={"obs": last})
    assert drawn(buffer)["obs"].dtype == np.float32
    writer.append(**{**rows(1), "truncated": [0, 1, 0]}, last={"obs": last})
    assert set(drawn(buffer)["next_obs"][:, 0]) == {5, 1, 0.1}


def test_the_callers_arrays_may_be_reused(open_buffer):
    buffer, block = open_buffer(), rows(0)
    writer, block["terminated"] = buffer.vector_writer(3), np.zeros(3, bool)
    writer.append(**block)
    block["steps"]["obs"][:, 0], block["terminated"][:] = 1, True
    writer.append(**block)
    data = drawn(buffer)
    assert (data["obs"][:, 0] == 0).all() and data["discount"].all()


def test_a_dead_actors_episodes_are_truncated_and_lead_nowhere(open_buffer):
    learner, actor = open_buffer(), open_buffer()
    writer = actor.vector_writer(3)
    writer.extend(**rows(range(4)))
    actor.flush()
    crash(actor)
    with open_buffer().vector_writer(3) as successor:
        successor.extend(**rows(range(10, 14)))
    learner.sync()
    windows = learner.sample(200, 4, across_episodes=True, timeout=PATIENCE)
    assert set(windows.data["obs"][:, 0, 0]) == {0, 10} and windows.is_last[:, -1].all()


def test_a_forked_child_begins_episodes_of_its_own(open_buffer):
    buffer = open_buffer()
    writer = buffer.vector_writer(3)
    writer.append(**{**rows(0), "terminated": np.ones(3)})
    if not (child := os.fork()):
        try:
            writer.extend(**rows([10, 11]))
            writer.close(PATIENCE)
        finally:
            os._exit(sys.exc_info()[0] is not None)
    assert os.waitpid(child, 0)[1] == 0
    writer.append(**rows(1))
    data = drawn(buffer)
    assert set(zip(data["obs"][:, 0], data["next_obs"][:, 0], strict=True)) == {(0, 1), (10, 11)}


def test_ranks_share_the_episodes(open_buffer):
    with open_buffer().vector_writer(4) as writer:
        writer.extend(**rows(range(3), 4))
    shares = [set(drawn(open_buffer(rank=rank, world_size=2))["obs"][:, 1]) for rank in (0, 1)]
    assert sorted(map(sorted, shares)) == [[0, 2], [1, 3]]


def test_pacing_holds_a_writer_back_and_the_end_names_its_rows(open_buffer):
    buffer = open_buffer(samples_per_insert=1, slack=50)
    writer, written = buffer.vector_writer(40), 0
    with pytest.raises(rt.Timeout, match="samples_per_insert"):
        for written in range(100):
            writer.append(**rows(written, 40), timeout=0.3)
    learner = open_buffer()
    learner.transitions(40, timeout=PATIENCE)
    learner.finish()
    with pytest.raises(rt.Finished) as caught:
        writer.close(PATIENCE)
    stored = learner.stats()["items"]
    assert stored <= 200 and stored + len(caught.value.unconfirmed) == 40 * written


def test_the_awaited_twin(server, run_name):
    async def main():
        async with aio.connect(server.url, run_name) as run:
            buffer = await aio.TrajectoryBuffer(run, "replay")
            async with buffer.vector_writer(3) as writer:
                await writer.append(**rows(0))
                await writer.extend(**rows([1, 2]))
            return await buffer.sample(1, 3, across_episodes=True, timeout=PATIENCE)

    assert asyncio.run(main()).data["obs"][0, :, 0].tolist() == [0, 1, 2]
