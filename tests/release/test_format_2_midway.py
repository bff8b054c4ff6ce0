"""Work that version 0.2.0 has left half done is completed, and its ranks can be resumed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rl_transport as rt
from tests.release.stored_2_midway import MANY, RUN, own_values
from tests.support import RedisProcess

STORED = Path(__file__).parent / "format-2-midway"
PATIENCE = 30


@pytest.fixture
def run(tmp_path):
    shutil.copy(STORED / "dump.rdb", tmp_path)
    server = RedisProcess(tmp_path)
    assert len(server.client.keys("*:jobs")) == 8
    with rt.connect(server.url, RUN) as joined:
        yield joined
    server.kill()


def test_an_acknowledgement_is_completed(run):
    queue = rt.Queue(run, "acknowledged")
    assert queue.stats()["consumed"] == MANY - 1
    assert queue.get(timeout=PATIENCE).values == [MANY - 1]
    fetcher = rt.TrainerFetcher(run)
    assert fetcher.fetch([MANY - 1], timeout=PATIENCE).values == [MANY - 1]
    assert (fetcher.stats()["consumed"], fetcher.stats()["items"]) == (MANY - 1, 1)


def test_what_a_dead_reader_was_taking_comes_again(run):
    assert rt.Queue(run, "taken").get(MANY, timeout=PATIENCE).values == list(range(MANY))


def test_an_eviction_and_a_sample_are_completed(run):
    (kept,) = rt.ReplayBuffer(run, "evicting").scan()
    assert kept.values == list(range(MANY - 9, MANY + 1))
    sampled = rt.ReplayBuffer(run, "sampled")
    assert sum(page.uses.sum() for page in sampled.scan()) == sampled.stats()["sampled"] == MANY


def test_calls_on_tables_are_completed(run):
    written = rt.Table(run, "written").take("train", MANY, timeout=PATIENCE)
    assert written.values == [{"cell": row} for row in range(MANY)]
    for name in ("dropped", "erased"):
        assert rt.Table(run, name).take("train", MANY, at_least=1).keys == [MANY - 1]


@pytest.mark.parametrize("world_size", [1, 2])
def test_named_ranks_resume_from_their_checkpoint(run, world_size):
    states = json.loads((STORED / "checkpoint.json").read_text())
    named = [{"reader": "trainer", "rank": r, "world_size": world_size} for r in range(world_size)]
    queues = [rt.Queue(run, "ranks", **options) for options in named]
    tables = [rt.Table(run, "ranks", **options) for options in named]
    for queue, table in zip(queues, tables, strict=True):
        queue.load_state_dict(states["queue"])
        table.load_state_dict(states["table"])
    share = 8 // world_size
    values = [value for queue in queues for value in queue.get(share, timeout=PATIENCE).values]
    rows = [row for table in tables for row in table.take("train", share, timeout=PATIENCE).keys]
    assert sorted(values) == sorted(rows) == list(range(4, 12))


def test_new_ranks_get_what_the_old_ones_had_not_acknowledged(run):
    queues = [rt.Queue(run, "unnamed", rank=rank, world_size=2) for rank in range(2)]
    assert [queue.get(3, timeout=PATIENCE).values for queue in queues] == [[2, 3, 4], [5, 6, 7]]
    fetchers = [rt.TrainerFetcher(run, name="ranks", rank=rank, world_size=2) for rank in range(2)]
    assert [each.fetch([1, 3], timeout=PATIENCE).values for each in fetchers] == [[1], [3]]


def test_new_ranks_publish_after_a_meeting_that_was_cut_off(run, background):
    reader = rt.Weights(run)
    np.testing.assert_equal(reader.latest().value, {"first": np.zeros(2), "second": np.ones(2)})
    ranks = [rt.Weights(run, rank=rank, world_size=2) for rank in range(2)]
    second = background(ranks[1].publish, {"second": np.full(2, 3.0)}, timeout=PATIENCE)
    assert ranks[0].publish({"first": np.full(2, 2.0)}, timeout=PATIENCE) == second.result() == 2
    assert {name: each[0] for name, each in reader.poll().value.items()} == {
        "first": 2,
        "second": 3,
    }


def test_the_library_s_own_classes_are_found(run):
    found = rt.Queue(run, "own values").get(3, timeout=PATIENCE).values
    assert [type(value) for value in found] == [rt.Item, rt.Step, rt.Packed]
    assert rt.dumps(found) == rt.dumps(own_values())
