"""Samples against plain Python lists, over several writers, endings, deaths and eviction."""

import collections
import contextlib
import dataclasses
import uuid

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rl_transport as rt
from rl_transport._objects.trajectories import store
from rl_transport._values.collate import stack
from tests.episodes.support import crash

FRAME = (40, 30)


def observation(number):
    """A frame that stays compressed, and a small field."""
    return {"frame": np.full(FRAME, number, np.int32), "state": np.array([number, -number], "f4")}


def reward_of(number):
    return number % 7 - 2.5


@dataclasses.dataclass
class Episode:
    steps: list = dataclasses.field(default_factory=list)
    """Each step's number, which is its key plus 1."""
    ending: str = "open"
    last: int | None = None


class World:
    def __init__(self, run, max_steps, sampler):
        self.open = lambda **options: rt.TrajectoryBuffer(run, self.name, **options)
        self.name, self.max_steps = uuid.uuid4().hex, max_steps
        self.learner = self.open(max_steps=max_steps, sampler=sampler, exponent=0.5, seed=0)
        self.is_prioritized = sampler == "prioritized"
        self.episodes, self.actors, self.priorities = [], {}, {}
        self.count = self.cleared = 0
        self.top = None

    def actor(self, index):
        if index not in self.actors:
            buffer = self.open()
            self.actors[index] = [buffer, buffer.writer(), None]
        return self.actors[index]

    def append(self, index, count, priority, at_once):
        actor = self.actor(index)
        if actor[2] is None:
            self.episodes.append(Episode())
            actor[2] = self.episodes[-1]
        numbers = range(self.count + 1, self.count + count + 1)
        steps = [{"obs": observation(n), "action": n, "reward": reward_of(n)} for n in numbers]
        if at_once:
            priorities = None if priority is None else [priority] * count
            actor[1].extend(stack(steps), priorities=priorities, version=index)
        for step in () if at_once else steps:
            actor[1].append(step, priority=priority, version=index)
        priority = (1 if self.top is None else self.top) if priority is None else priority
        self.top = max(self.top or 0, priority)
        self.priorities.update(dict.fromkeys(numbers, priority))
        actor[2].steps += numbers
        self.count += count
        actor[0].flush()

    def end(self, index, ending, has_last):
        buffer, writer, episode = actor = self.actor(index)
        last = 10_000 + len(self.episodes) + index if has_last else None
        if ending in ("dies", "closes"):
            crash(buffer) if ending == "dies" else (writer.close(), buffer.flush())
            self.actors.pop(index)
            ending, last = "truncated", None
        else:
            writer.end(last and {"obs": observation(last)}, terminated=ending == "terminated")
            buffer.flush()
        if episode is not None:
            episode.ending, episode.last, actor[2] = ending, last, None

    @property
    def oldest(self):
        return max(self.count - self.max_steps, self.cleared) + 1

    def prioritize(self, numbers, priority):
        stored = [number for number in numbers if self.oldest <= number <= self.count]
        self.learner.sync()
        keys = [number - 1 for number in numbers]
        assert self.learner.set_priorities(keys, [priority] * len(keys)) == len(stored)
        self.priorities.update(dict.fromkeys(stored, priority))
        self.top = max(self.top or 0, priority) if stored else self.top
        self.learner.flush()

    def restart(self):
        self.learner.close()
        self.learner = self.open(seed=1)

    def clear(self):
        self.learner.clear()
        self.cleared, self.top = self.count, None

    def windows(self, length, pad):
        for episode in self.episodes:
            rows = episode.steps + [episode.last] * (episode.last is not None)
            is_over = episode.ending != "open"
            for at, number in enumerate(episode.steps):
                window = rows[at : at + length]
                if number >= self.oldest and (len(window) == length or (pad and is_over)):
                    places, zeros = range(at, at + length), [0] * (length - len(window))
                    is_last = [is_over and place == len(rows) - 1 for place in places]
                    yield (
                        number,
                        {
                            "obs": window + zeros,
                            "action": [n if n < 10_000 else 0 for n in window] + zeros,
                            "mask": [place < len(rows) for place in places],
                            "is_first": [place == 0 for place in places],
                            "is_last": is_last,
                            "is_terminal": [x and episode.ending == "terminated" for x in is_last],
                        },
                    )

    def transitions(self, n_step, gamma, stack):
        for episode in self.episodes:
            steps = episode.steps
            rows = steps + [episode.last] * (episode.last is not None)

            def frames(at, rows=rows):
                if at == len(rows):
                    return [0] * stack
                return [rows[max(0, place)] for place in range(at - stack + 1, at + 1)]

            for at, number in enumerate(steps):
                usable = len(steps) if episode.ending == "terminated" else len(rows) - 1
                k = min(n_step, usable - at)
                if k < (n_step if episode.ending == "open" else 1) or min(frames(at)) < self.oldest:
                    continue
                terminates = episode.ending == "terminated" and at + k == len(steps)
                yield (
                    number,
                    {
                        "obs": frames(at),
                        "next_obs": frames(at + k),
                        "action": number,
                        "reward": sum(gamma**i * reward_of(steps[at + i]) for i in range(k)),
                        "discount": 0 if terminates else gamma**k,
                    },
                )

    def compare(self, expected, draw):
        self.learner.sync()
        if not expected:
            with pytest.raises((rt.Timeout, rt.WorkerFailed)):
                draw(1, timeout=0)
            return
        sample = draw(64, timeout=0)
        weights = {n: self.priorities[n] ** 0.5 if self.is_prioritized else 1 for n in expected}
        weights = weights if any(weights.values()) else dict.fromkeys(expected, 1)
        for row, number in enumerate(sample.keys + 1):
            assert sample.probabilities[row] == pytest.approx(
                weights[number] / sum(weights.values())
            )
            assert sample.probabilities[row] > 0
            for name, value in expected[number].items():
                if name.endswith("obs"):
                    obs = sample.data[name]
                    assert obs["state"][row][..., 0].reshape(-1).tolist() == value
                    frames = obs["frame"][row].reshape(len(value), -1)
                    assert frames.min(1).tolist() == frames.max(1).tolist() == value
                else:
                    found = sample.data[name] if name in sample.data else getattr(sample, name)
                    assert found[row].tolist() == pytest.approx(value), name

    def check_windows(self, length, pad):
        def draw(count, timeout):
            return self.learner.sample(count, length, pad=pad, timeout=timeout)

        self.compare(dict(self.windows(length, pad)), draw)

    def check_transitions(self, n_step, stack):
        def draw(count, timeout):
            options = {"n_step": n_step, "gamma": 0.9, "stack": stack, "timeout": timeout}
            return self.learner.transitions(count, **options)

        self.compare(dict(self.transitions(n_step, 0.9, stack)), draw)

    def check(self, queries):
        for method, *arguments in queries:
            getattr(self, method)(*arguments)
        stats = self.learner.stats()
        assert (
            stats["items"] == self.count - self.oldest + 1 == stats["produced"] - stats["dropped"]
        )


writers, priorities = st.integers(0, 2), st.sampled_from([0, 0.5, 4, 9])
appends = st.tuples(
    st.just("append"), writers, st.integers(1, 7), st.none() | priorities, st.booleans()
)
endings = st.sampled_from(["terminated", "truncated"] * 2 + ["dies", "closes"])
actions = st.one_of(
    appends,
    appends.map(tuple),
    st.tuples(st.just("end"), writers, endings, st.booleans()),
    st.tuples(st.just("prioritize"), st.lists(st.integers(1, 60), max_size=6), priorities),
    st.sampled_from([("check",)] * 6 + [("restart",), ("clear",)]),
)
queries = st.tuples(
    st.tuples(st.just("check_windows"), st.integers(1, 6), st.booleans()),
    st.tuples(st.just("check_transitions"), st.integers(1, 4), st.integers(1, 4)),
)


def play(join, monkeypatch, max_steps, sampler, actions, queries):
    monkeypatch.setattr(store, "_FIRST_CAPACITY", 4)  # so that the rings wrap and grow
    with join() as run:
        world = World(run, max_steps, sampler)
        for method, *arguments in [*actions, ("check",)]:
            getattr(world, method)(*([queries] if method == "check" else arguments))
        with contextlib.suppress(rt.TransportError):
            run.delete()


histories = given(
    max_steps=st.sampled_from([1, 5, 12, 30, 1000]),
    sampler=st.sampled_from(["uniform", "prioritized"]),
    actions=st.lists(actions, min_size=15, max_size=50),
    queries=queries,
)
patient = settings(deadline=None, suppress_health_check=list(HealthCheck))


@settings(patient, max_examples=40)
@histories
def test_samples_are_those_of_plain_lists(join, monkeypatch, max_steps, sampler, actions, queries):
    play(join, monkeypatch, max_steps, sampler, actions, queries)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@settings(patient, max_examples=600)
@histories
def test_many_more_histories(join, monkeypatch, max_steps, sampler, actions, queries):
    play(join, monkeypatch, max_steps, sampler, actions, queries)


@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
@pytest.mark.parametrize("length", [1, 38], ids=["most rows are starts", "few are"])
def test_frequencies_match_the_probabilities(join, sampler, length):
    buffer = rt.TrajectoryBuffer(join(), "replay", sampler=sampler, exponent=0.7, seed=0)
    writer, random = buffer.writer(), np.random.default_rng(0)
    for _ in range(30):
        writer.extend({"x": np.zeros(40)}, priorities=random.exponential(size=40) + 0.05)
        writer.end(terminated=True)
    buffer.flush()
    counts, chances = collections.Counter(), {}
    for _ in range(20):
        sample = buffer.sample(10_000, length)
        counts.update(sample.keys.tolist())
        chances.update(zip(sample.keys.tolist(), sample.probabilities, strict=True))
    assert len(chances) == 30 * (41 - length) and sum(chances.values()) == pytest.approx(1)
    errors = [(counts[key] - 200_000 * p) ** 2 / (200_000 * p) for key, p in chances.items()]
    assert abs(np.mean(errors) - 1) < 5 * (2 / len(errors)) ** 0.5
    weights = sample.importance(0.5)
    assert weights.max() == 1
    assert np.allclose(weights, (sample.probabilities / sample.probabilities.min()) ** -0.5)
