"""Episodes that are listed as ranges behave just like those that are listed one by one."""

import random

import pytest

import rl_transport as rt
from tests.episodes.support import counters
from tests.support import sender_held_up

KEYS = "rlt:{run}:episodes:episodes:"
COUNTED = "items", "produced", "consumed", "dropped_duplicate", "dropped_discarded", "wanted"


def store_together(publisher, numbers, value=str):
    with sender_held_up(publisher):
        for number in numbers:
            publisher.store(value(number), number=number, steps=1 + number % 3, confirm=False)
    publisher.flush()


@pytest.fixture
def server(start_redis):
    return start_redis()


@pytest.fixture
def run(server):
    with rt.connect(server.url, "run") as joined:
        yield joined


@pytest.mark.parametrize("workers", [1, 5])
def test_a_bundle_has_no_entry_for_each_number_and_leaves_none(server, run, workers):
    fetcher = rt.TrainerFetcher(run)
    publishers = [rt.RolloutPublisher(run, worker, workers) for worker in range(workers)]
    for worker, publisher in enumerate(publishers):
        store_together(publisher, range(worker, 1024 * workers, workers))
    entries = server.client.hlen(KEYS + "index") + server.client.hlen(KEYS + "blocks")
    assert entries <= 32 * workers
    for first in range(0, 1024 * workers, 128):
        with fetcher.fetch(numbers := range(first, first + 128), timeout=0) as batch:
            assert batch.values == list(map(str, numbers))
    assert not server.client.exists(KEYS + "index", KEYS + "blocks", KEYS + "sent")


def test_the_highest_numbers_make_a_range(server, run):
    numbers = range(10**15 - 300, 10**15, 3)
    store_together(rt.RolloutPublisher(run, 1, 3), numbers)
    assert server.client.exists(KEYS + "blocks")
    fetcher = rt.TrainerFetcher(run)
    with fetcher.fetch(range(numbers[0], 10**15), at_least=100, timeout=0) as batch:
        assert batch.values == list(map(str, numbers))
    assert not server.client.exists(KEYS + "blocks")


@pytest.mark.parametrize("field", ["facts", "record"])
def test_a_range_whose_bundle_is_gone_is_requested_again(server, run, field):
    fetcher, publisher = rt.TrainerFetcher(run), rt.RolloutPublisher(run, 0, 1)
    store_together(publisher, range(100))
    for name in server.client.hkeys(KEYS + "sent"):
        if name.startswith(b"r") == (field == "record"):
            server.client.hdel(KEYS + "sent", name)
    assert not fetcher.fetch(range(10, 100), at_least=0)
    assert publisher.wanted() == list(range(10, 100))
    store_together(publisher, range(10, 100), value=hex)
    assert fetcher.fetch(range(10, 100), timeout=0).values == list(map(hex, range(10, 100)))
    fetcher.discard(range(100))
    assert not server.client.exists(KEYS + "index", KEYS + "blocks")


def test_a_range_that_lacks_a_new_agent_is_dropped_when_its_worker_restarts(run):
    fetcher = rt.TrainerFetcher(run)
    cat = rt.RolloutPublisher(run, 0, 1, agent="cat")
    store_together(cat, range(200))
    fetcher.discard(range(10))
    mouse = rt.RolloutPublisher(run, 0, 1, agent="mouse")
    store_together(mouse, range(20, 30))
    rt.RolloutPublisher(run, 0, 1, agent="cat")
    assert counters(fetcher, "items", "dropped_discarded") == (20, 190)


def test_numbers_in_a_range_can_gain_a_part(run):
    fetcher = rt.TrainerFetcher(run, agents=["cat"])
    cat, mouse = (rt.RolloutPublisher(run, 0, 1, agent=name) for name in ("cat", "mouse"))
    store_together(cat, range(1000))
    store_together(mouse, scattered := [number**2 for number in range(30)], value=hex)
    both = rt.TrainerFetcher(run, agents=["cat", "mouse"]).fetch(scattered, timeout=0)
    assert both.values == [{"cat": str(number), "mouse": hex(number)} for number in scattered]
    assert counters(fetcher, "items") == (1030,)


def test_a_block_can_be_refilled_more_often_than_it_has_letters(server, run):
    fetcher, publisher = rt.TrainerFetcher(run), rt.RolloutPublisher(run, 0, 1)
    store_together(publisher, range(40, 64))
    kept = set(server.client.hkeys(KEYS + "sent"))
    for _ in range(70):
        store_together(publisher, range(30))
        assert fetcher.fetch(range(30), timeout=0).values == list(map(str, range(30)))
        records = [name for name in server.client.hkeys(KEYS + "sent") if name.startswith(b"r")]
        server.client.hdel(KEYS + "sent", *set(records) - kept)
        assert len(fetcher.fetch(range(64), at_least=0)) == 24


def test_peek_finds_the_lowest_among_ranges_that_are_nearly_freed(server, run):
    fetcher, publisher = rt.TrainerFetcher(run), rt.RolloutPublisher(run, 0, 1)
    for first in range(0, 20_000, 4000):  # a backlog holds no more
        store_together(publisher, range(first, first + 4000))
    fetcher.discard(number for number in range(20_000) if number % 200)
    with rt.Observer(server.url) as observer:
        for lowest in range(0, 2000, 200):
            assert observer.peek("run", "episodes")["key"] == lowest
            fetcher.discard([lowest])


class Trial:
    """Random calls. Whether the episodes are sent `together` changes nothing that a user sees."""

    def __init__(self, run, name, seed, together):
        self.run, self.name, self.together = run, name, together
        self.choose, self.serial = random.Random(seed), 0
        self.workers, self.agents = self.choose.choice([1, 2, 3]), ["a"]
        self.fetcher = rt.TrainerFetcher(run, name=name, agents=self.agents)
        self.publishers = {}
        for first in 0, 300:
            self.store((0, "a"), range(first, first + 70 * self.workers, self.workers))

    def numbers(self, stride):
        first = self.choose.randrange(600)
        return range(first, first + stride * self.choose.choice([1, 3, 4, 20, 70, 130]), stride)

    def selection(self):
        numbers = list(self.numbers(self.choose.choice([1, 1, 1, 2])))
        return self.choose.choice([numbers, numbers, self.choose.sample(numbers, len(numbers))])

    def store(self, key=None, numbers=None):
        key = key or (self.choose.randrange(self.workers), self.choose.choice("aaaaaab"))
        if key not in self.publishers:
            options = {"name": self.name, "agent": key[1]}
            self.publishers[key] = rt.RolloutPublisher(self.run, key[0], self.workers, **options)
        publisher, self.serial = self.publishers[key], self.serial + 1
        numbers = numbers or self.numbers(self.choose.choice([self.workers] * 3 + [1, 5]))
        if self.together:
            store_together(publisher, numbers, lambda number: (number, self.serial))
        else:
            for number in numbers:
                publisher.store((number, self.serial), number=number, steps=1 + number % 3)

    def fetch(self):
        try:
            batch = self.fetcher.fetch(self.selection(), at_least=0)
        except rt.Gone as error:
            return str(error).split()[1]
        assert all(part[0] == item.key for item in batch for part in item.value.values())
        if self.choose.random() < 0.4:
            batch.ack()
        return [(item.key, item.value, item.worker, item.steps) for item in batch]

    def fetch_what_is_there(self):
        there = self.fetcher._fetching.stored_from(self.choose.randrange(600))
        numbers = [number for at, number in enumerate(there[:90]) if number == there[0] + at]
        cap = self.choose.choice([None, 30])
        try:
            with self.fetcher.fetch(numbers, max_steps=cap, timeout=0) as batch:
                return there, batch.values
        except rt.Timeout:  # some have only another agent's part
            return there

    def discard(self):
        self.fetcher.discard(self.selection()[:30])

    def change_agents(self):
        self.agents = self.choose.choice([["a"], ["a"], ["b"], ["a", "b"]])
        self.fetcher = rt.TrainerFetcher(self.run, name=self.name, agents=self.agents)

    def change_workers(self):
        self.workers += 1
        self.fetcher.configure(num_workers=self.workers)

    def restart(self):
        self.fetcher.restart(at=self.choose.randrange(50))

    def play(self):
        calls = [self.store, self.fetch, self.fetch_what_is_there, self.discard]
        calls += self.change_agents, self.change_workers, self.restart
        for call in self.choose.choices(calls, [30, 20, 14, 6, 3, 1, 2], k=70):
            yield call.__name__, call(), counters(self.fetcher, *COUNTED)
        self.fetcher.discard(range(2000))
        assert counters(self.fetcher, "items", "bytes") == (0, 0)


@pytest.mark.parametrize("seed", range(10))
def test_ranges_and_singles_give_the_same_results(server, run, seed):
    ranges, singles = Trial(run, "episodes", seed, True), Trial(run, "singles", seed, False)
    assert server.client.exists(KEYS + "blocks")
    for found, expected in zip(ranges.play(), singles.play(), strict=True):
        assert found == expected
    assert not server.client.exists(KEYS + "index", KEYS + "blocks", KEYS + "sent")
