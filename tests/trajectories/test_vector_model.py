"""A vector writer against single writers that are given the same seeded histories."""

import numpy as np
import pytest
from torch.utils._pytree import tree_map

import rl_transport as rt
from rl_transport._objects.trajectories import appending, store
from tests.codec.compare import fingerprint
from tests.episodes.support import PATIENCE

FLAGS = ("mask", "is_first", "is_last", "is_terminal")


def observations(numbers):
    """A frame that stays compressed, and a small field."""
    frames = np.broadcast_to(numbers[..., None], (*numbers.shape, 256)).astype(np.int32)
    return {"frame": frames, "number": numbers}


def part(value, at):
    return tree_map(lambda leaf: leaf[at], value)


class Twins:
    """Two buffers with one history. A row's number is in its observation."""

    def __init__(self, run, seed, autoreset):
        self.random = random = np.random.default_rng(seed)
        self.size, self.is_next_step = int(random.integers(1, 6)), autoreset == "next_step"
        sampler = ("uniform", "prioritized")[seed % 2]
        settings = {"max_steps": (25, 60, 1000)[seed % 3], "sampler": sampler, "exponent": 0.5}
        self.buffers = [rt.TrajectoryBuffer(run, name, seed=0, **settings) for name in "vs"]
        self.vector = self.buffers[0].vector_writer(self.size, autoreset=autoreset)
        self.singles = [self.buffers[1].writer() for _ in range(self.size)]
        self.awaited = [None] * self.size
        self.rows = [[] for _ in range(self.size)]
        """For each environment, each row's number and whether it begins an episode."""
        self.begins, self.count = [True] * self.size, 0

    def write(self):
        random, shape = self.random, (int(self.random.integers(1, 5)), self.size)
        numbers = self.count + 1 + np.arange(np.prod(shape)).reshape(shape)
        self.count += numbers.size
        steps = {"obs": observations(numbers), "action": -numbers, "reward": random.random(shape)}
        given = {"terminated": random.random(shape) < 0.15, "truncated": random.random(shape) < 0.1}
        if not self.is_next_step and random.random() < 0.8:
            given["last"] = {"obs": observations(numbers + 10_000)}
        if random.random() < 0.5:
            given["priorities"] = random.uniform(1, 2, shape)
        version = int(random.integers(9))
        if shape[0] == 1:
            self.vector.append(part(steps, 0), **part(given, 0), version=version)
        else:
            self.vector.extend(steps, **given, version=version)
        for at in np.ndindex(shape):
            self._write_single(at[1], part(steps, at), version, **part(given, at))

    def _write_single(self, env, step, version, terminated, truncated, last=None, priorities=None):
        writer, awaited = self.singles[env], self.awaited[env]
        self.rows[env].append((step["obs"]["number"], self.begins[env]))
        self.begins[env], self.awaited[env] = awaited is not None, None
        if awaited is not None:
            writer.end(step, terminated=awaited)
            return
        writer.append(step, priority=priorities, version=version)
        if (terminated or truncated) and self.is_next_step:
            self.awaited[env] = terminated
        elif terminated or truncated:
            writer.end(last, terminated=terminated)
            self.rows[env] += [(last["obs"]["number"], False)] if last else []
            self.begins[env] = True

    def flush(self):
        for buffer in self.buffers:
            buffer.flush()

    def close(self):
        self.vector.close()
        for writer, awaited in zip(self.singles, self.awaited, strict=True):
            writer.end(terminated=bool(awaited))
        self.flush()

    def check_across_episodes(self):
        """Against the plain lists, since both buffers find their windows with the same code."""
        sample, _ = all_drawn(self.buffers[0].sample, length=5, across_episodes=True)
        steps = all_drawn(self.buffers[0].sample)[0].data["obs"]["number"]
        windows = [rows[at : at + 5] for rows in self.rows for at in range(len(rows) - 4)]
        drawn = np.stack([sample.data["obs"]["number"], sample.is_first], -1)
        expected = np.array([window for window in windows if window[0][0] in steps])
        assert np.array_equal(np.unique(drawn, axis=0), np.unique(expected, axis=0))


def all_drawn(draw, **options):
    """A sample that has every start, and a row for each, in the order of their numbers."""
    for count in (250, 1000, 4000, 16_000):
        sample = draw(count, timeout=PATIENCE, **options)
        rows = np.unique(-sample.data["action"].reshape(count, -1)[:, 0], return_index=True)[1]
        if sample.probabilities[rows].sum() == pytest.approx(1):
            return sample, rows
    raise AssertionError("the probabilities of all that is drawn do not add up to 1")


def everything(buffer, has_keys=True):
    buffer.sync(PATIENCE)
    found = []
    for sample, rows in (
        all_drawn(buffer.transitions, n_step=2, stack=2),
        all_drawn(buffer.sample, length=2, pad=True),
        all_drawn(buffer.sample, length=3, across_episodes=True),
    ):
        parts = [sample.data, sample.versions, sample.probabilities.round(12)]
        parts += [getattr(sample, name) for name in FLAGS if hasattr(sample, name)]
        found.append(fingerprint(part(parts + [sample.keys] * has_keys, rows)))
    return found


def play(run, monkeypatch, path, seed, autoreset):
    monkeypatch.setattr(store, "_FIRST_CAPACITY", 4)  # so that the rings wrap and grow
    # Keys follow the order of sending, so both sides must send at the same moments.
    monkeypatch.setattr(appending.Appender, "_linger_seconds", 1000)
    twins = Twins(run, seed, autoreset)
    vector, singles = twins.buffers
    for turn in range(1, 19):
        twins.write()
        if turn % 6 == 0 or twins.random.random() < 0.5:
            twins.flush()
        if turn % 9 == 0:
            twins.flush()
            assert everything(vector) == everything(singles)
    twins.close()
    assert everything(vector) == everything(singles)
    twins.check_across_episodes()
    for name in ("items", "produced", "dropped"):
        assert vector.stats()[name] == singles.stats()[name]

    restored = rt.TrajectoryBuffer(run, "restored", seed=0)
    assert rt.archive(vector, path) == rt.load(path, restored) == vector.stats()["items"]
    assert everything(restored, has_keys=False) == everything(singles, has_keys=False)


@pytest.mark.parametrize("autoreset", ["next_step", "same_step"])
@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 60))]
)
def test_samples_are_those_of_single_writers(join, monkeypatch, tmp_path, seed, autoreset):
    play(join(), monkeypatch, tmp_path / "steps.parquet", seed, autoreset)
