"""Each test forks inside a process of its own, away from pytest's threads."""

import multiprocessing
import os

import pytest

import rl_transport as rt
from tests.payload.tools import episode, files, number_in, numbers_in, states


def in_fork(action):
    child = multiprocessing.get_context("fork").Process(target=action)
    child.start()
    return child


def exit_code(child):
    child.join(30)
    return child.exitcode


def use_inherited_handles(pipe, url, name, via):
    with rt.connect(url, name) as run:
        publisher, fetcher = rt.RolloutPublisher(run, 0, 1, via=via), rt.TrainerFetcher(run)
        publisher.store(episode(0))
        batch = fetcher.fetch([0], timeout=20)

        def child():
            batch.ack()
            publisher.store(episode(1), number=1, confirm=False)
            run.close()

        code = exit_code(in_fork(child))
        publisher.store(episode(2), number=2)
        members = [(m["pid"] == os.getpid(), m["state"]) for m in run.status()["members"]]
        pipe.send((code, numbers_in(fetcher.fetch(range(3), timeout=20)), sorted(members)))


@pytest.mark.parametrize("via", ["redis", "shm"])
def test_a_child_is_a_new_member_that_leaves_its_parent_alone(server, spawn, run_name, via):
    parent = spawn(use_inherited_handles, server.url, run_name, via)
    assert parent.receive() == (0, [0, 1, 2], [(False, "closed"), (True, "alive")])


def fork_with_a_backlog(pipe, url, name):
    with rt.connect(url, name) as run:
        fetcher, publisher = rt.TrainerFetcher(run, max_bytes=1), rt.RolloutPublisher(run, 0, 1)
        for number in range(5):
            publisher.store(number, confirm=False)
        before = files(pipe.recv())
        code = exit_code(in_fork(run.close))
        untouched = files(before[0].parent) == before
        values = fetcher.fetch(range(5), timeout=20).values
        pipe.send((code, untouched, values, fetcher.stats()["produced"], states(run)))


def test_a_child_does_not_send_its_parents_backlog(server, spawn, run_name, shm):
    parent = spawn(fork_with_a_backlog, server.url, run_name)
    parent.send(shm)
    assert parent.receive() == (0, True, [0, 1, 2, 3, 4], 5, ["alive"])


def share_a_view(pipe, url, name, keeper):
    with rt.connect(url, name) as run:
        publisher, fetcher = rt.RolloutPublisher(run, 0, 1, via="shm"), rt.TrainerFetcher(run)
        with fetcher.fetch([publisher.store(episode(-1))], copy=False, timeout=20) as batch:
            views = batch.values
        del batch
        churned = multiprocessing.get_context("fork").Event()

        def look():
            churned.wait(30)
            pipe.send(number_in(views[0]))

        child = in_fork(look if keeper == "child" else views.clear)
        views.clear() if keeper == "child" else child.join()
        for number in range(20):
            fetcher.fetch([publisher.store(episode(number))], timeout=20).ack()
        churned.set()
        child.join() if keeper == "child" else look()


@pytest.mark.parametrize("keeper", ["parent", "child"])
def test_a_view_stays_pinned_when_the_other_side_drops_it(server, spawn, run_name, keeper):
    assert spawn(share_a_view, server.url, run_name, keeper).receive() == -1
