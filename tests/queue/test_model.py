"""Random histories on a real server, against a model of plain lists and dicts."""

import collections
import copy
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import rl_transport as rt
from tests.queue.support import size_of

WAITING, LEASED, KEPT, DEAD, CONSUMED = "waiting", "leased", "kept", "dead_lettered", "consumed"
MAX_ATTEMPTS = 2
NAMED = "trainer"
"""The group that a named reader reads."""
SIZES = st.lists(st.sampled_from([0, 100, 3000, 20_000]), min_size=1, max_size=5)


@dataclass
class Stored:
    value: bytes
    version: int | None
    states: dict[str, str]
    attempts: dict[str, int] = field(default_factory=lambda: collections.defaultdict(lambda: 1))

    @property
    def is_live(self):
        return bool({WAITING, LEASED} & set(self.states.values()))

    @property
    def fate(self):
        """The counter that it is in. A drop by any group outweighs use by the others."""
        drops = [state for state in self.states.values() if state not in (KEPT, CONSUMED)]
        if self.is_live:
            return "items"
        return f"dropped_{DEAD if DEAD in drops else drops[-1]}" if drops else CONSUMED


class Model:
    def __init__(self, groups, max_items, max_bytes):
        self.groups, self.max_items, self.max_bytes = groups, max_items, max_bytes
        self.stored, self.freed, self.last_key = {}, collections.Counter(), 0

    def keys(self, group, state):
        return [key for key, item in self.stored.items() if item.states[group] == state]

    def move(self, group, keys, state):
        for key in keys:
            item = self.stored[key]
            item.states[group] = state
            if not {WAITING, LEASED, KEPT, DEAD} & set(item.states.values()):
                self.freed[self.stored.pop(key).fate] += 1

    def size(self):
        return sum(size_of(i.value) for i in self.stored.values() if i.fate != f"dropped_{DEAD}")

    def counters(self):
        return self.freed + collections.Counter(item.fate for item in self.stored.values())

    def fits(self, value):
        has_place = self.counters()["items"] < self.max_items
        return has_place and self.size() + size_of(value) <= self.max_bytes

    def crowds_dead_letters(self, value):
        """Whether their own budget, which this model leaves out, could come into play."""
        total = sum(size_of(item.value) for item in self.stored.values())
        return total > self.size() and total + size_of(value) > self.max_bytes

    def push_out(self):
        for key, item in self.stored.items():
            if item.is_live and not {LEASED, KEPT} & set(item.states.values()):
                for group in [g for g, state in item.states.items() if state == WAITING]:
                    self.move(group, [key], "overflow")
                return True
        return False

    def put(self, value, version):
        pushed, before = 0, copy.deepcopy((self.stored, self.freed))
        while not self.fits(value):
            pushed += 1
            if not self.push_out():
                self.stored, self.freed = before
                self.freed["dropped_overflow"] += 1
                return 1
        self.last_key += 1
        self.stored[self.last_key] = Stored(value, version, dict.fromkeys(self.groups, WAITING))
        return pushed

    def get(self, group, count, at_least, min_version):
        chosen = []
        for key in self.keys(group, WAITING):
            version = self.stored[key].version
            if len(chosen) == count:
                break
            if None not in (version, min_version) and version < min_version:
                self.move(group, [key], "stale")
            else:
                chosen.append(key)
        if len(chosen) < at_least:
            return None
        self.move(group, chosen, LEASED)
        return chosen

    def release(self, group, keys):
        for key in keys:
            attempts = self.stored[key].attempts
            self.move(group, [key], DEAD if attempts[group] == MAX_ATTEMPTS else WAITING)
            attempts[group] = attempts[group] % MAX_ATTEMPTS + 1


class Histories(RuleBasedStateMachine):
    def __init__(self, run, names, seen):
        super().__init__()
        self.run, self.name, self.seen = run, next(names), seen
        self.handles, self.batches, self.saved = {}, [], None

    @initialize(
        groups=st.sampled_from([["a", NAMED, "b"], [NAMED], ["a"], ["a", "b"]]),
        max_items=st.sampled_from([3, 6, 100]),
        max_bytes=st.sampled_from([60_000, 10**7]),
        when_full=st.sampled_from(["wait", "drop_oldest", "raise"]),
    )
    def create(self, when_full, **shape):
        self.model, self.when_full = Model(**shape), when_full
        self.queue = rt.Queue(
            self.run, self.name, when_full=when_full, max_attempts=MAX_ATTEMPTS, **shape
        )
        self.handles = {group: self.reader_of(group) for group in shape["groups"]}

    def reader_of(self, group):
        return rt.Queue(self.run, self.name, reader=NAMED if group == NAMED else None)

    def teardown(self):
        if self.handles:
            self.seen.update(self.model.counters())
            for handle in (self.queue, *self.handles.values()):
                handle.close()

    def pick(self, index):
        return self.model.groups[index % len(self.model.groups)]

    @rule(sizes=SIZES, version=st.sampled_from([1, 2, None]))
    def put(self, sizes, version):
        for size in sizes:
            value = b"%d" % self.model.last_key + bytes(size)
            if self.model.crowds_dead_letters(value):
                return
            if self.model.fits(value) or self.when_full == "drop_oldest":
                assert self.queue.put(value, version=version) == self.model.put(value, version)
                continue
            with pytest.raises(rt.Timeout if self.when_full == "wait" else rt.Full):
                self.queue.put(value, timeout=0)

    @rule(
        index=st.integers(0, 5),
        count=st.integers(1, 4),
        whole=st.booleans(),
        min_version=st.sampled_from([2, None, None]),
        then=st.sampled_from(["ack", "release", "release", None]),
    )
    def get(self, index, count, whole, min_version, then):
        group, at_least = self.pick(index), count if whole else 1
        keys = self.model.get(group, count, at_least, min_version)
        options = {"at_least": at_least, "group": group, "min_version": min_version, "timeout": 0}
        if keys is None:
            with pytest.raises((rt.Timeout, rt.Full)):
                self.handles[group].get(count, **options)
            return
        batch = self.handles[group].get(count, **options)
        expected = [(key, self.model.stored[key]) for key in keys]
        assert [(item.key, item.value, item.version, item.attempt) for item in batch] == [
            (key, item.value, item.version, item.attempts[group]) for key, item in expected
        ]
        self.batches.append((group, batch))
        if then:
            self.settle(-1, then)

    @rule(index=st.integers(0, 5), sizes=SIZES, then=st.sampled_from(["ack", "release", None]))
    def pass_through(self, index, sizes, then):
        self.put(sizes[:1], 1)
        self.put(sizes, 2)
        self.get(index, 2, False, 2, then)

    @rule(index=st.integers(0, 5), sizes=SIZES, requeue=st.sampled_from([True, False, None]))
    def fail_repeatedly(self, index, sizes, requeue):
        for _ in range(MAX_ATTEMPTS):
            self.get(index, 2, False, None, "release")
        self.put(sizes, None)
        if requeue is not None:
            self.move_dead_letters(index, requeue)

    @precondition(lambda self: NAMED in self.handles)
    @rule(sizes=SIZES, commit=st.booleans())
    def train_and_crash(self, sizes, commit):
        index = self.model.groups.index(NAMED)
        self.pass_through(index, sizes, "ack")
        self.checkpoint(commit)
        self.pass_through(index, sizes, "ack")
        self.restart_reader(index)

    @precondition(lambda self: self.batches)
    @rule(index=st.integers(0, 5), action=st.sampled_from(["ack", "release"]))
    def settle(self, index, action):
        group, batch = self.batches.pop(index % len(self.batches))
        getattr(batch, action)()
        if action == "ack":
            self.model.move(group, batch.keys, KEPT if group == NAMED else CONSUMED)
        else:
            self.model.release(group, batch.keys)

    def take_batches(self, group):
        taken = [batch for each, batch in self.batches if each == group]
        self.batches = [entry for entry in self.batches if entry[0] != group]
        return [key for batch in taken for key in batch.keys]

    @rule(index=st.integers(0, 5))
    def restart_reader(self, index):
        group = self.pick(index)
        # Items that are cut short at their last attempt become suspects: see test_preemption.py.
        for at, (each, batch) in reversed(list(enumerate(self.batches))):
            if each == group != NAMED and any(item.attempt == MAX_ATTEMPTS for item in batch):
                self.settle(at, "release")
        self.handles[group].close()
        self.handles[group] = self.reader_of(group)
        held = self.take_batches(group)
        if group != NAMED:
            return self.model.release(group, held)
        state, covered = self.saved or ({}, [])
        self.handles[group].load_state_dict(state)
        self.model.move(group, set(covered) & set(self.model.keys(group, KEPT)), CONSUMED)
        self.model.move(group, held + self.model.keys(group, KEPT), WAITING)
        self.seen["resumed"] += bool(covered)

    @precondition(lambda self: NAMED in self.handles)
    @rule(commit=st.booleans())
    def checkpoint(self, commit):
        self.saved = self.handles[NAMED].state_dict(), self.model.keys(NAMED, KEPT)
        if commit:
            self.handles[NAMED].commit()
            self.model.move(NAMED, self.saved[1], CONSUMED)

    @rule(index=st.integers(0, 5), requeue=st.booleans())
    def move_dead_letters(self, index, requeue):
        group = self.pick(index)
        keys = self.model.keys(group, DEAD)
        assert sorted(item.key for item in self.queue.dead_letters(group=group)) == keys
        assert (self.queue.requeue if requeue else self.queue.discard)(group=group) == len(keys)
        self.model.move(group, keys, WAITING if requeue else "discarded")
        self.seen["requeued"] += requeue * len(keys)

    @precondition(lambda self: self.model.last_key % 4 == 3)
    @rule()
    def clear(self):
        self.queue.clear()
        for item in self.model.stored.values():
            self.model.freed["dropped_discarded" if item.is_live else item.fate] += 1
        self.model.stored.clear()
        while self.batches:
            with pytest.raises(rt.LeaseLost):
                self.batches.pop()[1].ack()

    @invariant()
    def the_books_agree(self):
        model, stats = self.model, self.queue.stats()
        fates = [name for name in stats if name.startswith("dropped_")] + ["items", CONSUMED]
        assert {name: stats[name] for name in fates if stats[name]} == model.counters()
        assert stats["produced"] == model.counters().total()
        assert stats["bytes"] == model.size()
        assert stats["in_flight"] == sum(len(batch) for _, batch in self.batches)
        for group in model.groups:
            assert stats[f"waiting:{group}"] == len(model.keys(group, WAITING))


def test_random_histories_match_the_model(join):
    run, names, seen = join(), map(str, range(10**6)), collections.Counter()
    run_state_machine_as_test(
        seed(4)(lambda: Histories(run, names, seen)),
        settings=settings(
            max_examples=35,
            stateful_step_count=40,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
    reached = {"dropped_overflow", "dropped_stale", "dropped_discarded", "requeued", "resumed"}
    assert reached <= set(+seen)
