"""Ranks join those of their own launch, however quick these are, and never those of another."""

import pytest

import rl_transport as rt
from tests.queue.support import MOMENT, PATIENCE

COUNT = 8
SHARES = [[0, 2, 4, 6], [1, 3, 5, 7]]


@pytest.fixture(params=["queue", "named reader", "episodes"])
def kind(request):
    return request.param


@pytest.fixture
def fill(join, kind):
    def fill():
        if kind == "episodes":
            with join() as run:
                publisher = rt.RolloutPublisher(run, 0, 1)
                for number in range(COUNT):
                    publisher.store(number)
        else:
            rt.Queue(join(), "queue").put_many(range(COUNT))

    return fill


def open_rank(run, kind, rank):
    if kind == "episodes":
        return rt.TrainerFetcher(run, rank=rank, world_size=2)
    reader = "trainer" if kind == "named reader" else None
    return rt.Queue(run, "queue", reader=reader, rank=rank, world_size=2)


def train(handle, steps):
    seen = []
    for _, batch in zip(range(steps), handle.batches(1, timeout=PATIENCE), strict=False):
        with batch:
            seen += batch.values
    return seen


def be_a_rank(pipe, url, name, kind, rank, steps):
    pipe.send("running")
    pipe.recv()
    with rt.connect(url, name) as run:
        seen = train(open_rank(run, kind, rank), steps)
    pipe.send(seen)


@pytest.fixture
def launch(server, run_name, spawn, kind):
    """Starts both ranks' processes, and then lets each do all its steps before the next begins."""

    def launch(steps):
        ranks = [spawn(be_a_rank, server.url, run_name, kind, rank, steps) for rank in range(2)]
        assert [rank.receive() for rank in ranks] == ["running"] * 2
        return [rank.send() or rank.receive() for rank in ranks]

    return launch


def end_early(pipe, url, name, kind, ending):
    """Is rank 1 of a launch whose rank 0 never comes."""
    with rt.connect(url, name, heartbeat_timeout=3600) as run:
        batches = open_rank(run, kind, 1).batches(1, timeout=MOMENT)
        if ending == "times out":
            with pytest.raises(rt.Timeout):
                next(batches)
            return
        batch = next(batches)
        if ending == "closes after a step":
            batch.ack()
        elif ending == "is killed":
            pipe.send("holding")
            pipe.recv()
        elif ending == "fails":
            raise SystemExit(1)


@pytest.mark.parametrize("ending", ["closes within a step", "fails", "is killed"])
def test_a_relaunch_gets_all_that_a_lone_rank_had_begun(
    server, run_name, spawn, kind, fill, launch, ending
):
    fill()
    earlier = spawn(end_early, server.url, run_name, kind, ending)
    if ending == "is killed":
        earlier.receive()
        earlier.kill()
    earlier.join()
    assert launch(4) == SHARES


def test_a_relaunch_does_not_inherit_a_timeout(server, run_name, spawn, kind, fill, launch):
    assert spawn(end_early, server.url, run_name, kind, "times out").join() == 0
    fill()
    assert launch(4) == SHARES


def test_a_relaunch_goes_on_after_the_step_that_a_lone_rank_had_completed(
    server, run_name, spawn, kind, fill, launch
):
    fill()
    assert spawn(end_early, server.url, run_name, kind, "closes after a step").join() == 0
    # A named reader gets again what it has not committed.
    expected = [[0, 2, 4], [1, 3, 5]] if kind == "named reader" else [[0, 3, 5], [2, 4, 6]]
    assert launch(3) == expected


def test_a_relaunch_within_one_process_does_not_join_an_unfinished_step(join, kind, fill):
    fill()
    with join() as run:
        run.begin()
        next(open_rank(run, kind, 1).batches(1, timeout=PATIENCE))
    join().begin()
    assert [train(open_rank(join(), kind, rank), 4) for rank in range(2)] == SHARES


def test_a_rank_that_has_finished_before_the_other_connects_is_no_leftover(fill, launch):
    fill()
    assert launch(4) == SHARES


def test_a_rank_that_outruns_one_of_an_earlier_launch_does_not_end_silently(join, kind, fill):
    fill()
    with join() as run:
        train(open_rank(run, kind, 1), 1)
    # This process was running when that rank left, so at first it passes for a quick one.
    with pytest.raises(rt.LeaseLost, match="afresh"):
        train(open_rank(join(), kind, 0), 4)
