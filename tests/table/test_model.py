"""Random calls on a real table and on a model of it, which must agree after each."""

import collections
import contextlib
import itertools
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
from rl_transport._values.codec import encode

STAGES = {"rollout": ["prompt"], "reward": ["response"], "train": ["prompt", "response"]}
SIZE, MAX_ROWS = 2, 8
picks = st.integers(0, 1000)
lengths = st.sampled_from([0, 40, 9000])  # the last does not fit in a record
versions = st.none() | st.integers(0, 3)


@dataclass
class Row:
    cells: dict = field(default_factory=dict)
    leased: set = field(default_factory=set)
    done: set = field(default_factory=set)
    failures: collections.Counter = field(default_factory=collections.Counter)
    is_partial: bool = False
    version: int | None = None
    age: int = 0


@dataclass
class Group:
    cells: dict = field(default_factory=dict)
    age: int = 0


def members(group):
    return range(group * SIZE, (group + 1) * SIZE)


class TableMachine(RuleBasedStateMachine):
    def __init__(self, table, outsider):
        super().__init__()
        self.table, self.outsider = table, outsider
        self.rows, self.groups = {}, {}
        self.numbers, self.leases, self.lost = [], [], []
        self.counts = collections.Counter()
        self.serials = itertools.count()

    def teardown(self):
        self.table.clear()
        self.table.close()
        self.outsider.close()

    def cell(self, length):
        return b"%d" % next(self.serials) + bytes(length)

    def cells_of(self, number):
        return {**self.groups[number // SIZE].cells, **self.rows[number].cells}

    def status(self, number, stage):
        row = self.rows[number]
        if stage in row.done | row.leased:
            return "done" if stage in row.done else "leased"
        whole = self.cells_of(number).keys() - ({"response"} if row.is_partial else set())
        return "waiting" if whole >= set(STAGES[stage]) else "unready"

    def units(self, stage, whole):
        waiting = [n for n in self.rows if self.status(n, stage) == "waiting"]
        if not whole:
            return [[n] for n in sorted(waiting, key=lambda n: (-self.rows[n].age, n))]
        absent = {n // SIZE for n in self.rows if self.status(n, stage) in ("unready", "leased")}
        found = sorted(
            {n // SIZE for n in waiting} - absent, key=lambda g: (-self.groups[g].age, g)
        )
        return [[n for n in members(group) if n in waiting] for group in found]

    def free(self, numbers, outcome):
        for number in numbers:
            self.counts[outcome] += self.rows.pop(number, None) is not None
        self.groups = {n // SIZE: self.groups[n // SIZE] for n in self.rows}

    def store(self, number, column, cell, version=None, partial=False):
        row = self.rows[number]
        row.cells[column] = cell
        if column == "response":
            row.is_partial = partial
        if version is not None:
            row.version = version if row.version is None else min(version, row.version)

    def end(self, stage, batch, failed):
        for number in filter(self.rows.__contains__, batch.keys):
            row, group = self.rows[number], self.groups[number // SIZE]
            row.leased.remove(stage)
            if failed:
                row.failures[stage] += 1
            elif stage == "rollout" and row.is_partial:
                row.age += 1
                group.age = max(group.age, row.age)
            else:
                row.done.add(stage)
            if len(row.done) == len(STAGES):
                self.free([number], "consumed")

    @initialize()
    def begin(self):
        self.add_group(True, 0)
        self.add_group(False, 40)

    @rule(shared=st.booleans(), length=lengths)
    def add_group(self, shared, length):
        numbers = self.table.allocate(SIZE)
        prompts = {"prompt": [self.cell(length) for _ in range(1 if shared else SIZE)]}
        columns = {"columns": {}, "shared": prompts} if shared else {"columns": prompts}
        if len(self.rows) + SIZE > MAX_ROWS:
            with pytest.raises(rt.Timeout):
                self.table.write(numbers, **columns, timeout=0)
            return
        self.table.write(numbers, **columns)
        self.numbers += numbers
        self.counts["produced"] += SIZE
        self.groups[numbers[0] // SIZE] = Group({"prompt": prompts["prompt"][0]} if shared else {})
        for at, number in enumerate(numbers):
            self.rows[number] = Row({} if shared else {"prompt": prompts["prompt"][at]})

    @rule(
        pick=picks,
        column=st.sampled_from(["prompt", "response", "note"]),
        length=lengths,
        version=versions,
    )
    def write(self, pick, column, length, version):
        number, cell = self.numbers[-1 - pick % len(self.numbers)], self.cell(length)
        with contextlib.nullcontext() if number in self.rows else pytest.raises(rt.Gone):
            self.outsider.write([number], {column: [cell]}, version=version)
            self.store(number, column, cell, version)

    @rule(
        stage=st.sampled_from(list(STAGES)),
        count=st.integers(1, 3),
        whole=st.booleans(),
        min_version=st.sampled_from([None, None, 2]),
    )
    def take(self, stage, count, whole, min_version):
        while True:
            chosen = list(itertools.chain(*self.units(stage, whole)[:count]))
            stale = [
                n for n in chosen if min_version and self.rows[n].version in range(min_version)
            ]
            if not stale:
                break
            self.free([n for number in stale for n in members(number // SIZE)], "dropped_stale")
        most = count * (SIZE if whole else 1)
        batch = self.table.take(
            stage, most, at_least=0, whole_groups=whole, min_version=min_version
        )
        assert batch.keys == chosen
        for item in batch:
            row, cells = self.rows[item.key], self.cells_of(item.key)
            columns = STAGES[stage] + ["response"] * row.is_partial
            assert item.value == {column: cells[column] for column in columns}
            assert (item.version, item.age) == (row.version, row.age)
            assert item.attempt == row.failures[stage] + 1
            row.leased.add(stage)
        if chosen:
            self.leases.append((stage, batch))

    @precondition(lambda self: self.leases)
    @rule(pick=picks, length=lengths, version=versions, partial=st.integers(0, 63))
    def complete(self, pick, length, version, partial):
        stage, batch = self.leases.pop(pick % len(self.leases))
        column = "response" if stage == "rollout" else stage
        cells = [self.cell(length) for _ in batch]
        flags = []
        for at, (number, cell) in enumerate(zip(batch.keys, cells, strict=True)):
            row = self.rows.get(number)
            is_open = row and stage == "rollout" and (row.is_partial or column not in row.cells)
            flags.append(bool(is_open and partial >> at & 1))
            if row:
                self.store(number, column, cell, version, flags[-1])
        self.table.write(
            batch.keys, {column: cells}, partial=flags, completes=batch, version=version
        )
        self.end(stage, batch, failed=False)

    @rule(count=st.integers(1, 3), whole=st.booleans(), partial=st.integers(0, 3))
    def run_every_stage(self, count, whole, partial):
        for stage in STAGES:
            held = len(self.leases)
            self.take(stage, count, whole, None)
            if len(self.leases) > held:
                self.complete(held, 40, 3, partial)

    @precondition(lambda self: self.leases)
    @rule(pick=picks, how=st.sampled_from(["ack", "release", "reissue"]))
    def settle(self, pick, how):
        stage, batch = self.leases.pop(pick % len(self.leases))
        if how == "reissue":
            assert self.outsider.reissue(batch.keys[:1], stage=stage) == len(batch)
            self.lost.append(batch)
        else:
            getattr(batch, how)()
        self.end(stage, batch, failed=how != "ack")

    @precondition(lambda self: self.lost)
    @rule(length=lengths)
    def complete_too_late(self, length):
        batch = self.lost.pop()
        with pytest.raises(rt.LeaseLost):
            self.table.write(batch.keys[:1], {"response": [self.cell(length)]}, completes=batch)
        is_stored = batch[0].key // SIZE in self.groups
        with pytest.raises(rt.LeaseLost if is_stored else rt.Gone):
            self.table.write(batch[:1], {"response": [self.cell(length)]}, partial=True)

    @rule(pick=picks, everything=st.sampled_from([False, False, False, True]))
    def drop(self, pick, everything):
        if everything:
            self.table.clear()
            self.free(list(self.rows), "dropped_discarded")
            self.lost += [batch for _, batch in self.leases]
            self.leases = []
        else:
            number = self.numbers[pick % len(self.numbers)]
            self.outsider.drop([number])
            self.free(members(number // SIZE), "dropped_discarded")

    @invariant()
    def counters_and_bytes_agree(self):
        holders = [*self.rows.values(), *self.groups.values()]
        expected = {
            "items": len(self.rows),
            "bytes": sum(encode(cell, False).size for h in holders for cell in h.cells.values()),
            "in_flight": sum(len(batch) for _, batch in self.leases),
        }
        for name in ("produced", "consumed", "dropped_discarded", "dropped_stale"):
            expected[name] = self.counts[name]
        for stage, status in itertools.product(STAGES, ["unready", "waiting", "leased"]):
            expected[f"{status}:{stage}"] = sum(self.status(n, stage) == status for n in self.rows)
        stats = self.table.stats()
        assert {name: stats[name] for name in expected} == expected

    @invariant()
    def cells_agree(self):
        numbers = [n for n in self.rows if "response" in self.rows[n].cells]
        found = self.table.read(numbers, ["prompt", "response"], partial=True, timeout=10).values
        assert found == [{c: self.cells_of(n)[c] for c in STAGES["train"]} for n in numbers]


def test_a_table_agrees_with_its_model(join, server, run_name):
    run, names = join(), map(str, itertools.count())

    @seed(5)
    def machine():
        table = rt.Table(run, next(names), stages=STAGES, group_size=SIZE, max_rows=MAX_ROWS)
        return TableMachine(table, rt.Table(run, table.name))

    chosen = settings(
        max_examples=60,
        stateful_step_count=50,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=chosen)
    assert not server.client.keys(f"rlt:{run_name}:chunk:*")
