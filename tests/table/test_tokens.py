"""Batches by token budget."""

import numpy as np
import pytest
import torch

import rl_transport as rt
from tests.support import eventually
from tests.table.support import consume, ready

STAGES = {"train": ["prompt", "response"]}
BOTH = {"token_columns": ["prompt", "response"]}


def fill(table, *groups, prompt=0):
    rows = table.allocate(sum(map(len, groups)))
    responses = [np.zeros(length, np.int32) for group in groups for length in group]
    table.write(rows, {"response": responses}, shared={"prompt": [np.zeros(prompt)] * len(groups)})


def take(table, budget, count=1024, **options):
    return table.take("train", count, max_tokens=budget, **{"timeout": 0, **BOTH, **options})


def ranks(open_table, count, **settings):
    return [open_table(stages=STAGES, rank=n, world_size=count, **settings) for n in range(count)]


@pytest.mark.core
def test_the_oldest_groups_that_fit_come_once_the_next_does_not(open_table):
    table = open_table(stages=STAGES, group_size=2)
    fill(table, [10, 20], [5, 15], prompt=5)
    with pytest.raises(rt.Timeout, match="too few for max_tokens=100"):
        take(table, 100)
    fill(table, [20, 1], [1, 1], prompt=5)
    batch = take(table, 100)
    assert batch.keys == [0, 1, 2, 3]
    assert batch.tokens == batch.total_tokens == {"prompt": 20, "response": 50}


def test_other_reasons_to_return(open_table):
    table = open_table(stages=STAGES)
    fill(table, [500], [100], [1], [1], [1], [1])
    assert take(table, 100).keys == [0]  # larger than the budget
    assert take(table, 100).keys == [1]
    assert take(table, 100, count=2).keys == [2, 3]
    with take(table, 100, at_least=1) as batch:
        assert batch.keys == [4, 5]
    assert take(table, 100, at_least=0).tokens == {"prompt": 0, "response": 0}
    fill(table, [7])
    table.finish()
    assert take(table, 100).keys == [6]


def test_a_waiting_take_is_woken_by_the_group_that_does_not_fit(open_table, background, server):
    table = open_table(stages=STAGES)
    fill(table, [60])
    waiting = background(take, open_table(), 100, timeout=20)
    eventually(lambda: server.client.pubsub_shardchannels("*samples:data:train"))
    fill(table, [60])
    assert waiting.result().keys == [0]


@pytest.mark.parametrize("limit", [{"max_rows": 4}, {"max_bytes": 1500}])
def test_a_full_table_gives_what_it_has(open_table, limit):
    table = open_table(stages=STAGES, group_size=2, **limit)
    fill(table, [50, 50], [50, 50])
    with pytest.raises(rt.Timeout):
        table.write(table.allocate(2), {"response": [np.zeros(50)] * 2}, timeout=0)
    assert take(table, 10**6).keys == [0, 1, 2, 3]


def test_it_does_not_wait_for_a_stage_that_waits_for_room(open_table):
    table = open_table(stages={"rollout": ["prompt"], **STAGES}, max_rows=3)
    table.write(table.allocate(3), {"prompt": [[1]] * 3})
    batch = table.take("rollout", 2)
    table.write(batch.keys, {"response": [[1], [1]]}, completes=batch)
    with pytest.raises(rt.Timeout):
        take(table, 100)  # the third row may yet come
    with pytest.raises(rt.Timeout):
        table.take("rollout", 2, timeout=0)
    assert take(table, 100).keys == [0, 1]


def test_ranks_are_evened_out_and_agree_on_the_total(open_table):
    tables = ranks(open_table, 2)
    fill(tables[0], [30], [30], [70], [60], [50])
    batches = [take(table, 100) for table in tables]
    assert [batch.keys for batch in batches] == [[1, 2], [0, 3]]
    assert [batch.tokens["response"] for batch in batches] == [100, 90]
    assert [batch.total_tokens["response"] for batch in batches] == [190, 190]


def test_fillers_count_no_tokens(open_table):
    tables = ranks(open_table, 2)
    fill(tables[0], [30])
    tables[0].finish()
    first, second = (take(table, 100, pad=True) for table in tables)
    assert (first.keys, second.keys) == ([0], [None])
    assert (first.tokens["response"], second.tokens["response"]) == (30, 0)
    assert second.total_tokens["response"] == 30


def test_tokens_are_counted_without_a_budget_too(open_table):
    table = open_table(stages=STAGES)
    fill(table, [3], [4], prompt=2)
    assert ready(table, "train", 1, **BOTH).tokens == {"prompt": 2, "response": 3}
    assert ready(table, "train", 1).tokens == {}


@pytest.mark.parametrize("whole_groups", [True, False])
def test_stale_groups_take_no_part_of_the_budget(open_table, whole_groups):
    table = open_table(stages=STAGES, group_size=2)
    for group in range(40):
        cells = {"prompt": [[]] * 2, "response": [[0] * 5] * 2}
        table.write(table.allocate(2), cells, version=group % 2)
    options = {"min_version": 1, "max_tokens": 100, "whole_groups": whole_groups, **BOTH}
    assert consume(table, "train", **options) == [row for row in range(40) if row // 2 % 2]


@pytest.mark.parametrize(("world_size", "groups_a_rank"), [(1, 16), (4, 16), (2, 200)])
def test_long_tailed_lengths_fill_the_budget_evenly(open_table, world_size, groups_a_rank):
    tables = ranks(open_table, world_size, group_size=8)
    lengths = np.random.default_rng(0).lognormal(4, 1, (1600, 8)).astype(int)
    fill(tables[0], *lengths[:800])
    fill(tables[0], *lengths[800:])
    budget, loads, keys = int(lengths.sum(1).mean() * groups_a_rank), [], []
    for _ in range(1400 // groups_a_rank // world_size):
        batches = [take(table, budget, count=80_000) for table in tables]
        loads.append([batch.tokens["response"] for batch in batches])
        assert loads[-1] == [lengths.flatten()[batch.keys].sum() for batch in batches]
        keys += sorted(key for batch in batches for key in batch.keys)
    loads = np.array(loads)
    assert keys == list(range(len(keys))) and loads.max() <= budget
    assert loads.mean() >= 0.95 * budget and (loads.max(1) <= 1.05 * loads.mean(1)).all()


ONE_SEQUENCE = {
    "list": list,
    "tuple": tuple,
    "list of NumPy's integers": lambda ids: list(np.array(ids)),
    "list in a list": lambda ids: [list(ids)],
    "one turn": lambda ids: [torch.tensor(ids)],
    "row": lambda ids: torch.tensor([ids]),
    "column": lambda ids: np.array(ids)[:, None],
    "tokenizer's dict": lambda ids: {"input_ids": np.array([ids]), "mask": np.ones((1, len(ids)))},
}


@pytest.mark.parametrize("form", ONE_SEQUENCE)
def test_one_sequence_is_counted_in_any_wrapping_and_comes_back_as_it_was(open_table, form):
    table = open_table(stages=STAGES)
    responses = [ONE_SEQUENCE[form](range(length)) for length in (40, 40, 0, 1, 20)]
    table.add_groups(range(5), {"response": responses, "prompt": [None] * 5})
    batch = take(table, 100)
    assert batch.keys == [0, 1, 2, 3] and batch.tokens == {"prompt": 0, "response": 81}
    assert [repr(row["response"]) for row in batch.values] == list(map(repr, responses[:4]))


UNCOUNTABLE = {
    "text": "a long answer",
    "number": 700,
    "turns": [[1, 2, 3], [4]],
    "turns of one length": [torch.arange(5)] * 2,
    "messages": [{"role": "user", "content": "hello"}],
    "dict": {"prompt_ids": [1, 2], "response_ids": [3, 4]},
    "positions": np.zeros((3, 700), np.int64),
    "array of text": np.array(["one turn", "another"]),
}


@pytest.mark.parametrize("form", UNCOUNTABLE)
def test_a_cell_that_cannot_be_counted_is_refused_on_every_rank(open_table, form):
    tables = ranks(open_table, 2)
    cell = UNCOUNTABLE[form]
    tables[0].add_groups(range(4), {"response": [[1], [1], cell, cell], "prompt": [[]] * 4})
    for budget in (100, None):
        for table in tables:
            with pytest.raises(ValueError, match="tokens in column 'response' of row 2"):
                take(table, budget, count=2)
    batches = [table.take("train", 2, balance=["response"], timeout=0) for table in tables]
    assert sorted(batches[0].keys + batches[1].keys) == [0, 1, 2, 3]
    assert {item.attempt for batch in batches for item in batch} == {1}
    assert [repr(batch.values[-1]["response"]) for batch in batches] == [repr(cell)] * 2


def test_ranks_are_balanced_by_the_tokens_behind_a_batch_axis(open_table):
    tables = ranks(open_table, 2)
    responses = [np.zeros((1, length)) for length in (90, 10, 80, 20)]
    tables[0].add_groups(range(4), {"response": responses, "prompt": [[]] * 4})
    batches = [table.take("train", 2, balance=["response"], **BOTH) for table in tables]
    assert [batch.tokens["response"] for batch in batches] == [100, 100]
