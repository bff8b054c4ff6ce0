"""Random operations, checked after each one against a plain model of what should be stored."""

import random

import pytest

import rl_transport as rt
from tests.episodes.support import counters, crash

WORKERS = 3
NUMBERS = 40


class Trial:
    def __init__(self, run, seed, agents):
        self.run, self.random, self.agents = run, random.Random(seed), agents
        self.fetcher = rt.TrainerFetcher(run, agents=agents)
        self.teams = [self.open(worker) for worker in range(WORKERS)]
        self.parts = {}  # (number, worker, agent) -> value
        self.freed = set()
        self.produced = self.consumed = 0

    def open(self, worker):
        return {a: rt.RolloutPublisher(self.run, worker, WORKERS, agent=a) for a in self.agents}

    def winner(self, number):
        for worker in range(WORKERS):
            if all((number, worker, agent) in self.parts for agent in self.agents):
                return worker
        return None

    def keep_only(self, condition):
        self.parts = {key: value for key, value in self.parts.items() if condition(*key)}

    def free(self, numbers):
        self.freed.update(numbers)
        self.keep_only(lambda number, worker, agent: number not in numbers)

    def is_open_to(self, number, worker, agent):
        taken = number in self.freed or (number, worker, agent) in self.parts
        return not taken and self.winner(number) is None

    def some_numbers(self):
        return self.random.sample(range(NUMBERS), self.random.randint(1, 4))

    def store(self):
        worker = self.random.randrange(WORKERS)
        number = self.random.choice([None, self.random.randrange(NUMBERS)])
        for agent in self.random.sample(self.agents, self.random.randint(1, len(self.agents))):
            handle = self.teams[worker][agent]
            value = (self.produced, bytes(self.random.choice([1, 20_000, 300_000])))
            # Counting ahead of the server may pick a number that has just been taken.
            confirm = self.random.random() < 0.6
            stored = handle.store(value, number=number, confirm=confirm)
            handle.flush()
            self.produced += 1
            if number is None and confirm:
                assert stored % WORKERS == worker
                assert self.is_open_to(stored, worker, agent)
            if self.is_open_to(stored, worker, agent):
                self.parts[stored, worker, agent] = value
            if self.winner(stored) == worker:
                self.keep_only(lambda n, w, a, stored=stored: n != stored or w == worker)

    def consume(self):
        numbers = [number for number in self.some_numbers() if number not in self.freed]
        batch = self.fetcher.fetch(numbers, at_least=0)
        assert batch.keys == [number for number in numbers if self.winner(number) is not None]
        for item in batch:
            assert item.value == {a: self.parts[item.key, item.worker, a] for a in self.agents}
        if self.random.random() < 0.7:
            batch.ack()
            self.consumed += len(batch) * len(self.agents)
            self.free(batch.keys)
        else:
            batch.release()

    def discard(self):
        numbers = self.some_numbers()
        self.fetcher.discard(numbers)
        self.free(numbers)

    def request(self):
        self.fetcher.request(self.some_numbers(), again=self.random.random() < 0.5)

    def replace_worker(self):
        worker = self.random.randrange(WORKERS)
        end = self.random.choice([crash, rt.RolloutPublisher.close])
        for handle in self.teams[worker].values():
            end(handle)
        self.teams[worker] = self.open(worker)
        self.keep_only(lambda n, w, a: w != worker or self.winner(n) == worker)

    def restart(self):
        at = self.random.randrange(5)
        self.fetcher.restart(at)
        self.parts, self.freed = {}, set(range(at))
        # A count made before the restart is stale, and when a worker learns that is a race.
        self.teams = [self.open(worker) for worker in range(WORKERS)]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("agents", [["solo"], ["left", "right"]], ids=len)
def test_every_episode_is_consumed_stored_or_dropped(join, seed, agents):
    trial = Trial(join(), seed, agents)
    fetcher = trial.fetcher
    weights = {"store": 40, "consume": 30, "discard": 4, "request": 5}
    weights |= {"replace_worker": 4, "restart": 1}
    for operation in trial.random.choices(list(weights), list(weights.values()), k=500):
        getattr(trial, operation)()
        stats = fetcher.stats()
        expected = (trial.produced, trial.consumed, len(trial.parts))
        assert (stats["produced"], stats["consumed"], stats["items"]) == expected, operation
        assert stats["produced"] == stats["consumed"] + stats["items"] + stats["dropped"]
        assert stats["bytes"] >= sum(len(padding) for _, padding in trial.parts.values())
    assert min(counters(fetcher, "consumed", "dropped_duplicate", "dropped_discarded")) > 0
    fetcher.discard(range(2000))
    assert counters(fetcher, "items", "bytes", "wanted") == (0, 0, 0)
    assert counters(fetcher, "dropped") == (trial.produced - trial.consumed,)


def test_bookkeeping_levels_off(start_redis, join):
    server = start_redis()
    run = join(server.url)
    handle, fetcher = rt.RolloutPublisher(run, 0, 1), rt.TrainerFetcher(run)
    weights, requests = rt.Weights(run), handle.requests()

    def stored_after(numbers):
        for number in numbers:
            weights.publish(number)
            fetcher.request([number])
            handle.store(weights.poll().value, number=next(requests))
            fetcher.fetch([number]).ack()
        return sum(server.client.memory_usage(key) or 0 for key in server.client.keys("*"))

    early = stored_after(range(100))
    assert stored_after(range(100, 700)) < early + 3000
