"""A launch without a checkpoint uses the earlier launch's version numbers for other weights."""

import pytest

import rl_transport as rt
from tests.table.support import counters

STAGES = {"rollout": ["prompt"], "reward": ["response"], "train": ["response", "reward"]}
PACINGS = {"paced": {"max_lag": 2, "per_version": 2}, "unpaced": {}}


class Launch:
    def __init__(self, run, pacing):
        run.begin()
        self.run, self.is_paced = run, bool(pacing)
        self.table = rt.Table(run, "t", stages=STAGES, group_size=2, **pacing)
        self.table.add_groups(range(6), shared={"prompt": list(range(6))})

    def work(self, stage, column, value, count=12, version=None):
        paced = {"version": version} if self.is_paced and version is not None else {}
        batch = self.table.take(stage, count, at_least=0, **paced)
        self.table.write(
            batch.keys, {column: [value] * len(batch)}, completes=batch, version=version
        )

    def play(self, version, value):
        self.work("rollout", "response", value, version=version)
        self.work("reward", "reward", 1)

    def train(self, version, count=12):
        bound = {"version" if self.is_paced else "max_version": version}
        with self.table.take("train", count, at_least=0, redo="rollout", **bound) as batch:
            return [row["response"] for row in batch.values]


@pytest.fixture(params=PACINGS)
def second(join, request):
    """The first launch has trained on three groups. One more is ready, and two await a reward."""
    first = Launch(join(), PACINGS[request.param])
    first.work("rollout", "response", "earlier", version=0)
    first.work("reward", "reward", 1, count=8)
    assert first.train(0, 4) == ["earlier"] * 4 and first.train(1, 2) == ["earlier"] * 2
    first.run.close()
    return Launch(join(), PACINGS[request.param])


@pytest.mark.core
def test_a_start_at_version_0_sends_all_earlier_rollouts_back(second):
    assert second.train(0) == []
    assert counters(second.table, "redone", "dropped") == (6, 0)
    second.play(0, "new")
    assert second.train(0, 4) + second.train(1, 2) == ["new"] * 6
    assert counters(second.table, "redone") == (6,)


def test_a_resumed_trainer_keeps_them(second):
    second.play(1, "new")
    assert second.train(1, 2) + second.train(2, 4) == ["earlier"] * 6
    assert counters(second.table, "redone") == (0,)


def test_the_new_launchs_own_first_rollouts_stay(second):
    second.table.add_groups([6], shared={"prompt": [6]})
    second.table.write([12, 13], {"response": ["new"] * 2, "reward": [1, 1]}, version=0)
    assert second.train(0) == ["new"] * 2
