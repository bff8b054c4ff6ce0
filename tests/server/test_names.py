"""Any text names a run, an object or an agent, and is never taken for another."""

import pytest

import rl_transport as rt
from tests.payload.tools import episode, number_in

NAMES = [
    *["", " ", "%", "%25", "a", "A", "a ", "a:", "a:chunk", "a}:run", "{a}", "a;b c"],
    *["*", "?", "[a]", "\\", "../a", "a\n", "a\0", '"', "0", "null"],
    *["\xe9", "e\u0301", "\U0001f600", "\ud83d\ude00", "\udc80", "x" * 4096],
]


def test_runs_stay_apart_even_when_deleted(start_redis, join):
    server = start_redis()
    runs = [join(server.url, name) for name in NAMES]
    for number, run in enumerate(runs):
        rt.Weights(run, via="redis").publish(episode(number))
    for run in runs[::2]:
        run.delete()
    for number, run in list(enumerate(runs))[1::2]:
        assert number_in(rt.Weights(run).latest(timeout=20).value) == number
        assert run.status()["run"] == NAMES[number]
        run.delete()
    assert server.client.keys() == []


@pytest.mark.core
def test_objects_stay_apart(join):
    run = join()
    for number, name in enumerate(NAMES):
        rt.RolloutPublisher(run, 0, 1, name=name).store(number)
        rt.Weights(run, name).publish(-number)
    for number, name in enumerate(NAMES):
        assert rt.TrainerFetcher(run, name=name).fetch([0], timeout=20).values == [number]
        assert rt.Weights(run, name).latest(timeout=20).value == -number
    assert sorted(entry["name"] for entry in run.status()["objects"]) == sorted(NAMES * 2)


@pytest.mark.core
def test_agents_stay_apart(join):
    run = join()
    fetcher = rt.TrainerFetcher(run, agents=NAMES)
    publishers = [rt.RolloutPublisher(run, 0, 1, agent=name) for name in NAMES]
    for number, publisher in enumerate(publishers):
        publisher.store(number)
    assert fetcher.fetch([0], timeout=20).values == [{name: n for n, name in enumerate(NAMES)}]
    assert sorted(worker["agent"] for worker in run.status()["workers"]) == sorted(NAMES)


@pytest.mark.parametrize("name", ["", "a\n\x1b[2J", "\udc80"], ids=ascii)
def test_a_message_about_an_odd_name_can_be_printed(join, name):
    run = join(run=name)
    publisher = rt.RolloutPublisher(run, 0, 1, name=name, agent=name)
    with pytest.raises(rt.Timeout) as failure:
        rt.TrainerFetcher(run, name=name, agents=[name, "b"]).fetch([0], timeout=0)
    assert str(failure.value).replace("\n", "").isprintable()
    publisher.close()
    run.delete()


def test_a_name_must_be_text_within_the_limit(join):
    with pytest.raises(TypeError, match="run must be a str"):
        join(run=b"bytes")
    with pytest.raises(ValueError, match="the limit is 4096"):
        rt.Weights(join(), "x" * 4097)
