"""A whole asynchronous job under a random schedule, with failures, lease timeouts and resumes.

Every call has `timeout=0`, so one thread plays all roles. After the random part, the roles take
turns without failures, and a round in which nobody gets anywhere is a deadlock.
"""

import contextlib
import random

import numpy as np
import pytest

import rl_transport as rt
from tests.table.support import STAGES

PROMPTS, SIZE, BUDGET, MAX_LAG, RANKS = 40, 2, 60, 1, 2
COUNTED = ["prompt", "response"]


class Job:
    def __init__(self, run, seed):
        self.run, self.random = run, random.Random(seed)
        self.max_rows = self.random.choice([8, 12, None])
        self.table = self.open(stages=STAGES, group_size=SIZE, max_rows=self.max_rows)
        self.next_prompt = 0
        self.stages = ["rollout", "rollout", "reward"]
        self.workers = [self.open() for _ in self.stages]
        self.held = [None] * len(self.stages)
        self.ended = set()
        self.checkpoint = {"version": 0, "trained": [], "table": {}}
        self.ranks = []
        self.resume()

    def open(self, **options):
        return rt.Table(self.run, "samples", **options)

    def fail(self, table):
        table.__exit__(RuntimeError, RuntimeError("killed"), None)

    def feed(self):
        if self.next_prompt == PROMPTS:
            self.table.finish()
            return False
        with contextlib.suppress(rt.Timeout):
            index = self.next_prompt
            self.table.add_groups([index], shared={"prompt": [np.full(3, index)]}, timeout=0)
            self.next_prompt += 1
            return True

    def restart_feeder(self):
        self.next_prompt = self.random.randint(max(0, self.next_prompt - 5), self.next_prompt)

    def work(self, number):
        table, stage = self.workers[number], self.stages[number]
        if number in self.ended:
            return False
        if self.held[number] is None:
            try:
                self.held[number] = table.take(stage, 2 * SIZE, timeout=0), self.version
            except rt.Finished:
                self.ended.add(number)
                table.close()
            except (rt.Timeout, rt.WorkerFailed):
                return False
            return True
        (batch, version), self.held[number] = self.held[number], None
        if stage == "rollout":
            lengths = [int(self.random.lognormvariate(1.5, 1)) + 1 for _ in batch]
            columns = {"response": [np.full(length, version) for length in lengths]}
        else:
            columns, version = {"reward": [int(row["response"][0]) for row in batch.values]}, None
        with contextlib.suppress(rt.LeaseLost):
            table.write(batch.keys, columns, completes=batch, version=version)
        return True

    def restart_worker(self, number):
        if number not in self.ended:
            self.fail(self.workers[number])
            self.workers[number], self.held[number] = self.open(), None

    def run_leases_out(self):
        self.table.configure(lease_timeout={"rollout": 0.001, "reward": 0.001})
        while any(self.table.stats()[f"leased:{stage}"] for stage in ("rollout", "reward")):
            pass
        self.table.configure(lease_timeout=None)

    def train(self):
        bounds = {"min_version": max(0, self.version - MAX_LAG), "max_version": self.version}
        options = {"max_tokens": BUDGET, "token_columns": COUNTED, "pad": True, **bounds}
        outcomes = []
        for table in self.random.sample(self.ranks, RANKS):
            try:
                outcomes.append(table.take("train", 100, redo="rollout", timeout=0, **options))
            except (rt.Timeout, rt.Finished, rt.WorkerFailed) as error:
                outcomes.append(error)
        assert len({isinstance(each, rt.Batch) for each in outcomes}) == 1, outcomes
        if not isinstance(outcomes[0], rt.Batch):
            if isinstance(outcomes[0], rt.Finished) and "trainer" not in self.ended:
                self.save(commits=True)
                self.ended.add("trainer")
                return True
            return False
        for batch in outcomes:
            items = [item for item in batch if not item.is_filler]
            tokens = sum(len(item.value[column]) for item in items for column in COUNTED)
            assert tokens == sum(batch.tokens.values()) and (tokens <= BUDGET or len(items) == SIZE)
            assert sum(batch.total_tokens.values()) == sum(sum(b.tokens.values()) for b in outcomes)
            for item in items:
                assert self.version - MAX_LAG <= item.version <= self.version
                assert item.value["response"][0] == item.value["reward"] == item.version
                assert item.value["prompt"][0] == item.key // SIZE
                self.trained.append(item.key)
            batch.ack()
        self.version += 1
        return True

    def save(self, commits):
        state = self.random.choice(self.ranks).state_dict()
        self.checkpoint = {"version": self.version, "trained": list(self.trained), "table": state}
        if commits:
            self.ranks[0].commit(state)

    def resume(self):
        for table in self.ranks:
            self.fail(table)
        self.ranks = [self.open(reader="t", rank=rank, world_size=RANKS) for rank in range(RANKS)]
        for table in self.ranks:
            table.load_state_dict(self.checkpoint["table"])
        self.version, self.trained = self.checkpoint["version"], list(self.checkpoint["trained"])
        self.ended.discard("trainer")

    def act_at_random(self):
        number = self.random.randrange(len(self.stages))
        weights = {
            self.feed: 12,
            self.restart_feeder: 1,
            (lambda: self.work(number)): 30,
            (lambda: self.restart_worker(number)): 2,
            self.run_leases_out: 1,
            self.train: 8,
            (lambda: self.save(commits=self.random.random() < 0.7)): 2,
            self.resume: 1,
        }
        self.random.choices(list(weights), list(weights.values()))[0]()

    def check_counters(self):
        stats = self.table.stats()
        assert stats["produced"] == stats["items"] + stats["consumed"] + stats["dropped"]
        # A lease still counts the rows that were dropped from under it.
        leased = sum(stats[f"leased:{stage}"] for stage in STAGES)
        assert leased <= stats["in_flight"] <= leased + stats["dropped"]
        assert stats["items"] == sum(stats[f"{s}:train"] for s in ("unready", "waiting", "leased"))
        return stats

    def play_to_the_end(self):
        idle = 0
        while len(self.ended) < len(self.stages) + 1:
            before = self.check_counters()["redone"], self.table.stats()["dropped"]
            moved = [self.feed(), *map(self.work, range(len(self.stages))), self.train()]
            stats = self.check_counters()
            idle = 0 if any(moved) or before != (stats["redone"], stats["dropped"]) else idle + 1
            assert idle < 3, f"deadlock: {stats}"


@pytest.mark.parametrize("seed", [1, 5, 6, 10, 17, 24])
def test_every_prompt_is_trained_once_or_dropped_by_name(join, seed):
    job = Job(join(), seed)
    for _ in range(job.random.choice([150, 400])):
        job.act_at_random()
        job.check_counters()
    job.play_to_the_end()
    dropped = [drop["key"] for drop in job.table.recent_drops()]
    assert sorted(job.trained + dropped) == list(range(PROMPTS * SIZE))
    stats = job.check_counters()
    assert [stats[name] for name in ("items", "bytes", "kept_bytes", "in_flight")] == [0] * 4
    assert (stats["consumed"], stats["dropped"]) == (len(job.trained), len(dropped))
