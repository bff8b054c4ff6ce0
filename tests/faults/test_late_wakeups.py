"""A wait whose time runs out while its thread is elsewhere must still end."""

import signal
import threading
import time

import pytest

import rl_transport as rt
from rl_transport._base.interrupts import Wakeup, undisturbed
from rl_transport._objects.weights.parallel import in_parallel
from rl_transport.compat.ml_starter import AsyncWorkerPool, SyncEnvironmentWorker
from tests.compat.test_ml_starter import StandInEnvironment
from tests.support import eventually

TIMEOUT = 1.0


@pytest.fixture
def rescue():
    """A signal handler outlasts the test's wait. `rescue(action)` ends a wait that then goes on.

    The test fails if that was needed.
    """
    main, timers, rescued = threading.get_ident(), [], []
    before = signal.signal(signal.SIGUSR1, lambda *_: time.sleep(TIMEOUT))

    def start(action):
        timers.append(threading.Timer(TIMEOUT / 2, signal.pthread_kill, [main, signal.SIGUSR1]))
        timers.append(threading.Timer(20, lambda: (rescued.append(True), action())))
        for timer in timers:
            timer.start()

    yield start
    for timer in timers:
        timer.cancel()
        timer.join()
    signal.signal(signal.SIGUSR1, before)
    assert not rescued


def test_a_read_times_out_after_a_slow_signal_handler(join, rescue):
    reader, writer = rt.Queue(join(), "queue"), rt.Queue(join(), "queue")
    with pytest.raises(rt.Timeout):  # subscribes, which wakes the first wait
        reader.get(timeout=0.3)
    rescue(lambda: writer.put(1))
    with pytest.raises(rt.Timeout):
        reader.get(timeout=TIMEOUT)


def test_connecting_times_out_after_a_slow_signal_handler(rescue):
    answered = threading.Event()
    rescue(answered.set)
    with pytest.raises(TimeoutError):
        undisturbed(answered.wait, TIMEOUT)
    answered.set()


def test_a_download_still_shows_life_after_a_slow_signal_handler(rescue):
    started, shown = time.monotonic(), threading.Event()

    def show_life():
        if time.monotonic() > started + 2 * TIMEOUT:
            shown.set()

    rescue(shown.set)
    in_parallel(lambda _: shown.wait(), [0], show_life)


def test_a_pool_of_workers_times_out_after_a_slow_signal_handler(rescue):
    pool = AsyncWorkerPool([SyncEnvironmentWorker(StandInEnvironment())])
    rescue(pool.cleanup)
    assert pool.get_state(timeout=TIMEOUT) is None
    with pytest.raises(ValueError, match="timeout"):
        pool.get_state(timeout=-1)
    pool.cleanup()


def test_wakes_that_come_before_a_sleep_end_only_that_one():
    wakeup = Wakeup()
    assert not wakeup.sleep(-1)
    wakeup.wake()
    wakeup.wake()
    assert [wakeup.sleep(60), wakeup.sleep(0)] == [True, False]


def test_each_handle_that_starts_to_listen_looks_again_for_what_it_has_missed(join):
    run = join()
    for queue in [rt.Queue(run, "queue") for _ in range(2)]:
        signal = queue._client.signal("topic")
        signal.subscribe()
        eventually(lambda signal=signal: signal.rings)
