"""The threads on which awaited calls run."""

import threading

import pytest

from rl_transport._awaiting.calls import in_background
from rl_transport._awaiting.threads import ThreadPool


def test_a_finalizer_may_submit_a_call_on_a_thread_that_is_still_starting(monkeypatch, background):
    """The garbage collector runs wherever it likes, and a dropped iterator is closed by a call."""
    pool, begin, submitted = ThreadPool(1), threading.Thread._bootstrap_inner, []

    def collect_and_begin(thread):
        if thread.name == "rl_transport-aio":
            submitted.append(in_background(pool.submit, lambda: "closed"))
        begin(thread)

    monkeypatch.setattr(threading.Thread, "_bootstrap_inner", collect_and_begin)
    first = background(in_background, pool.submit, lambda: "first").result(20)
    assert (first.result(20), submitted[0].result(20)) == ("first", "closed")


def test_a_thread_that_fails_to_start_keeps_no_place(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    pool = ThreadPool(1)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="can't start"):
        patch.setattr(threading.Thread, "start", refuse)
        in_background(pool.submit, lambda: None)
    assert in_background(pool.submit, lambda: "later").result(20) == "later"
