"""A wait that nobody can end raises with its cause, and no other does."""

import contextlib
import gc

import pytest

import rl_transport as rt
from rl_transport._run.launch import report_loss, take_back_losses
from rl_transport._run.run import membership_of
from tests.episodes.support import crash
from tests.queue.support import MOMENT, PATIENCE
from tests.run.test_launches import KINDS, begun, write
from tests.support import eventually

READS = {
    "queue": lambda handle, **timeout: handle.get(2, at_least=2, **timeout).ack(),
    "table": lambda handle, **timeout: handle.take("train", 2, **timeout).ack(),
    "replay": lambda handle, **timeout: handle.sample(1, **timeout),
    "trajectories": lambda handle, **timeout: handle.sample(1, length=5, **timeout),
}


def assert_fails(kind, handle, cause):
    with pytest.raises(rt.WorkerFailed, match=cause):
        for _ in range(2):  # what is stored comes first
            READS[kind](handle, timeout=PATIENCE)


def assert_waits(kind, handle):
    with pytest.raises(rt.Timeout):
        READS[kind](handle, timeout=MOMENT)


@pytest.mark.core
@pytest.mark.parametrize("kind", KINDS)
def test_the_only_writer_fails_before_its_first_write(join, kind):
    reader = KINDS[kind](join())
    crash(KINDS[kind](join()), "no GPU")
    assert_fails(kind, reader, "no GPU")


@pytest.mark.parametrize("kind", KINDS)
def test_a_failure_before_writing_is_no_end_while_another_may_write(join, kind):
    reader, other = KINDS[kind](join()), KINDS[kind](join())
    crash(KINDS[kind](join()), "no GPU")
    assert_waits(kind, reader)
    other.close()
    assert_fails(kind, reader, "no GPU")


@pytest.mark.parametrize("kind", ["queue", "replay", "trajectories"])
def test_another_readers_failure_is_no_writers(join, kind):
    reader, other = KINDS[kind](join()), KINDS[kind](join())
    assert_waits(kind, other)
    crash(other)
    assert_waits(kind, reader)


@pytest.mark.parametrize("kind", ["queue", "table", "trajectories"])
def test_a_writer_fails_after_dropping_its_handle(join, kind):
    reader, run = KINDS[kind](join()), join()
    write(KINDS[kind](run))
    gc.collect()
    eventually(lambda: not reader.stats()["writers"])
    crash(run, "simulator gone")
    assert_fails(kind, reader, "simulator gone")


def test_a_worker_fails_after_closing_its_publisher(join):
    fetcher, run = rt.TrainerFetcher(join()), join()
    with rt.RolloutPublisher(run, 0, 1) as publisher:
        publisher.store(0)
    crash(run, "simulator gone")
    with pytest.raises(rt.WorkerFailed, match="simulator gone"):
        fetcher.fetch([0, 1], timeout=PATIENCE)


def test_a_reader_that_opens_late_hears_of_the_failures_of_its_launch(join):
    run = begun(join())
    crash(KINDS["queue"](join()), "no GPU")
    assert_fails("queue", KINDS["queue"](run), "no GPU")


def test_an_expected_producer_fails_before_its_block(join):
    reader = rt.Queue(join(), "x", producers=2)
    crash(rt.Queue(join(), "x"), "no GPU")
    assert_waits("queue", reader)
    with rt.Queue(join(), "x") as other, other.producer():
        pass
    assert_fails("queue", reader, "no GPU")


STAGES = {"rollout": ["prompt"], "reward": ["response"], "train": ["reward"], "log": ["prompt"]}


@pytest.fixture
def pipeline(join):
    """One handle for each stage, with two rows that have been rolled out."""
    tables = {stage: rt.Table(join(), "x", stages=STAGES) for stage in ("feed", *STAGES)}
    tables["feed"].add_groups([0, 1], {"prompt": ["a", "b"]})
    batch = tables["rollout"].take("rollout", 2)
    tables["rollout"].write(batch.keys, {"response": [1, 2]}, completes=batch)
    return tables


@pytest.mark.core
def test_a_middle_stage_fails_while_the_earlier_ones_live(pipeline):
    pipeline["log"].take("log", 2).ack()
    pipeline["reward"].take("reward", 1)
    crash(pipeline["reward"], "reward model gone")
    with pytest.raises(rt.WorkerFailed, match=r"(?s)stage reward: .*reward model gone"):
        pipeline["train"].take("train", 1, timeout=PATIENCE)
    with pytest.raises(rt.Timeout):
        pipeline["rollout"].take("rollout", 1, timeout=MOMENT)


def test_a_stage_with_another_reader_has_not_failed(join, pipeline):
    pipeline["log"].take("log", 2).ack()
    other = rt.Table(join(), "x")
    other.take("reward", 1).release()
    pipeline["reward"].take("reward", 1)
    crash(pipeline["reward"])
    assert_waits("table", pipeline["train"])


def test_the_failure_of_a_stage_on_the_side_ends_no_wait(pipeline):
    pipeline["reward"].take("reward", 1).release()
    pipeline["log"].take("log", 1)
    crash(pipeline["log"])
    assert_waits("table", pipeline["train"])


@pytest.mark.parametrize("kind", ["queue", "table"])
@pytest.mark.parametrize("is_trainer_by", ["begin", "role"])
@pytest.mark.parametrize("drops_handle", [False, True])
def test_workers_outlive_a_trainer_that_feeds_them(join, kind, is_trainer_by, drops_handle):
    worker = KINDS[kind](join())
    run = begun(join()) if is_trainer_by == "begin" else join(role="trainer")
    with contextlib.suppress(RuntimeError), run:
        write(prompts := KINDS[kind](run))
        if drops_handle:
            prompts.close()
        raise RuntimeError("bad loss")
    assert_waits(kind, worker)


def lose(run, index, total):
    report_loss(membership_of(run).member(), "worker", index, total, f"worker {index}: no GPU")


@pytest.mark.core
def test_the_others_play_the_numbers_of_a_worker_that_never_connected(join, background):
    run = begun(join())
    fetcher, publisher = rt.TrainerFetcher(run), rt.RolloutPublisher(join(), 0, 2)
    playing = background(lambda: [publisher.store(n, number=n) for n in publisher.requests()])
    lose(run, 1, 2)
    assert fetcher.fetch(range(4), timeout=PATIENCE).values == [0, 1, 2, 3]
    assert "1 of 2 in the role worker failed for good" in run.status()["diagnosis"]
    fetcher.finish()
    playing.result(PATIENCE)


@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_role_never_connects(join, kind):
    run = begun(join(replacement_timeout=600))
    reader = KINDS[kind](run)
    lose(run, 0, 2)
    assert_waits(kind, reader)
    lose(run, 1, 2)
    assert_fails(kind, reader, "worker 1: no GPU")
    with pytest.raises(rt.WorkerFailed, match="worker 1: no GPU"):
        rt.TrainerFetcher(run).fetch([0], timeout=PATIENCE)
    take_back_losses(membership_of(run).member(), "worker", [1], 2)
    assert_waits(kind, reader)


def test_the_next_launch_forgets_losses(join):
    with begun(join()) as run:
        lose(run, 0, 1)
    assert_waits("queue", KINDS["queue"](begun(join())))
