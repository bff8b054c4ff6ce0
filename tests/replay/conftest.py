import threading

import pytest

import rl_transport as rt
from rl_transport._run import waiting


@pytest.fixture
def open_buffer(join):
    """Opens one more handle on this test's buffer, as a member of its own."""
    return lambda url=None, **options: rt.ReplayBuffer(join(url), "replay", **options)


@pytest.fixture
def no_polling(monkeypatch):
    """A wait then ends only if it is woken, or at its timeout."""
    monkeypatch.setattr(waiting, "POLL_SECONDS", 600.0)


@pytest.fixture
def asleep(background, monkeypatch, no_polling):
    """Starts a call that has to wait. Returns its future when only a wake-up can move it on."""

    def start(call):
        with pytest.raises(rt.Timeout):
            call(timeout=0.1)  # subscribing wakes a first wait
        sleeping, wait = threading.Event(), waiting.Signal.wait

        def note(signal, seen, timeout, waiter=None):
            if timeout > 100:
                sleeping.set()
            wait(signal, seen, timeout, waiter)

        monkeypatch.setattr(waiting.Signal, "wait", note)
        future = background(call)
        assert sleeping.wait(20)
        return future

    return start
