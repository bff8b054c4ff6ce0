"""Stored settings, and arguments that are refused."""

import pytest

import rl_transport as rt
from tests.episodes.support import PATIENCE


def settings(run):
    (found,) = run.status()["objects"]
    return found["settings"]


@pytest.mark.core
def test_a_named_setting_replaces_a_default_and_one_left_out_keeps_it(join):
    run = join()
    rt.TrainerFetcher(run)
    assert settings(run)["max_bytes"] == 2 * 2**30
    rt.TrainerFetcher(run, max_bytes="512MiB")
    rt.RolloutPublisher(run, 0, 4)
    rt.TrainerFetcher(run)
    rt.TrainerFetcher(run, max_bytes=512 * 2**20)
    assert settings(run) == {"max_bytes": 512 * 2**20, "num_workers": 4}


@pytest.mark.core
def test_two_named_values_are_a_mismatch_that_configure_settles(join):
    run = join()
    first = rt.TrainerFetcher(run, max_bytes="2GiB")
    with pytest.raises(rt.ConfigMismatch, match=r"configure\(max_bytes=4000000000\)"):
        rt.TrainerFetcher(run, max_bytes="4GB")
    assert settings(run)["max_bytes"] == 2 * 2**30
    first.configure(max_bytes="4GB")
    rt.TrainerFetcher(run, max_bytes="4GB")
    assert settings(run)["max_bytes"] == 4 * 10**9


def test_a_publisher_with_another_num_workers_is_refused_and_displaces_nobody(publisher):
    first = publisher(0, 2)
    with pytest.raises(rt.ConfigMismatch, match=r"num_workers=2.*configure\(num_workers=3\)"):
        publisher(0, 3)
    assert [first.store("played"), first.store("played")] == [0, 2]


def test_configure_deals_the_wanted_numbers_among_more_workers(publisher, fetcher):
    handles = [publisher(0, 2), publisher(1, 2)]
    handles[0].store("kept")
    fetcher.request(range(6))
    fetcher.configure(num_workers=3)
    handles.append(publisher(2, 3))
    assert [handle.wanted() for handle in handles] == [[3], [1, 4], [2, 5]]
    assert [handle.store("played") for handle in handles] == [3, 1, 2]
    assert fetcher.fetch([0], timeout=PATIENCE).values == ["kept"]


@pytest.mark.parametrize("confirm", [True, False])
def test_a_worker_beyond_a_lowered_num_workers_owns_nothing(publisher, fetcher, confirm):
    staying, surplus = publisher(0, 2), publisher(1, 2)
    fetcher.request(range(3))
    fetcher.configure(num_workers=1)
    assert (staying.wanted(), surplus.wanted()) == ([0, 1, 2], [])
    with pytest.raises(rt.ConfigMismatch, match="owns no numbers"):
        surplus.store("played", confirm=confirm)


REFUSED = [
    (ValueError, "worker", lambda run, p, f: rt.RolloutPublisher(run, 1, 1)),
    (ValueError, "worker", lambda run, p, f: rt.RolloutPublisher(run, -1, 1)),
    (TypeError, "worker", lambda run, p, f: rt.RolloutPublisher(run, "0", 1)),
    (ValueError, "num_workers", lambda run, p, f: rt.RolloutPublisher(run, 0, 0)),
    (ValueError, "via", lambda run, p, f: rt.RolloutPublisher(run, 0, 1, via="post")),
    (TypeError, "agent", lambda run, p, f: rt.RolloutPublisher(run, 0, 1, agent=1)),
    (TypeError, "connect", lambda run, p, f: rt.TrainerFetcher("ppo")),
    (TypeError, "name", lambda run, p, f: rt.TrainerFetcher(run, name=None)),
    (TypeError, "agents", lambda run, p, f: rt.TrainerFetcher(run, agents="left")),
    (ValueError, "agents", lambda run, p, f: rt.TrainerFetcher(run, agents=[])),
    (ValueError, "agents", lambda run, p, f: rt.TrainerFetcher(run, agents=["a", "a"])),
    (ValueError, "max_bytes", lambda run, p, f: rt.TrainerFetcher(run, max_bytes="plenty")),
    (ValueError, "max_bytes", lambda run, p, f: rt.TrainerFetcher(run, max_bytes=0)),
    (ValueError, "number", lambda run, p, f: p.store(1, number=-1)),
    (ValueError, "number", lambda run, p, f: p.store(1, number=2**63)),
    (TypeError, "number", lambda run, p, f: p.store(1, number=1.0)),
    (TypeError, "number", lambda run, p, f: p.store(1, number=True)),
    (ValueError, "steps", lambda run, p, f: p.store(1, steps=-1)),
    (TypeError, "version", lambda run, p, f: p.store(1, version="v1")),
    (ValueError, "timeout", lambda run, p, f: p.store(1, timeout=-1)),
    (rt.CodecError, "env", lambda run, p, f: p.store({"env": object()})),
    (rt.CodecError, "env", lambda run, p, f: p.store({"env": object()}, confirm=False)),
    (TypeError, "numbers", lambda run, p, f: f.fetch(3)),
    (TypeError, "numbers", lambda run, p, f: f.fetch("0")),
    (ValueError, "twice", lambda run, p, f: f.fetch([0, 0])),
    (ValueError, "at most", lambda run, p, f: f.fetch(range(10**12))),
    (ValueError, "at_least", lambda run, p, f: f.fetch([0], at_least=2)),
    (ValueError, "max_steps", lambda run, p, f: f.fetch([0], max_steps=0)),
    (ValueError, "not both", lambda run, p, f: f.fetch([0], at_least=1, max_steps=1)),
    (TypeError, "timeout", lambda run, p, f: f.fetch([0], timeout="1")),
    (ValueError, "timeout", lambda run, p, f: f.fetch([0], timeout=float("nan"))),
    (ValueError, "size", lambda run, p, f: f.batches(0)),
    (ValueError, "ahead", lambda run, p, f: f.batches(1, ahead=-1)),
    (ValueError, "numbers", lambda run, p, f: f.request([1, -1])),
    (TypeError, "numbers", lambda run, p, f: f.discard([0, None])),
    (ValueError, "^at ", lambda run, p, f: f.restart(at=-1)),
    (TypeError, "max_items", lambda run, p, f: f.configure(max_items=1)),
    (ValueError, "num_workers", lambda run, p, f: f.configure(num_workers=0)),
]


@pytest.mark.parametrize(("error", "cause", "call"), REFUSED)
def test_bad_input_is_refused_by_name_and_changes_nothing(join, error, cause, call):
    run = join()
    handle, fetcher = rt.RolloutPublisher(run, 0, 1), rt.TrainerFetcher(run)
    handle.store("before")
    with pytest.raises(error, match=cause):
        call(run, handle, fetcher)
    assert handle.wanted() == []
    assert handle.store("after") == 1
    assert fetcher.fetch([0, 1]).values == ["before", "after"]


def test_closed_handles_say_so(publisher, fetcher):
    handle = publisher()
    for closing in (handle, fetcher, handle, fetcher):
        closing.close()
    for call in (
        lambda: handle.store(1),
        lambda: handle.store(1, confirm=False),
        lambda: next(handle.requests()),
        lambda: fetcher.fetch([0]),
        fetcher.finish,
    ):
        with pytest.raises(ValueError, match="closed"):
            call()
