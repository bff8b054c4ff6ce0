"""`Batch.pack` gives all ranks one number of micro-batches."""

import numpy as np
import pytest

import rl_transport as rt

STAGES = {"train": ["tokens", "reward"]}


def fill(table, lengths):
    tokens = [np.full(length, row + 1, np.int32) for row, length in enumerate(lengths)]
    table.write(table.allocate(len(tokens)), {"tokens": tokens, "reward": [0.5] * len(tokens)})
    table.finish()


def train(pipe, url, run_name, rank):
    """For each step: the micro-batches' rows and sizes, and how many `rt.pack` would have made."""
    with rt.connect(url, run=run_name) as run:
        table, steps = rt.Table(run, "samples", rank=rank, world_size=4), []
        options = {"max_tokens": 3000, "token_columns": ["tokens"], "pad": True, "timeout": 60}
        for batch in table.batches("train", 64, **options):
            with batch:
                packed = batch.pack(1024, multiple_of=8)
                own = [item.value for item in batch if not item.is_filler]
                alone = len(rt.pack(own, max_tokens=1024, multiple_of=8))
                parts = [([batch[at].key for at in p.rows], p.data["tokens"]) for p in packed]
                steps.append((parts, alone))
        pipe.send(steps)


def test_four_ranks_with_long_tailed_lengths_never_differ(open_table, spawn, server, run_name):
    lengths = np.random.default_rng(0).lognormal(5, 1, 2002).astype(int).clip(1, 2000)
    fill(open_table(stages=STAGES, group_size=2), lengths)
    ranks = [spawn(train, server.url, run_name, rank) for rank in range(4)]
    steps = list(zip(*(rank.receive() for rank in ranks), strict=True))

    assert len(steps) > 30
    assert sum(len({alone for _, alone in step}) > 1 for step in steps) > 5
    for step in steps:
        assert {len(parts) for parts, _ in step} == {max(alone for _, alone in step)}
    everything = [part for step in steps for parts, _ in step for part in parts]
    assert sorted(row for rows, _ in everything for row in rows) == list(range(len(lengths)))
    for rows, tokens in everything:
        assert len(tokens) % 8 == 0 and (len(tokens) <= 1024 or len(rows) == 1)
        assert tokens[tokens > 0].tolist() == [row + 1 for row in rows for _ in range(lengths[row])]


@pytest.mark.core
def test_a_rank_with_too_few_rows_gets_padding(open_table):
    ranks = [open_table(stages=STAGES, group_size=2, rank=rank, world_size=2) for rank in (0, 1)]
    fill(ranks[0], [6, 7])
    batches = [r.take("train", 2, token_columns=["tokens"], pad=True, timeout=20) for r in ranks]
    full, idle = (batch.pack(8, multiple_of=4) for batch in batches)

    assert [each.rows for each in full + idle] == [[0], [1], [], []]
    assert idle[0].data["tokens"].tolist() == [0] * 4 and len(idle[0].data["reward"]) == 0
    assert idle[0].position_ids.tolist() == [0, 1, 2, 3] and idle[0].cu_seqlens.tolist() == [0]


def test_ranks_that_cannot_agree_are_told_why(open_table):
    stages = {"train": ["tokens", "short"]}
    ranks = [open_table(stages=stages, rank=rank, world_size=2) for rank in (0, 1)]
    ranks[0].write(range(8), {"tokens": [np.arange(8)] * 8, "short": [np.arange(1)] * 8})
    with pytest.raises(ValueError, match="taken with token_columns"):
        ranks[0].take("train", 2).pack(8)
    with pytest.raises(ValueError, match="count all that is packed"):
        ranks[0].take("train", 2, token_columns=["short"]).pack(8, keys=["tokens"])


def test_any_batch_without_ranks_packs_as_the_function_does():
    batch = rt.Batch([rt.Item(np.arange(length), key) for key, length in enumerate((5, 3, 4))])
    assert [each.rows for each in batch.pack(8)] == [[0, 1], [2]]
