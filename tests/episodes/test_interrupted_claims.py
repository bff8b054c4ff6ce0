"""Wherever an interrupt strikes a worker, the numbers that it has claimed are still played."""

import contextlib
import itertools

import pytest

import rl_transport as rt
from rl_transport._objects.episodes import claims
from tests.signals import interrupted_at


@pytest.mark.parametrize(
    ("calls", "fresh_seconds"),
    [
        ("next", 1000),
        ("next next", 1000),
        ("next store", 1000),
        ("next store next", 1000),
        ("next store next", -1),
        ("next store next store", 1000),
    ],
)
def test_an_interrupt_in_the_last_call_strands_no_number(
    fetcher, publisher, monkeypatch, calls, fresh_seconds
):
    monkeypatch.setattr(claims, "_FRESH_SECONDS", fresh_seconds)
    worker, handed = publisher(), []

    def play(call, requests):
        if call == "next":
            handed.append(next(requests))
        else:
            worker.store("episode", number=handed[-1])

    for point in itertools.count():
        fetcher.request(numbers := range(4 * point, 4 * point + 4))
        with contextlib.closing(worker.requests(timeout=0)) as requests:
            *before, last = calls.split()
            for call in before:
                play(call, requests)
            has_struck = interrupted_at(point, lambda: play(last, requests))  # noqa: B023
        with pytest.raises(rt.Timeout):
            for number in worker.requests(timeout=0):
                worker.store("episode", number=number)
        with fetcher.fetch(numbers, at_least=0) as batch:
            assert batch.keys == list(numbers), f"after an interrupt at point {point}"
        if not has_struck:
            break
    assert point > 10
