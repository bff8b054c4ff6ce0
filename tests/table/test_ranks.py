import pytest

import rl_transport as rt
from tests.table.support import TRAIN, add, cells, counters, ready, tokens


def rank_process(pipe, url, name, place, options):
    """Trains on one group a step. Reports its steps, and how its reading ended."""
    steps = []
    with rt.connect(url, name) as run, rt.Table(run, "samples", **place) as table:
        pipe.send("open")
        pipe.recv()
        try:
            while True:
                with table.take("train", 2, **options) as batch:
                    steps.append(batch.keys)
        except (rt.Finished, rt.Timeout) as end:
            pipe.send((steps, type(end), getattr(end, "remainder", None)))
        pipe.recv()


@pytest.fixture
def train(spawn, server, run_name):
    def run_ranks(places, options):
        children = [
            spawn(rank_process, server.url, run_name, *each)
            for each in zip(places, options, strict=True)
        ]
        assert all(child.receive() == "open" for child in children)
        for child in children:
            child.send()
        return zip(*(child.receive() for child in children), strict=True)

    return run_ranks


FOUR = [{"rank": rank, "world_size": 4} for rank in range(4)]


def groups(*numbers):
    return [[2 * number, 2 * number + 1] for number in numbers]


@pytest.fixture
def ten_groups(open_table):
    table = open_table(stages=TRAIN, group_size=2)
    add(table, 20)
    return table


def test_four_ranks_take_equal_steps_of_whole_groups_and_name_the_remainder(ten_groups, train):
    ten_groups.finish()
    steps, ends, remainders = train(FOUR, [{}] * 4)
    assert [len(own) for own in steps] == [2] * 4
    assert sorted(step for own in steps for step in own) == groups(*range(8))
    assert (ends, remainders) == ((rt.Finished,) * 4, (4,) * 4)
    assert ten_groups.stats()["items"] == 4


def test_all_ranks_time_out_at_the_same_step(ten_groups, train):
    steps, ends, _ = train(FOUR, [{"timeout": 1}, {}, {}, {}])
    assert ([len(own) for own in steps], ends) == ([2] * 4, (rt.Timeout,) * 4)


def test_fillers_let_ranks_train_on_the_remainder(ten_groups, train):
    ten_groups.finish()
    steps, _, remainders = train(FOUR, [{"pad": True}] * 4)
    assert [own[2:] for own in steps] == [groups(8), groups(9), [[None, None]], [[None, None]]]
    assert remainders == (0,) * 4
    assert counters(ten_groups, "consumed", "items", "bytes") == (20, 0, 0)


def test_the_processes_of_a_replica_get_the_same_rows(ten_groups, train):
    ten_groups.finish()
    places = [
        {"rank": rank, "world_size": 2, "replica_rank": copy, "replica_size": 2}
        for rank in range(2)
        for copy in range(2)
    ]
    steps, _, _ = train(places, [{}] * 4)
    assert steps[0] == steps[1] == groups(0, 2, 4, 6, 8)
    assert steps[2] == steps[3] == groups(1, 3, 5, 7, 9)
    assert counters(ten_groups, "consumed", "items") == (20, 0)


@pytest.mark.core
def test_rows_are_done_only_when_every_process_of_the_replica_says_so(open_table):
    table = open_table(stages=TRAIN)
    add(table, 1)
    first, second = (open_table(replica_rank=copy, replica_size=2) for copy in range(2))
    first.take("train", 1).ack()
    assert not table.done("train")
    with second.take("train", 1, timeout=10) as batch:
        assert batch.values == [{"x": 0}]
    assert table.done("train")


@pytest.mark.core
def test_shares_are_balanced_by_tokens_and_keep_groups_whole(open_table):
    lengths = [400, 500, 10, 20, 300, 400, 100, 110]
    table = open_table(stages=TRAIN, group_size=2)
    table.write(range(8), {"x": [tokens(row, n) for row, n in enumerate(lengths)]})
    ranks = [open_table(rank=rank, world_size=2) for rank in range(2)]
    shares = [rank.take("train", 4, balance=["x"], timeout=10) for rank in ranks]
    assert [share.keys for share in shares] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert [sum(map(len, cells(share, "x"))) for share in shares] == [930, 910]


@pytest.mark.core
def test_fillers_are_marked_and_what_is_written_for_them_is_passed_over(open_table):
    table = open_table(stages={"score": ["x"], "train": ["y"]})
    add(table, 3)
    table.finish()
    ranks = [open_table(rank=rank, world_size=2) for rank in range(2)]
    shares = [rank.take("score", 2, pad=True, timeout=10) for rank in ranks]
    assert [[item.is_filler for item in share] for share in shares] == [[0, 0], [0, 1]]
    assert shares[1].values == [{"x": 1}] * 2
    for rank, share in zip(ranks, shares, strict=True):
        rank.write(share.keys, {"y": cells(share, "x")}, completes=share)
    assert cells(ready(table, "train"), "y") == [0, 1, 2]
